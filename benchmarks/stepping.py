"""Measures the speed of a bundle's `step`, with its checks of the cameras and the actions.

The bundle runs DINOv2-small at 224 pixels on one 640x480 camera, with a history of 4 frames.
"""

import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import latentcache as lc
from benchmarks.compare import print_table, rate_of, take_turns
from benchmarks.datasets import camera_frames
from tests import builders

ENCODER, SIZE, HISTORY, CHUNK = "facebook/dinov2-small", 224, 4, 8
POLICY = f"""
from torch import nn


def make():
    look = nn.Linear(384, 64), nn.GELU(), nn.Flatten()
    act = nn.Linear({HISTORY} * 16 * 64, 512), nn.GELU(), nn.Linear(512, {CHUNK} * 2)
    return nn.Sequential(*look, *act, nn.Unflatten(1, ({CHUNK}, 2)))
"""


def ship(root: Path, frames: np.ndarray) -> nn.Module:
    """Encode `frames`, save an untrained policy as the bundle `root/ship`, and return it."""
    episode = builders.episode(0, len(frames))
    episode.frames = frames
    dataset = builders.write_hdf5(root / "data.h5", [episode], cameras=("top",))
    lc.encode(dataset, root / "cache", ENCODER, name="dino", size=SIZE, progress=False)
    fields = {
        "view": lc.Window("dino/top", range(1 - HISTORY, 1), normalize="zscore"),
        "action": lc.Window("action", range(CHUNK), normalize="zscore"),
    }
    (root / "policy.py").write_text(POLICY)
    exec(POLICY, source := {})
    policy, samples = source["make"]().eval(), lc.open(root / "cache").samples(fields)
    lc.save_bundle(
        root / "ship",
        policy,
        samples=samples,
        inputs=["view"],
        target="action",
        action_hz=30,
        build=f"{root}/policy.py:make",
    )
    return policy


def main() -> None:
    frames = np.stack(list(camera_frames(16, 0)))
    with tempfile.TemporaryDirectory() as scratch:
        policy = ship(Path(scratch), frames)
        runner = lc.load_bundle(Path(scratch, "ship"), trust_code=True, device="cpu")
    model = transformers.AutoModel.from_pretrained(ENCODER).eval()

    def prepare(frame: np.ndarray) -> Tensor:
        pixels = torch.from_numpy(frame).permute(2, 0, 1)[None]
        return (F.interpolate(pixels, SIZE, mode="bicubic", antialias=True) / 255 - 0.45) / 0.225

    def encode(pixels: Tensor) -> Tensor:
        patches = model(pixel_values=pixels).last_hidden_state[:, 1:].unflatten(1, (16, 16))
        return F.avg_pool2d(patches.permute(0, 3, 1, 2), 4).flatten(2).mT

    ready, history = prepare(frames[0]), deque([prepare(frames[0])] * HISTORY, HISTORY)

    def bare(_: np.ndarray) -> None:
        policy(encode(ready).expand(1, HISTORY, -1, -1))

    def reencode(frame: np.ndarray) -> None:
        history.append(prepare(frame))
        policy(encode(torch.cat(list(history)))[None])

    def steps(step: Callable[[np.ndarray], object]) -> Iterator[int]:
        for frame in cycle(frames):
            with torch.no_grad():
                step(frame)
            yield 1

    ways = {
        "latentcache": lambda frame: runner.step({"top": frame}),
        "encoding the history again, as one batch": reencode,
        "limit: the encoder on a ready tensor, and the policy": bare,
    }
    results = take_turns({name: rate_of(steps(way), 1) for name, way in ways.items()}, rounds=15)
    print_table(results, "latentcache", "steps/s", ".3g")


if __name__ == "__main__":
    main()
