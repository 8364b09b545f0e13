"""The interface of a reader, and the parts that several readers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.backend import Backend, BatchEntries, SampleIndices
from latentcache.sampling.transform import FieldTransform

UNBOUNDED = 1 << 60
"""A frame number beyond the end of any episode, for a range that is open at one end."""

FrameRanges = tuple[Array, Array, Array]
"""The episode, the first frame and the last frame of each of several ranges."""


class ValidRange(NamedTuple):
    """The frames that are far enough from their episode's edges to serve a field."""

    first: int
    """The first such frame, which is the same in every episode. It may be negative."""
    last: Array
    """The last such frame of each episode."""


class Reader(ABC):
    """Chooses what one field reads for each sample."""

    suffixes: list[str]
    """The reader adds `<field><suffix>` to a batch for each of these, such as `_is_pad`."""
    rows_per_sample = 1
    """The number of rows that it reads for one sample."""

    @abstractmethod
    def plan(self, indices: SampleIndices, backend: Backend) -> BatchEntries:
        """Return the field's entries for these samples, which may fill several batches."""

    def valid_range(self) -> ValidRange | None:
        """Return the frames that can serve the field, or None if all of them can."""
        return None

    def nan_ranges(self) -> Iterator[FrameRanges]:
        """Yield the ranges of frames to drop, because their samples could read NaN or infinity."""
        return iter(())


class OffsetReader(Reader):
    """Reads rows at offsets from the sample's frame. With `pad`, it repeats an episode's edges."""

    def __init__(self, transform: FieldTransform, peers: list[FieldTransform], pad: bool) -> None:
        """The reader stays within the rows that all of `peers` have. They include `transform`."""
        self.transform, self._pad = transform, pad
        counts = (store.stored.counts for peer in peers for store in peer.stores)
        self._last: Array = reduce(np.minimum, counts) - 1
        """The last row of each episode that can be read."""
        self.suffixes = [*transform.suffixes, "_is_pad"] if pad else [*transform.suffixes]

    def _range_for(self, lowest: int, highest: int) -> ValidRange | None:
        """Return the frames from which the offsets `lowest` to `highest` can be read."""
        return None if self._pad else ValidRange(-lowest, self._last - highest)

    def _nan_ranges_at(self, offsets: Iterable[int], may_pad: bool = True) -> Iterator[FrameRanges]:
        """Yield the frames that read NaN or infinity at one of these offsets.

        `may_pad` says whether the offsets can reach past an edge. If they can, and the row at the
        edge is the bad one, every frame that repeats it as padding is affected too.
        """
        episodes, frames = self.transform.nonfinite_rows()
        last = self._last[episodes]
        episodes, frames, last = (each[frames <= last] for each in (episodes, frames, last))
        pads = may_pad and self._pad
        for offset in offsets if len(episodes) else ():
            low = np.where(pads & (frames == 0), -UNBOUNDED, frames - offset)
            high = np.where(pads & (frames == last), UNBOUNDED, frames - offset)
            yield episodes, low, high

    def _clamp(self, indices: SampleIndices, offsets: Array) -> Array:
        """Limit the offsets to each sample's episode, if padding lets them reach past it."""
        if not self._pad:
            return offsets
        frames_left = self._last.take(indices.blocks) - indices.frames
        clamped: Array = np.minimum(np.maximum(offsets, -indices.frames), frames_left)
        return clamped


def as_entries(arrays: dict[str, Array], indices: SampleIndices, backend: Backend) -> BatchEntries:
    """Turn small arrays with a row for each sample, such as masks, into entries of batches."""
    entries: BatchEntries = {}
    for name, array in arrays.items():
        values = backend.put(np.ascontiguousarray(array))
        values = backend.cast(values, backend.float_dtype) if array.dtype.kind == "f" else values
        entries[name] = backend.split(values, indices.context.batch_size)
    return entries


def plan_ragged(
    transform: FieldTransform, first: SampleIndices, offsets: Array, counts: Array, backend: Backend
) -> BatchEntries:
    """Plan a field whose samples have different numbers of rows, and pad them with zeros.

    Sample i has `counts[i]` rows, which begin at `first`. Each of the `offsets` reads that row of
    the sample, or gives zeros and is marked in `<field>_is_pad` if there is no such row.
    """
    wanted = offsets.reshape(-1, 1)
    is_pad = ((wanted < 0) | (wanted >= counts)).T.reshape(-1, *offsets.shape)
    clamped = np.maximum(np.minimum(wanted, counts - 1), 0)
    entries = transform.plan(first, clamped, offsets.shape, backend, is_pad)
    return entries | as_entries({f"{transform.name}_is_pad": is_pad.copy()}, first, backend)
