"""Telling the system which rows are wanted, for as long as they come from disk.

Left alone, it reads a row at a time and hundreds of kilobytes around each. Told, it reads just
their pages, all at once. Telling costs more than copying a row that is in memory.
"""

import ctypes
import mmap
import resource

import numpy as np

from latentcache.sampling.table import Table, ranges
from latentcache.store.tensorfile import Array

_USAGE = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
_MOST_PAGES = (128 << 10) // mmap.PAGESIZE
"""Linux cuts a request at the device's read-ahead size, which is seldom less than this."""
_BATCHES_AFTER_A_FAULT = 16
"""Some file systems do not count their reads, so a fault is all that tells of them."""

_madvise = ctypes.CDLL(None).madvise  # Unlike `mmap.madvise`, it lets other threads run.
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Pager:
    """Entered around each batch, to learn whether that batch needed the disk."""

    def __init__(self) -> None:
        self._batches_left = 1
        self._before = resource.getrusage(_USAGE)

    def __enter__(self) -> None:
        self._before = resource.getrusage(_USAGE)

    def __exit__(self, *_: object) -> None:
        now = resource.getrusage(_USAGE)
        if now.ru_majflt > self._before.ru_majflt:
            self._batches_left = _BATCHES_AFTER_A_FAULT
        elif self._batches_left and now.ru_inblock == self._before.ru_inblock:
            self._batches_left -= 1

    def announce(self, table: Table, shard: int, starts: Array, run: int) -> None:
        """Start reading `run` rows at each of `starts`."""
        if not self._batches_left:
            return
        addresses = table.array(shard).ctypes.data + np.sort(starts) * table.spec.nbytes
        first = addresses // mmap.PAGESIZE
        stop = (addresses + run * table.spec.nbytes - 1) // mmap.PAGESIZE + 1
        apart = first[1:] > stop[:-1]
        first, stop = first[np.r_[True, apart]], stop[np.r_[apart, True]]
        span, part = ranges(np.zeros_like(first), -((first - stop) // _MOST_PAGES))
        first = first[span] + part * _MOST_PAGES
        pages = np.minimum(stop[span] - first, _MOST_PAGES)
        for page, count in zip(first.tolist(), pages.tolist(), strict=True):
            _madvise(page * mmap.PAGESIZE, count * mmap.PAGESIZE, mmap.MADV_WILLNEED)
