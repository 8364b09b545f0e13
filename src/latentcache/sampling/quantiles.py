"""Find each element's extremes and exact quantiles, in memory that does not grow with the rows.

The quantiles are found by radix selection. Each value is read as an unsigned integer that sorts as
the value does. One pass over the rows counts the values by their first few bits, which gives those
bits of the wanted value. The next pass counts the following bits of the values that begin alike.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from latentcache._util.types import Array

Scan = Callable[[], Iterator[Array]]
"""Each call yields the same rows, as chunks `[rows, width]` that the caller must not change."""

_MAX_COUNTERS = 1 << 21
"""Wide rows are counted by fewer bits in a pass, to keep to about this many counters."""
_MAX_BITS = 11


def extremes(scan: Scan, width: int) -> tuple[Array, Array, Array]:
    """Return each element's lowest and highest finite value, and its number of finite values.

    An element that is never finite gets the range -1 to 1.
    """
    low, high, count = np.full(width, np.inf), np.full(width, -np.inf), np.zeros(width, np.int64)
    for chunk in scan():
        # If rows are narrow, NumPy reduces far faster after they are transposed in memory too.
        dtype = np.promote_types(_exact_float(chunk.dtype), np.float32)
        values = np.array(chunk.T, dtype, order="C" if width < 32 else "K")
        is_finite = np.isfinite(values)
        values[~is_finite] = np.nan
        low, high = (
            np.fmin(low, np.fmin.reduce(values, 1)),
            np.fmax(high, np.fmax.reduce(values, 1)),
        )
        count += is_finite.sum(1)
    return np.where(count > 0, low, -1), np.where(count > 0, high, 1), count


def tail_quantiles(scan: Scan, count: Array, tail: float) -> tuple[Array, Array]:
    """Return each element's quantiles at `tail` and `1 - tail`, or zeros if it is never finite.

    `count` is each element's number of finite values. As in `numpy.quantile`, a quantile is
    interpolated between the two sorted values on either side of it.
    """
    last = (count - 1).clip(min=0)
    rank = tail * last
    outer, inner = np.floor(rank).astype(np.int64), np.ceil(rank).astype(np.int64)
    found = _select(scan, np.array([outer, last - outer, inner, last - inner]))
    outers, inners = np.where(count > 0, found, 0).reshape(2, 2, -1)
    low, high = outers + (inners - outers) * (rank % 1)
    return low, high


def _select(scan: Scan, ranks: Array) -> Array:
    """Return the value that each element has at each of `ranks`, `[n, width]`, once sorted."""
    dtype = _exact_float(next(scan()).dtype)
    unsigned, width = np.dtype(f"u{dtype.itemsize}"), ranks.shape[1]
    most_bits = min(max(int(math.log2(_MAX_COUNTERS / ranks.size)), 2), _MAX_BITS)
    known = np.zeros(ranks.shape, unsigned)  # The leading bits of each wanted value.
    unknown_bits = 8 * dtype.itemsize
    while unknown_bits:
        is_first = unknown_bits == 8 * dtype.itemsize
        bits = min(most_bits, unknown_bits)
        unknown_bits -= bits
        # In the first pass no bits are known, so one set of counts serves all the ranks.
        counts = np.zeros((1 if is_first else len(ranks), width << bits), np.int64)
        for chunk in scan():
            leading = _sort_keys(chunk.astype(dtype, copy=False)) >> unknown_bits
            if is_first:
                np.add.at(
                    counts[0], (leading.astype(np.int64) + (np.arange(width) << bits)).ravel(), 1
                )
                continue
            prefixes = leading >> bits
            for wanted, own_counts in zip(known, counts, strict=True):
                alike = np.flatnonzero(prefixes == wanted)
                digits = (leading.take(alike) & (1 << bits) - 1).astype(np.int64)
                np.add.at(own_counts, (alike % width << bits) + digits, 1)
        counts = counts.reshape(-1, width, 1 << bits)
        is_before = counts.cumsum(2) <= ranks[..., None]
        ranks = ranks - np.sum(np.broadcast_to(counts, is_before.shape), 2, where=is_before)
        known = known << bits | is_before.sum(2).astype(unsigned)
    sign = unsigned.type(1 << 8 * dtype.itemsize - 1)
    with np.errstate(invalid="ignore"):  # An element that is never finite may give NaN.
        return np.where(known & sign, known ^ sign, ~known).view(dtype).astype(float)


def _sort_keys(values: Array) -> Array:
    """Return unsigned integers in the order of the floats. NaN and infinity come last."""
    size = values.dtype.itemsize
    signed = values.view(f"i{size}")
    # Flip every bit of a negative number, and only the sign of any other.
    keys: Array = signed >> 8 * size - 1 | np.iinfo(signed.dtype).min
    keys ^= signed
    keys[~np.isfinite(values)] = -1
    return keys.view(f"u{size}")


def _exact_float(dtype: np.dtype) -> np.dtype:
    """Return the NumPy floating-point type in which values of `dtype` are compared."""
    return np.dtype(np.float32) if dtype.name == "bfloat16" else np.promote_types(dtype, np.float16)
