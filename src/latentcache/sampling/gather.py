"""Copying many rows out of mapped shards at once."""

import numpy as np

from latentcache.store.snapshot import Rows
from latentcache.store.tensorfile import Array, numpy_dtype


def take(rows: Rows, shards: Array, places: Array) -> Array:
    """Gather `places`, `[B]` or `[B, T]`, where sample b lies in the shard `shards[b]`."""
    if len(rows.stream.shards) == 1:
        return rows.array(0).take(places, axis=0)
    gathered = np.empty((*places.shape, *rows.spec.shape), numpy_dtype(rows.spec.dtype))
    order = np.argsort(shards, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
        gathered[members] = rows.array(int(shards[members[0]])).take(places[members], axis=0)
    return gathered


def ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Lay ranges end to end. Returns each value's range, and the values."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - np.cumsum(counts) + counts)[owner]
