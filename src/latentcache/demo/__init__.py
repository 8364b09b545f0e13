"""The built-in example: record, encode, train on the cache, ship, and drive the simulator."""

import copy
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from latentcache import cache as caches
from latentcache.bundle.run.load import load_bundle
from latentcache.bundle.save.api import save_bundle
from latentcache.demo import env
from latentcache.demo import head as policy_source
from latentcache.demo.head import Head
from latentcache.demo.training import forever, train, training_rate
from latentcache.errors import explain_disk_errors
from latentcache.pipeline.api import encode
from latentcache.sampling.fields import Window

_ENCODER = "facebook/dinov2-small"
_RECORDED_STEPS, _ROLLOUT_STEPS = 7, 24


@dataclass(frozen=True, kw_only=True)
class DemoResult:
    trials: int
    successes: int
    random_successes: int
    cached_rate: float
    """Training samples a second."""
    live_rate: float
    """The same, with the encoder run on frames in memory at every step."""
    speedup: float
    bundle: Path
    picture: Path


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
    dataset, bundle = folder / "reach-dataset", folder / "reach-bundle"
    picture = folder / "reach-rollouts.png"
    rng = np.random.default_rng(0)
    say(f"1/6 Recording {episodes} episodes of a reach task in {dataset}")
    with explain_disk_errors(folder):
        env.record(dataset, episodes, _RECORDED_STEPS, rng)

    say(f"2/6 Encoding them with {_ENCODER}")
    built = encode(
        dataset, folder / "reach-cache", _ENCODER, name="dino", size=env.SIZE, device=device
    )
    say(f"    Encoded {built.encoded} episodes, and reused {built.reused}")

    say("3/6 Training a head on the cache")
    cache = caches.open(folder / "reach-cache")
    fields = {"view": Window("dino/frames", normalize="zscore"), "action": Window("actions")}
    samples = cache.samples(fields)
    cells, width = cache.read("dino/frames", episode=0).shape[1:]
    torch.manual_seed(0)
    args = {"cells": cells, "width": width, "actions": 2}
    head = Head(**args)
    train(head, samples, steps)

    say("4/6 Timing training from the cache, and with the encoder in the loop")
    encoder = cache.encoder("dino", device=device)

    def see(frames: env.Frames) -> torch.Tensor:
        latents = encoder(frames)
        assert isinstance(latents, torch.Tensor)
        return samples.stats["view"].normalize(latents.cpu())

    frames = np.load(dataset / "frames.npy")
    actions = cache.samples({"action": fields["action"]})
    live = (
        b | {"view": see(frames[b["episode"].numpy(), b["frame"].numpy()])}
        for b in forever(actions)
    )
    cached_rate, live_rate = (
        training_rate(lambda: copy.deepcopy(head), batches, timing_seconds)
        for batches in (forever(samples), live)
    )

    say(f"5/6 Bundling the head with its encoder in {bundle}")
    with explain_disk_errors(folder):
        source = shutil.copyfile(policy_source.__file__, folder / "reach_head.py")
    build = f"{source}:Head"
    save_bundle(
        bundle, head, samples=samples, inputs=["view"], target="action", build=build, args=args
    )

    say(f"6/6 Driving {trials} new trials from pixels, through the loaded bundle")
    runner = load_bundle(bundle, trust_code=True, device=device)

    def trained() -> env.Policy:
        runner.reset()
        return lambda frame: runner.step({"frames": frame})

    def random() -> env.Policy:
        return lambda frame: rng.uniform(-1, 1, 2)

    start = env.ReachEnv(trials, rng)
    rollouts = {
        title: env.roll_out(start, begin, _ROLLOUT_STEPS)
        for title, begin in (("Trained on the cache", trained), ("Random actions", random))
    }
    with explain_disk_errors(folder):
        env.draw_rollouts(picture, start, rollouts)
    successes, random_successes = (int(reached.sum()) for _, reached in rollouts.values())
    return DemoResult(
        trials=trials,
        successes=successes,
        random_successes=random_successes,
        cached_rate=cached_rate,
        live_rate=live_rate,
        speedup=cached_rate / live_rate,
        bundle=bundle,
        picture=picture,
    )
