"""Decide which frames or clips are samples, and find a sample from its number."""

import copy
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from latentcache._util.arrays import concat_ranges
from latentcache._util.types import Array
from latentcache.sampling.backend import SampleIndices
from latentcache.sampling.lookup import RangeLookup, index_dtype
from latentcache.sampling.readers.base import Reader
from latentcache.sampling.readers.clips import ClipList, ClipReader
from latentcache.sampling.rng import RngContext

_CHUNK = 1 << 16


class FrameIndex:
    """Numbers the frames that all the readers can serve, by episode and then by frame.

    The samples are kept as runs of consecutive frames, so memory does not grow with their number.
    An episode is one run, unless NaN or a filter interrupts it.
    """

    def __init__(self, episodes: Array, lengths: Array, readers: Sequence[Reader]) -> None:
        # Candidates are the frames far enough from their episode's edges. Number them all, and
        # find the holes: the candidates whose sample could contain NaN or infinity.
        first, last = _valid_bounds(lengths, readers)
        counts = np.zeros_like(lengths)
        counts[episodes] = (last - first + 1)[episodes].clip(min=0)
        ends = np.cumsum(counts)
        begins = ends - counts
        nan_frames = _find_nan(first, last, readers)
        holes = _union(begins[owners] + frames - first[owners] for owners, frames in nan_frames)
        self.at_edges = int(lengths[episodes].sum() - counts.sum())
        """The number of frames that are too near an edge of their episode."""
        self.with_nan = len(holes)
        """The number of other frames that are dropped for NaN or infinity."""

        # A run starts at an episode's beginning or after a hole, and stops at an end or a hole.
        starts, stops = np.sort(np.r_[begins, holes + 1]), np.sort(np.r_[ends, holes])
        starts, sizes = starts[stops > starts], (stops - starts)[stops > starts]
        run_episodes = np.searchsorted(ends, starts, side="right")
        run_ends = np.cumsum(sizes)
        first_frames = starts - begins[run_episodes] + first[run_episodes]
        self._set_runs(run_episodes, run_ends, first_frames - (run_ends - sizes))

    def find(self, numbers: Array, context: RngContext) -> SampleIndices:
        """Return the episode and the frame of each sample number."""
        return SampleIndices(context, *self._locate(numbers))

    def frames_by_episode(self) -> Iterator[tuple[int, Array]]:
        """Yield each episode that has samples, and the frames of those samples."""
        start = 0
        for episode, runs in _by_episode(self.episodes):
            ends, to_frame = self._runs.ends[runs], self._to_frame[runs]
            if len(ends) > 1:
                to_frame = to_frame.repeat(np.diff(ends, prepend=start))
            yield episode, np.arange(start, ends[-1]) + to_frame
            start = int(ends[-1])

    def select(self, keep: Array) -> Self:
        """Return an index of the samples that a mask keeps, which are numbered afresh."""
        # A filter may leave millions of short runs. Chunks and int32 keep their memory small.
        dtype = index_dtype(max(self.size, int(self._to_frame.max()) + self.size))
        chunks, done = [], 0
        for start in range(0, self.size, _CHUNK):
            episodes, frames = self._locate(start + np.flatnonzero(keep[start : start + _CHUNK]))
            to_frame = frames - np.arange(done, done + len(frames))
            is_last = np.ones(len(frames), bool)
            is_last[:-1] = (episodes[1:] != episodes[:-1]) | (to_frame[1:] != to_frame[:-1])
            last = np.flatnonzero(is_last)
            chunks.append(np.array([episodes[last], done + last + 1, to_frame[last]], dtype))
            done += len(frames)
        return self._with_runs(chunks)

    def concatenate(self, others: Sequence[Self], first_episodes: Array) -> Self:
        """Return an index of these samples and then the others'.

        `first_episodes` has a number to add to the episodes of each index, this one included.
        """
        chunks, done = [], 0
        for index, first in zip([self, *others], first_episodes, strict=True):
            runs = np.array([index.episodes, index._runs.ends, index._to_frame], np.int64)
            runs += [[first], [done], [-done]]
            chunks.append(runs.astype(index_dtype(int(abs(runs).max()))))
            done += index.size
        return self._with_runs(chunks)

    def _with_runs(self, chunks: list[Array]) -> Self:
        """Return a copy with other runs. Each chunk has the three arrays that `_set_runs` takes."""
        index = copy.copy(self)
        index._set_runs(*np.concatenate(chunks, axis=1))
        return index

    def _set_runs(self, episodes: Array, ends: Array, to_frame: Array) -> None:
        self.episodes = episodes
        """The episode of each run."""
        self.size = int(ends[-1]) if len(ends) else 0
        self._runs = RangeLookup(ends)
        """The sample numbers of each run."""
        self._to_frame = to_frame
        """For each run, what to add to a sample number to get its frame."""

    def _locate(self, numbers: Array) -> tuple[Array, Array]:
        runs = self._runs.find(numbers)
        episodes = self.episodes.take(runs).astype(np.int64, copy=False)
        return episodes, numbers + self._to_frame.take(runs)


