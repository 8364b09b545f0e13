"""Measures the check for staleness in `samples`, and `status` on a large, unchanged label file.

Each measurement runs in a new process, as a training run or a command does. All episodes show the
same video, and all labelled samples the same image, but each has files of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import latentcache as lc
from benchmarks.compare import print_table, take_turns
from tests import builders

LIMIT = "Limit for an unchanged source: 0.5 s for 20,000 episodes."
ENCODERS = """
import torch

def frames(weights):
    return lambda pixels: pixels.mean((2, 3))

def samples(weights):
    return lambda images, labels: torch.stack([own.mean((0, 2, 3)) for own in images])
"""
CHECK = """
import sys, time, warnings
import latentcache as lc
cache, fields = lc.open(sys.argv[1]), {"action": lc.Window("action")}
with warnings.catch_warnings(record=True) as caught:
    started = time.perf_counter()
    cache.samples(fields)
    print(time.perf_counter() - started, "differs in episode" in str([w.message for w in caught]))
"""
STAT = """
import os, sys, time
started = time.perf_counter()
for folder, _, names in os.walk(sys.argv[1]):
    for name in names:
        os.stat(f"{folder}/{name}")
print(time.perf_counter() - started, False)
"""
STATUS = """
import re, sys, time
started = time.perf_counter()
import latentcache as lc
assert lc.status(sys.argv[1], progress=False).ok
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - started, int(peak) / 1000)
"""


def run(script: str, path: Path, source: Path | None = None) -> list[str]:
    """Run a script in a new process, which imports latentcache from `source` if that is given."""
    env = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    words = [sys.executable, "-c", script, path]
    return subprocess.run(
        words, env=env, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.split()


def encode(source: Path, factory: str) -> Path:
    """Bring the cache beside a source up to date, with an encoder that has 100 MB of weights."""
    root = source.parent
    if not (root / "weights.bin").exists():
        (root / "encoders.py").write_text(ENCODERS)
        (root / "weights.bin").write_bytes(os.urandom(100_000_000))
    args = {"weights": str(root / "weights.bin")}
    lc.encode(source, root / "cache", f"{root}/encoders.py:{factory}", args=args, threads=1)
    return root / "cache"


def write_episodes(root: Path, count: int) -> Path:
    """Write a LeRobot v2.1 dataset, with a video and a table for each episode."""
    if not (root / "meta/info.json").exists():
        made = [builders.episode(0, 4) for _ in range(count)]
        for number, episode in enumerate(made):
            episode.action[:] += number
        builders.write_video(first := builders.video_file(root, 0), made[0].frames)
        video = first.read_bytes()
        with mock.patch.object(builders, "write_video", lambda file, *_: file.write_bytes(video)):
            builders.write_lerobot(root, made)
    return root


def write_labels(file: Path, count: int) -> Path:
    if not file.exists():
        builders.write_labels(file, builders.samples(1))
        image = (file.parent / "images/0.png").read_bytes()
        for number in range(count):
            (file.parent / f"images/{number}.png").write_bytes(image)
        samples = (
            {"images": [f"images/{n}.png"], "metadata": {"goal": "lift the cube", "tta": n / 2}}
            for n in range(count)
        )
        file.write_text(json.dumps(list(samples)))
    return file


def measure_check(dataset: Path, cache: Path, count: int, rounds: int) -> None:
    """Time the first `samples` of a cache, as its source is left alone, edited and touched."""

    def check(script: str, path: Path, *, warns: bool) -> float:
        seconds, warned = run(script, path)
        assert warned == str(warns)
        return float(seconds)

    def report(case: str, *, warns: bool = False) -> None:
        contenders = {
            f"`samples`, {case}": partial(check, CHECK, cache, warns=warns),
            "`os.stat` of every file": partial(check, STAT, dataset, warns=False),
        }
        print_table(
            take_turns(contenders, rounds), "`os.stat` of every file", "s", ".3g", inverse=True
        )

    report(f"{count:,} unchanged episodes")
    print(f"\n{LIMIT}")
    video = builders.video_file(dataset, count - 1)
    original = video.read_bytes()
    builders.write_video(video, builders.episode(1, 4).frames)
    try:
        report("one replaced video", warns=True)
    finally:
        video.write_bytes(original)
    for file in dataset.rglob("*.*"):
        file.touch()
    report("every file touched")


def measure_status(cache: Path, count: int, rounds: int, against: Path | None) -> None:
    sources = {"this checkout": None} | ({str(against): against} if against else {})
    results = take_turns(
        {name: partial(run, STATUS, cache, s) for name, s in sources.items()}, rounds
    )
    for column, unit in enumerate([f"s for `status` of {count:,} labels", "MB at the peak"]):
        figures = {name: [float(each[column]) for each in runs] for name, runs in results.items()}
        print_table(figures, "this checkout", unit, ",.4g")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder in which the data stays for next time")
    parser.add_argument("--episodes", type=int, default=20_000, help="0 leaves this part out")
    parser.add_argument("--labels", type=int, default=300_000, help="0 leaves this part out")
    parser.add_argument("--against", type=Path, help="the src folder of another checkout")
    parser.add_argument("--rounds", type=int, default=3, help="0 only prepares the data")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, rounds = options.keep or Path(scratch), options.rounds
        if count := options.episodes:
            dataset = write_episodes(root / f"{count}-episodes/dataset", count)
            cache = encode(dataset, "frames")
            if rounds:
                measure_check(dataset, cache, count, rounds)
        if count := options.labels:
            cache = encode(write_labels(root / f"{count}-labels/labels.json", count), "samples")
            if rounds:
                measure_status(cache, count, rounds, options.against)


if __name__ == "__main__":
    main()
