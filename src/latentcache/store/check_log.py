"""Remembers which blocks of a shard have passed their checksums, for other processes and runs.

A *check log* belongs to one state of one file: its device, inode, size and timestamps. A copy has
another inode, and any write sets the time of the last change (`st_ctime`), which a program cannot
restore. So both start with an empty log.

The logs are in the user's own cache folder, so they also work for a cache that is read-only. They
only save time, and any error in reading or writing one is ignored.
"""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from latentcache._util.hashing import digest, stat_signature
from latentcache._util.paths import user_cache_folder
from latentcache._util.types import Array

MIN_BYTES = 1 << 20
"""A smaller shard has no log, since it is checked again in a fraction of a millisecond."""
_ENTRY_BYTES = 8


def file_state(stat: os.stat_result) -> tuple[int, ...]:
    """Return the facts about a file of which any copy or write changes at least one."""
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def forget(shard: Path) -> None:
    """Make this user's next run check a shard again. Call it for damage that left no timestamp."""
    with suppress(OSError):
        _log_path(_log_name(shard, shard.stat())).unlink()


class CheckLog:
    """The log of one shard, which is a sequence of 8-byte entries. Processes only append to it.

    An entry is derived from the log's name and from a block's checksum and position. So a log that
    is damaged, or was copied from another, cannot vouch for any block.
    """

    def __init__(self, shard: Path, stat: os.stat_result) -> None:
        # This waits until a further write would get another timestamp.
        stat_signature([shard])
        name = _log_name(shard, stat)
        self._path, self._salt = _log_path(name), np.uint64(int(name[:16], 16))
        self._bytes_read = 0

    def entries(self, checksums: Array, starts: Array) -> Array:
        """Return the entries for blocks with these checksums, uint8 `[blocks, 16]`, and rows."""
        entries: Array = checksums.view(np.uint64)[:, 0] + starts.astype(np.uint64) + self._salt
        return entries

    def read_new(self) -> Array:
        """Return the entries that any process has added since the last call."""
        content, position = b"", self._bytes_read
        with suppress(OSError), self._path.open("rb", buffering=0) as file:
            file.seek(position)
            content = file.read()
        entries = np.frombuffer(content, np.uint64, len(content) // _ENTRY_BYTES)
        self._bytes_read = position + entries.nbytes
        return entries

    def add(self, entries: Array) -> None:
        with suppress(OSError):
            if not self._bytes_read:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                # A full disk may have cut the last entry short.
                file.write(bytes(-file.tell() % _ENTRY_BYTES) + entries.tobytes())


def _log_name(shard: Path, stat: os.stat_result) -> str:
    return digest(shard.name, file_state(stat))


def _log_path(name: str) -> Path:
    if not (home := user_cache_folder()).is_absolute():  # A container's user may have no home.
        home = Path(os.devnull)
    return home / "checks" / name
