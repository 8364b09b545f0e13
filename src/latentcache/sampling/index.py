"""Which frames are samples. They are kept as runs, so memory does not grow with frames."""

from collections.abc import Iterator, Sequence

import numpy as np

from latentcache.sampling.gather import ranges
from latentcache.sampling.readers import Reader
from latentcache.store.snapshot import Rows
from latentcache.store.tensorfile import Array, nonfinite_rows

_SCAN_BYTES = 4 << 20


class SampleIndex:
    """Numbers the samples by episode, then by frame."""

    def __init__(self, episodes: Array, lengths: Array, readers: Sequence[Reader]) -> None:
        first, last = np.zeros_like(lengths), lengths - 1
        for reader in readers:
            if not reader.pad:
                first = np.maximum(first, -reader.reach[0])
                last = np.minimum(last, reader.rows.counts[episodes] - 1 - reader.reach[1])
        counts = (last - first + 1).clip(min=0)
        ends = np.cumsum(counts)
        begins = ends - counts
        spoiled = _spoiled(episodes, first, last, readers)
        holes = np.unique(np.concatenate([[], *(begins[e] + f - first[e] for e, f in spoiled)]))
        holes = holes.astype(np.int64)
        self.at_edges, self.with_nan = int(lengths.sum() - counts.sum()), len(holes)

        starts, stops = np.sort(np.r_[begins, holes + 1]), np.sort(np.r_[ends, holes])
        starts, sizes = starts[stops > starts], (stops - starts)[stops > starts]
        owner = np.searchsorted(ends, starts, side="right")
        self.size = int(sizes.sum())
        self._episodes = episodes[owner]
        self.unused = np.setdiff1d(episodes, self._episodes)
        """The episodes that give no sample."""
        self._ends = np.cumsum(sizes)
        self._to_frame = starts - begins[owner] + first[owner] - (self._ends - sizes)
        # A coarse table finds nearly every run in a step or two, where a search takes twenty.
        self._shift = max(0, (self.size // max(1, len(sizes))).bit_length() - 1)
        self._guess = np.searchsorted(
            self._ends, np.arange(0, self.size, 1 << self._shift), "right"
        )

    def find(self, samples: Array) -> tuple[Array, Array]:
        """Each sample's position in the episode table, and its frame."""
        run = self._guess.take(samples >> self._shift)
        run += samples >= self._ends.take(run)
        if len(further := np.flatnonzero(samples >= self._ends.take(run))):
            run[further] = np.searchsorted(self._ends, samples[further], side="right")
        return self._episodes.take(run), samples + self._to_frame.take(run)


def _spoiled(
    episodes: Array, first: Array, last: Array, readers: Sequence[Reader]
) -> Iterator[tuple[Array, Array]]:
    """Yield samples that could hold NaN or infinity, as indices into `episodes` and frames."""
    gaps = {rows: list(_gaps(rows, episodes)) for rows in {reader.rows for reader in readers}}
    for reader in readers:
        for which, frames in gaps[reader.rows]:
            for low, high in reader.users(episodes[which], frames):
                low, high = np.maximum(low, first[which]), np.minimum(high, last[which])
                owner, spoiled = ranges(low, (high - low + 1).clip(min=0))
                yield which[owner], spoiled


def _gaps(rows: Rows, episodes: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the rows that are not finite. Only shards that are known to have some are read."""
    flagged = np.flatnonzero(rows.nonfinite[episodes])
    step = max(1, _SCAN_BYTES // rows.spec.nbytes)
    for shard in np.unique(rows.shard[episodes[flagged]]).tolist():
        array = rows.array(shard)
        scans = (at + nonfinite_rows(array[at : at + step]) for at in range(0, len(array), step))
        places = np.concatenate(list(scans))
        which = flagged[rows.shard[episodes[flagged]] == shard]
        starts = rows.start[episodes[which]]
        low, high = np.searchsorted(places, [starts, starts + rows.counts[episodes[which]]])
        owner, found = ranges(low, high - low)
        yield which[owner], places[found] - starts[owner]
