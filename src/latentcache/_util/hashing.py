"""Digests of values and files, and a cache of digests so that unchanged files are read once.

All digests are XXH3-128. They detect accidents, but not forgery.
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
"""The name of the file that marks a folder as a cache."""
Hasher = xxhash.xxh3_128
T = TypeVar("T")

FileState = tuple[int, int, int, int]
"""A file's size, inode number, modification time and status change time, each fit for an int64."""
ABSENT: FileState = (-1, -1, -1, -1)
"""The state of a file that does not exist."""
_INT64 = (1 << 63) - 1


def digest(*values: object) -> str:
    """Return the digest of JSON-like values. The order of a dict's keys does not matter."""
    return Hasher(json.dumps(values, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def array_bytes(array: "NDArray[Any]") -> memoryview:
    """Return an array's bytes in C order, without a copy if the array is contiguous."""
    return array.ravel().view("u1").data


def file_digest(path: Path) -> str:
    """Return the digest of a file's content, which is read one MiB at a time."""
    hasher = Hasher()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def files_under(path: Path) -> Iterator[Path]:
    """Yield `path` if it is not a folder, and otherwise all files below it, in a fixed order.

    Hidden folders, `__pycache__` and caches are skipped. Symbolic links are followed, and each
    folder is visited only once.
    """
    return map(Path, file_names_under(path))


def file_names_under(path: Path) -> Iterator[str]:
    """Yield the paths of `files_under` as text, which takes a fraction of the time."""
    if not path.is_dir():
        yield str(path)
    seen = set()
    for folder, folders, files in os.walk(path, followlinks=True):
        real = os.path.realpath(folder)
        if CACHE_MARKER in files or real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(n for n in folders if not n.startswith(".") and n != "__pycache__")
        prefix = folder.rstrip(os.sep) + os.sep
        yield from (prefix + name for name in sorted(files))


def stat_signature(files: Iterable[Path]) -> str:
    """Return a digest of the files' sizes and timestamps. Any later write changes it."""
    return signature_of(file_states(files))


def signature_of(states: Iterable[FileState]) -> str:
    """Return the `stat_signature` of files in these states.

    Machines compare their signatures, so it leaves out the inode numbers, which on file systems
    such as gcsfuse differ from one mount to the next.
    """
    return digest([(size, modified, changed) for size, _, modified, changed in states])


def file_states(files: Iterable[Path | str]) -> list[FileState]:
    """Return each file's state. Any later write to a file changes its state."""
    states = []
    newest = 0
    for file in files:
        try:
            info = os.stat(file)  # noqa: PTH116  Making a `Path` would take longer than this call.
        except OSError:
            states.append(ABSENT)
            continue
        changed = info.st_ctime_ns & _INT64
        states.append((info.st_size, info.st_ino & _INT64, info.st_mtime_ns & _INT64, changed))
        if changed > newest:
            newest = changed
    # A second write within one tick of the file system's clock would leave the timestamps as
    # they are. Callers read the files after this returns, so it is enough to wait for that tick to
    # pass. A timestamp of whole seconds suggests a file system with a coarse clock.
    tick = 0.02 if newest % 10**9 else 2.0
    age = (time.time_ns() - newest) / 1e9
    if 0 <= age < tick:
        time.sleep(tick - age)
    return states


class DigestCache:
    """Remembers JSON-like results that were computed from files, until those files change.

    `known` holds the results of earlier runs. `used` collects the results that this run has asked
    for, which are the ones to save for the next run.
    """

    def __init__(self, known: dict[str, Any] | None = None) -> None:
        self.known = known or {}
        self.used: dict[str, Any] = {}

    def get_or_compute(self, states: list[FileState], what: object, compute: Callable[[], T]) -> T:
        """Return the remembered result, or call `compute` and remember what it returns.

        `states` are those of the files that `compute` reads. `what` is a JSON-like value that
        distinguishes the different results that come from the same files.
        """
        # Only the inode tells apart two files of one size that were written at the same moment.
        key = digest("".join(digest([state]) for state in states), what)
        if key not in self.used:
            self.used[key] = self.known[key] if key in self.known else compute()
        return cast(T, self.used[key])

    def file(self, path: Path) -> str:
        """Return the digest of a file's content, reading the file only if it has changed."""
        return self.get_or_compute(file_states([path]), "file", lambda: file_digest(path))
