"""Maps files into memory, and tells the operating system which of their pages are needed.

Python's `mmap` keeps a file descriptor open for each map, so a cache of a thousand shards would
exhaust the usual limit. This module calls the C library instead, except on Windows, which has no
such limit and takes no advice.
"""

import ctypes
import mmap
import os
import weakref
from types import SimpleNamespace

import numpy as np

from latentcache._util.types import Array

_MAX_PAGES = (128 << 10) // mmap.PAGESIZE
"""The most pages in one request. Linux cuts it at the read-ahead size, which is seldom smaller."""
_IS_POSIX = hasattr(mmap, "MADV_WILLNEED")

if _IS_POSIX:
    _libc = ctypes.CDLL(None, use_errno=True)
    _RANGE = ctypes.c_void_p, ctypes.c_size_t
    _libc.mmap.argtypes = *_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.munmap.argtypes = _RANGE
    _libc.madvise.argtypes = *_RANGE, ctypes.c_int


def map_file(descriptor: int, size: int) -> Array:
    """Return an open file's bytes as a read-only array, which outlives the descriptor."""
    if not _IS_POSIX:
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    interface = {"data": (address, True), "shape": (size,), "typestr": "|u1"}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface))
    # Every view refers to `memory`. At exit, a daemon thread may still be reading one.
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memory


def request_pages(first: Array, stop: Array) -> None:
    """Start reading the memory from each address in `first` to the one in `stop` from disk.

    Both must be in ascending order. Left alone, the operating system would read one range at a
    time, with hundreds of kilobytes around each.
    """
    if not (_IS_POSIX and len(first)):
        return
    first, stop = first // mmap.PAGESIZE, (stop - 1) // mmap.PAGESIZE + 1
    apart = first[1:] > stop[:-1]  # Ranges that touch are merged.
    first, stop = first[np.r_[True, apart]], stop[np.r_[apart, True]]
    for low, high in zip(first.tolist(), stop.tolist(), strict=True):
        for page in range(low, high, _MAX_PAGES):
            size = min(high - page, _MAX_PAGES) * mmap.PAGESIZE
            _libc.madvise(page * mmap.PAGESIZE, size, mmap.MADV_WILLNEED)


def release_pages(memory: Array) -> None:
    """Stop counting a mapped file towards this process's memory. It stays in the page cache."""
    if _IS_POSIX:
        _libc.madvise(memory.ctypes.data, memory.nbytes, mmap.MADV_DONTNEED)
