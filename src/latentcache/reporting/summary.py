"""Computes what the page shows of one key: its size, health, trajectories and frames."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.reporting import subsample
from latentcache.reporting.previews import FramePreview, SourceFrames, preview_frames
from latentcache.reporting.probes import ProbeSuite
from latentcache.reporting.subsample import MAX_PCA_ROWS, PCA, Subsample, evenly_spaced
from latentcache.store.snapshot import Snapshot, StoredKey

_DEAD_VARIANCE = 1e-8
"""A dimension is dead if its variance is at most this fraction of a typical dimension's."""
_COLLAPSED_VARIANCE = 0.01
"""A dimension is collapsed if its mean has less than this fraction of its noise's variance."""
_MIN_EPISODES_FOR_OUTLIERS = 5
_OUTLIER_RATIO = 1.5
_OUTLIER_STDS = 5
_PLOTTED_EPISODES = 5
_POINTS_PER_EPISODE = 100
_BACKGROUND_POINTS = 600


@dataclass(frozen=True, kw_only=True)
class Health:
    """Figures that show whether an encoder works. `Report.streams` explains each of them."""

    sampled_rows: int
    dimensions: int
    dead: int
    effective_rank: float
    collapsed: int | None
    outliers: list[int]

    def warnings(self, unit: str) -> Iterator[str]:
        """Yield a warning for each figure that looks wrong. `unit` is "episode" or "sample"."""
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


class TrajectoryPlot(NamedTuple):
    """The points of a plot of rows along their first two principal components."""

    background: Array
    """Rows of all sampled episodes, as `[N, 2]`."""
    trajectories: dict[int, Array]
    """Maps the number of each plotted episode to its rows in order, as `[N, 2]`."""
    explained: Array
    """The fractions of the variance that the two components explain."""


class KeySummary(NamedTuple):
    """What the page shows of one key. Text embeddings have no health, plot or previews."""

    stored: StoredKey
    logvar: StoredKey | None
    """The log-variance, if the key is the mean of a posterior."""
    health: Health | None = None
    plot: TrajectoryPlot | None = None
    previews: Sequence[FramePreview] = ()

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes + (self.logvar.nbytes if self.logvar else 0)

    def warnings(self) -> Iterator[str]:
        unit = self.stored.snapshot.manifest.unit
        if self.health:
            yield from self.health.warnings(unit)
        if not (present := self.stored.present).all():
            yield f"It has only {present.sum():,} of the cache's {len(present):,} {unit}s."

    def to_json(self) -> Json:
        """Return this key's entry in `Report.streams`."""
        health = asdict(self.health) if self.health else {}
        return {"bytes": self.nbytes, **health, "warnings": list(self.warnings())}


def latent_keys(snapshot: Snapshot) -> list[StoredKey]:
    """Return the keys to report on. A posterior is represented by its mean alone."""
    keys = set(filter(snapshot.is_latent, snapshot.keys)) - set(snapshot.posteriors.values())
    return [snapshot.stored_key(key) for key in sorted(keys)]


def summarize(stored: StoredKey, suite: ProbeSuite, frames: SourceFrames) -> KeySummary:
    """Read a subsample of a key, and compute everything about it except its probe scores."""
    snapshot = stored.snapshot
    logvar_key = snapshot.posteriors.get(stored.key)
    logvar = snapshot.stored_key(logvar_key) if logvar_key else None
    if stored.stream.kind == "texts" or not stored.present.any():
        return KeySummary(stored, logvar)
    positions = subsample.shuffled(stored, np.flatnonzero(stored.present))
    sample = Subsample.read(stored, positions)
    pca = PCA.fit(sample.values, 2)
    health = Health(
        sampled_rows=len(sample.values),
        dimensions=len(sample.variance),
        dead=_count_dead(sample.variance),
        effective_rank=pca.effective_rank(),
        collapsed=_count_collapsed(sample, stored, logvar),
        outliers=sorted(snapshot.numbers[_find_outliers(sample)].tolist()),
    )
    # The probed keys all show the same episodes, so that their pictures can be compared.
    shown = suite.positions if stored in suite.keys else positions
    plot = _plot(stored, sample, pca, shown)
    return KeySummary(stored, logvar, health, plot, preview_frames(stored, sample, shown, frames))


def _count_dead(variance: Array) -> int:
    # A few huge variances would move the mean or the maximum, but not the 90th percentile.
    typical = np.quantile(variance[variance > 0].tolist() or 0, 0.9, method="lower")
    return int((variance <= _DEAD_VARIANCE * typical).sum())


def _count_collapsed(sample: Subsample, mean: StoredKey, logvar: StoredKey | None) -> int | None:
    """Count a posterior's collapsed dimensions. Return None if `logvar` does not match `mean`."""
    if not logvar or logvar.spec.shape != mean.spec.shape:
        return None
    chunks = subsample.read_rows(logvar, sample.indices)
    total_noise = sum(np.exp(chunk.clip(-60, 60)).sum(0) for chunk in chunks)
    return int((sample.variance < _COLLAPSED_VARIANCE * total_noise / len(sample.values)).sum())


def _find_outliers(sample: Subsample) -> Array:
    """Return the positions of the episodes whose rows lie unusually far from the median row.

    An outlier's mean distance is over `_OUTLIER_RATIO` times the median episode's, and also over
    `_OUTLIER_STDS` standard deviations above it.
    """
    positions, episode_of_row = np.unique(sample.per_row(list(sample.indices)), return_inverse=True)
    if len(positions) < _MIN_EPISODES_FOR_OUTLIERS:
        return positions[:0]
    centre = np.median(sample.values[evenly_spaced(len(sample.values), MAX_PCA_ROWS)], axis=0)
    row_distances = np.linalg.norm(sample.values - centre, axis=1)
    distances = np.bincount(episode_of_row, row_distances) / np.bincount(episode_of_row)
    median = np.median(distances)
    # The scaled median absolute deviation is a standard deviation that outliers do not inflate.
    std = 1.4826 * np.median(np.abs(distances - median))
    is_outlier = distances > max(_OUTLIER_RATIO * median, median + _OUTLIER_STDS * std)
    return np.asarray(positions[is_outlier])


def _plot(stored: StoredKey, sample: Subsample, pca: PCA, positions: Array) -> TrajectoryPlot:
    """Project the first few of these episodes, and some of the sampled rows, onto `pca`."""
    trajectories = {}
    for position in sorted(positions[:_PLOTTED_EPISODES]):
        if stored.counts[position] > 1:
            rows = evenly_spaced(stored.counts[position], _POINTS_PER_EPISODE)
            values = sample.read_more(stored, {position: rows})
            trajectories[int(stored.snapshot.numbers[position])] = pca.project(values)
    background = sample.values[evenly_spaced(len(sample.values), _BACKGROUND_POINTS)]
    return TrajectoryPlot(pca.project(background), trajectories, pca.explained[:2])
