"""What the index and the batches ask of a bound field."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.backend import Backend, SampleIndices
from latentcache.sampling.transform import Columns, FieldTransform

FAR = 1 << 60


class ValidRange(NamedTuple):
    back: int
    """The first frame that can serve the field."""
    last: Array
    """The last, in each episode."""


class Reader(ABC):
    suffixes: list[str]
    """Of the names that it adds to a batch, besides its own."""
    rows = 1
    """How many it takes for a sample."""

    @abstractmethod
    def plan(self, picks: SampleIndices, backend: Backend) -> Columns:
        """Prepare to serve these samples."""

    def reach(self) -> ValidRange | None:
        """None if every frame will do."""
        return None

    def spoiled(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield episodes, each with a first and last frame that could take NaN or infinity."""
        return iter(())


class OffsetReader(Reader):
    """Takes rows at offsets from the sample's frame, and may pad by repeating the edge."""

    def __init__(
        self, values: FieldTransform, peers: Iterable[FieldTransform], *, pad: bool
    ) -> None:
        """It stays within the rows that all of `peers` have."""
        self.values, self._pad = values, pad
        counts = (table.rows.counts for peer in peers for table in peer.tables)
        self._last: Array = reduce(np.minimum, counts) - 1
        self.suffixes = values.suffixes + ["_is_pad"] * pad

    def _reach(self, lowest: int, highest: int) -> ValidRange | None:
        return None if self._pad else ValidRange(-lowest, self._last - highest)

    def _spoiled(
        self, offsets: Iterable[int], *, pads: bool = True
    ) -> Iterator[tuple[Array, Array, Array]]:
        """`pads` says whether these offsets may overshoot an edge."""
        episodes, frames = self.values.gaps()
        last, pads = self._last[episodes], pads and self._pad
        episodes, frames, last = (each[frames <= last] for each in (episodes, frames, last))
        for offset in offsets if len(episodes) else ():
            yield (
                episodes,
                np.where(pads & (frames == 0), -FAR, frames - offset),
                np.where(pads & (frames == last), FAR, frames - offset),
            )

    def _clamp(self, picks: SampleIndices, offsets: Array) -> Array:
        if not self._pad:
            return offsets
        ahead = self._last.take(picks.blocks) - picks.frames
        clamped: Array = np.minimum(np.maximum(offsets, -picks.frames), ahead)
        return clamped


def in_batches(arrays: Mapping[str, Array], picks: SampleIndices, backend: Backend) -> Columns:
    """Serve some small arrays, which have a row for each of the picks."""
    columns: Columns = {}
    for name, array in arrays.items():
        values = backend.put(np.ascontiguousarray(array))
        values = backend.cast(values, backend.floats) if array.dtype.kind == "f" else values
        columns[name] = backend.split(values, picks.moment.batch_size)
    return columns


def plan_ragged(
    values: FieldTransform, at: SampleIndices, offsets: Array, counts: Array, backend: Backend
) -> Columns:
    """Take rows at those `offsets` that are from 0 to below a sample's count, and else zeros."""
    wanted = offsets.reshape(-1, 1)
    is_pad = ((wanted < 0) | (wanted >= counts)).T.reshape(-1, *offsets.shape)
    inside = np.maximum(np.minimum(wanted, counts - 1), 0)
    columns = values.plan(at, inside, offsets.shape, backend, is_pad)
    return columns | in_batches({f"{values.name}_is_pad": is_pad.copy()}, at, backend)
