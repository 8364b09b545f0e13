"""Several mapped shards as one array, so that one call gathers from them all."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.types import Array


class ShardView(NamedTuple):
    units: Any
    """uint8 `[count, bytes]`, as an array or a tensor. Only those within a row may be read."""
    starts: Array
    """The unit at which each block begins."""
    step: int
    """The units in a row."""


def span_of(arrays: Mapping[int, Array], shards: Array, starts: Array, row_bytes: int) -> ShardView:
    """The memory from the lowest map to the highest, whatever lies between them.

    `arrays` has the maps by shard, and `shards` and `starts` have an element for each block.
    """
    addresses = np.array([array.ctypes.data for array in arrays.values()])
    low = int(addresses.min())
    high = max(array.ctypes.data + array.nbytes for array in arrays.values())
    unit = math.gcd(row_bytes, *(addresses - low).tolist())
    firsts = np.zeros(max(*arrays, shards.max()) + 1, np.int64)
    firsts[list(arrays)] = (addresses - low) // unit
    # torch has no read-only tensors, so this claims to be writable. It is only ever read.
    interface = {"data": (low, False), "shape": ((high - low) // unit, unit), "typestr": "|u1"}
    units = np.asarray(SimpleNamespace(__array_interface__=interface, maps=arrays))
    step = row_bytes // unit
    return ShardView(units, firsts[shards] + starts * step, step)
