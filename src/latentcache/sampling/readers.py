"""A field bound to a cache: which frames can serve it, and which rows it takes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from latentcache.errors import UsageError
from latentcache.sampling.fields import Field, Goal, Window
from latentcache.sampling.gather import take
from latentcache.sampling.stats import Stats
from latentcache.store.snapshot import Rows
from latentcache.store.tensorfile import Array, numpy_dtype


class Picks(NamedTuple):
    """Samples, as arrays of one length."""

    episodes: Array
    """Positions in the episode table."""
    frames: Array
    draws: Array
    """32 random bits each."""


class Reader(ABC):
    def __init__(self, name: str, rows: Rows, stats: Stats | None, *, pad: bool) -> None:
        self.name, self.rows, self.stats, self.pad = name, rows, stats, pad
        self._scaling: tuple[Array, Array] | None = None

    @property
    @abstractmethod
    def reach(self) -> tuple[int, int]:
        """The lowest and highest offset that must lie inside the episode."""

    @abstractmethod
    def _frames(self, picks: Picks) -> tuple[Array, dict[str, Array]]:
        """The frames to take, which may lie outside the episode, and any further outputs."""

    @abstractmethod
    def _offsets(self) -> Iterator[tuple[int, bool]]:
        """Every offset that may be taken, and whether it may overshoot and be padded."""

    def locate(self, picks: Picks) -> tuple[Array, Array, dict[str, Array]]:
        """Each sample's shard, its rows there, and the outputs that need no rows."""
        frames, extras = self._frames(picks)
        column = (slice(None), *[None] * (frames.ndim - 1))
        if self.pad:
            inside = frames.clip(0, self.rows.counts[picks.episodes][column] - 1)
            extras[f"{self.name}_is_pad"], frames = inside != frames, inside
        places = frames + self.rows.start[picks.episodes][column]
        return self.rows.shard[picks.episodes], places, extras

    def read(self, shards: Array, places: Array) -> Array:
        values = take(self.rows, shards, places)
        if self.stats is None:
            return values
        if self._scaling is None:
            self._scaling = self._spread(self.stats, values.shape[1:])
        mean, std = self._scaling
        scaled = values.astype(mean.dtype, copy=False).reshape(len(values), -1)
        scaled -= mean
        scaled /= std
        return scaled.reshape(values.shape)

    def users(self, episodes: Array, frames: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the first and last frame of the samples that may take each of these rows."""
        at_end, far = frames == self.rows.counts[episodes] - 1, 1 << 60
        for offset, overshoots in self._offsets():
            padded = self.pad and overshoots
            exact = frames - offset
            yield (
                np.where(padded & (frames == 0), -far, exact),
                np.where(padded & at_end, far, exact),
            )

    def _spread(self, stats: Stats, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Repeat the statistics over a whole sample, as NumPy broadcasts short axes slowly."""
        dtype = np.result_type(numpy_dtype(self.rows.spec.dtype), np.float32)
        mean, std = (
            np.broadcast_to(v, shape).astype(dtype).ravel() for v in (stats.mean, stats.std)
        )
        return mean, std


class WindowReader(Reader):
    def __init__(
        self, name: str, field: Window, rows: Rows, stats: Stats | None, pad: bool
    ) -> None:
        super().__init__(name, rows, stats, pad=pad)
        self._window = np.array(field.offsets, np.int64)

    @property
    def reach(self) -> tuple[int, int]:
        return int(self._window.min()), int(self._window.max())

    def _frames(self, picks: Picks) -> tuple[Array, dict[str, Array]]:
        return np.add.outer(picks.frames, self._window), {}

    def _offsets(self) -> Iterator[tuple[int, bool]]:
        return ((offset, True) for offset in self._window.ravel().tolist())


class GoalReader(Reader):
    def __init__(self, name: str, field: Goal, rows: Rows, stats: Stats | None, pad: bool) -> None:
        super().__init__(name, rows, stats, pad=pad)
        self._stride = int(field.stride)
        self._most = max(1, int(rows.counts.max()) // self._stride)
        self._most = min(self._most, int(field.max_steps or self._most))

    @property
    def reach(self) -> tuple[int, int]:
        return self._stride, self._stride

    def _frames(self, picks: Picks) -> tuple[Array, dict[str, Array]]:
        left = (self.rows.counts[picks.episodes] - 1 - picks.frames) // self._stride
        steps = (picks.draws.view(np.int64) * left.clip(1, self._most) >> 32) + 1
        return picks.frames + steps * self._stride, {f"{self.name}_offset": steps}

    def _offsets(self) -> Iterator[tuple[int, bool]]:
        return ((steps * self._stride, steps == 1) for steps in range(1, self._most + 1))


def bind(name: str, field: Field, rows: Rows, stats: Stats | None, *, pad: bool) -> Reader:
    if stats is not None and not _broadcasts(stats.mean.shape, rows.spec.shape):
        raise UsageError(
            f"The statistics for {name!r} have shape {list(stats.mean.shape)}, and a row of "
            f"{rows.key} has {list(rows.spec.shape)}. Give statistics of a row's shape."
        )
    if isinstance(field, Goal):
        return GoalReader(name, field, rows, stats, pad)
    return WindowReader(name, field, rows, stats, pad)


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    sides = zip(shape[::-1], onto[::-1], strict=False)
    return len(shape) <= len(onto) and all(side in (1, other) for side, other in sides)
