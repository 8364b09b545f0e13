"""Peak resident memory of `latentcache encode`, as the dataset or an episode grows tenfold.

The frames are 640x480 AV1. The stand-in encoder gives a row as large as DINOv2's patch tokens,
so that latents held in memory would show as clearly as frames.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.compare import print_table, take_turns
from benchmarks.datasets import av1_dataset

SHAPES = {"base": (4, 150), "ten times the episodes": (40, 150), "ten times as long": (4, 1500)}

# The child reads its own high-water mark, since `ru_maxrss` starts from its parent's.
CHILD = """
import re, sys
from latentcache.cli import run
assert run(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
ENCODER = "def wide(): return lambda x: x.flatten(1)[:, : 256 * 384].reshape(-1, 256, 384)"


def peak_megabytes(dataset: Path, cache: Path) -> float:
    shutil.rmtree(cache, ignore_errors=True)
    encoder = dataset.parent / "encoder.py"
    words = ["encode", dataset, cache, "--encoder", f"{encoder}:wide", "--size", "224"]
    output = subprocess.run([sys.executable, "-c", CHILD, *words], check=True, capture_output=True)
    return int(output.stdout.split()[-1]) * 1024 / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "encoder.py").write_text(ENCODER)
        datasets = {name: av1_dataset(scratch / name, *shape) for name, shape in SHAPES.items()}
        results = take_turns(
            {
                name: lambda d=d: peak_megabytes(d, scratch / "cache")
                for name, d in datasets.items()
            },
            rounds=3,
        )
        print_table(results, "base", "peak MB", inverse=True)


if __name__ == "__main__":
    main()
