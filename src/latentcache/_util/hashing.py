"""Digests of values and files, and a memory of them so that unchanged files are read once.

All digests are XXH3-128. They guard against accidents, not against an adversary.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import xxhash

if TYPE_CHECKING:
    from numpy.typing import NDArray

CACHE_MARKER = "latentcache.json"
Hasher = xxhash.xxh3_128
T = TypeVar("T")


def digest(*values: object) -> str:
    """Digest JSON-like values. The order of a dict's keys does not count."""
    return Hasher(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


ABSENT = digest([()])
"""The stamp of one file that does not exist."""


def raw(array: "NDArray[Any]") -> memoryview:
    """An array's bytes in C order, without a copy where it is contiguous."""
    return array.ravel().view("u1").data


def file_digest(path: Path) -> str:
    hasher = Hasher()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def files_under(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, else the files below it, less hidden ones and caches."""
    if not path.is_dir():
        yield path
    seen = set()
    for folder, folders, files in os.walk(path, followlinks=True):
        real = os.path.realpath(folder)
        if CACHE_MARKER in files or real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(n for n in folders if not n.startswith(".") and n != "__pycache__")
        yield from (Path(folder, name) for name in sorted(files))


def stat_signature(files: Iterable[Path]) -> str:
    """Summarise files by size, inode and both timestamps: any later write changes the result."""
    states: list[tuple[int, ...]] = []
    newest = 0
    for file in files:
        try:
            info = file.stat()
        except OSError:
            states.append(())
            continue
        states.append((info.st_size, info.st_ino, info.st_mtime_ns, info.st_ctime_ns))
        newest = max(newest, info.st_ctime_ns)
    # A second write within one tick of the file system's clock would leave the timestamps as
    # they are. Callers read after stamping, so letting that tick pass closes the gap.
    tick = 0.02 if newest % 10**9 else 2.0
    age = (time.time_ns() - newest) / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)
    return digest(states)


class DigestCache:
    """JSON-like results, remembered for as long as the files behind them keep their stamp."""

    def __init__(self, known: dict[str, Any] | None = None) -> None:
        self.known = known or {}
        self.used: dict[str, Any] = {}

    def recall(self, files_stamp: str, what: object, compute: Callable[[], T]) -> T:
        key = digest(files_stamp, what)
        if key not in self.used:
            self.used[key] = self.known[key] if key in self.known else compute()
        return cast(T, self.used[key])

    def file(self, path: Path) -> str:
        return self.recall(stat_signature([path]), "file", lambda: file_digest(path))
