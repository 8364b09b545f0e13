"""Measures how often `Runner.preflight` is right, on episodes that a bundle has not seen.

    python -m benchmarks.preflight DATASET [--frames 30] [--column observation.state]

The bundle gets the first three fifths of the episodes, encoded by DINOv2-small at 112 pixels.
Frames of the others are then given as they are, and with each mistake. A verdict is right only if
it names that camera and that mistake, and nothing else.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

import latentcache as lc
from latentcache.sources import open_source

ENCODER, SIZE = "facebook/dinov2-small", 112
POLICY = """
from torch import nn


class Still(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width

    def forward(self, *inputs):
        return inputs[0].new_zeros(len(inputs[0]), 1, self.width)
"""
MISTAKES: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "BGR": ("bgr", lambda frame: frame[..., ::-1]),
    "flipped vertically": ("upside_down", lambda frame: frame[::-1]),
    "rotated by 180 degrees": ("upside_down", lambda frame: frame[::-1, ::-1]),
    "mirrored": ("mirrored", lambda frame: frame[:, ::-1]),
    "black": ("blank", np.zeros_like),
}


def ship(out: Path, cache: lc.Cache, cameras: list[str], columns: list[str]) -> None:
    """Save a bundle whose policy takes these cameras and columns, and gives the mean action."""
    inputs = {name: lc.Window(f"dino/{name}") for name in cameras}
    inputs |= {name: lc.Window(name) for name in columns}
    samples = cache.samples(inputs | {"action": lc.Window("action", [0], normalize="zscore")})
    (file := out.with_name("policy.py")).write_text(POLICY)
    exec(POLICY, source := {})
    args = {"width": cache.read("action", cache.episodes[0]).shape[1]}
    policy: torch.nn.Module = source["Still"](**args)
    ports = {"inputs": list(inputs), "target": "action", "build": f"{file}:Still", "args": args}
    lc.save_bundle(out, policy, samples=samples, action_hz=30, **ports)


def observations(source, episodes, columns: list[str], count: int) -> Iterator[dict]:
    """Yield `count` observations that are evenly spaced over the episodes."""
    chosen = set(np.linspace(0, sum(e.length for e in episodes) - 1, count).astype(int).tolist())
    first = 0
    for episode in episodes:
        rows = source.rows(episode).columns
        videos = [(f for piece in source.frames(episode, c) for f in piece) for c in source.cameras]
        for at, frames in enumerate(zip(*videos, strict=True)):
            if first + at in chosen:
                cameras = dict(zip(source.cameras, frames, strict=True))
                yield cameras | {name: rows[name][at] for name in columns}
        first += episode.length


def trials(observation: dict, cameras: list[str], camera: str) -> Iterator[tuple[str, dict, set]]:
    """Yield each trial's name, its observation, and the inputs and causes that are to be found."""
    yield "correct", observation, set()
    for name, (cause, make) in MISTAKES.items():
        yield name, observation | {camera: make(observation[camera])}, {(camera, cause)}
    if len(cameras) > 1:
        a, b = cameras[:2]
        swapped = observation | {a: observation[b], b: observation[a]}
        yield "swapped", swapped, {(a, "swapped"), (b, "swapped")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--frames", type=int, default=30, help="how many unseen frames to try")
    parser.add_argument("--column", action="append", default=[], help="a column to check too")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the latents between runs")
    options = parser.parse_args()
    right: dict[str, list[bool]] = {}
    with tempfile.TemporaryDirectory() as scratch, closing(open_source(options.dataset)) as source:
        cameras, episodes = list(source.cameras), source.episodes
        # A dataset may have been downloaded only in part.
        episodes = [e for e in episodes if all(map(Path.exists, source.locate(e, None).files))]
        seen = max(1, len(episodes) * 3 // 5)
        folder, out = options.cache or Path(scratch, "cache"), Path(scratch, "ship")
        numbers = [episode.number for episode in episodes[:seen]]
        lc.encode(options.dataset, folder, ENCODER, name="dino", size=SIZE, episodes=numbers)
        ship(out, lc.open(folder), cameras, options.column)
        runner = lc.load_bundle(out, trust_code=True, any_size=True)
        unseen = observations(source, episodes[seen:], options.column, options.frames)
        for at, observation in enumerate(unseen):
            for name, given, expected in trials(observation, cameras, cameras[at % len(cameras)]):
                found = {(finding.input, finding.cause) for finding in runner.preflight(given)}
                right.setdefault(name, []).append(found == expected)
    print("\n| Frames | Right verdicts |\n|---|--:|")
    for name, verdicts in right.items():
        print(f"| {name} | {sum(verdicts)} of {len(verdicts)} |")


if __name__ == "__main__":
    main()
