"""A bounded sample of a key's rows, at a bounded width."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.store.clips import RECORD
from latentcache.store.snapshot import StoredKey

MOST_ROWS = 4000
MOST_WIDTH = 8192
_ROWS_AN_EPISODE = 10
"""Fewer episodes are taken, before each gets fewer rows than this."""
_VALUES_AT_ONCE = 1 << 22
_ABSURD = 1e15
"""Sums of the squares of larger values would overflow float32."""

Picks = dict[int, Array]
"""By episode position, the places of some of its rows."""


def shuffled(rows: StoredKey, positions: Array) -> Array:
    """In an order that is arbitrary, yet kept when episodes are added or renumbered."""
    return positions[np.argsort(rows.snapshot.uids[positions])]


def evenly(count: int, most: int) -> Array:
    return ((np.arange(taken := min(count, most)) + 0.5) * count / taken).astype(np.int64)


def pick(rows: StoredKey, positions: Array) -> Picks:
    """Evenly spaced rows of the first of these episodes."""
    counts = rows.counts[positions]
    counts = counts[np.minimum(counts, _ROWS_AN_EPISODE).cumsum() <= MOST_ROWS]
    shares = np.arange(1, MOST_ROWS + 1)
    totals = np.cumsum(len(counts) - np.searchsorted(np.sort(counts), shares))
    share = int(shares[totals <= MOST_ROWS][-1])
    return {int(at): evenly(count, share) for at, count in zip(positions, counts, strict=False)}


def frames_of(rows: StoredKey, position: int, places: Array) -> Array:
    """A clip's latent stands for the last frame that it adds."""
    return rows.episode(position, RECORD)[places, -1] if rows.stream.kind == "clips" else places


def read(rows: StoredKey, picks: Picks) -> Iterator[Array]:
    """Yield the rows in order, a few at a time, flat and in float32."""
    few = max(1, _VALUES_AT_ONCE // int(np.prod(rows.spec.shape)))
    for position, places in picks.items():
        for at in range(0, len(places), few):
            piece = rows.episode(position)[places[at : at + few]].astype(np.float32)
            if not (np.abs(piece) < _ABSURD).all():
                raise rows.damaged(int(rows.shard[position]), "holds NaN or absurd values")
            yield piece.reshape(len(piece), -1)


class Fold:
    """Narrows rows by adding up their values in random groups, with random signs.

    That is linear, and keeps distances and inner products to about one part in a hundred.
    """

    def __init__(self, width: int) -> None:
        rng, self.width = np.random.default_rng(0), min(width, MOST_WIDTH)
        self._order = rng.permutation(width)
        self._signs = rng.choice(np.array([-1, 1], np.float32), width)

    def __call__(self, values: Array) -> Array:
        if values.shape[1] == self.width:
            return values
        mixed = values[:, self._order] * self._signs
        padded = np.pad(mixed, ((0, 0), (0, -mixed.shape[1] % self.width)))
        return np.asarray(padded.reshape(len(values), -1, self.width).sum(1))


@dataclass(frozen=True)
class Draw:
    picks: Picks
    values: Array
    """`[rows, width]`, folded, and less the first row."""
    variance: Array
    """Of each dimension, before folding."""
    fold: Fold
    spec: Array

    @classmethod
    def of(cls, rows: StoredKey, picks: Picks) -> "Draw":
        spec = next(read(rows, picks))[0]
        fold, pieces = Fold(len(spec)), []
        total, squares = np.zeros((2, len(spec)))
        for piece in read(rows, picks):
            piece -= spec  # Or a large mean would drown a small spread.
            total += piece.sum(0, dtype=np.float64)
            squares += np.square(piece, dtype=np.float64).sum(0)
            pieces.append(fold(piece))
        values = np.concatenate(pieces)
        variance = (squares / len(values) - (total / len(values)) ** 2).clip(0)
        return cls(picks, values, variance, fold, spec)

    @property
    def positions(self) -> Array:
        """Each row's episode."""
        return np.repeat(list(self.picks), list(map(len, self.picks.values())))

    def others(self, rows: StoredKey, picks: Picks) -> Array:
        """More rows, in the terms of `values`."""
        return np.concatenate([self.fold(piece - self.spec) for piece in read(rows, picks)])


ROWS_FOR_COMPONENTS = 1000


class Components(NamedTuple):
    """Principal components."""

    mean: Array
    axes: Array
    """The first few, `[width, count]`."""
    shares: Array
    """Of the variance, for all of them."""

    @classmethod
    def of(cls, values: Array, count: int) -> "Components":
        values = values[evenly(len(values), ROWS_FOR_COMPONENTS)].astype(np.float64)
        centred = values - (mean := values.mean(0))
        is_wide = centred.shape[1] > len(centred)
        sizes, vectors = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
        sizes, vectors = sizes[::-1].clip(0), vectors[:, ::-1][:, :count]
        axes = centred.T @ vectors if is_wide else vectors
        is_real = sizes[:count] > 1e-12 * sizes[0]
        axes = axes * is_real / np.maximum(np.linalg.norm(axes, axis=0), 1e-300)
        axes = np.pad(axes, ((0, 0), (0, count - axes.shape[1])))
        return cls(mean, axes, np.pad(sizes / (sizes.sum() or 1), (0, count)))

    def project(self, values: Array) -> Array:
        return np.asarray((values - self.mean) @ self.axes)

    @property
    def effective_rank(self) -> float:
        """How many equal components would have the entropy of these shares."""
        shares = self.shares[self.shares > 0]
        return float(np.exp(-(shares * np.log(shares)).sum())) if len(shares) else 0.0
