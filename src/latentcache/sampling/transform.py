"""From stored rows to a field's values: views joined, posteriors drawn, normalised, filled."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling import noise
from latentcache.sampling.backend import FLOATS, Backend, Data, SampleIndices, Take
from latentcache.sampling.fields import RowField, Window
from latentcache.sampling.row_store import RowStore
from latentcache.sampling.stats import Stats

Columns = dict[str, Iterable[Data]]
"""For each name in a batch, its value in one batch after another."""

_WIDER_THAN_FLOAT32 = ("float64", "int32", "int64", "uint32", "uint64")
_LARGEST_FLOAT16 = 65504
_NARROW_BYTES = 256
_PIECE_BYTES = 8 << 20
"""Rows are converted so many at a time that they are still in the processor's cache."""


class KeyView(NamedTuple):
    """One key."""

    table: RowStore
    logvar: RowStore | None = None
    """Where rows are drawn."""


class FieldTransform:
    def __init__(
        self, name: str, field: RowField, views: Sequence[KeyView], stats: Sequence[Stats]
    ) -> None:
        """`stats` has one for all views, or one for each, or none."""
        self.name, self.field, self.views = name, field, views
        self.tables = [table for view in views for table in view if table]
        self.suffixes = ["_is_nan"] if field.nan == "mask" else []
        self._spec = spec = views[0].table.spec
        self._shapes = [spec.shape]
        """Of a row, then of a frame's joined views, then of a block."""
        if not isinstance(field.key, str):
            tokens = spec.shape if len(spec.shape) > 1 else (1, *spec.shape)
            self._shapes.append((len(views) * tokens[0], *tokens[1:]))
        if block := isinstance(field, Window) and field.block:
            self._shapes.append((block * math.prod(self._shapes[-1]),))
        self._block, self._width = block or 1, views[0].table.width
        self.stats = self._join(stats) if stats else None
        self._computes = bool(stats) or views[0].logvar is not None
        self._is_float = self._computes or spec.dtype in FLOATS

    def gaps(self) -> tuple[Array, Array]:
        """The episodes and frames of the rows that no sample may take."""
        found = [table.gaps for table in self.tables if self.field.nan == "drop"]
        episodes, frames = np.concatenate([np.empty((2, 0), np.int64), *found], axis=1)
        return episodes, frames

    def count_gaps(self) -> int:
        return sum(int(view.table.rows.nonfinite[view.table.blocks].sum()) for view in self.views)

    def plan(
        self,
        picks: SampleIndices,
        offsets: Array,
        lead: tuple[int, ...],
        backend: Backend,
        blanks: Array | None = None,
    ) -> Columns:
        """Do the arithmetic for many batches at once, and leave the bulky copying for each.

        `offsets` is `[T, 1]` or `[T, samples]`, and a sample's T rows get the shape `lead`. They
        are zero where `blanks`, `[samples, *lead]`, is true.
        """
        takes = [self._plan_view(at, picks, offsets, backend) for at in range(len(self.views))]
        dtype = backend.floats if self._is_float else self._spec.dtype
        shape, nbytes = (-1, *lead, *self._shapes[-1]), len(offsets) * self._spec.nbytes
        step, masks = max(1, _PIECE_BYTES // nbytes), list[Data]()
        fits_as_stored = len(takes) == 1 and dtype == self._spec.dtype and not self._computes
        if dtype == "float16" and (self._computes or self._spec.dtype != dtype):
            takes = [self._within_float16(take) for take in takes]
        if dtype == "float16" and not isinstance(self.field.nan, str):
            self._require_float16(abs(self.field.nan) > _LARGEST_FLOAT16)

        def make(first: int, count: int, out: Data | None) -> Data:
            if fits_as_stored or (len(takes) == 1 and count <= step and out is None):
                out = backend.cast(takes[0](first, first + count, out), dtype)
            else:
                inner = count, len(offsets), len(takes), self._width
                out = backend.empty(inner, dtype) if out is None else out.reshape(inner)
                for at in range(0, count, step):
                    for view, take in enumerate(takes):
                        rows = take(first + at, first + min(at + step, count), None)
                        out[at : at + step, :, view] = rows.reshape(-1, len(offsets), self._width)
            out = out.reshape(shape)
            if blanks is not None:
                # torch cannot write to some elements of unsigned types.
                signed = out.view(backend.dtype(dtype.removeprefix("u")))
                signed[backend.put(blanks[first : first + count])] = 0
            if self.field.nan != "drop":
                masks[:] = [self._fill_gaps(out, backend)]
            return out

        size, total = picks.moment.batch_size, len(picks.frames)
        if len(takes) * nbytes <= _NARROW_BYTES:
            # An action chunk is so small that calls would cost more than copies.
            columns: Columns = {self.name: backend.split(make(0, total, None), size)}
            return columns | {
                self.name + end: backend.split(masks[0], size) for end in self.suffixes
            }

        def batches() -> Iterator[Data]:
            for first in range(0, total, size):
                yield make(first, size, backend.buffer(self.name, (size, *shape[1:]), dtype))

        latest = (masks[0] for _ in range(0, total, size))
        return {self.name: batches()} | {self.name + end: latest for end in self.suffixes}

    def _plan_view(self, at: int, picks: SampleIndices, offsets: Array, backend: Backend) -> Take:
        table, logvar = self.views[at]
        take = _plan_take(table, picks, offsets, backend)
        if not self._computes:
            return take
        needs_all = self._spec.dtype in _WIDER_THAN_FLOAT32 or backend.floats == "float64"
        dtype = backend.widest if needs_all else "float32"
        if logvar:
            take_logvar = _plan_take(logvar, picks, offsets, backend)
            seeds = noise.seeds(table.rows, picks, offsets)
        if self.stats:
            normalize = self._plan_normalize(self.stats, at, len(offsets), backend, dtype)

        def compute(first: int, stop: int, _: None) -> Data:
            rows = backend.cast(take(first, stop, None), dtype)
            if logvar:
                spread = backend.cast(take_logvar(first, stop, None), dtype)
                spread *= 0.5
                backend.xp.exp(spread, out=spread)
                spread *= noise.normal(seeds[first:stop], self._width, backend).reshape(rows.shape)
                rows += spread
            if self.stats:
                normalize(rows, stop - first)
            return rows

        return compute

    def _plan_normalize(
        self, stats: Stats, at: int, rows: int, backend: Backend, dtype: str
    ) -> Callable[[Data, int], None]:
        # Short samples go several to a row, since broadcasting along a short axis is slow.
        size = rows * self._width
        most = 64 if size < 64 else 1

        def spread(by: Array) -> Array:
            whole = np.broadcast_to(by, self._shapes[-1]).astype(dtype)
            own = whole.reshape(self._block, len(self.views), -1)[:, at]
            return np.tile(own.ravel(), most * rows // self._block)

        mean = backend.constant((self, at, "mean"), lambda: spread(stats.mean))
        std = backend.constant((self, at, "std"), lambda: spread(stats.std))

        def normalize(values: Data, samples: int) -> None:
            width = math.gcd(samples, most) * size
            flat = values.reshape(-1, width)
            flat -= mean[:width]
            flat /= std[:width]

        return normalize

    def _within_float16(self, take: Take) -> Take:
        def checked(first: int, stop: int, out: Data) -> Data:
            sizes = abs(rows := take(first, stop, out))
            self._require_float16(((sizes > _LARGEST_FLOAT16) & (sizes < math.inf)).any())
            return rows

        return checked

    def _require_float16(self, overflows: bool) -> None:
        if overflows:
            raise UsageError(
                f"{self.name!r} has values beyond float16's {_LARGEST_FLOAT16:,}. Use bfloat16 or "
                "float32, or scale it otherwise."
            )

    def _fill_gaps(self, values: Data, backend: Backend) -> Data:
        """Returns where they were."""
        gaps = ~backend.xp.isfinite(values)
        if self._is_float:
            values[gaps] = 0 if self.field.nan == "mask" else float(self.field.nan)
        return gaps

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
        return Stats(*(np.resize(by, self._shapes[-1]) for by in spread))


def _plan_take(table: RowStore, picks: SampleIndices, offsets: Array, backend: Backend) -> Take:
    span, run = backend.span(table), 1
    if table not in picks.located:
        rows = picks.frames
        if table.variants > 1:
            rows = rows * table.variants + picks.moment.below(table.variants, "variant")
        picks.located[table] = span.starts.take(picks.blocks) + rows * span.step
    if table.variants == 1 == offsets.shape[1] and _is_run(offsets[:, 0].tolist()):
        offsets, run = offsets[:1], len(offsets)
    places = np.empty((len(picks.frames), len(offsets)), np.int64)
    np.add(picks.located[table], offsets * (table.variants * span.step), out=places.T, order="C")
    return backend.plan_take(table, places, run)


def _is_run(offsets: list[int]) -> bool:
    return offsets == list(range(offsets[0], offsets[0] + len(offsets)))


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    sides = zip(shape[::-1], onto[::-1], strict=False)
    return len(shape) <= len(onto) and all(side in (1, other) for side, other in sides)
