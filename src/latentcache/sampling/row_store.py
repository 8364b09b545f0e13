"""Locate one key's rows in its memory-mapped shards, and scan through them."""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np

from latentcache._util.arrays import concat_ranges
from latentcache._util.types import Array
from latentcache.store import tensorfile
from latentcache.store.shards import variants_of
from latentcache.store.snapshot import StoredKey

_SCAN_BYTES = 2 << 20


class Extent(NamedTuple):
    """A range of bytes in a file."""

    path: Path
    offset: int
    nbytes: int


class Starts(Protocol):
    """Tells where blocks begin. An array with an element for each block is the simplest kind."""

    def take(self, blocks: Array, /) -> Array:
        """Return the unit at which each of these blocks begins."""


class _CheckedStarts:
    """Tells where a block begins only once it has passed its checksum.

    Nothing can copy a row out of the shards without its position, so no caller can omit the check.
    """

    def __init__(self, starts: Array, stored: StoredKey, lines: Array) -> None:
        self._starts, self._stored, self._lines = starts, stored, lines

    def take(self, blocks: Array, /) -> Array:
        self._stored.check(self._lines.take(blocks))
        return self._starts.take(blocks)


class ShardView(NamedTuple):
    """All of a key's mapped shards as one array, so that one call can copy rows from any of them.

    The array covers the memory from the lowest shard to the highest, whatever lies between them.
    The shards need not be a whole number of rows apart, so it is indexed in *units*: the largest
    number of bytes that divides both the size of a row and the distances between the shards.
    """

    units: Any
    """A uint8 array or tensor `[units, bytes]`. Units outside the shards must never be read."""
    starts: Starts
    """Ask it only for blocks that are about to be read, because it checks them on first use."""
    row_units: int
    """The number of units in a row."""


