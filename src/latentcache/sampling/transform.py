"""Turn stored rows into a field's values.

The steps are: draw from the posterior, normalise, join the keys and cast, zero the padding, and
replace NaN and infinity. A field skips those that it does not ask for.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling import rng
from latentcache.sampling.backend import AnyArray, Backend, BatchEntries, SampleIndices, Take
from latentcache.sampling.fields import RowField, Window
from latentcache.sampling.row_store import RowStore
from latentcache.sampling.stats import Stats
from latentcache.store.snapshot import StoredKey

_WIDER_THAN_FLOAT32 = ("float64", "int32", "int64", "uint32", "uint64")
_FLOAT16_MAX = 65504
_SMALL_SAMPLE_BYTES = 256
"""A field with at most this many bytes in a sample is made for a whole group of batches at once."""
_CHUNK_BYTES = 8 << 20
"""Rows are converted in chunks of this size, so that they are still in the processor's cache."""
_NOISE_LEVELS = 1 << 16
"""A posterior's noise takes this many distinct values."""


class KeyView(NamedTuple):
    """One of the keys that a field joins, which is usually one camera."""

    store: RowStore
    """The key's rows. For a posterior, these are the means."""
    logvar: RowStore | None = None
    """The log-variances, if the field draws from a posterior."""


