"""Go from the PushT demonstrations to a score in the simulator, through a cache and a bundle.

python examples/pusht/run.py pusht_cchi_v7_replay.zarr
"""

import argparse
import math
import time
from pathlib import Path

import torch
from policy import Policy
from simulation import roll_out, write_gif
from training import locator_errors, planner_errors, samples_of, train

import latentcache as lc

PUBLISHED = 0.96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="the zarr folder of Diffusion Policy's demonstrations")
    parser.add_argument("--out", type=Path, default=Path("pusht-run"), help="the folder to write")
    parser.add_argument("--encoder", default="facebook/dinov2-small")
    parser.add_argument("--steps", type=int, default=12_000, help="the planner's training steps")
    parser.add_argument("--episodes", type=int, default=50, help="how many episodes to simulate")
    options = parser.parse_args()
    folder, bundle, gif = (options.out / name for name in ("cache", "bundle", "rollouts.gif"))

    print("1/4 Encoding the demonstrations", flush=True)
    # Patches of an early layer say exactly where things are, and take a quarter of the time.
    lc.encode(
        options.dataset, folder, options.encoder, name="dino", size=112, layer=2, pool="patches"
    )
    cache = lc.open(folder)

    print("2/4 Training the locator, and then the planner", flush=True)
    started = time.perf_counter()
    torch.manual_seed(0)
    patches, channels = cache.read("dino/img", cache.episodes[0], frames=0).shape
    args = {"side": math.isqrt(patches), "channels": channels}
    policy, steps = Policy(**args), options.steps
    seen, shown = (
        samples_of(cache, "patches", "block"),
        samples_of(cache, "pusher", "block", "action"),
    )
    train(policy.locator, locator_errors, seen, steps=steps // 3, batch_size=64, rate=3e-3)
    train(policy.planner, planner_errors, shown, steps=steps, batch_size=256, rate=2e-3)
    print(f"    Training took {(time.perf_counter() - started) / 60:.1f} minutes")

    print(f"3/4 Saving the bundle {bundle}", flush=True)
    lc.save_bundle(
        bundle,
        policy,
        samples=samples_of(cache, "patches", "pusher", "action"),
        inputs=["patches", "pusher"],
        target="action",
        build=f"{Path(__file__).with_name('policy.py')}:Policy",
        args=args,
        exec_n=4,
        action_hz=10,
    )

    print(f"4/4 Running {options.episodes} episodes in gym-pusht", flush=True)
    scores, pictures = roll_out(bundle, options.episodes)
    write_gif(pictures, gif)
    error = scores.std() / math.sqrt(len(scores))
    print(f"Mean best overlap: {scores.mean():.3f} (standard error {error:.3f})")
    print(f"Diffusion Policy's published score: {PUBLISHED}")
    print(f"{(scores == 1).sum()} of {len(scores)} episodes reached 95% overlap. {gif} shows some.")


if __name__ == "__main__":
    main()
