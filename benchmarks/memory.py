"""Measures the peak memory of `encode` as the dataset, an episode or a clip grows tenfold.

The frames are 640x480 AV1. The stand-in frame encoder returns rows as large as DINOv2's patch
tokens, so that latents kept in memory would show as clearly as frames would. The Wan model is
narrow and has random weights.
"""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.compare import print_table, take_turns
from benchmarks.datasets import av1_dataset
from tests import models

CLIPS = {"base": (1, 121), "a clip ten times as long": (1, 1210)}
SHAPES = {"base": (4, 150), "ten times the episodes": (40, 150), "ten times as long": (4, 1500)}

# The child reads its peak memory from /proc, because `ru_maxrss` starts at the parent's peak.
CHILD = """
import re, sys
from latentcache.cli import run
assert run(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
ENCODER = "def wide(): return lambda x: x.flatten(1)[:, : 256 * 384].reshape(-1, 256, 384)"


def command_megabytes(*words: str | Path) -> float:
    """Run a latentcache command in a new process, and return its peak resident memory."""
    output = subprocess.run([sys.executable, "-c", CHILD, *words], check=True, capture_output=True)
    return int(output.stdout.split()[-1]) * 1024 / 1e6


def peak_megabytes(dataset: Path, cache: Path, encoder: str, size: str) -> float:
    """Return the peak resident memory of encoding a dataset into an empty cache."""
    shutil.rmtree(cache, ignore_errors=True)
    return command_megabytes("encode", dataset, cache, "--encoder", encoder, "--size", size)


def measure(scratch: Path, shapes: dict[str, tuple[int, int]], *options: str) -> None:
    """Print the peak memory for each shape, which is a number of episodes and their length."""
    datasets = {name: av1_dataset(scratch / name, *shape) for name, shape in shapes.items()}
    peaks = {
        name: partial(peak_megabytes, dataset, scratch / "cache", *options)
        for name, dataset in datasets.items()
    }
    print_table(take_turns(peaks, rounds=3), "base", "peak MB", inverse=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "encoder.py").write_text(ENCODER)
        measure(scratch / "frames", SHAPES, f"{scratch / 'encoder.py'}:wide", "224")
        measure(scratch / "clips", CLIPS, str(models.write_wan(scratch / "wan")), "256")


if __name__ == "__main__":
    main()