class ClipIndex:
    """Numbers the clips that all the readers can serve, by episode and then by clip.

    Its members mean the same as those of `FrameIndex`. A sample's frame is its clip's first.
    """

    def __init__(self, clips: ClipList, lengths: Array, readers: Sequence[Reader]) -> None:
        first, last = _valid_bounds(lengths, readers)
        inside = (first[clips.episodes] <= clips.starts) & (clips.starts <= last[clips.episodes])
        has_nan = np.zeros_like(inside)
        for episodes, frames in _find_nan(first, last, readers):
            # Pack each episode and frame into one integer, to compare them as pairs.
            has_nan |= np.isin(clips.episodes << 32 | clips.starts, episodes << 32 | frames)
        for reader in readers:
            if isinstance(reader, ClipReader):
                has_nan |= reader.nan_clips()
        self.at_edges, self.with_nan = int((~inside).sum()), int((inside & has_nan).sum())
        self._clips = np.flatnonzero(inside & ~has_nan)
        self.episodes, self._starts = clips.episodes[self._clips], clips.starts[self._clips]
        self.size = len(self._clips)

    def find(self, numbers: Array, context: RngContext) -> SampleIndices:
        """Return the episode, the first frame and the clip of each sample number."""
        episodes, frames = self.episodes[numbers], self._starts[numbers]
        return SampleIndices(context, episodes, frames, self._clips[numbers])

    def frames_by_episode(self) -> Iterator[tuple[int, Array]]:
        return ((episode, self._starts[clips]) for episode, clips in _by_episode(self.episodes))

    def select(self, keep: Array) -> Self:
        return self._with_clips(self._table().compress(keep, axis=1))

    def concatenate(self, others: Sequence[Self], first_episodes: Array) -> Self:
        """A clip's number stays its index in its own `ClipList`."""
        tables = [index._table() for index in (self, *others)]
        for table, first in zip(tables, first_episodes, strict=True):
            table[0] += first
        return self._with_clips(np.hstack(tables))

    def _table(self) -> Array:
        return np.array([self.episodes, self._starts, self._clips])

    def _with_clips(self, table: Array) -> Self:
        index = copy.copy(self)
        index.episodes, index._starts, index._clips = table
        index.size = table.shape[1]
        return index


def _by_episode(episodes: Array) -> Iterator[tuple[int, slice]]:
    """Yield each distinct value of sorted `episodes`, and the slice in which it occurs."""
    starts = np.flatnonzero(np.r_[True, episodes[1:] != episodes[:-1]]).tolist()
    slices = map(slice, starts, [*starts[1:], len(episodes)])
    return zip(episodes[starts].tolist(), slices, strict=True)


def _union(arrays: Iterator[Array]) -> Array:
    """Return the sorted distinct values of all the arrays.

    They are merged along the way to bound the memory, because a goal with many possible offsets
    names the same frames again and again.
    """
    held = [np.empty(0, np.int64)]
    until_merge = 1 << 20
    for array in arrays:
        held.append(array)
        until_merge -= len(array)
        if until_merge < 0:
            held = [np.unique(np.concatenate(held))]
            until_merge = len(held[0]) + (1 << 20)
    return np.unique(np.concatenate(held))


def _valid_bounds(lengths: Array, readers: Sequence[Reader]) -> tuple[Array, Array]:
    """Return the first and the last frame of each episode that all the readers can serve."""
    first, last = np.zeros_like(lengths), lengths - 1
    for reader in readers:
        if valid := reader.valid_range():
            first, last = np.maximum(first, valid.first), np.minimum(last, valid.last)
    return first, last


def _find_nan(
    first: Array, last: Array, readers: Sequence[Reader]
) -> Iterator[tuple[Array, Array]]:
    """Yield the episodes and frames, within the bounds, whose sample could hold NaN or infinity."""
    for reader in readers:
        for episodes, low, high in reader.nan_ranges():
            low, high = np.maximum(low, first[episodes]), np.minimum(high, last[episodes])
            which_range, frames = concat_ranges(low, (high - low + 1).clip(min=0))
            yield episodes[which_range], frames