class RowStore:
    """The flattened rows of one key, and where each block of them lies.

    A block is an episode, given by its position in the episode table. In a text stream it is a
    text, given by its line in the stream's index. `shards`, `starts` and `counts` hold each block's
    shard, its first row in that shard, and its number of rows.

    With `augment`, a key that has variants is read from those instead. Each frame then has
    `variants` consecutive rows.
    """

    def __init__(self, rows: StoredKey, episodes: Array, *, augment: bool = False) -> None:
        self.stored, self.spec = rows, rows.spec
        self.width = math.prod(rows.spec.shape)
        self.blocks = episodes
        """The blocks that may be read."""
        self.shards, self.starts, self.counts = rows.shard, rows.start, rows.counts
        self._lines = rows.lines
        if rows.stream.kind == "texts":
            index = rows.index
            self.shards, self.starts, self.counts = index["shard"], index["start"], index["rows"]
            self.blocks = self._lines = np.arange(len(self.counts))
        self._tensor, self.variants = rows.tensor, 1
        if augment and rows.variants:
            self._tensor, self.variants = variants_of(rows.tensor), rows.variants
            self.starts, self.counts = self.starts * self.variants, self.counts * self.variants
        self.notice_edits()

    def notice_edits(self) -> None:
        """Have the blocks of any shard that has been written to checked again before their use."""
        self.stored.checks.notice_edits()

    @property
    def nbytes(self) -> int:
        """The size of all the rows that may be read."""
        return int(self.counts[self.blocks].sum()) * self.spec.nbytes

    @cached_property
    def shard_view(self) -> ShardView:
        """The shards as one array. The first use maps them into memory."""
        maps = {shard: self._map(shard) for shard in self._used_shards()}
        addresses = np.array([array.ctypes.data for array in maps.values()])
        low = int(addresses.min())
        high = max(array.ctypes.data + array.nbytes for array in maps.values())
        unit = math.gcd(self.spec.nbytes, *(addresses - low).tolist())
        shard_starts = np.zeros(self.shards.max() + 1, np.int64)
        shard_starts[list(maps)] = (addresses - low) // unit
        # torch has no read-only tensors, so this array claims to be writable. It is only ever read.
        # It refers to `maps` to keep the shards mapped for as long as it lives.
        interface = {"data": (low, False), "shape": ((high - low) // unit, unit), "typestr": "|u1"}
        units = np.asarray(SimpleNamespace(__array_interface__=interface, maps=maps))
        row_units = self.spec.nbytes // unit
        starts = shard_starts[self.shards] + self.starts * row_units
        return ShardView(units, _CheckedStarts(starts, self.stored, self._lines), row_units)

    def extents(self) -> Iterator[Extent]:
        """Yield the part of each shard's file that the blocks lie in."""
        for shard in self._used_shards():
            blocks = self.blocks[self.shards[self.blocks] == shard]
            first = int(self.starts[blocks].min()) * self.spec.nbytes
            stop = int((self.starts[blocks] + self.counts[blocks]).max()) * self.spec.nbytes
            file = self.stored.checks.unchecked_file(shard)
            yield Extent(file.path, file.offsets[self._tensor] + first, stop - first)

    def scan(self) -> Iterator[Array]:
        """Yield all the blocks' rows in order, as chunks `[rows, width]` of a few megabytes."""
        return self._scan(self.blocks, 0, self.counts[self.blocks])

    @cached_property
    def nonfinite_rows(self) -> tuple[Array, Array]:
        """The episode and the frame of each row that holds NaN or infinity."""
        # The stream's index counts such rows for each episode, so clean episodes are never read.
        expected = self.stored.nonfinite
        left = self.blocks[expected[self.blocks] > 0]
        episodes, frames = [], []
        # Recorders often leave NaN in the last action or the first reward. If an episode has only
        # one bad row, look at those two rows before reading all of it.
        for guess in (self.counts - 1, np.zeros_like(self.counts)):
            single = left[expected[left] == 1]
            found = single[self._find_nonfinite(single, guess[single], np.ones_like(single))]
            episodes.append(found)
            frames.append(guess[found])
            left = np.setdiff1d(left, found, assume_unique=True)
        counts = self.counts[left]
        bad_rows, ends = self._find_nonfinite(left, 0, counts), np.cumsum(counts)
        which = np.searchsorted(ends, bad_rows, side="right")
        return np.r_[*episodes, left[which]], np.r_[*frames, bad_rows - (ends - counts)[which]]

    def _used_shards(self) -> list[int]:
        return list(np.flatnonzero(np.bincount(self.shards[self.blocks])).tolist())

    def _map(self, shard: int) -> Array:
        """Return all the rows of a shard, checked or not, as `[rows, width]`."""
        return self.stored.checks.unchecked_file(shard).map(self._tensor).reshape(-1, self.width)

    def _find_nonfinite(self, blocks: Array, first: Array | int, counts: Array) -> Array:
        """Return the indices of the rows with NaN or infinity, among those that `_scan` yields."""
        found, done = [blocks[:0]], 0
        for chunk in self._scan(blocks, first, counts):
            found.append(done + tensorfile.nonfinite_rows(chunk))
            done += len(chunk)
        return np.concatenate(found)

    def _scan(self, blocks: Array, first: Array | int, counts: Array) -> Iterator[Array]:
        """Yield `counts` rows of each block, from its row `first` on, in chunks."""
        step = max(1, _SCAN_BYTES // max(self.spec.nbytes, 16))
        shards, starts = self.shards[blocks], self.starts[blocks] + first
        # Read short blocks together. A group ends when it fills a chunk, or when the shard changes.
        groups = np.cumsum(counts) // step + np.cumsum(np.diff(shards, prepend=0) != 0)
        for group in _equal_runs(groups):
            self.stored.check(self._lines[blocks[group]])
            array = self._map(shards[group][0])
            _, rows = concat_ranges(starts[group], counts[group])
            yield from (array.take(rows[at : at + step], 0) for at in range(0, len(rows), step))


def _equal_runs(values: Array) -> list[slice]:
    """Return a slice for each run of equal values."""
    cuts = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return list(map(slice, [0, *cuts], [*cuts, len(values)])) if len(values) else []
