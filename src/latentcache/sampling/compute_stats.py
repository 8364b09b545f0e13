"""Compute statistics for each element of a row, without NaN or infinity, and save slow results."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import digest
from latentcache._util.types import Array, Json
from latentcache.errors import warn
from latentcache.sampling.quantiles import Scan, extremes, tail_quantiles
from latentcache.sampling.row_store import RowStore
from latentcache.sampling.stats import NO_SPREAD, Method, Stats
from latentcache.store.directory import STATS_NOTE
from latentcache.store.snapshot import Snapshot, StoredKey

_log = logging.getLogger(__name__)

_TAIL = 0.01
"""The method "quantile" maps the quantiles at this fraction from each end to -1 and 1."""
_MAX_NORMALIZED = 100
"""Quantiles that would scale a seldom-used element beyond this give way to its extremes."""
_MAX_OUTLIERS = 0.001
"""Up to this fraction of an element's values may exceed that limit as outliers."""
_NOISE = 1e-4
"""Quantiles within this distance of their middle span only the noise of a sensor at rest."""
_MIN_BYTES_TO_SAVE = 8 << 20
"""The statistics of fewer bytes are quick to compute again, so they are not saved."""


class Values(NamedTuple):
    """The rows to compute statistics of."""

    label: str
    """What messages call them."""
    shape: tuple[int, ...]
    """The shape of one row."""
    nbytes: int
    scan: Scan
    identity: Callable[[], tuple[str, ...]]
    """Returns texts that change whenever the rows do."""


def compute_stats(stored: StoredKey, episodes: Array, method: Method) -> Stats:
    """Return the statistics of a key over those of the episodes for which it has rows."""
    episodes = episodes[stored.present[episodes]]
    store = RowStore(stored, episodes)

    def identity() -> tuple[str, ...]:
        return stored.identity(episodes), stored.tensor

    values = Values(stored.key, store.spec.shape, store.nbytes, store.scan, identity)
    return stats_of(values, method, stored.snapshot)


def compute_range(stored: StoredKey, episodes: Array) -> tuple[Array, Array]:
    """Return the lowest and the highest value of each element of a key's row."""
    span = compute_stats(stored, episodes, "minmax")
    return span.mean - span._given_std, span.mean + span._given_std


def stats_of(values: Values, method: Method, snapshot: Snapshot) -> Stats:
    """Compute statistics. A slow result is saved as a note in the cache, if that is writable."""
    if values.nbytes < _MIN_BYTES_TO_SAVE:
        return _from_note(_compute(values, method), values)
    name = STATS_NOTE + digest(*values.identity(), method)
    if not (note := snapshot.folder.read_note(name)):
        _log.info("Computing the %s statistics of %s", method, values.label)
        note = _compute(values, method)
        if snapshot.verify:  # Unchecked rows may be damaged, and a note would outlast a repair.
            with suppress(OSError):
                snapshot.folder.write_note(name, note)
    return _from_note(note, values)


def _from_note(note: Json, values: Values) -> Stats:
    if dims := note.get("beyond_limit"):
        where = f"dimension {text.spans(dims)}" if len(dims) < 10 else f"{len(dims):,} dimensions"
        warn(
            f"In {where} of {values.label}, a few values lie so far from the rest that the 1% and "
            f"99% quantiles would scale them beyond {_MAX_NORMALIZED}, as with a gripper that "
            "seldom moves. The smallest and largest value are mapped to -1 and 1 there instead. "
            "If those few values are faults, leave out their episodes, or give your own lc.Stats."
        )
    return Stats(note["mean"], note["std"])


def _compute(values: Values, method: Method) -> Json:
    """Return the statistics in the form in which they are saved."""
    width, note = math.prod(values.shape), {}
    if method == "zscore":
        mean, std = _mean_and_std(values.scan, width)
    else:
        low, high, count = extremes(values.scan, width)
        if method == "quantile":
            low, high, is_beyond = _bounded_quantiles(values.scan, low, high, count)
            dims = np.flatnonzero(is_beyond) % (values.shape[-1] if values.shape else 1)
            note = {"beyond_limit": np.unique(dims).tolist()}
        mean, std = (high + low) / 2, (high - low) / 2
    return note | {
        "mean": mean.reshape(values.shape).tolist(),
        "std": std.reshape(values.shape).tolist(),
    }


def _bounded_quantiles(
    scan: Scan, lowest: Array, highest: Array, count: Array
) -> tuple[Array, Array, Array]:
    """Return the values to map to -1 and 1, and where the quantiles would have broken the limit."""
    low, high = tail_quantiles(scan, count, _TAIL)
    middle, half = (high + low) / 2, (high - low) / 2
    limit = _MAX_NORMALIZED * np.maximum(half, NO_SPREAD)
    are_equal = ~(low < high)  # This includes an element that is never finite.
    is_beyond = ~are_equal & (np.maximum(highest - middle, middle - lowest) > limit)
    if is_beyond.any():
        # Quantiles are chosen so that rare outliers do not shrink all the other values.
        far = np.zeros_like(count)
        for values, is_bad in _chunks(scan, len(count)):
            far += ((abs(values - middle[:, None]) > limit[:, None]) & ~is_bad).sum(1)
        is_beyond &= (far > _MAX_OUTLIERS * count) | (half < _NOISE)
    # Quantiles that are as good as equal would leave the few other values unscaled.
    use_extremes = are_equal | is_beyond | (half <= NO_SPREAD)
    return np.where(use_extremes, lowest, low), np.where(use_extremes, highest, high), is_beyond


def _chunks(scan: Scan, width: int) -> Iterator[tuple[Array, Array]]:
    """Yield the rows in chunks, as float64 `[width, rows]` with a mask of the non-finite values."""
    for chunk in scan():
        # If rows are narrow, NumPy reduces far faster after they are transposed in memory too.
        values = np.array(chunk.T, float, order="C" if width < 32 else "K")
        yield values, ~np.isfinite(values)


def _mean_and_std(scan: Scan, width: int) -> tuple[Array, Array]:
    """Return each element's mean and standard deviation, or 0 and 1 if it is never finite."""
    count = mean = squares = np.zeros(width)
    for values, is_bad in _chunks(scan, width):
        added = values.shape[1] - is_bad.sum(1)
        values[is_bad] = 0
        chunk_mean = values.sum(1) / np.maximum(added, 1)
        values -= chunk_mean[:, None]
        values[is_bad] = 0
        # Chan's update stays accurate where the mean is far larger than the standard deviation.
        delta, weight = chunk_mean - mean, added / np.maximum(count + added, 1)
        squares = squares + np.einsum("ij,ij->i", values, values) + delta**2 * count * weight
        mean, count = mean + delta * weight, count + added
    return mean, np.where(count > 0, np.sqrt(squares / np.maximum(count, 1)), 1)
