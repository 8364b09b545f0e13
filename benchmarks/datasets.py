"""Synthetic data of realistic size."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tests import builders

EPISODES, WIDTH = 18_685, 192
"""PushT's, as encoded for a goal-conditioned world model: 2.34 million rows."""

os.environ.setdefault("SVT_LOG", "1")


def reference_latents(root: Path) -> Path:
    """Random `flat-npy` files, with each episode's last action NaN as recorders leave it."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(50, 201, EPISODES)
    rows = int(lengths.sum())
    latents = np.empty((rows, WIDTH), np.float16)
    for piece in np.array_split(latents, 100):
        piece[:] = rng.standard_normal(piece.shape, np.float32)
    actions = rng.normal(250, 100, (rows, 2)).astype(np.float32)
    actions[np.cumsum(lengths) - 1] = np.nan
    stats = {"latent_dim": WIDTH, "action_mean": [250, 250], "action_std": [100, 100]}
    return builders.write_flat_npy(root, latents, actions, lengths, stats)


def camera_frames(count: int, seed: int) -> Iterator[np.ndarray]:
    """A 640x480 pan over a textured scene, with sensor noise."""
    rng = np.random.default_rng(seed)
    scene = np.zeros((720, 960, 3))
    for cells, weight in ((6, 0.55), (40, 0.3), (240, 0.15)):
        layer = Image.fromarray(rng.integers(0, 240, (cells, cells, 3), np.uint8))
        scene += weight * np.asarray(layer.resize((960, 720), Image.Resampling.BICUBIC))
    pixels, noise = scene.astype(np.uint8), rng.integers(0, 8, (512, 640, 3), np.uint8)
    for index in range(count):
        top, left = int(120 + 110 * np.sin(index / 47)), int(160 + 150 * np.sin(index / 61))
        yield pixels[top : top + 480, left : left + 640] + noise[index * 7 % 32 :][:480]


def av1_dataset(
    root: Path,
    episodes: int,
    length: int,
    *,
    cameras: tuple = (builders.TOP,),
    segments: Sequence = (),
) -> Path:
    """LeRobot v2.1 with that library's default video settings."""
    made = [builders.episode(number, length, segments=segments) for number in range(episodes)]
    for number, episode in enumerate(made):
        episode.frames = _Sized(length, number)
    return builders.write_lerobot(root, made, codec="libsvtav1", cameras=cameras)


class _Sized:
    """Frames that know their count, and are drawn only as they are written."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed = count, seed

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[np.ndarray]:
        return camera_frames(self._count, self._seed)
