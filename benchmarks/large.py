"""Measures sampling from large caches: wide rows, long episodes, and rows that are still on disk.

It needs Linux, and 20 GB free in the temporary folder, which must be on a disk and not in memory.
"""

import itertools
import multiprocessing
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import latentcache as lc
from benchmarks.compare import print_table, rate_of, take_turns, timed
from benchmarks.datasets import random_rows, reference_latents
from benchmarks.sampling import BATCH, FIELDS, ours
from tests import builders

WIDE_BATCH, WINDOW, TOKENS = 64, 4, (256, 384)
COLD_BATCHES = 5


def wide_rows(scratch: Path) -> None:
    """Compare sampling from three shards of patch tokens with copying as many contiguous bytes."""
    lengths = np.full(120, 100)
    latents = random_rows(lengths.sum(), *TOKENS)
    files = builders.write_flat_npy(scratch / "flat", latents, latents[:, 0, :2], lengths)
    lc.import_latents(files, scratch / "cache", format="flat-npy")
    samples = lc.open(scratch / "cache").samples({"z": lc.Window("latents", range(WINDOW))})
    pieces = np.load(files / "latents.npy")[: 40 * WIDE_BATCH * WINDOW].reshape(40, -1)
    room = np.empty_like(pieces[0])

    def sampled(**options: object) -> Iterator[int]:
        batches = samples.batches(WIDE_BATCH, epochs=10**6, **options)
        return (len(batch["z"]) for batch in batches)

    def copied(copy: Callable[[np.ndarray], object]) -> Iterator[int]:
        for piece in itertools.cycle(pieces):
            copy(piece)
            yield WIDE_BATCH

    streams = {
        "latentcache, reused buffers": sampled(dtype="float16", reuse=True),
        "fresh buffers": sampled(dtype="float16"),
        "fresh buffers of float32": sampled(),
        "limit: memcpy": copied(partial(np.copyto, room)),
        "limit: a copy on torch's threads": copied(
            lambda piece: torch.from_numpy(room).copy_(torch.from_numpy(piece))
        ),
    }
    results = take_turns({name: rate_of(each, 1) for name, each in streams.items()}, rounds=9)
    print_table(results, "latentcache, reused buffers", "samples/s")


def private_megabytes() -> float:
    """Return this process's resident memory, without the files that it has mapped."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def start(cache: Path) -> tuple[float, float]:
    """Return the milliseconds from opening to the first batch, and the MB that 100 batches add."""
    before, batches = private_megabytes(), []

    def first() -> None:
        train, _ = lc.open(cache).split()
        batches.append(train.samples(FIELDS).batches(BATCH))
        next(batches[0])

    seconds = timed(first)
    for _ in itertools.islice(batches[0], 100):
        pass
    return 1000 * seconds, private_megabytes() - before


def cold_cache(cache: Path, *, whole: bool) -> float:
    """Return the samples per second of latentcache's first few batches.

    A sample is a window of latents. With `whole`, it also has a goal and actions.
    """
    samples = lc.open(cache).samples(FIELDS if whole else {"context": FIELDS["context"]})
    batches = itertools.islice(samples.batches(BATCH), COLD_BATCHES)
    return COLD_BATCHES * BATCH / timed(lambda: list(batches))


def cold_map(files: Path, *, whole: bool) -> float:
    """Return the same rate as `cold_cache` for a plain memory map, with one `take` per field."""
    latents, actions = (np.load(files / f"{n}.npy", mmap_mode="r") for n in ("latents", "actions"))
    rng = np.random.default_rng()

    def work() -> None:
        for rows in rng.integers(10, len(latents) - 25, (COLD_BATCHES, BATCH, 1)):
            latents.take(rows + np.array([-10, -5, 0]), 0)
            if whole:
                latents.take(rows + 5 * rng.integers(1, 6, rows.shape), 0)
                actions.take(rows + np.arange(-10, 5), 0)

    return COLD_BATCHES * BATCH / timed(work)


def in_new_process(measure: Callable[[Path], object], folder: Path, *, cold: bool = False):
    """Call `measure(folder)` in a new process. `cold` first empties the folder's page cache."""
    for file in filter(Path.is_file, folder.rglob("*") if cold else ()):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(measure, [folder])


def long_episodes(scratch: Path) -> None:
    """Measure sampling from disk, then compare a cache with one of ten times longer episodes."""
    caches = {"base": scratch / "base", "ten times as long": scratch / "long"}
    for longer, cache in zip((1, 10), caches.values(), strict=True):
        files = reference_latents(scratch / "flat", longer)
        lc.import_latents(files, cache, format="flat-npy")
    ways = {"latentcache": (cold_cache, cache), "a plain memory map": (cold_map, files)}
    for whole, unit in ((False, "windows/s from disk"), (True, "samples/s from disk")):
        colds = {
            name: partial(in_new_process, partial(measure, whole=whole), folder, cold=True)
            for name, (measure, folder) in ways.items()
        }
        print_table(take_turns(colds, rounds=5), "latentcache", unit)

    shutil.rmtree(files)
    for cache in caches.values():
        for shard in cache.glob("shards/*/*"):
            with shard.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while opened.read(4 << 20):
                    pass
    starts = take_turns({n: partial(in_new_process, start, c) for n, c in caches.items()}, rounds=5)
    for at, unit in enumerate(("ms to the first batch", "MB of private memory")):
        figures = {name: [pair[at] for pair in pairs] for name, pairs in starts.items()}
        print_table(figures, "base", unit, inverse=True)
    rates = take_turns({name: rate_of(ours(cache)) for name, cache in caches.items()}, rounds=9)
    print_table(rates, "base", "samples/s", inverse=True)


def main() -> None:
    for measure in (wide_rows, long_episodes):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))


if __name__ == "__main__":
    main()
