"""The built-in example: record, encode, train on the cache, and drive the simulator."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from latentcache import cache as caches
from latentcache.demo import reach
from latentcache.demo.head import Head, forever, train, training_rate
from latentcache.demo.picture import draw_rollouts
from latentcache.errors import explain_disk_errors
from latentcache.pipeline.encode import encode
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
    dataset, picture = folder / "reach-dataset", folder / "reach-rollouts.png"
    rng = np.random.default_rng(0)
    say(f"1/5 Recording {episodes} episodes of a reach task in {dataset}")
    with explain_disk_errors(folder):
        reach.record(dataset, episodes, _RECORDED_STEPS, rng)

    say(f"2/5 Encoding them with {_ENCODER}")
    built = encode(
        dataset, folder / "reach-cache", _ENCODER, name="dino", size=reach.SIZE, device=device
    )
    say(f"    Encoded {built.encoded} episodes, and reused {built.reused}")

    say("3/5 Training a head on the cache")
    cache = caches.open(folder / "reach-cache")
    fields = {"view": Window("dino/frames", normalize="zscore"), "action": Window("actions")}
    samples = cache.samples(fields)
    cells, width = cache.read("dino/frames", episode=0).shape[1:]
    torch.manual_seed(0)
    head = Head(cells, width, actions=2)
    train(head, samples, steps)

    say(f"4/5 Driving {trials} new trials from pixels")
    encoder = cache.encoder("dino", device=device)

    def see(frames: reach.Frames) -> torch.Tensor:
        latents = encoder(frames)
        assert isinstance(latents, torch.Tensor)
        return samples.stats["view"].normalize(latents.cpu())

    policies: dict[str, reach.Policy] = {
        "Trained on the cache": lambda frames: head(see(frames)).detach().double().numpy(),
        "Random actions": lambda frames: rng.uniform(-1, 1, (len(frames), 2)),
    }
    start = reach.Reach(trials, rng)
    rollouts = {
        title: reach.roll_out(copy.deepcopy(start), policy, _ROLLOUT_STEPS)
        for title, policy in policies.items()
    }
    with explain_disk_errors(folder):
        draw_rollouts(picture, start, rollouts)

    say("5/5 Timing training from the cache, and with the encoder in the loop")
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
    successes, random_successes = (int(reached.sum()) for _, reached in rollouts.values())
    return DemoResult(
        trials=trials,
        successes=successes,
        random_successes=random_successes,
        cached_rate=cached_rate,
        live_rate=live_rate,
        speedup=cached_rate / live_rate,
        picture=picture,
    )
