"""Measures how the costs grow from 2,000 to 20,000 episodes, with at most 256 open files.

The dataset is LeRobot v2.1, so each episode has its own video and its own table.
"""

import argparse
import multiprocessing
import resource
import shutil
import tempfile
from functools import partial
from pathlib import Path

import latentcache as lc
from benchmarks.compare import print_table, take_turns, timed
from benchmarks.encoding import near_free
from tests import builders

COUNTS, LENGTH, OPEN_FILES = (2_000, 20_000), 20, 256


def write(root: Path, count: int) -> Path:
    """Write a dataset of `count` distinct episodes, unless `root` already holds one."""
    if (root / "meta/info.json").exists():
        return root
    made = [builders.episode(0, LENGTH) for _ in range(count)]
    for number, episode in enumerate(made):
        episode.action[:] += number
        episode.frames = builders.stamped([number, *range(1, LENGTH)])
    return builders.write_lerobot(root, made)


def measure(dataset: Path, cache: Path) -> dict[str, float]:
    """Encode, run the same command again, and sample an epoch. Return the figures by heading."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    shutil.rmtree(cache, ignore_errors=True)
    encode = partial(lc.encode, dataset, cache, near_free, progress=False)
    lc.encode(dataset, cache.with_name("warm"), near_free, episodes=[0], replace=True)
    shutil.rmtree(cache.with_name("warm"))
    first = timed(encode)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    again, count = timed(encode), len(lc.open(cache).episodes)
    fields = {"z": lc.Window("near_free/top", [-1, 0]), "a": lc.Window("action", range(4))}
    epoch = timed(lambda: sum(1 for _ in lc.open(cache).samples(fields).batches(1024)))
    return {
        "ms an episode, to encode": 1000 * first / count,
        "% of that, to run again": 100 * again / first,
        "MB at the peak of encoding": peak,
        "microseconds an episode, to open and sample an epoch": 1e6 * epoch / count,
        "MB of tables and notes": sum(
            file.stat().st_size
            for pattern in ("tables/*", "notes/*")
            for file in cache.glob(pattern)
        )
        / 1e6,
    }


def in_new_process(*args: Path) -> dict[str, float]:
    """Call `measure` in a new process, which has its own peak memory and limit on open files."""
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(measure, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, help="a folder in which the datasets stay for next time"
    )
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        sizes = {
            f"{count:,} episodes": partial(
                in_new_process, write(root / str(count), count), root / "cache"
            )
            for count in COUNTS
        }
        results = take_turns(sizes, options.rounds)
    base = next(iter(results))
    for unit in results[base][0]:
        figures = {name: [each[unit] for each in rounds] for name, rounds in results.items()}
        print_table(figures, base, unit, ".3g", inverse=True)


if __name__ == "__main__":
    main()
