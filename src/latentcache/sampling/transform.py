"""Turn stored rows into a field's values.

The steps are: draw from the posterior, join the keys and take dimensions, subtract the reference,
normalise, cast, zero the padding, and replace NaN and infinity. A field skips those that it does
not ask for.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling.backend import AnyArray, Backend, BatchEntries, SampleIndices, Take
from latentcache.sampling.fields import RowField, Window
from latentcache.sampling.noise import noise_seeds, normal_noise
from latentcache.sampling.row_builder import RowBuilder, Rows, common_dtype
from latentcache.sampling.row_store import RowStore
from latentcache.sampling.stats import Stats, map_stats

_FLOAT16_MAX = 65504
_SMALL_SAMPLE_BYTES = 256
"""A field with at most this many bytes in a sample is made for a whole group of batches at once."""
_CHUNK_BYTES = 8 << 20
"""Rows are converted in chunks of this size, so that they are still in the processor's cache."""


RowChoice = tuple[SampleIndices, Array]
"""Samples, and the offsets from their frames to read, as `FieldTransform.plan` takes them."""


class KeyView(NamedTuple):
    """One of the keys that a field joins, which is usually one camera."""

    store: RowStore
    """The key's rows. For a posterior, these are the means."""
    logvar: RowStore | None = None
    """The log-variances, if the field draws from a posterior."""


