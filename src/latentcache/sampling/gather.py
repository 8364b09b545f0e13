"""Copying many rows out of mapped shards at once."""

from typing import Protocol

import numpy as np

from latentcache.store.snapshot import Rows
from latentcache.store.tensorfile import Array, numpy_dtype


class Kernel(Protocol):
    def __call__(self, array: Array, starts: Array, run: int, /) -> Array:
        """Copy `run` neighbouring rows from each of the flat `starts`, into a new array."""


def take(rows: Rows, shards: Array, places: Array, kernel: Kernel, run: int = 1) -> Array:
    """Gather `run` rows at each of `places`, `[B, ...]`, as `[B, all its rows, *row]`.

    Sample b lies in the shard `shards[b]`.
    """

    def copy(shard: int, starts: Array) -> Array:
        copied = kernel(rows.array(shard), starts.ravel(), run)
        return copied.reshape(len(starts), -1, *rows.spec.shape)

    if len(rows.stream.shards) == 1:
        return copy(0, places)
    order = np.argsort(shards, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(shards[order])) + 1)
    shape = (len(places), places[0].size * run, *rows.spec.shape)
    gathered = np.empty(shape, numpy_dtype(rows.spec.dtype))
    for members in groups:
        gathered[members] = copy(int(shards[members[0]]), places[members])
    return gathered


def copy_rows(array: Array, starts: Array, run: int) -> Array:
    """The kernel that needs no torch."""
    return array.take(np.add.outer(starts, np.arange(run)), axis=0)


def ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Lay ranges end to end. Returns each value's range, and the values."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - np.cumsum(counts) + counts)[owner]
