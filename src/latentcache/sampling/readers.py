"""A field bound to a cache: which frames can serve it, and which rows it takes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from latentcache.errors import UsageError
from latentcache.sampling.fields import Field, Goal, Window
from latentcache.sampling.gather import Kernel, take
from latentcache.sampling.stats import Stats
from latentcache.store.snapshot import Rows
from latentcache.store.tensorfile import Array

_NARROW_BYTES = 256

Outputs = dict[str, Callable[[slice], Array]]
"""For each name in a batch, how to make its array for a slice of the picks."""


def ready(values: Array) -> Callable[[slice], Array]:
    return lambda these: values[these].copy()


class Picks:
    """Samples, as arrays of one length."""

    def __init__(self, episodes: Array, frames: Array, draws: Array) -> None:
        self.episodes = episodes
        """Positions in the episode table."""
        self.frames = frames
        self.draws = draws
        """32 random bits each."""
        self._located: dict[Rows, tuple[Array, Array]] = {}

    def locate(self, rows: Rows) -> tuple[Array, Array]:
        """Each sample's shard, and the place of its own frame there."""
        if rows not in self._located:
            many = len(rows.stream.shards) > 1
            shards = rows.shard.take(self.episodes) if many else np.zeros(len(self.frames), bool)
            self._located[rows] = shards, rows.start.take(self.episodes) + self.frames
        return self._located[rows]


class Reader(ABC):
    def __init__(self, name: str, rows: Rows, stats: Stats | None, *, pad: bool) -> None:
        self.name, self.rows, self.stats, self.pad = name, rows, stats, pad

    @property
    @abstractmethod
    def reach(self) -> tuple[int, int]:
        """The lowest and highest offset that must lie inside the episode."""

    @abstractmethod
    def plan(self, picks: Picks, kernel: Kernel) -> Outputs:
        """Do the arithmetic for many batches at once, and leave the bulky copying for each."""

    @abstractmethod
    def _offsets(self) -> Iterator[tuple[int, bool]]:
        """Every offset that may be taken, and whether it may overshoot and be padded."""

    def _fetch(self, picks: Picks, offsets: Array, kernel: Kernel) -> Outputs:
        """Plan to take rows at `offsets`: `[T, 1]` for a window, `[B]` or `[]` for one row."""
        outputs: Outputs = {}
        shards, own = picks.locate(self.rows)
        if self.pad:
            ahead = self.rows.counts[picks.episodes] - 1 - picks.frames
            wanted, offsets = offsets, np.minimum(np.maximum(offsets, -picks.frames), ahead)
            outputs[f"{self.name}_is_pad"] = ready((offsets != wanted).T)
        places = np.empty((len(own), *offsets.shape[:-1]), np.int64)
        for column, offset in zip(np.atleast_2d(places.T), np.atleast_2d(offsets), strict=True):
            np.add(own, offset, out=column)

        def read(these: slice) -> Array:
            values = self._normalize(take(self.rows, shards[these], places[these], kernel))
            return values if places.ndim > 1 else values[:, 0]

        return {self.name: read} | outputs

    def _normalize(self, values: Array) -> Array:
        if self.stats is None:
            return values
        dtype = np.result_type(values.dtype, np.float32)
        # Short samples go several to a row, since NumPy broadcasts along a short axis slowly.
        together = math.gcd(len(values), 64) if values[0].size < 64 else 1
        scaled = values.astype(dtype, copy=False).reshape(len(values) // together, -1)
        for operate, by in ((np.subtract, self.stats.mean), (np.divide, self.stats.std)):
            spread = np.broadcast_to(by.astype(dtype), (together, *values.shape[1:]))
            operate(scaled, spread.ravel(), out=scaled)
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


class WindowReader(Reader):
    def __init__(
        self, name: str, field: Window, rows: Rows, stats: Stats | None, pad: bool
    ) -> None:
        super().__init__(name, rows, stats, pad=pad)
        self._window = np.array(field.offsets, np.int64)

    @property
    def reach(self) -> tuple[int, int]:
        return int(self._window.min()), int(self._window.max())

    def plan(self, picks: Picks, kernel: Kernel) -> Outputs:
        window = self._window
        is_run = window.ndim == 1 and not self.pad and (np.diff(window) == 1).all()
        if not is_run or window.size * self.rows.spec.nbytes > _NARROW_BYTES:
            return self._fetch(picks, window[:, None] if window.ndim else window, kernel)
        # An action chunk is so small that calls would cost more than copies. So each window is
        # copied as one item, and all the batches' windows in one call.
        shards, own = picks.locate(self.rows)
        values = take(self.rows, shards, own + window[0], kernel, run=len(window))
        return {self.name: ready(self._normalize(values))}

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

    def plan(self, picks: Picks, kernel: Kernel) -> Outputs:
        left = (self.rows.counts.take(picks.episodes) - 1 - picks.frames) // self._stride
        steps = (picks.draws.view(np.int64) * left.clip(1, self._most) >> 32) + 1
        outputs = self._fetch(picks, steps * self._stride, kernel)
        return outputs | {f"{self.name}_offset": ready(steps)}

    def _offsets(self) -> Iterator[tuple[int, bool]]:
        return ((steps * self._stride, steps == 1) for steps in range(1, self._most + 1))


def bind(name: str, field: Field, rows: Rows, stats: Stats | None, *, pad: bool) -> Reader:
    if rows.stream.kind == "clips":
        raise UsageError(
            f"{rows.key} holds clips, and a slice of a clip's latents is not the latent of those "
            "frames. Read whole clips with `cache.read(key, episode, clip=)`, and encode with "
            "--clip-frames for shorter ones."
        )
    if rows.stream.kind == "texts":
        raise UsageError(f"{rows.key} holds texts, not frames. Use `cache.read_text`.")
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
