"""The example that `latentcache demo` runs, from recording a dataset to driving a simulator.

`env.py` is the simulated task, `head.py` is the policy, and `training.py` trains the policy.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from latentcache import cache as caches
from latentcache.bundle.run.load import load_bundle
from latentcache.bundle.save.api import save_bundle
from latentcache.demo import env, head, training
from latentcache.errors import explain_disk_errors
from latentcache.pipeline.api import encode
from latentcache.sampling.fields import Window

_ENCODER = "facebook/dinov2-small"


@dataclass(frozen=True, kw_only=True)
class DemoResult:
    """What the demo measured. `latentcache demo --json` prints these fields."""

    trials: int
    """The number of new trials that each policy was given."""
    successes: int
    """The number of trials in which the trained policy reached the target."""
    random_successes: int
    """The number of trials in which random actions reached the target."""
    cached_rate: float
    """The speed of training from the cache, in samples a second."""
    live_rate: float
    """The speed of training when every step runs the encoder on frames that are in memory."""
    speedup: float
    """`cached_rate` divided by `live_rate`."""
    bundle: Path
    """The folder of the trained policy's bundle."""
    picture: Path
    """A PNG file that shows the first few trials of each policy."""


def run_demo(
    folder: Path,
    *,
    device: str,
    say: Callable[[str], None],
    episodes: int = 600,
    steps: int = 2500,
    trials: int = 40,
    timing_seconds: float = 4,
) -> DemoResult:
    """Record a dataset, encode it, train a policy on the cache, bundle it and evaluate it.

    Everything is written into `folder`. `say` is called with a line of text at each stage.
    `episodes` are recorded, training takes `steps` steps, and the policy is evaluated on `trials`
    new trials. Each of the two training speeds is measured for `timing_seconds`.
    """
    dataset, bundle = folder / "reach-dataset", folder / "reach-bundle"
    cache_dir, picture = folder / "reach-cache", folder / "reach-rollouts.png"
    rng = np.random.default_rng(0)
    say(f"1/6 Recording {episodes} episodes of a reach task in {dataset}")
    with explain_disk_errors(folder):
        env.record(dataset, episodes, rng)

    say(f"2/6 Encoding them with {_ENCODER}")
    built = encode(dataset, cache_dir, _ENCODER, name="dino", size=env.SIZE, device=device)
    say(f"    Encoded {built.encoded} episodes, and reused {built.reused}")

    say("3/6 Training a head on the cache")
    cache = caches.open(cache_dir)
    fields = {"view": Window("dino/frames", normalize="zscore"), "action": Window("actions")}
    samples = cache.samples(fields)
    cells, width = cache.read("dino/frames", episode=0).shape[1:]
    torch.manual_seed(0)
    args = {"cells": cells, "width": width, "actions": 2}
    policy = head.Head(**args)
    training.train(policy, samples, steps)

    say("4/6 Timing training from the cache, and with the encoder in the loop")
    encoder = cache.encoder("dino", device=device)
    frames = np.load(dataset / "frames.npy")

    def add_live_latents(batch: training.Batch) -> training.Batch:
        latents = encoder(frames[batch["episode"].numpy(), batch["frame"].numpy()])
        assert isinstance(latents, torch.Tensor)
        return batch | {"view": samples.stats["view"].normalize(latents.cpu())}

    actions = cache.samples({"action": fields["action"]})
    live_batches = map(add_live_latents, training.endless_batches(actions))
    cached_rate = training.measure_rate(policy, training.endless_batches(samples), timing_seconds)
    live_rate = training.measure_rate(policy, live_batches, timing_seconds)

    say(f"5/6 Bundling the head with its encoder in {bundle}")
    with explain_disk_errors(folder):
        source = shutil.copyfile(head.__file__, folder / "reach_head.py")
    build = f"{source}:Head"
    save_bundle(
        bundle,
        policy,
        samples=samples,
        inputs=["view"],
        target="action",
        build=build,
        args=args,
        action_hz=10,  # The simulator has no clock, so this is only a typical rate.
    )

    say(f"6/6 Driving {trials} new trials from pixels, through the loaded bundle")
    runner = load_bundle(bundle, trust_code=True, device=device)
    start = env.ReachEnv(trials, rng)
    trained = env.roll_out(start, lambda frame: runner.step({"frames": frame}), runner.reset)
    random = env.roll_out(start, lambda frame: rng.uniform(-1, 1, 2))
    with explain_disk_errors(folder):
        env.draw_rollouts(
            picture, start, {"Trained on the cache": trained, "Random actions": random}
        )
    return DemoResult(
        trials=trials,
        successes=int(trained.reached.sum()),
        random_successes=int(random.reached.sum()),
        cached_rate=cached_rate,
        live_rate=live_rate,
        speedup=cached_rate / live_rate,
        bundle=bundle,
        picture=picture,
    )