class FieldTransform:
    """Makes one field's values from the rows that its reader chooses."""

    def __init__(
        self,
        name: str,
        field: RowField,
        builder: RowBuilder,
        views: Sequence[KeyView],
        reference: Sequence[RowStore],
        stats: Stats | None,
    ) -> None:
        """`views` are the builder's keys, and `reference` has those of its reference."""
        self.name, self.field, self.builder, self.views = name, field, builder, views
        self.stores = [store for view in views for store in view if store]
        self.reference = reference
        self.suffixes = ["_is_nan"] if field.nan == "mask" else []
        self._parts = len(views) if builder.is_plain else 1
        """The number of equal parts in which a row is made. Plain views need no joining first."""
        self._width = math.prod(builder.shape) // self._parts
        self._block, self._shape = 1, builder.shape
        if isinstance(field, Window) and field.block:
            self._block, self._shape = field.block, (field.block * math.prod(builder.shape),)
        self.stats = stats and self._fit_stats(stats)
        self._has_arithmetic = bool(stats or reference or views[0].logvar)
        stores = [*(view.store for view in views), *reference]
        self.row_dtype = common_dtype({store.spec.dtype for store in stores}, self._has_arithmetic)
        """The type in which the keys' rows are joined and computed with."""
        self._is_float = "float" in self.row_dtype

    def nonfinite_rows(self, *, of_reference: bool = False) -> tuple[Array, Array]:
        """Return the episodes and frames of the rows that no sample may read.

        Those are the rows with NaN or infinity in a dimension that the field takes, or none if the
        field replaces such values.
        """
        found = []
        if self.field.nan == "drop":
            stores, dims = self.stores, self.builder.read_dims()
            if of_reference and (reference := self.builder.reference):
                stores, dims = [*self.reference], reference.read_dims(self.builder.absolute)
            # A log-variance is not among the keys, and is checked in all of its dimensions.
            found = [_nonfinite_rows(store, dims.get(store.stored.key)) for store in stores]
        episodes, frames = np.concatenate([np.empty((2, 0), np.int64), *found], axis=1)
        return episodes, frames

    def count_nonfinite(self) -> int:
        """Count the rows with NaN or infinity, whatever the field does with them."""
        stores = [store for store, _ in self.views]
        if self.builder.is_plain:
            return sum(int(store.stored.nonfinite[store.blocks].sum()) for store in stores)
        dims, stores = self.builder.used_dims(), list({*stores, *self.reference})
        return sum(len(_nonfinite_rows(store, dims[store.stored.key])[0]) for store in stores)

    def plan(
        self,
        indices: SampleIndices,
        offsets: Array,
        time_shape: tuple[int, ...],
        backend: Backend,
        is_pad: Array | None = None,
        own_frame: RowChoice | None = None,
    ) -> BatchEntries:
        """Locate the rows of many batches at once, and return entries that copy them on demand.

        Args:
            indices: The samples.
            offsets: The T rows to read, counted from each sample's frame. The shape is `[T, 1]` if
                they are the same for all samples, and otherwise `[T, samples]`.
            time_shape: The axes into which a sample's T rows are arranged, after the batch axis.
            backend: The backend that makes the arrays.
            is_pad: The rows to replace with zeros, as a mask `[samples, *time_shape]`.
            own_frame: For a relative field, the row of the reference that each sample reads.
        """
        name, nan = self.name, self.field.nan
        if self.builder.is_plain:
            takes = [self._plan_view(view, indices, offsets, backend) for view in self.views]
        else:
            takes = [self._plan_built(indices, offsets, own_frame, backend)]
        if stats := self.stats:
            takes = [
                self._normalized(take, stats, part, indices, len(offsets), backend)
                for part, take in enumerate(takes)
            ]
        dtype = backend.float_dtype if self._is_float else self.row_dtype
        shape = (-1, *time_shape, *self._shape)
        sample_bytes = len(offsets) * sum(view.store.spec.nbytes for view in self.views)
        chunk = max(1, _CHUNK_BYTES * len(takes) // sample_bytes)
        is_as_stored = self.builder.is_plain and not self._has_arithmetic
        is_plain_copy = is_as_stored and len(takes) == 1 and dtype == self.row_dtype
        if dtype == "float16" and self.row_dtype != dtype:
            takes = [self._checked_for_float16(take) for take in takes]
        if dtype == "float16" and not isinstance(nan, str) and abs(nan) > _FLOAT16_MAX:
            raise self._float16_error()

        def make(start: int, count: int, out: AnyArray | None) -> AnyArray:
            """Return the values of `count` samples from `start` on, in `out` if that is given."""
            if is_plain_copy or (len(takes) == 1 and count <= chunk and out is None):
                out = backend.cast(takes[0](start, start + count, out), dtype)
            else:
                by_view = count, len(offsets), len(takes), self._width
                out = backend.empty(by_view, dtype) if out is None else out.reshape(by_view)
                for at in range(0, count, chunk):
                    for view, take in enumerate(takes):
                        rows = take(start + at, start + min(at + chunk, count), None)
                        out[at : at + chunk, :, view] = rows.reshape(-1, len(offsets), self._width)
            out = out.reshape(shape)
            if is_pad is not None:
                # torch cannot assign through a mask to some unsigned types.
                signed = out.view(backend.dtype(dtype.removeprefix("u")))
                signed[backend.put(is_pad[start : start + count])] = 0
            if nan != "drop" and nan != "mask":
                self._replace_nonfinite(out, float(nan), backend)
            return out

        size, total = indices.context.batch_size, len(indices.frames)
        if sample_bytes <= _SMALL_SAMPLE_BYTES:
            # For something as small as an action chunk, a call per batch costs more than the copy.
            values = make(0, total, None)
            if nan != "mask":
                return {name: backend.split(values, size)}
            mask = self._replace_nonfinite(values, 0, backend)
            return {name: backend.split(values, size), f"{name}_is_nan": backend.split(mask, size)}

        starts, batch_shape = range(0, total, size), (size, *shape[1:])
        if nan != "mask":
            return {name: (make(i, size, backend.buffer(name, batch_shape, dtype)) for i in starts)}

        # The values and the mask of a batch are made together, for whichever entry asks first.
        @lru_cache(maxsize=1)
        def values_and_mask(start: int) -> tuple[AnyArray, AnyArray]:
            values = make(start, size, backend.buffer(name, batch_shape, dtype))
            return values, self._replace_nonfinite(values, 0, backend)

        return {
            name: (values for values, _ in map(values_and_mask, starts)),
            f"{name}_is_nan": (mask for _, mask in map(values_and_mask, starts)),
        }

    def _compute_dtype(self, backend: Backend) -> str:
        """Return `row_dtype`, made as wide as the batch's type asks and the device allows."""
        is_wide = self._has_arithmetic and backend.float_dtype == "float64"
        return backend.widest_float if is_wide or self.row_dtype == "float64" else self.row_dtype

    def _plan_view(
        self, view: KeyView, indices: SampleIndices, offsets: Array, backend: Backend
    ) -> Take:
        """Plan to copy the rows of one key, and to draw from their posterior."""
        store, logvar = view
        take = backend.plan_rows(store, indices, offsets)
        if not logvar:
            return take
        take_logvar = backend.plan_rows(logvar, indices, offsets)
        dtype = self._compute_dtype(backend)
        seeds = noise_seeds(store.stored, indices, offsets)

        def draw(start: int, stop: int, _: None) -> AnyArray:
            """Add `eps * exp(logvar / 2)`, in place to avoid temporary arrays."""
            rows = backend.cast(take(start, stop, None), dtype)
            term = backend.cast(take_logvar(start, stop, None), dtype)
            term *= 0.5
            backend.xp.exp(term, out=term)
            term *= normal_noise(seeds[start:stop], store.width, backend).reshape(rows.shape)
            rows += term
            return rows

        return draw

    def _plan_built(
        self, indices: SampleIndices, offsets: Array, own_frame: RowChoice | None, backend: Backend
    ) -> Take:
        """Plan to copy the rows of all keys, build the field's rows, and subtract the reference."""
        builder, dtype = self.builder, self._compute_dtype(backend)
        takes = [self._plan_view(view, indices, offsets, backend) for view in self.views]
        reference = [backend.plan_rows(store, *own_frame) for store in self.reference if own_frame]

        def rows_of(keys: RowBuilder, takes: list[Take], start: int, stop: int) -> Rows:
            return {
                key: backend.cast(take(start, stop, None), dtype).reshape(stop - start, -1, *shape)
                for key, shape, take in zip(keys.keys, keys.shapes, takes, strict=True)
            }

        def build(start: int, stop: int, _: None) -> AnyArray:
            rows = builder.build(rows_of(builder, takes, start, stop))
            if builder.reference:
                with np.errstate(invalid="ignore"):  # The field's `nan` deals with infinity.
                    rows -= builder.origin(rows_of(builder.reference, reference, start, stop))
            return rows

        return build

    def _normalized(
        self,
        take: Take,
        stats: Stats,
        part: int,
        indices: SampleIndices,
        rows: int,
        backend: Backend,
    ) -> Take:
        """Wrap `take` to normalise one part of the rows. A sample has `rows` of them.

        `indices` lets a subclass choose the statistics by sample.
        """
        # Broadcasting along a short axis is slow. So the statistics are repeated to cover a whole
        # sample, or up to 64 samples if those are short.
        sample_size, dtype = rows * self._width, self._compute_dtype(backend)
        max_samples = 64 if sample_size < 64 else 1
        repeated = partial(self._repeated, part=part, rows=max_samples * rows, dtype=dtype)
        mean = backend.constant((self, part, "mean"), lambda: repeated(stats.mean))
        std = backend.constant((self, part, "std"), lambda: repeated(stats.std))

        def normalized(start: int, stop: int, _: None) -> AnyArray:
            width = math.gcd(stop - start, max_samples) * sample_size
            values = backend.cast(take(start, stop, None), dtype).reshape(-1, width)
            values -= mean[:width]
            values /= std[:width]
            return values

        return normalized

    def _repeated(self, statistic: Array, part: int, rows: int, dtype: str) -> Array:
        """Return one part of a statistic, repeated to cover `rows` rows."""
        joined = np.broadcast_to(statistic, self._shape).astype(dtype)
        own = joined.reshape(self._block, self._parts, -1)[:, part]
        return np.tile(own.ravel(), rows // self._block)

    def _checked_for_float16(self, take: Take) -> Take:
        """Wrap `take` to raise an error for any finite value that float16 would make infinite."""

        def checked(start: int, stop: int, out: AnyArray) -> AnyArray:
            rows = take(start, stop, out)
            magnitudes = abs(rows)
            if ((magnitudes > _FLOAT16_MAX) & (magnitudes < math.inf)).any():
                raise self._float16_error()
            return rows

        return checked

    def _float16_error(self) -> UsageError:
        return UsageError(
            f"{self.name!r} has values beyond float16's {_FLOAT16_MAX:,}. Use bfloat16 or "
            "float32, or scale it otherwise."
        )

    def _replace_nonfinite(self, values: AnyArray, fill: float, backend: Backend) -> AnyArray:
        """Replace NaN and infinity with `fill` in place, and return a mask of where they were."""
        mask = ~backend.xp.isfinite(values)
        if self._is_float:
            values[mask] = fill
        return mask

    def _fit_stats(self, stats: Stats) -> Stats:
        """Return statistics in the shape that the field has in a batch, for `Samples.stats`."""
        # A user's own statistics may describe one view's row, the joined row, or a whole block.
        shapes = [self.builder.shape, self._shape]
        if self.builder.join == "views":
            shapes.insert(0, replace(self.builder, join=None).shape)
        fitting = [shape for shape in shapes if _broadcasts(stats.mean.shape, shape)]
        if not fitting:
            served = "" if self.builder.is_plain else ", as this field serves it,"
            raise UsageError(
                f"The statistics for {self.name!r} have shape {list(stats.mean.shape)}, and a row "
                f"of {self.builder.keys[0]}{served} has {list(shapes[0])}. Give statistics of a "
                "row's shape."
            )
        if self.builder.join is None and not getattr(self.field, "block", None):
            return stats
        return map_stats(lambda a: np.resize(np.broadcast_to(a, fitting[0]), self._shape), stats)


def _nonfinite_rows(store: RowStore, dims: list[int] | None) -> tuple[Array, Array]:
    """Return the episodes and frames of the rows with NaN or infinity in these dimensions."""
    episodes, frames = store.nonfinite_rows
    width = store.spec.shape[-1] if store.spec.shape else 1
    if dims is None or len(dims) == width or not len(episodes):
        return episodes, frames
    chunks = store._scan(episodes, frames, np.ones_like(frames))
    taken = (chunk.reshape(len(chunk), -1, width)[..., dims] for chunk in chunks)
    is_bad = np.concatenate([~np.isfinite(values).all((1, 2)) for values in taken])
    return episodes[is_bad], frames[is_bad]


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    """Tell whether an array of `shape` can be broadcast to the shape `onto`."""
    axes = zip(shape[::-1], onto[::-1], strict=False)
    return len(shape) <= len(onto) and all(size in (1, target) for size, target in axes)
