"""Getting rows from disk quickly, for as long as they are not in memory.

Left alone, the system reads a row at a time, and hundreds of kilobytes around each. Told which
rows are wanted, it reads just their pages, all at once. But telling costs more than copying a row
that is in memory, and rows that will all fit there come sooner in one sweep.
"""

import ctypes
import mmap
import os
import resource
import threading
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.row_store import Extent, RowStore, ShardView, ranges

_USAGE = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_MOST_PAGES = (128 << 10) // mmap.PAGESIZE
"""Linux cuts a request at the device's read-ahead size, which is seldom less than this."""
_BATCHES_AFTER_A_FAULT = 16
"""Some file systems do not count their reads, so a fault is all that tells of them."""
_BATCHES_BEFORE_A_SWEEP = 8
"""A look at a batch or two should not read the whole cache."""
_SWEEP_BYTES = 4 << 20
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_madvise = ctypes.CDLL(None).madvise  # Unlike `mmap.madvise`, it lets other threads run.
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Readahead:
    """Entered around each batch, to learn whether that batch needed the disk."""

    def __init__(self, tables: Collection[RowStore]) -> None:
        self._tables, self._batches_left, self._cold_batches = tables, 1, 0
        self._before = resource.getrusage(_USAGE)

    def __enter__(self) -> None:
        self._before = resource.getrusage(_USAGE)

    def __exit__(self, *_: object) -> None:
        now = resource.getrusage(_USAGE)
        if now.ru_majflt > self._before.ru_majflt:
            self._batches_left = _BATCHES_AFTER_A_FAULT
        elif now.ru_inblock == self._before.ru_inblock:
            self._batches_left = max(0, self._batches_left - 1)
            return
        self._cold_batches += 1
        if self._cold_batches == _BATCHES_BEFORE_A_SWEEP:
            extents = [extent for table in self._tables for extent in table.extents()]
            if sum(extent.nbytes for extent in extents) < _memory() / 2:
                work = extents, weakref.ref(self)
                threading.Thread(None, _sweep, "latentcache-sweep", work, daemon=True).start()

    def announce(self, span: ShardView, starts: Array, run: int) -> None:
        """Start reading `run` rows at each of the units `starts`."""
        if not self._batches_left:
            return
        unit = span.units.shape[1]
        addresses = span.units.ctypes.data + np.sort(starts) * unit
        first = addresses // mmap.PAGESIZE
        stop = (addresses + run * span.step * unit - 1) // mmap.PAGESIZE + 1
        apart = first[1:] > stop[:-1]
        first, stop = first[np.r_[True, apart]], stop[np.r_[apart, True]]
        whole, part = ranges(np.zeros_like(first), -((first - stop) // _MOST_PAGES))
        first = first[whole] + part * _MOST_PAGES
        pages = np.minimum(stop[whole] - first, _MOST_PAGES)
        for page, count in zip(first.tolist(), pages.tolist(), strict=True):
            _madvise(page * mmap.PAGESIZE, count * mmap.PAGESIZE, mmap.MADV_WILLNEED)


def _sweep(extents: list[Extent], pager: "weakref.ref[Readahead]") -> None:
    """Read the files through, unless their samples are dropped first."""
    scrap = bytearray(_SWEEP_BYTES)
    for path, offset, nbytes in extents:
        with suppress(OSError), path.open("rb", buffering=0) as file:
            file.seek(offset)
            for _ in range(0, nbytes, _SWEEP_BYTES):
                if pager() is None:
                    return
                file.readinto(scrap)


def _memory() -> int:
    """The machine's, or the container's."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for limit in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(limit).read_text()))
    return min(sizes)
