"""Generates synthetic datasets of realistic size for the benchmarks."""

import math
import os
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from tests import builders

EPISODES, WIDTH = 18_685, 192
"""This is the size of PushT as encoded for a goal-conditioned world model: 2.34 million rows."""
_TICK = Fraction(1, builders.FPS)

os.environ.setdefault("SVT_LOG", "1")


def random_rows(count: int, *shape: int) -> np.ndarray:
    """Return distinct float16 rows. They are overlapping views, so they take little memory."""
    width = math.prod(shape)
    values = np.random.default_rng(0).standard_normal(count + width - 1, np.float32)
    return sliding_window_view(values.astype(np.float16), width).reshape(count, *shape)


def reference_latents(root: Path, longer: int = 1) -> Path:
    """Write random `flat-npy` files of PushT's size, or with episodes `longer` times as long.

    Each episode's last action is NaN, as it is in real recordings.
    """
    rng = np.random.default_rng(0)
    lengths = rng.integers(50, 201, EPISODES) * longer
    rows = int(lengths.sum())
    latents = random_rows(rows, WIDTH)
    actions = rng.normal(250, 100, (rows, 2)).astype(np.float32)
    actions[np.cumsum(lengths) - 1] = np.nan
    stats = {"latent_dim": WIDTH, "action_mean": [250, 250], "action_std": [100, 100]}
    return builders.write_flat_npy(root, latents, actions, lengths, stats)


def camera_frames(count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield 640x480 frames of a camera that pans over a textured scene, with sensor noise."""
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
    """Write a LeRobot v2.1 dataset with that library's default video settings."""
    made = [builders.episode(number, length, segments=segments) for number in range(episodes)]
    for number, episode in enumerate(made):
        episode.frames = _Sized(length, number)
    return builders.write_lerobot(root, made, codec="libsvtav1", cameras=cameras)


def joined_dataset(root: Path, episodes: Sequence[Sequence[Path]], *, one_file: bool) -> Path:
    """Write a LeRobot dataset in which each episode has the packets of some videos, unchanged.

    With `one_file`, all episodes share one video, as in v3.0.
    """
    made = []
    for number, videos in enumerate(episodes):
        made.append(builders.episode(number, sum(map(_count_frames, videos))))
    builders.write_lerobot(root, made, "v3.0" if one_file else "v2.1")
    contents = [[video for videos in episodes for video in videos]] if one_file else episodes
    for file, videos in zip(sorted(root.glob("videos/**/*.mp4")), contents, strict=True):
        _join_packets(file, videos)
    return root


def _count_frames(video: Path) -> int:
    with av.open(str(video)) as container:
        return container.streams.video[0].frames


def _join_packets(file: Path, videos: Sequence[Path]) -> None:
    """Write the videos' packets one after another, at the frame rate that the builders use."""
    stream, shown = None, 0
    with av.open(str(file), "w") as joined:
        for video in videos:
            with av.open(str(video)) as container:
                original = container.streams.video[0]
                if stream is None:
                    stream = joined.add_stream_from_template(original, opaque=True)
                    stream.time_base = _TICK
                packets = [packet for packet in container.demux(original) if packet.size]
                ranks = np.argsort(np.argsort([packet.pts for packet in packets])).tolist()
                for index, (packet, rank) in enumerate(zip(packets, ranks, strict=True)):
                    packet.stream, packet.time_base, packet.duration = stream, _TICK, 1
                    # Decoding runs a few frames ahead, which allows for reordered frames.
                    packet.pts, packet.dts = shown + rank, shown + index - 4
                    joined.mux(packet)
            shown += len(packets)


class _Sized:
    """A sequence of frames of known length, which generates each frame only when it is needed."""

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed = count, seed

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[np.ndarray]:
        return camera_frames(self._count, self._seed)
