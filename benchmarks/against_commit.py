"""Compares the speed of sampling and encoding in this checkout with that of another commit.

Each version runs in a process of its own, on the same data, and the two take turns.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import latentcache as lc
from benchmarks import encoding, sampling
from benchmarks.compare import print_table, rate_of, take_turns
from benchmarks.datasets import av1_dataset, reference_latents

ROOT = Path(__file__).parents[1]
WORKLOADS = [
    "samples/s, `batches`",
    "samples/s, `DataLoader`",
    "frames/s, near-free encoder",
    "frames/s, DINOv2-small",
]


def answer(data: Path, own: Path) -> None:
    """Read the number of a workload from each line of stdin, and print the rate measured for it."""
    lc.import_latents(data / "flat", own / "cache", format="flat-npy", progress=False)
    measures = [
        rate_of(sampling.ours(own / "cache")),
        rate_of(sampling.through_loader(own / "cache")),
        partial(encoding.encode_rate, data / "long", own / "encoded", encoding.near_free),
        partial(encoding.encode_rate, data / "short", own / "encoded", encoding.MODEL),
    ]
    print("ready", flush=True)
    for line in sys.stdin:
        print(measures[int(line)](), flush=True)


def start(source: Path, data: Path, own: Path) -> subprocess.Popen:
    """Start a process that imports latentcache from the folder `source`, and wait for it."""
    process = subprocess.Popen(
        [sys.executable, "-m", __spec__.name, "--answer", data, own],
        env=os.environ | {"PYTHONPATH": str(source)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    process.stdout.readline()
    return process


def ask(process: subprocess.Popen, workload: int) -> float:
    print(workload, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--answer", nargs=2, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.answer:
        return answer(*options.answer)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        data = Path(folder)
        archive = subprocess.check_output(["git", "archive", options.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", data], input=archive, check=True)
        reference_latents(data / "flat")
        av1_dataset(data / "long", episodes=6, length=300)
        av1_dataset(data / "short", episodes=2, length=32)
        sources = {"this checkout": ROOT / "src", options.commit: data / "src"}
        processes = {
            name: stack.enter_context(start(source, data, data / f"version-{number}"))
            for number, (name, source) in enumerate(sources.items())
        }
        for workload, unit in enumerate(WORKLOADS):
            contenders = {name: partial(ask, each, workload) for name, each in processes.items()}
            print_table(take_turns(contenders, options.rounds), "this checkout", unit, ",.1f")
    return None


if __name__ == "__main__":
    main()