class FieldTransform:
    """Makes one field's values from the rows that its reader chooses."""

    def __init__(
        self, name: str, field: RowField, views: Sequence[KeyView], stats: Sequence[Stats]
    ) -> None:
        """`stats` has one item for all the views, or one for each, or none."""
        self.name, self.field, self.views = name, field, views
        self.stores = [store for view in views for store in view if store]
        self.suffixes = ["_is_nan"] if field.nan == "mask" else []
        self._spec, self._width = views[0].store.spec, views[0].store.width
        shape = self._spec.shape
        self._shapes = [shape]
        """A row's shape, then the shapes after joining keys and a `block`, where those apply."""
        if not isinstance(field.key, str):
            tokens, *rest = shape if len(shape) > 1 else (1, *shape)
            self._shapes.append((len(views) * tokens, *rest))
        self._block = 1
        if isinstance(field, Window) and field.block:
            self._block = field.block
            self._shapes.append((field.block * math.prod(self._shapes[-1]),))
        self.stats = self._join_stats(stats) if stats else None
        self._has_arithmetic = bool(stats) or views[0].logvar is not None
        self._is_float = self._has_arithmetic or "float" in self._spec.dtype

    def nonfinite_rows(self) -> tuple[Array, Array]:
        """Return the episodes and frames of the rows that no sample may read.

        Those are the rows with NaN or infinity, or none if the field replaces such values.
        """
        found = [store.nonfinite_rows for store in self.stores if self.field.nan == "drop"]
        episodes, frames = np.concatenate([np.empty((2, 0), np.int64), *found], axis=1)
        return episodes, frames

    def count_nonfinite(self) -> int:
        """Count the rows with NaN or infinity, whatever the field does with them."""
        return sum(int(store.stored.nonfinite[store.blocks].sum()) for store, _ in self.views)

    def plan(
        self,
        indices: SampleIndices,
        offsets: Array,
        time_shape: tuple[int, ...],
        backend: Backend,
        is_pad: Array | None = None,
    ) -> BatchEntries:
        """Locate the rows of many batches at once, and return entries that copy them on demand.

        Args:
            indices: The samples.
            offsets: The T rows to read, counted from each sample's frame. The shape is `[T, 1]` if
                they are the same for all samples, and otherwise `[T, samples]`.
            time_shape: The axes into which a sample's T rows are arranged, after the batch axis.
            backend: The backend that makes the arrays.
            is_pad: The rows to replace with zeros, as a mask `[samples, *time_shape]`.
        """
        name, nan = self.name, self.field.nan
        takes = [self._plan_view(i, indices, offsets, backend) for i in range(len(self.views))]
        dtype = backend.float_dtype if self._is_float else self._spec.dtype
        shape = (-1, *time_shape, *self._shapes[-1])
        view_bytes = len(offsets) * self._spec.nbytes
        chunk = max(1, _CHUNK_BYTES // view_bytes)
        is_plain_copy = len(takes) == 1 and dtype == self._spec.dtype and not self._has_arithmetic
        if dtype == "float16" and (self._has_arithmetic or self._spec.dtype != dtype):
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
        if len(takes) * view_bytes <= _SMALL_SAMPLE_BYTES:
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

    def _plan_view(self, i: int, indices: SampleIndices, offsets: Array, backend: Backend) -> Take:
        """Plan to copy the rows of view `i`, draw from their posterior, and normalise them."""
        store, logvar = self.views[i]
        take = backend.plan_rows(store, indices, offsets)
        if not self._has_arithmetic:
            return take
        is_wide = self._spec.dtype in _WIDER_THAN_FLOAT32 or backend.float_dtype == "float64"
        dtype = backend.widest_float if is_wide else "float32"
        if logvar:
            take_logvar = backend.plan_rows(logvar, indices, offsets)
            seeds = _noise_seeds(store.stored, indices, offsets)
        if self.stats:
            normalize = self._plan_normalize(self.stats, i, len(offsets), backend, dtype)

        def compute(start: int, stop: int, _: None) -> AnyArray:
            rows = backend.cast(take(start, stop, None), dtype)
            if logvar:  # Add `eps * exp(logvar / 2)`, in place to avoid temporary arrays.
                term = backend.cast(take_logvar(start, stop, None), dtype)
                term *= 0.5
                backend.xp.exp(term, out=term)
                term *= _normal_noise(seeds[start:stop], self._width, backend).reshape(rows.shape)
                rows += term
            if self.stats:
                normalize(rows, stop - start)
            return rows

        return compute

    def _plan_normalize(
        self, stats: Stats, view: int, rows: int, backend: Backend, dtype: str
    ) -> Callable[[AnyArray, int], None]:
        """Return `normalize(values, samples)`, which scales one view's rows in place.

        `rows` is the number of rows in a sample.
        """
        # Broadcasting along a short axis is slow. So the statistics are repeated to cover a whole
        # sample, or up to 64 samples if those are short.
        sample_size = rows * self._width
        max_samples = 64 if sample_size < 64 else 1

        def repeated(statistic: Array) -> Array:
            joined = np.broadcast_to(statistic, self._shapes[-1]).astype(dtype)
            own = joined.reshape(self._block, len(self.views), -1)[:, view]
            return np.tile(own.ravel(), max_samples * rows // self._block)

        mean = backend.constant((self, view, "mean"), lambda: repeated(stats.mean))
        std = backend.constant((self, view, "std"), lambda: repeated(stats.std))

        def normalize(values: AnyArray, samples: int) -> None:
            width = math.gcd(samples, max_samples) * sample_size
            flat = values.reshape(-1, width)
            flat -= mean[:width]
            flat /= std[:width]

        return normalize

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

    def _join_stats(self, stats: Sequence[Stats]) -> Stats:
        """Return statistics in the shape that the field has in a batch, for `Samples.stats`."""
        joined = stats[0]
        if len(stats) > 1:
            means, stds = [each.mean for each in stats], [each.std for each in stats]
            joined = Stats(np.reshape(means, self._shapes[1]), np.reshape(stds, self._shapes[1]))
        # A user's own statistics may describe a row, the joined keys, or a whole block.
        fitting = [shape for shape in self._shapes if _broadcasts(joined.mean.shape, shape)]
        if not fitting:
            raise UsageError(
                f"The statistics for {self.name!r} have shape {list(joined.mean.shape)}, and a row "
                f"of {self.stores[0].stored.key} has {list(self._spec.shape)}. Give statistics of "
                "a row's shape."
            )
        if len(self._shapes) == 1:
            return joined
        mean, std = (np.broadcast_to(each, fitting[0]) for each in (joined.mean, joined.std))
        return Stats(np.resize(mean, self._shapes[-1]), np.resize(std, self._shapes[-1]))


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    """Tell whether an array of `shape` can be broadcast to the shape `onto`."""
    axes = zip(shape[::-1], onto[::-1], strict=False)
    return len(shape) <= len(onto) and all(size in (1, target) for size, target in axes)


def _noise_seeds(mean: StoredKey, indices: SampleIndices, offsets: Array) -> Array:
    """Return a 64-bit seed for each sample and offset, as `[samples, T]`.

    It depends only on the run's seed, the epoch, the sample's position and the row's key and frame.
    So two fields of one sample get the same noise for the same frame, and neither the device nor
    the batch size changes it.
    """
    context = indices.context
    key = rng.keys(f"noise:{mean.key}", context.seed, context.epoch)[0]
    frame_ids = mean.snapshot.uids[indices.blocks].view(np.int64) + indices.frames + offsets
    return np.ascontiguousarray(rng.bits(rng.bits(key, context.positions), frame_ids).T)


def _normal_noise(seeds: Array, width: int, backend: Backend) -> AnyArray:
    """Return `width` standard normal values for each seed, as float32 `[*seeds.shape, width]`."""
    # Each word of 64 random bits is cut into four 16-bit indices into the table of quantiles.
    counters = np.arange((width + 3) // 4) * rng.GAMMA
    words = rng.mix(backend.put(seeds)[..., None] + backend.put(counters))
    levels = backend.cast(words.view(backend.dtype("int16"))[..., :width], "int32")
    return backend.constant("quantiles", _normal_quantiles)[levels]


@cache
def _normal_quantiles() -> Array:
    """Return the standard normal's quantiles at evenly spaced probabilities."""
    probabilities = (np.arange(_NOISE_LEVELS) + 0.5) / _NOISE_LEVELS
    return np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())), np.float32)
