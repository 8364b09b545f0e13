"""Reduces a key's latents to an amount that is quick to analyse.

It chooses a bounded number of rows, projects wide rows to a bounded width, and finds their
principal components. An episode is named by its position in the snapshot, not by its number.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.store.snapshot import StoredKey
from latentcache.store.tables import RECORD

MAX_ROWS = 4000
MAX_WIDTH = 8192
MAX_PCA_ROWS = 1000
_MIN_ROWS_PER_EPISODE = 10
"""Episodes are left out rather than giving each of them fewer rows than this."""
_VALUES_PER_READ = 1 << 22
_MAX_MAGNITUDE = 1e15
"""Sums of the squares of larger values would overflow float32."""

RowIndices = dict[int, Array]
"""Maps an episode's position to the indices of some of its rows."""


def shuffled(stored: StoredKey, positions: Array) -> Array:
    """Put episodes in an arbitrary order that is kept when episodes are added or renumbered."""
    return positions[np.argsort(stored.snapshot.uids[positions])]


def evenly_spaced(count: int, limit: int) -> Array:
    """Return at most `limit` indices that are spread evenly over `range(count)`."""
    taken = min(count, limit)
    return ((np.arange(taken) + 0.5) * count / taken).astype(np.int64)


def choose_rows(stored: StoredKey, positions: Array) -> RowIndices:
    """Choose at most `MAX_ROWS` rows, evenly spaced within each episode.

    If there are too many episodes, those at the end of `positions` are left out.
    """
    counts = stored.counts[positions]
    counts = counts[np.minimum(counts, _MIN_ROWS_PER_EPISODE).cumsum() <= MAX_ROWS]
    # Find the largest limit for each episode that keeps the total within MAX_ROWS. Raising the
    # limit to n adds one row for every episode that has at least n rows.
    limits = np.arange(1, MAX_ROWS + 1)
    totals = np.cumsum(len(counts) - np.searchsorted(np.sort(counts), limits))
    limit = int(limits[totals <= MAX_ROWS][-1])
    return {int(at): evenly_spaced(n, limit) for at, n in zip(positions, counts, strict=False)}


def frame_numbers(stored: StoredKey, position: int, rows: Array) -> Array:
    """Return the frame of each row. For a clip's latent, that is the last frame that it covers."""
    return stored.episode(position, RECORD)[rows, -1] if stored.stream.kind == "clips" else rows


def read_rows(stored: StoredKey, indices: RowIndices) -> Iterator[Array]:
    """Yield the rows in order, in float32 chunks of shape `[rows, dimensions]`."""
    chunk_size = max(1, _VALUES_PER_READ // int(np.prod(stored.spec.shape)))
    for position, rows in indices.items():
        for start in range(0, len(rows), chunk_size):
            chunk = stored.episode(position)[rows[start : start + chunk_size]].astype(np.float32)
            if not (np.abs(chunk) < _MAX_MAGNITUDE).all():
                raise stored.damaged(int(stored.shard[position]), "holds NaN or absurd values")
            yield chunk.reshape(len(chunk), -1)


class RandomProjection:
    """Narrows rows to `MAX_WIDTH` by adding up their values in random groups, with random signs.

    The map is linear, and it preserves distances and inner products to about 1%.
    """

    def __init__(self, width: int) -> None:
        rng = np.random.default_rng(0)
        self._order = rng.permutation(width)
        self._signs = rng.choice(np.array([-1, 1], np.float32), width)

    def __call__(self, values: Array) -> Array:
        if values.shape[1] <= MAX_WIDTH:
            return values
        mixed = values[:, self._order] * self._signs
        padded = np.pad(mixed, ((0, 0), (0, -mixed.shape[1] % MAX_WIDTH)))
        return np.asarray(padded.reshape(len(values), -1, MAX_WIDTH).sum(1))


@dataclass(frozen=True)
class Subsample:
    """Some rows of one key, read into memory."""

    indices: RowIndices
    values: Array
    """The rows as `[rows, width]`, after `origin` is subtracted and `projection` is applied."""
    variance: Array
    """The variance of each dimension, before the projection."""
    projection: RandomProjection
    origin: Array
    """The first row. Subtracting it keeps a large mean from hiding a small variance in rounding."""

    @classmethod
    def read(cls, stored: StoredKey, positions: Array) -> "Subsample":
        """Read the rows that `choose_rows` takes from these episodes."""
        indices = choose_rows(stored, positions)
        origin = next(read_rows(stored, indices))[0]
        projection = RandomProjection(len(origin))
        total, squares = np.zeros((2, len(origin)))
        chunks = []
        for chunk in read_rows(stored, indices):
            chunk -= origin
            total += chunk.sum(0, dtype=np.float64)
            squares += np.square(chunk, dtype=np.float64).sum(0)
            chunks.append(projection(chunk))
        values = np.concatenate(chunks)
        variance = (squares / len(values) - (total / len(values)) ** 2).clip(0)
        return cls(indices, values, variance, projection, origin)

    def per_row(self, per_episode: Array | list[int]) -> Array:
        """Expand one value for each episode in `indices` to one value for each row."""
        return np.repeat(per_episode, [len(rows) for rows in self.indices.values()])

    def read_more(self, stored: StoredKey, indices: RowIndices) -> Array:
        """Read other rows of the same key, shifted and projected as `values` are."""
        chunks = read_rows(stored, indices)
        return np.concatenate([self.projection(chunk - self.origin) for chunk in chunks])


class PCA(NamedTuple):
    """The result of a principal component analysis."""

    mean: Array
    axes: Array
    """The leading components as `[width, count]`. Those with no variance are zero."""
    explained: Array
    """The fraction of the variance that each component explains, for all components."""

    @classmethod
    def fit(cls, values: Array, count: int) -> "PCA":
        """Find the first `count` components of `[rows, width]`, from at most `MAX_PCA_ROWS`."""
        values = values[evenly_spaced(len(values), MAX_PCA_ROWS)].astype(np.float64)
        mean = values.mean(0)
        centred = values - mean
        # Both products have the same nonzero eigenvalues, so decompose the smaller one.
        is_wide = centred.shape[1] > len(centred)
        scatter, vectors = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
        scatter, vectors = scatter[::-1].clip(0), vectors[:, ::-1][:, :count]  # Largest first.
        axes = centred.T @ vectors if is_wide else vectors
        has_variance = scatter[:count] > 1e-12 * scatter[0]
        axes = axes * has_variance / np.maximum(np.linalg.norm(axes, axis=0), 1e-300)
        # Very few rows or dimensions give fewer than `count` components.
        axes = np.pad(axes, ((0, 0), (0, count - axes.shape[1])))
        return cls(mean, axes, np.pad(scatter / (scatter.sum() or 1), (0, count)))

    def project(self, values: Array) -> Array:
        """Map `[..., width]` to coordinates along the leading components, `[..., count]`."""
        return np.asarray((values - self.mean) @ self.axes)

    def effective_rank(self) -> float:
        """Return how many components of equal variance would have the entropy of `explained`."""
        fractions = self.explained[self.explained > 0]
        return float(np.exp(-(fractions * np.log(fractions)).sum())) if len(fractions) else 0.0
