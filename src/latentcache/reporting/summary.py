"""All that the page says of one key."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.reporting.previews import Frames, Tile, make_tiles
from latentcache.reporting.probes import ProbeSuite
from latentcache.reporting.subsample import (
    ROWS_FOR_COMPONENTS,
    Components,
    Draw,
    evenly,
    pick,
    read,
    shuffled,
)
from latentcache.store.snapshot import Snapshot, StoredKey

_DEAD = 1e-8
"""Of the ninth decile of the variances, which a few huge ones do not move."""
_COLLAPSED = 0.01
"""The variance of a posterior's mean, over that of its noise."""
_LEAST_EPISODES, _APART, _DEVIATIONS = 5, 1.5, 5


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


_PATHS, _POINTS_A_PATH, _POINTS_IN_THE_CLOUD = 5, 100, 600


class Map(NamedTuple):
    """Rows along their first two principal components."""

    cloud: Array
    paths: dict[int, Array]
    """By episode."""
    shares: Array


@dataclass(frozen=True)
class Study:
    rows: StoredKey
    logvar: StoredKey | None = None
    health: Health | None = None
    map: Map | None = None
    tiles: list[Tile] = field(default_factory=list)

    def warnings(self) -> list[str]:
        unit, present = self.rows.snapshot.manifest.unit, self.rows.present
        found = list(self.health.warnings(unit)) if self.health else []
        if not present.all():
            found.append(f"It has only {present.sum():,} of the cache's {len(present):,} {unit}s.")
        return found

    def summary(self) -> Json:
        nbytes = sum(rows.nbytes for rows in filter(None, (self.rows, self.logvar)))
        health = asdict(self.health) if self.health else {}
        return {"bytes": nbytes, **health, "warnings": self.warnings()}


def subjects(snapshot: Snapshot) -> list[StoredKey]:
    """The keys of latents. A posterior's mean stands for its log-variance too."""
    keys = set(filter(snapshot.is_latent, snapshot.keys)) - {*snapshot.posteriors.values()}
    return [snapshot.rows(key) for key in sorted(keys)]


def study(rows: StoredKey, trial: ProbeSuite, frames: Frames) -> Study:
    snapshot, positions = rows.snapshot, shuffled(rows, np.flatnonzero(rows.present))
    logvar = snapshot.rows(key) if (key := snapshot.posteriors.get(rows.key)) else None
    if rows.stream.kind == "texts" or not len(positions):
        return Study(rows, logvar)
    draw = Draw.of(rows, pick(rows, positions))
    components = Components.of(draw.values, 2)
    is_paired = logvar and logvar.spec.shape == rows.spec.shape
    health = Health.of(rows, draw, components, logvar if is_paired else None)
    shown = trial.positions if rows in trial.keys else positions
    paths = {
        int(snapshot.numbers[at]): components.project(
            draw.others(rows, {at: evenly(rows.counts[at], _POINTS_A_PATH)})
        )
        for at in sorted(shown[:_PATHS])
        if rows.counts[at] > 1
    }
    cloud = components.project(draw.values[evenly(len(draw.values), _POINTS_IN_THE_CLOUD)])
    return Study(
        rows=rows,
        logvar=logvar,
        health=health,
        map=Map(cloud, paths, components.shares[:2]),
        tiles=make_tiles(rows, draw, shown, frames),
    )
