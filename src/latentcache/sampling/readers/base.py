"""The interface of a reader, and the parts that several readers have in common."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple, Self

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.backend import Backend, BatchEntries, SampleIndices
from latentcache.sampling.fields import OffsetField
from latentcache.sampling.row_store import RowStore
from latentcache.sampling.transform import FieldTransform, RowChoice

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

    def __init__(
        self, field: OffsetField, transform: FieldTransform, peers: list[FieldTransform], pad: bool
    ) -> None:
        """The reader stays within the rows that all of `peers` have. They include `transform`."""
        self.transform, self._pad = transform, pad
        self._last = _last_rows(store for peer in peers for store in peer.stores)
        """The last row of each episode that can be read."""
        self._last_reference = _last_rows(transform.reference) if field.relative_to else None
        """For a relative field, the last row of each episode that its reference has."""
        self.suffixes = [*transform.suffixes, "_is_pad"] if pad else [*transform.suffixes]

    def joined(self, others: Sequence[Self], transform: FieldTransform) -> Self:
        """Return a reader of this one's episodes followed by the others', for a mixture."""
        readers, joined = [self, *others], copy.copy(self)
        joined.transform, joined._last = transform, np.concatenate([r._last for r in readers])
        if references := [r._last_reference for r in readers if r._last_reference is not None]:
            joined._last_reference = np.concatenate(references)
        return joined

    def _range_for(self, lowest: int, highest: int) -> ValidRange | None:
        """Return the frames from which the offsets `lowest` to `highest` can be read."""
        if self._pad:
            return None
        if self._last_reference is None:
            return ValidRange(-lowest, self._last - highest)
        return ValidRange(-lowest, np.minimum(self._last - highest, self._last_reference))

    def _nan_ranges_at(self, offsets: Iterable[int], may_pad: bool = True) -> Iterator[FrameRanges]:
        """Yield the frames that read NaN or infinity at one of these offsets.

        `may_pad` says whether the offsets can reach past an edge. If they can, and the row at the
        edge is the bad one, every frame that repeats it as padding is affected too.
        """
        return _ranges_reading(
            self.transform.nonfinite_rows(), self._last, offsets, may_pad and self._pad
        )

    def _reference_nan_ranges(self) -> Iterator[FrameRanges]:
        """Yield the frames at which a relative field's reference holds NaN or infinity."""
        if self._last_reference is not None:
            rows = self.transform.nonfinite_rows(of_reference=True)
            yield from _ranges_reading(rows, self._last_reference, [0], self._pad)

    def _own_frame(self, indices: SampleIndices) -> RowChoice | None:
        """Choose the row of a relative field's reference. Padding repeats its last row."""
        if self._last_reference is None:
            return None
        if not self._pad:
            return indices, np.zeros((1, 1), np.int64)
        frames_left = self._last_reference.take(indices.blocks) - indices.frames
        return indices, np.minimum(frames_left, 0)[None]

    def _clamp(self, indices: SampleIndices, offsets: Array) -> Array:
        """Limit the offsets to each sample's episode, if padding lets them reach past it."""
        if not self._pad:
            return offsets
        frames_left = self._last.take(indices.blocks) - indices.frames
        clamped: Array = np.minimum(np.maximum(offsets, -indices.frames), frames_left)
        return clamped


def _last_rows(stores: Iterable[RowStore]) -> Array:
    """Return the last row of each episode that all the stores have."""
    last: Array = reduce(np.minimum, (store.stored.counts for store in stores)) - 1
    return last


def _ranges_reading(
    rows: tuple[Array, Array], last_rows: Array, offsets: Iterable[int], pads: bool
) -> Iterator[FrameRanges]:
    """Yield the frames that read one of `rows`, given as episodes and frames, at an offset."""
    episodes, frames = rows
    last = last_rows[episodes]
    episodes, frames, last = (each[frames <= last] for each in (episodes, frames, last))
    for offset in offsets if len(episodes) else ():
        low = np.where(pads & (frames == 0), -UNBOUNDED, frames - offset)
        high = np.where(pads & (frames == last), UNBOUNDED, frames - offset)
        yield episodes, low, high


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
