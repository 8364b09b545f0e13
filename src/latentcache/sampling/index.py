"""Which frames or clips are samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.backend import SampleIndices
from latentcache.sampling.readers.base import Reader
from latentcache.sampling.readers.clips import ClipList, ClipReader
from latentcache.sampling.rng import RngContext
from latentcache.sampling.row_store import ranges


class FrameIndex:
    """Numbers the samples by episode, then by frame.

    They are kept as runs, so memory does not grow with frames.
    """

    def __init__(self, episodes: Array, lengths: Array, readers: Sequence[Reader]) -> None:
        first, last = _bounds(lengths, readers)
        counts = np.zeros_like(lengths)
        counts[episodes] = (last - first + 1)[episodes].clip(min=0)
        ends = np.cumsum(counts)
        begins = ends - counts
        spoiled = (begins[e] + frames - first[e] for e, frames in _spoiled(first, last, readers))
        holes = _union(spoiled)
        self.at_edges, self.with_nan = int(lengths[episodes].sum() - counts.sum()), len(holes)

        starts, stops = np.sort(np.r_[begins, holes + 1]), np.sort(np.r_[ends, holes])
        starts, sizes = starts[stops > starts], (stops - starts)[stops > starts]
        self.episodes = owner = np.searchsorted(ends, starts, side="right")
        """Of each run."""
        self.size = int(sizes.sum())
        self._ends = np.cumsum(sizes)
        self._to_frame = starts - begins[owner] + first[owner] - (self._ends - sizes)
        # A coarse table finds nearly every run in a step or two, where a search takes twenty.
        self._shift = max(0, (self.size // max(1, len(sizes))).bit_length() - 1)
        self._guess = np.searchsorted(
            self._ends, np.arange(0, self.size, 1 << self._shift), "right"
        )

    def find(self, samples: Array, moment: RngContext) -> SampleIndices:
        run = self._guess.take(samples >> self._shift)
        run += samples >= self._ends.take(run)
        if len(further := np.flatnonzero(samples >= self._ends.take(run))):
            run[further] = np.searchsorted(self._ends, samples[further], side="right")
        return SampleIndices(moment, self.episodes.take(run), samples + self._to_frame.take(run))


class ClipIndex:
    """Numbers the samples by episode, then by clip. A clip's frame is its first."""

    def __init__(self, clips: ClipList, lengths: Array, readers: Sequence[Reader]) -> None:
        first, last = _bounds(lengths, readers)
        inside = (first[clips.episodes] <= clips.starts) & (clips.starts <= last[clips.episodes])
        spoiled = np.zeros_like(inside)
        for episodes, frames in _spoiled(first, last, readers):
            spoiled |= np.isin(clips.episodes << 32 | clips.starts, episodes << 32 | frames)
        for reader in readers:
            if isinstance(reader, ClipReader):
                spoiled |= reader.spoiled_clips()
        self.at_edges, self.with_nan = int((~inside).sum()), int((inside & spoiled).sum())
        self._clips = np.flatnonzero(inside & ~spoiled)
        self.episodes, self._starts = clips.episodes[self._clips], clips.starts[self._clips]
        self.size = len(self._clips)

    def find(self, samples: Array, moment: RngContext) -> SampleIndices:
        return SampleIndices(
            moment, self.episodes[samples], self._starts[samples], self._clips[samples]
        )


def _union(arrays: Iterator[Array]) -> Array:
    """Merged as they come, since a distant goal names the same frames again and again."""
    held, room = [np.empty(0, np.int64)], 1 << 20
    for array in arrays:
        held.append(array)
        if (room := room - len(array)) < 0:
            held = [np.unique(np.concatenate(held))]
            room = len(held[0]) + (1 << 20)
    return np.unique(np.concatenate(held))


def _bounds(lengths: Array, readers: Sequence[Reader]) -> tuple[Array, Array]:
    """The first and last frame of each episode at which every field can be filled."""
    first, last = np.zeros_like(lengths), lengths - 1
    for reader in readers:
        if reach := reader.reach():
            first, last = np.maximum(first, reach.back), np.minimum(last, reach.last)
    return first, last


def _spoiled(first: Array, last: Array, readers: Sequence[Reader]) -> Iterator[tuple[Array, Array]]:
    """Yield the episodes and frames, within bounds, whose sample could hold NaN or infinity."""
    for reader in readers:
        for episodes, low, high in reader.spoiled():
            low, high = np.maximum(low, first[episodes]), np.minimum(high, last[episodes])
            owner, frames = ranges(low, (high - low + 1).clip(min=0))
            yield episodes[owner], frames
