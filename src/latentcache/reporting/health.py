"""How much of a latent's room is used, and which episodes lie apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.reporting.subsample import Draw, evenly, read
from latentcache.store.snapshot import StoredKey

ROWS_FOR_COMPONENTS = 1000
_DEAD = 1e-8
"""Of the ninth decile of the variances, which a few huge ones do not move."""
_COLLAPSED = 0.01
"""The variance of a posterior's mean, over that of its noise."""
_LEAST_EPISODES, _APART, _DEVIATIONS = 5, 1.5, 5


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


@dataclass(frozen=True, kw_only=True)
class Health:
    sampled_rows: int
    dimensions: int
    dead: int
    effective_rank: float
    collapsed: int | None
    outliers: list[int]

    @classmethod
    def of(
        cls, rows: StoredKey, draw: Draw, components: Components, logvar: StoredKey | None
    ) -> "Health":
        collapsed = None
        if logvar:
            spreads = (np.exp(piece.clip(-60, 60)).sum(0) for piece in read(logvar, draw.picks))
            collapsed = int((draw.variance < _COLLAPSED * sum(spreads) / len(draw.values)).sum())
        lively = np.quantile(draw.variance[draw.variance > 0].tolist() or 0, 0.9, method="lower")
        return cls(
            sampled_rows=len(draw.values),
            dimensions=len(draw.variance),
            dead=int((draw.variance <= _DEAD * lively).sum()),
            effective_rank=components.effective_rank,
            collapsed=collapsed,
            outliers=sorted(rows.snapshot.numbers[_outliers(draw)].tolist()),
        )

    def warnings(self, unit: str) -> Iterator[str]:
        if self.dead == self.dimensions and self.sampled_rows > 1:
            yield "Every row is the same. Check the camera with `inspect --deep`, and the weights."
        elif self.dead > self.dimensions / 10 and self.sampled_rows > 1:
            yield f"{self.dead:,} of {self.dimensions:,} dimensions never vary. Check the weights."
        elif self.effective_rank < 2 and self.dimensions >= 16 and self.sampled_rows >= 100:
            yield "Nearly all its variance lies along one direction. Check the encoder's training."
        if (self.collapsed or 0) > self.dimensions / 2:
            yield (
                f"The posterior has collapsed in {self.collapsed:,} of {self.dimensions:,} "
                "dimensions, where draws are only noise. Train the VAE with less weight on its KL."
            )
        if self.outliers:
            yield f"Unlike the rest: {text.some_episodes(self.outliers, unit)}. Check the frames."


def _outliers(draw: Draw) -> Array:
    """The episodes whose rows lie much further from the middle than the others' do."""
    positions, which = np.unique(draw.positions, return_inverse=True)
    if len(positions) < _LEAST_EPISODES:
        return positions[:0]
    middle = np.median(draw.values[evenly(len(draw.values), ROWS_FOR_COMPONENTS)], axis=0)
    of_rows = np.linalg.norm(draw.values - middle, axis=1)
    distances = np.bincount(which, of_rows) / np.bincount(which)
    usual = np.median(distances)
    deviation = 1.4826 * np.median(np.abs(distances - usual))
    return np.asarray(positions[distances > max(_APART * usual, usual + _DEVIATIONS * deviation)])
