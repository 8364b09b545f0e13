"""One tensor of a stream, as the gather sees it."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.store.shards import variants_of
from latentcache.store.snapshot import StoredKey
from latentcache.store.tensorfile import nonfinite_rows

_SCAN_BYTES = 2 << 20


class Extent(NamedTuple):
    path: Path
    offset: int
    nbytes: int


class ShardView(NamedTuple):
    units: Any
    """uint8 `[count, bytes]`, as an array or a tensor. Only those within a row may be read."""
    starts: Array
    """The unit at which each block begins."""
    step: int
    """The units in a row."""


class RowStore:
    """Flat rows in one array for each shard, and where each block begins.

    A block is an episode, by its position in the episode table. In a text stream it is a text, by
    its line in the index. With `varied`, each frame has a row for each of its variants.
    """

    def __init__(self, rows: StoredKey, episodes: Array, *, varied: bool = False) -> None:
        self.rows, self.spec, self.width = rows, rows.spec, math.prod(rows.spec.shape)
        varied = varied and rows.variants > 0
        self._tensor = variants_of(rows.tensor) if varied else rows.tensor
        self.variants = rows.variants if varied else 1
        self.blocks = episodes
        """Those that may be read."""
        self.shard, self.start, self.counts = rows.shard, rows.start, rows.counts
        if rows.stream.kind == "texts":
            self.shard, self.start, self.counts = (
                rows.index[n] for n in ("shard", "start", "rows")
            )
            self.blocks = np.arange(len(self.counts))
        if varied:
            self.start, self.counts = self.start * self.variants, self.counts * self.variants

    @property
    def nbytes(self) -> int:
        return int(self.counts[self.blocks].sum()) * self.spec.nbytes

    def shards(self) -> list[int]:
        return list(np.flatnonzero(np.bincount(self.shard[self.blocks])).tolist())

    def array(self, shard: int) -> Array:
        """`[rows, width]`, mapped."""
        return self.rows.array(shard, self._tensor).reshape(-1, self.width)

    @cached_property
    def span(self) -> ShardView:
        arrays = {shard: self.array(shard) for shard in self.shards()}
        return span_of(arrays, self.shard, self.start, self.spec.nbytes)

    def extents(self) -> Iterator[Extent]:
        """The part of each shard that the blocks lie in."""
        shards, nbytes = self.shard[self.blocks], self.spec.nbytes
        for shard in self.shards():
            file, own = self.rows.file(shard), self.blocks[shards == shard]
            first, stop = (
                int(self.start[own].min()),
                int((self.start[own] + self.counts[own]).max()),
            )
            yield Extent(
                file.path, file.offsets[self._tensor] + first * nbytes, (stop - first) * nbytes
            )

    def scan(self) -> Iterator[Array]:
        """All rows of the blocks, in their order, a few megabytes at a time."""
        return self._scan(self.blocks, 0, self.counts[self.blocks])

    @cached_property
    def gaps(self) -> tuple[Array, Array]:
        """The episodes and frames of the rows that hold NaN or infinity."""
        nonfinite = self.rows.nonfinite
        left, episodes, frames = self.blocks[nonfinite[self.blocks] > 0], [], []
        # Recorders leave NaN in the last action or the first reward, so few episodes are read.
        for usual in (self.counts - 1, np.zeros_like(self.counts)):
            single = left[nonfinite[left] == 1]
            episodes.append(single[self._find_gaps(single, usual[single], np.ones_like(single))])
            frames.append(usual[episodes[-1]])
            left = np.setdiff1d(left, episodes[-1], assume_unique=True)
        counts = self.counts[left]
        places, ends = self._find_gaps(left, 0, counts), np.cumsum(counts)
        owner = np.searchsorted(ends, places, side="right")
        return np.r_[*episodes, left[owner]], np.r_[*frames, places - (ends - counts)[owner]]

    def _find_gaps(self, blocks: Array, first: Array | int, counts: Array) -> Array:
        found, done = [blocks[:0]], 0
        for piece in self._scan(blocks, first, counts):
            found.append(done + nonfinite_rows(piece))
            done += len(piece)
        return np.concatenate(found)

    def _scan(self, blocks: Array, first: Array | int, counts: Array) -> Iterator[Array]:
        step = max(1, _SCAN_BYTES // max(self.spec.nbytes, 16))
        shards, starts = self.shard[blocks], self.start[blocks] + first
        groups = np.cumsum(counts) // step + np.cumsum(np.diff(shards, prepend=0) != 0)
        for group in _stretches(groups):
            array, (_, places) = self.array(shards[group][0]), ranges(starts[group], counts[group])
            yield from (array.take(places[at : at + step], 0) for at in range(0, len(places), step))


def _stretches(values: Array) -> list[slice]:
    """Cut an array wherever its value changes."""
    cuts = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return list(map(slice, [0, *cuts], [*cuts, len(values)])) if len(values) else []


def ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Lay ranges end to end. Returns each value's range, and the values."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - np.cumsum(counts) + counts)[owner]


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
