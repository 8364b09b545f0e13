"""Measures the time and the disk space that it takes to add one episode at a time to a cache.

It needs 2 GB free in the temporary folder.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch.nn.functional as F

import latentcache as lc
from benchmarks.compare import print_table, rate_of, take_turns, timed
from benchmarks.datasets import random_rows
from tests import builders

APPENDS, FRAMES = 100, 20
TIMED = 10, 96, 97, APPENDS
"""The appends whose times are compared. The 97th merges 32 small shards of each stream."""


def encoder(pixels):
    """Give 6 kB for a frame at almost no cost, so that the cache's own work is what counts."""
    return F.adaptive_avg_pool2d(pixels, 32)


def disk_bytes(cache: Path) -> int:
    """Return the space that the cache's files take, in whole blocks of the disk."""
    return sum(512 * file.stat().st_blocks for file in cache.rglob("*"))


def many_appends(scratch: Path) -> None:
    made = [builders.episode(number, FRAMES) for number in range(APPENDS)]
    source, cache = builders.write_lerobot(scratch / "source", made), scratch / "cache"
    listing = source / "meta/episodes.jsonl"
    lines = listing.read_text().splitlines(keepends=True)

    def append(cache: Path, episodes: int) -> float:
        """Let the dataset grow to this many episodes, and return the milliseconds to encode it."""
        listing.write_text("".join(lines[:episodes]))
        return 1000 * timed(lambda: lc.encode(source, cache, encoder, name="z", progress=False))

    def append_again(episodes: int) -> float:
        shutil.rmtree(scratch / "again", ignore_errors=True)
        shutil.copytree(scratch / f"before-{episodes}", scratch / "again")
        return append(scratch / "again", episodes)

    for episodes in range(1, APPENDS + 1):
        if episodes in TIMED:
            shutil.copytree(cache, scratch / f"before-{episodes}")
        append(cache, episodes)
    opened = lc.open(cache)
    rows = sum(opened.read(key, e).nbytes for key in opened.keys() for e in opened.episodes)  # noqa: SIM118
    taken = disk_bytes(cache)
    print(
        f"\n{rows / 1e6:.1f} MB of rows take {taken / 1e6:.1f} MB, {taken / rows:.2f} times that."
    )
    appends = {f"append {n}": partial(append_again, n) for n in TIMED}
    print_table(take_turns(appends, rounds=7), "append 10", "ms", inverse=True)

    append(scratch / "at once", APPENDS)
    rates = {}
    for name in ("at once", "cache"):
        samples = lc.open(scratch / name).samples({"z": lc.Window("z/top")})
        batches = samples.batches(256, epochs=10**5)
        rates[name] = rate_of((len(batch["z"]) for batch in batches), 0.3)
    print_table(take_turns(rates, rounds=7), "cache", "samples/s")


def nearly_full_shard(scratch: Path) -> None:
    """Add an episode of 1 MB to a shard of 865 MB."""
    sizes = []
    for episodes in (865, 866):
        latents, lengths = random_rows(100 * episodes, 5000), np.full(episodes, 100)
        files = builders.write_flat_npy(scratch / "flat", latents, latents[:, :2], lengths)
        lc.import_latents(files, scratch / "cache", format="flat-npy", progress=False)
        sizes.append(disk_bytes(scratch / "cache"))
    print(f"\nAn append of 1 MB adds {np.diff(sizes)[0] / 1e6:.2f} MB to {sizes[0] / 1e6:.0f} MB.")


def main() -> None:
    for measure in (many_appends, nearly_full_shard):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))


if __name__ == "__main__":
    main()
