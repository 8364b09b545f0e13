"""Measures what it costs to check each block's checksum before its first use.

It needs Linux, and 20 GB free in the temporary folder, which must be on a disk and not in memory.
"""

import itertools
import os
import shutil
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import latentcache as lc
from benchmarks.compare import Measure, print_table, take_turns, timed
from benchmarks.datasets import reference_latents
from benchmarks.large import in_new_process
from benchmarks.sampling import BATCH, FIELDS

UNCHECKED = "verify=False"


def forget_checks() -> None:
    """Make this process and later ones see every cache as a new copy."""
    shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "latentcache"), ignore_errors=True)


def warm_rate(cache: Path) -> None:
    """Compare the rates once all rows are in memory, and have been checked."""

    def measure(*, verify: bool) -> Measure:
        batches = lc.open(cache, verify=verify).samples(FIELDS).batches(BATCH, epochs=10**6)
        # Many short turns show a small difference best. Each spans one group of planned batches.
        return lambda: 32 * BATCH / timed(lambda: deque(itertools.islice(batches, 32), 0))

    results = take_turns({"checked": measure(verify=True), UNCHECKED: measure(verify=False)}, 200)
    print_table(results, "checked", "samples/s")


def first_epoch(cache: Path, *, verify: bool) -> float:
    """Return the seconds from opening a new copy to the end of its first epoch."""

    def epoch() -> None:
        for _ in lc.open(cache, verify=verify).samples(FIELDS).batches(BATCH):
            pass

    forget_checks()
    return timed(epoch)


def cold_epoch(cache: Path) -> None:
    ways = {
        name: partial(in_new_process, partial(first_epoch, verify=verify), cache, cold=True)
        for name, verify in (("checked", True), (UNCHECKED, False))
    }
    print_table(take_turns(ways, rounds=5), "checked", "s for an epoch from disk", ".2f")


def first_batch(cache: Path, *, verify: bool = True, is_new: bool = False) -> float:
    """Return the milliseconds from opening to the first batch."""
    if is_new:
        forget_checks()
    samples = lambda: lc.open(cache, verify=verify).split()[0].samples(FIELDS)  # noqa: E731
    return 1000 * timed(lambda: next(samples().batches(BATCH)))


def start(cache: Path, *, cold: bool) -> None:
    measures = {
        "a new copy": partial(first_batch, is_new=True),
        "a later run": first_batch,
        UNCHECKED: partial(first_batch, verify=False),
    }
    ways = {name: partial(in_new_process, m, cache, cold=cold) for name, m in measures.items()}
    unit = f"ms to the first batch of 9 GB, from {'disk' if cold else 'memory'}"
    print_table(take_turns(ways, rounds=3), "a new copy", unit)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        flat, base, long = (Path(folder, name) for name in ("flat", "base", "long"))
        lc.import_latents(reference_latents(flat), base, format="flat-npy")
        warm_rate(base)
        cold_epoch(base)
        lc.import_latents(reference_latents(flat, 10), long, format="flat-npy")
        shutil.rmtree(flat)
        start(long, cold=False)
        start(long, cold=True)


if __name__ == "__main__":
    main()
