"""Read rows from disk quickly, for as long as they are not in the page cache.

Left alone, the operating system reads one row at a time, with hundreds of kilobytes around each.
If it is told which rows a batch needs, it reads just their pages, all at once. Telling it costs
more than copying a row that is already in memory, so that is done only while batches still reach
the disk. If all the rows fit in memory, a thread also reads them from start to end, which gets them
there sooner.
"""

import logging
import mmap
import os
import threading
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.row_store import Extent, RowStore, ShardView
from latentcache.store.memory_map import request_pages

try:
    import resource
except ImportError:  # Windows lacks it, and takes no requests for pages either.
    resource = None  # type: ignore[assignment]

_log = logging.getLogger(__name__)

_BATCHES_AFTER_FAULT = 16
"""Requests go on for this long after a page fault, as some file systems report no other reads."""
_REQUESTS_PER_FAULT = 200
"""This many requests cost as much as a page fault, so a few stray faults do not start them."""
_BLOCKS_PER_PAGE = 8
_BATCHES_BEFORE_PRELOAD = 8
"""Preloading waits this long, so that a look at a batch or two does not read the whole cache."""
_PRELOAD_CHUNK_BYTES = 4 << 20
_MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Readahead:
    """Asks the operating system for a batch's rows, if recent batches needed the disk.

    Make each batch inside `with readahead:`, which is how it learns whether they did.
    """

    def __init__(self, stores: Collection[RowStore]) -> None:
        self._stores = stores
        self._batches_left = 1
        """Requests stop after this many more batches that do not need the disk."""
        self._disk_batches = 0
        """The number of batches that have needed the disk."""
        self._rows = 0
        """The number of rows that the current batch has copied."""

    @property
    def is_requesting(self) -> bool:
        """Whether recent batches needed the disk."""
        return self._batches_left > 0

    def __enter__(self) -> None:
        self._use, self._rows = _disk_use(), 0

    def __exit__(self, *_: object) -> None:
        faults, reads = (now - then for now, then in zip(_disk_use(), self._use, strict=True))
        tolerated = self._rows // _REQUESTS_PER_FAULT
        if faults > tolerated:
            self._batches_left = _BATCHES_AFTER_FAULT
        elif reads <= tolerated * _BLOCKS_PER_PAGE:
            self._batches_left = max(0, self._batches_left - 1)
        if not (faults or reads):
            return
        self._disk_batches += 1
        if self._disk_batches == _BATCHES_BEFORE_PRELOAD:
            extents = [extent for store in self._stores for extent in store.extents()]
            if sum(extent.nbytes for extent in extents) < _memory_bytes() / 2:
                _log.info("The sampled rows fit in memory, so a thread is reading them all")
                args = extents, weakref.ref(self)
                threading.Thread(None, _preload, "latentcache-preload", args, daemon=True).start()

    def request(self, view: ShardView, starts: Array, run: int) -> None:
        """Start reading `run` consecutive rows from each of the units `starts`."""
        self._rows += len(starts)
        if not self.is_requesting:
            return
        unit_bytes = view.units.shape[1]
        addresses = view.units.ctypes.data + np.sort(starts) * unit_bytes
        request_pages(addresses, addresses + run * view.row_units * unit_bytes)


def _disk_use() -> tuple[int, int]:
    """Return this thread's page faults that needed the disk, and the disk blocks it has read."""
    if not resource:
        return 0, 0
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_majflt, usage.ru_inblock


def _preload(extents: list[Extent], owner: "weakref.ref[Readahead]") -> None:
    """Read the extents into the page cache, and stop early if their `Samples` are dropped."""
    buffer = bytearray(_PRELOAD_CHUNK_BYTES)
    for path, offset, nbytes in extents:
        with suppress(OSError), path.open("rb", buffering=0) as file:
            file.seek(offset)
            for _ in range(0, nbytes, _PRELOAD_CHUNK_BYTES):
                if owner() is None:
                    return
                file.readinto(buffer)


def _memory_bytes() -> int:
    """Return the size of the machine's memory, or the container's limit if that is lower."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for path in _MEMORY_LIMIT_FILES:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
