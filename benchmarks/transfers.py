"""Times `push` and `pull` beside `rclone copy`, and measures their memory and the bytes they move.

The store is SeaweedFS on the loopback interface, with dummy keys. `make .venv-stores/.ready`
installs it and rclone. This needs 20 GB free in the temporary folder. Run it with
`PYTHONPATH=tests`.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import builders
import latentcache as lc
import stores
from benchmarks.compare import print_table, take_turns, timed
from benchmarks.datasets import random_rows
from benchmarks.memory import command_megabytes

EPISODE = 100, 5000
"""The shape of one episode's latents, which take 1 MB."""
_BUCKET = "caches"


def grow(cache: Path, episodes: int) -> Path:
    """Make a cache with this many episodes, or add to it until it has them."""
    latents = random_rows(EPISODE[0] * episodes, EPISODE[1])
    with tempfile.TemporaryDirectory() as folder:
        lengths = np.full(episodes, EPISODE[0])
        files = builders.write_flat_npy(Path(folder), latents, latents[:, :2], lengths)
        lc.import_latents(files, cache, format="flat-npy", progress=False)
    return cache


def megabytes(cache: Path) -> float:
    return sum(file.stat().st_size for file in cache.glob("shards/*/*")) / 1e6


@contextmanager
def server() -> Iterator[None]:
    """Run an empty store, and point boto3 and rclone at it."""
    with tempfile.TemporaryDirectory() as folder, stores.seaweedfs(Path(folder)) as url:
        os.environ.update(stores.s3_environment(url))
        rclone = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENDPOINT": url}
        rclone |= {name.removeprefix("AWS_"): key for name, key in stores.KEYS.items()}
        os.environ.update({f"RCLONE_CONFIG_STORE_{name}": value for name, value in rclone.items()})
        stores.make_bucket(url, _BUCKET)
        yield


def rclone(*words: object) -> None:
    command = [stores.PROGRAMS / "rclone", "--config", os.devnull, "--quiet", *map(str, words)]
    subprocess.run(command, check=True)


def speed(cache: Path, copy: Path, rounds: int) -> None:
    """Compare whole commands, so that each time includes starting the program."""
    numbers, size = itertools.count(), megabytes(cache)

    def upload(send: Callable, scheme: str) -> float:
        place = f"{_BUCKET}/{next(numbers)}"
        os.sync()
        seconds = timed(lambda: send(cache, scheme + place))
        rclone("purge", f"store:{place}")
        return size / seconds

    def copy_and_sync(*places: object) -> None:
        rclone("copy", *places)
        os.sync()

    def download(fetch: Callable, scheme: str) -> float:
        shutil.rmtree(copy, ignore_errors=True)
        os.sync()
        return size / timed(lambda: fetch(f"{scheme}{_BUCKET}/pushed", copy))

    rclone_copy = partial(rclone, "copy")
    with server():
        pushes = {
            "`latentcache push`": partial(upload, partial(command_megabytes, "push"), "s3://"),
            "`rclone copy`": partial(upload, rclone_copy, "store:"),
        }
        print_table(take_turns(pushes, rounds), "`latentcache push`", "MB/s")
    with server():
        lc.push(cache, f"s3://{_BUCKET}/pushed", progress=False)
        pulls = {
            "`latentcache pull`": partial(download, partial(command_megabytes, "pull"), "s3://"),
            "`rclone copy`": partial(download, rclone_copy, "store:"),
            "`rclone copy`, and `sync`": partial(download, copy_and_sync, "store:"),
        }
        print_table(take_turns(pulls, rounds), "`latentcache pull`", "MB/s")


def memory(scratch: Path) -> None:
    print("\n| Cache, MB | Peak MB of `push` | Peak MB of `pull` |\n|--:|--:|--:|")
    for episodes in (300, 3000):
        cache, url = grow(scratch / "sized", episodes), f"s3://{_BUCKET}/sized"
        with server():
            peaks = (
                command_megabytes("push", cache, url),
                command_megabytes("pull", url, scratch / "its copy"),
            )
        print(f"| {megabytes(cache):,.0f} | {peaks[0]:.0f} | {peaks[1]:.0f} |", flush=True)
        shutil.rmtree(cache)
        shutil.rmtree(scratch / "its copy")


def moved(cache: Path, scratch: Path) -> None:
    url, episodes = f"s3://{_BUCKET}/growing", len(lc.open(cache).episodes)
    push, pull = partial(lc.push, progress=False), partial(lc.pull, url, progress=False)
    with server():
        push(cache, url)
        pull(scratch / "whole")
        tenth = pull(scratch / "tenth", episodes=range(0, episodes, 10))
        results = {
            "A pull of every tenth episode": tenth,
            "A push after adding 1%": push(grow(cache, episodes * 101 // 100), url),
            "A pull after that": pull(scratch / "whole"),
        }
    print("\n| Transfer | Share of the cache's bytes |\n|---|--:|")
    for name, result in results.items():
        print(f"| {name} | {result.bytes / 1e6 / megabytes(cache):.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "bytes", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        cache = grow(scratch / "cache", 1000)
        parts = {
            "speed": partial(speed, cache, scratch / "copy", options.rounds),
            "bytes": partial(moved, cache, scratch),
            "memory": partial(memory, scratch),
        }
        for name, part in parts.items():
            if options.only in (None, name):
                part()


if __name__ == "__main__":
    main()
