"""From stored rows to a field's values: views joined, posteriors drawn, normalised, filled."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from latentcache.errors import UsageError
from latentcache.sampling import noise
from latentcache.sampling.fields import RowField, Window
from latentcache.sampling.gather import FLOATS, Backend, Batch, Data
from latentcache.sampling.picks import Picks
from latentcache.sampling.stats import Stats
from latentcache.sampling.table import Table
from latentcache.store.tensorfile import Array

Read = Callable[[slice], Batch]
"""Makes a field's part of the batch for a slice of the picks."""

_WIDER_THAN_FLOAT32 = ("float64", "int32", "int64", "uint32", "uint64")
_NARROW_BYTES = 256
_PIECE_BYTES = 4 << 20
"""Rows are converted so many at a time that they are still in the processor's cache."""


class View(NamedTuple):
    """One key."""

    table: Table
    logvar: Table | None = None
    """Where rows are drawn."""


class Values:
    def __init__(
        self, name: str, field: RowField, views: Sequence[View], stats: Sequence[Stats]
    ) -> None:
        """`stats` has one for all views, or one for each, or none."""
        block = field.block if isinstance(field, Window) else None
        self.name, self.field, self.views = name, field, views
        self.tables = [table for view in views for table in view if table]
        self._spec = spec = views[0].table.spec
        self._shapes = [spec.shape]
        """Of a row, then of a frame's joined views, then of a block."""
        if not isinstance(field.key, str):
            tokens = spec.shape if len(spec.shape) > 1 else (1, *spec.shape)
            self._shapes.append((len(views) * tokens[0], *tokens[1:]))
        if block:
            self._shapes.append((block * math.prod(self._shapes[-1]),))
        self.shape = self._shapes[-1]
        self._block, self._width = block or 1, views[0].table.width
        self.stats = self._join(stats) if stats else None
        self._computes = bool(stats) or views[0].logvar is not None

    @property
    def suffixes(self) -> list[str]:
        return ["_is_nan"] if self.field.nan == "mask" else []

    def gaps(self) -> tuple[Array, Array]:
        """The episodes and frames of the rows that no sample may take."""
        found = [table.gaps for table in self.tables if self.field.nan == "drop"]
        episodes, frames = np.concatenate([np.empty((2, 0), np.int64), *found], axis=1)
        return episodes, frames

    def count_gaps(self) -> int:
        return sum(int(view.table.rows.nonfinite[view.table.blocks].sum()) for view in self.views)

    def plan(self, picks: Picks, offsets: Array, lead: tuple[int, ...], backend: Backend) -> Read:
        """Do the arithmetic for many batches at once, and leave the bulky copying for each.

        `offsets` is `[T, 1]`, or `[T, samples]`. A sample gets the shape `[*lead, *self.shape]`.
        """
        views = [self._plan_view(at, picks, offsets, backend) for at in range(len(self.views))]
        is_float = self._computes or self._spec.dtype in FLOATS
        dtype = backend.floats if is_float else self._spec.dtype
        inner, shape = (len(offsets), len(views), self._width), (*lead, *self.shape)
        nbytes = len(offsets) * self._spec.nbytes
        step = max(1, _PIECE_BYTES // nbytes)

        def fill(out: Data, start: int) -> Batch:
            for at in range(0, len(out), step):
                room = out[at : at + step] if len(out) > step else out
                for view in views:
                    view(slice(start + at, start + at + len(room)), room)
            return self._replace_nan(out.reshape(len(out), *shape), backend, is_float)

        def read(these: slice) -> Batch:
            size = (these.stop - these.start, *inner)
            return fill(backend.output(self.name, size, dtype), these.start)

        if len(views) * nbytes > _NARROW_BYTES:
            return read
        # An action chunk is so small that calls would cost more than copies.
        whole = fill(backend.empty((len(picks.frames), *inner), dtype), 0)
        return lambda these: {name: backend.copy(values[these]) for name, values in whole.items()}

    def _plan_view(
        self, at: int, picks: Picks, offsets: Array, backend: Backend
    ) -> Callable[[slice, Data], None]:
        """The result fills view `at` of `[samples, T, views, width]`."""
        table, logvar = self.views[at]
        take = _plan_take(table, picks, offsets, backend)
        stored = backend.dtype(self._spec.dtype)
        needs_all = self._spec.dtype in _WIDER_THAN_FLOAT32 or backend.floats == "float64"
        work = backend.widest if needs_all else "float32"
        may_be_direct = len(self.views) == 1 and (work == self._spec.dtype or not self._computes)
        if logvar:
            take_logvar = _plan_take(logvar, picks, offsets, backend)
            seeds = noise.seeds(table.rows.key, picks, offsets)
        if self.stats:
            normalize = self._plan_normalize(self.stats, at, len(offsets), backend, work)

        def fill(these: slice, out: Data) -> None:
            is_direct = may_be_direct and out.dtype == stored
            rows = take(these, out if is_direct else None)
            if self._computes:
                rows = backend.cast(rows, work)
            if logvar:
                spread = backend.cast(take_logvar(these, None), work)
                spread *= 0.5
                backend.xp.exp(spread, out=spread)
                spread *= noise.normal(seeds[these], self._width, backend)
                rows += spread
            if self.stats:
                normalize(rows)
            if not is_direct:
                out[:, :, at] = rows

        return fill

    def _plan_normalize(
        self, stats: Stats, at: int, rows: int, backend: Backend, dtype: str
    ) -> Callable[[Data], None]:
        # Short samples go several to a row, since broadcasting along a short axis is slow.
        size = rows * self._width
        most = 64 if size < 64 else 1

        def spread() -> Array:
            both = np.array(
                [np.broadcast_to(by, self.shape) for by in (stats.mean, stats.std)], dtype
            )
            own = both.reshape(2, self._block, len(self.views), -1)[:, :, at].reshape(2, -1)
            return np.tile(own, most * rows // self._block)

        mean, std = backend.constant((self, at), spread)

        def normalize(values: Data) -> None:
            width = math.gcd(len(values), most) * size
            flat = values.reshape(-1, width)
            flat -= mean[:width]
            flat /= std[:width]

        return normalize

    def _replace_nan(self, values: Data, backend: Backend, is_float: bool) -> Batch:
        batch, nan = {self.name: values}, self.field.nan
        if nan == "mask" or (nan != "drop" and is_float):
            gaps = ~backend.xp.isfinite(values)
            if is_float:
                values[gaps] = 0 if nan == "mask" else float(nan)
            batch |= {self.name + suffix: gaps for suffix in self.suffixes}
        return batch

    def _join(self, stats: Sequence[Stats]) -> Stats:
        """Statistics that fit the values as a batch has them, so that they undo the scaling."""
        given = stats[0]
        if len(stats) > 1:
            moments = zip(*((each.mean, each.std) for each in stats), strict=True)
            given = Stats(*(np.reshape(views, self._shapes[1]) for views in moments))
        fitting = [shape for shape in self._shapes if _broadcasts(given.mean.shape, shape)]
        if not fitting:
            raise UsageError(
                f"The statistics for {self.name!r} have shape {list(given.mean.shape)}, and a row "
                f"of {self.tables[0].rows.key} has {list(self._spec.shape)}. Give statistics of a "
                "row's shape."
            )
        if len(self._shapes) == 1:
            return given
        spread = (np.broadcast_to(by, fitting[0]) for by in (given.mean, given.std))
        return Stats(*(np.resize(by, self.shape) for by in spread))


def _plan_take(
    table: Table, picks: Picks, offsets: Array, backend: Backend
) -> Callable[[slice, Data], Data]:
    """The result gathers `[samples, T, width]`, into the room that it is given, if any."""
    if table not in picks.located:
        shards, own = backend.locate(table, picks.blocks)
        if table.variants > 1:
            own += picks.frames * table.variants + picks.moment.below(table.variants, "variant")
        else:
            own += picks.frames
        picks.located[table] = shards, own
    shards, own = picks.located[table]
    rows, run = len(offsets), 1
    if table.variants > 1:
        offsets = offsets * table.variants
    elif offsets.shape[1] == 1 and (np.diff(offsets[:, 0]) == 1).all():
        offsets, run = offsets[:1], rows
    places = np.empty((len(own), len(offsets)), np.int64)
    for column, offset in zip(places.T, offsets, strict=True):
        np.add(own, offset, out=column)

    def take(these: slice, out: Data) -> Data:
        room = None if out is None else out.reshape(-1, run * table.width)
        taken = backend.take(
            table, None if shards is None else shards[these], places[these], run, room
        )
        return taken.reshape(-1, rows, table.width)

    return take


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    sides = zip(shape[::-1], onto[::-1], strict=False)
    return len(shape) <= len(onto) and all(side in (1, other) for side, other in sides)
