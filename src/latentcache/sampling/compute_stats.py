"""Compute a key's statistics in one pass, for each element of a row, without NaN or infinity."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from latentcache._util.hashing import digest
from latentcache._util.types import Array
from latentcache.sampling.row_store import RowStore
from latentcache.sampling.stats import Method, Stats
from latentcache.store.directory import STATS_NOTE
from latentcache.store.snapshot import StoredKey

_log = logging.getLogger(__name__)

_TAIL = 0.01
"""The method "quantile" maps the quantiles at this fraction from each end to -1 and 1."""
_MIN_BYTES_TO_SAVE = 8 << 20
"""The statistics of fewer bytes are quick to compute again, so they are not saved."""


def compute_stats(stored: StoredKey, episodes: Array, method: Method) -> Stats:
    """Return the statistics of a key over those of the episodes for which it has rows.

    A result that was slow to compute is saved as a note in the cache, if that is writable.
    """
    episodes = episodes[stored.present[episodes]]
    store = RowStore(stored, episodes)
    if store.nbytes < _MIN_BYTES_TO_SAVE:
        return _compute(store, method)
    folder = stored.snapshot.folder
    inputs = digest(stored.identity(episodes), stored.tensor, method)
    note = folder.read_note(STATS_NOTE + inputs)
    if note.pop("digest", None) == digest(inputs, note):
        return Stats(**note)
    _log.info("Computing the %s statistics of %s", method, stored.key)
    stats = _compute(store, method)
    note = {"mean": stats.mean.tolist(), "std": stats.std.tolist()}
    with suppress(OSError):
        folder.write_note(STATS_NOTE + inputs, note | {"digest": digest(inputs, note)})
    return stats


def _compute(store: RowStore, method: Method) -> Stats:
    if method == "zscore":
        return Stats(*(values.reshape(store.spec.shape) for values in _mean_and_std(store)))
    low, high = _quantiles(store, _TAIL if method == "quantile" else 0)
    return Stats.from_range(low.reshape(store.spec.shape), high.reshape(store.spec.shape))


def _chunks(store: RowStore) -> Iterator[tuple[Array, Array]]:
    """Yield the rows in chunks, as float64 `[width, rows]` with a mask of the non-finite values."""
    for chunk in store.scan():
        # If rows are narrow, NumPy reduces far faster after they are transposed in memory too.
        values = np.array(chunk.T, float, order="C" if store.width < 32 else "K")
        yield values, ~np.isfinite(values)


def _mean_and_std(store: RowStore) -> tuple[Array, Array]:
    """Return each element's mean and standard deviation, or 0 and 1 if it is never finite."""
    count = mean = squares = np.zeros(store.width)
    for values, is_bad in _chunks(store):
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


def _quantiles(store: RowStore, tail: float) -> tuple[Array, Array]:
    """Return each element's exact quantiles at `tail` and `1 - tail`.

    Only the two tails are held in memory. The upper tail is found as the lower tail of the negated
    values, so the first axis of these arrays has the values and then their negatives.
    """
    keep = math.ceil(tail * store.nbytes / store.spec.nbytes) + 2
    count = np.zeros(store.width, int)
    held = [np.full((2, store.width, keep), np.inf)]
    for values, is_bad in _chunks(store):
        count += values.shape[1] - is_bad.sum(1)
        held.append(np.where(is_bad, np.inf, [values, -values]))
        if sum(each.shape[2] for each in held) > 2 * keep:
            held = [np.partition(np.concatenate(held, 2), keep - 1)[..., :keep].copy()]
    lowest = np.sort(np.concatenate(held, 2))
    lowest[:, count == 0] = -1  # An element that is never finite gets the range -1 to 1.
    # Interpolate between the two sorted values on either side of the quantile.
    rank, elements = tail * (count - 1).clip(min=0), np.arange(store.width)
    below = lowest[:, elements, np.floor(rank).astype(int)]
    above = lowest[:, elements, np.ceil(rank).astype(int)]
    ends = below + (above - below) * (rank % 1)
    # A gripper that seldom moves has equal quantiles, which would scale its moves to huge values.
    # Such an element uses its minimum and maximum instead.
    ends = np.where(ends[0] >= -ends[1], lowest[..., 0], ends)
    return ends[0], -ends[1]
