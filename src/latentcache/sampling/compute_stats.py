"""Statistics over some episodes, per element and without NaN or infinity, in one pass."""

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

_TAIL = 0.01
_LEAST_BYTES_NOTED = 8 << 20


def measure(rows: StoredKey, episodes: Array, method: Method) -> Stats:
    """What took long to measure is noted in the cache, if that can be written to."""
    episodes = episodes[rows.present[episodes]]
    table = RowStore(rows, episodes)
    if table.nbytes < _LEAST_BYTES_NOTED:
        return _measure(table, method)
    folder, subject = rows.snapshot.folder, digest(rows.identity(episodes), rows.tensor, method)
    note = folder.read_note(STATS_NOTE + subject)
    if note.pop("digest", None) == digest(subject, note):
        return Stats(**note)
    stats = _measure(table, method)
    note = {"mean": stats.mean.tolist(), "std": stats.std.tolist()}
    with suppress(OSError):
        folder.write_note(STATS_NOTE + subject, note | {"digest": digest(subject, note)})
    return stats


def _measure(table: RowStore, method: Method) -> Stats:
    if method == "zscore":
        return Stats(*(values.reshape(table.spec.shape) for values in _moments(table)))
    ends = _ends(table, _TAIL if method == "quantile" else 0)
    return Stats.from_range(*(values.reshape(table.spec.shape) for values in ends))


def _pieces(table: RowStore) -> Iterator[tuple[Array, Array]]:
    """Yield float64 `[width, rows]`, and where it is not finite."""
    for piece in table.scan():
        # With a narrow row, NumPy reduces far faster along the last axis.
        values = np.array(piece.T, float, order="C" if table.width < 32 else "K")
        yield values, ~np.isfinite(values)


def _moments(table: RowStore) -> tuple[Array, Array]:
    count = mean = squares = np.zeros(table.width)
    for values, gaps in _pieces(table):
        added = values.shape[1] - gaps.sum(1)
        values[gaps] = 0
        centre = values.sum(1) / np.maximum(added, 1)
        values -= centre[:, None]
        values[gaps] = 0
        # Chan's update, which stays exact where a mean is large beside its deviation.
        step, share = centre - mean, added / np.maximum(count + added, 1)
        squares = squares + np.einsum("ij,ij->i", values, values) + step**2 * count * share
        mean, count = mean + step * share, count + added
    return mean, np.where(count > 0, np.sqrt(squares / np.maximum(count, 1)), 1)


def _ends(table: RowStore, tail: float) -> tuple[Array, Array]:
    """The exact quantiles at `tail` and `1 - tail`. Only the two tails are held in memory."""
    kept = math.ceil(tail * table.nbytes / table.spec.nbytes) + 2
    count, held = np.zeros(table.width, int), [np.full((2, table.width, kept), np.inf)]
    for values, gaps in _pieces(table):
        count += values.shape[1] - gaps.sum(1)
        held.append(np.where(gaps, np.inf, [values, -values]))
        if sum(each.shape[2] for each in held) > 2 * kept:
            held = [np.partition(np.concatenate(held, 2), kept - 1)[..., :kept].copy()]
    least = np.sort(np.concatenate(held, 2))
    least[:, count == 0] = -1
    place, elements = tail * (count - 1).clip(min=0), np.arange(table.width)
    below, above = (least[:, elements, side(place).astype(int)] for side in (np.floor, np.ceil))
    ends = below + (above - below) * (place % 1)
    # A gripper that seldom moves has equal quantiles, which would blow up its moves.
    ends = np.where(ends[0] >= -ends[1], least[..., 0], ends)
    return ends[0], -ends[1]
