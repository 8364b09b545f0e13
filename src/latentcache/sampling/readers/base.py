"""What the index and the batches ask of a bound field."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from latentcache.sampling.gather import Backend, Data
from latentcache.sampling.picks import Picks
from latentcache.sampling.values import Read, Values
from latentcache.store.tensorfile import Array

FAR = 1 << 60


class Reach(NamedTuple):
    back: int
    """The first frame that can serve the field."""
    last: Array
    """The last, in each episode."""


class Reader(ABC):
    suffixes: list[str]
    """Of the names that it adds to a batch, besides its own."""

    @abstractmethod
    def plan(self, picks: Picks, backend: Backend) -> Read:
        """Prepare to serve these samples, a slice at a time."""

    def reach(self) -> Reach | None:
        """None if every frame will do."""
        return None

    def spoiled(self) -> Iterator[tuple[Array, Array, Array]]:
        """Yield episodes, each with a first and last frame that could take NaN or infinity."""
        return iter(())


class OffsetReader(Reader):
    """Takes rows at offsets from the sample's frame, and may pad by repeating the edge."""

    def __init__(self, values: Values, peers: Iterable[Values], *, pad: bool) -> None:
        """It stays within the rows that all of `peers` have."""
        self.values, self._pad = values, pad
        counts = (table.rows.counts for peer in peers for table in peer.tables)
        self._last: Array = reduce(np.minimum, counts) - 1
        self.suffixes = values.suffixes + ["_is_pad"] * pad

    def _reach(self, lowest: int, highest: int) -> Reach | None:
        return None if self._pad else Reach(-lowest, self._last - highest)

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

    def _clamp(self, picks: Picks, offsets: Array) -> Array:
        if not self._pad:
            return offsets
        ahead = self._last.take(picks.blocks) - picks.frames
        clamped: Array = np.minimum(np.maximum(offsets, -picks.frames), ahead)
        return clamped


def beside(read: Read, extras: Mapping[str, Array], backend: Backend) -> Read:
    """Add some small arrays, which have a row for each of the picks."""
    if not extras:
        return read

    def put(values: Array) -> Data:
        placed = backend.put(values.copy())
        return backend.cast(placed, backend.floats) if values.dtype.kind == "f" else placed

    return lambda these: read(these) | {name: put(extras[name][these]) for name in extras}
