"""Decide which frames or clips are samples, and find a sample from its number."""

from collections.abc import Iterator, Sequence

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.backend import SampleIndices
from latentcache.sampling.readers.base import Reader
from latentcache.sampling.readers.clips import ClipList, ClipReader
from latentcache.sampling.rng import RngContext
from latentcache.sampling.row_store import concat_ranges


class FrameIndex:
    """Numbers the frames that all the readers can serve, by episode and then by frame.

    The samples are kept as runs of consecutive frames, so memory does not grow with their number.
    An episode is one run, unless NaN interrupts it.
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
        self.episodes = np.searchsorted(ends, starts, side="right")
        """The episode of each run."""
        self.size = int(sizes.sum())
        self._ends = np.cumsum(sizes)
        """For each run, the first sample number after it."""
        first_frames = starts - begins[self.episodes] + first[self.episodes]
        self._to_frame = first_frames - (self._ends - sizes)
        """For each run, what to add to a sample number to get its frame."""

        # This table holds the run of every `2**shift`-th sample. From there, nearly every sample's
        # run is a step or two away, where a binary search would take twenty.
        self._shift = max(0, (self.size // max(1, len(sizes))).bit_length() - 1)
        self._guess = self._ends.searchsorted(np.arange(0, self.size, 1 << self._shift), "right")

    def find(self, numbers: Array, context: RngContext) -> SampleIndices:
        """Return the episode and the frame of each sample number."""
        runs = self._guess.take(numbers >> self._shift)
        runs += numbers >= self._ends.take(runs)
        if len(further := np.flatnonzero(numbers >= self._ends.take(runs))):
            runs[further] = np.searchsorted(self._ends, numbers[further], side="right")
        return SampleIndices(context, self.episodes.take(runs), numbers + self._to_frame.take(runs))


class ClipIndex:
    """Numbers the clips that all the readers can serve, by episode and then by clip.

    Its attributes mean the same as those of `FrameIndex`. A sample's frame is its clip's first.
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
