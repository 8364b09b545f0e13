"""Ranks keys by how well a linear probe predicts columns, such as the action, from their latents.

A probe is a ridge regression from one row of a key to a column's value at the same frame. The
episodes are divided into three splits: one fits the regression, one tunes its penalty, and one
tests it.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.reporting import subsample
from latentcache.scan.scanner import CLOCKS, NUMBERING
from latentcache.sources.names import words
from latentcache.store.snapshot import Snapshot, StoredKey

_log = logging.getLogger(__name__)

FIT, TUNE, TEST = range(3)
SPLITS = FIT, TUNE, TEST
_SPLIT_CYCLE = np.array([FIT, TUNE, TEST, FIT, FIT])
"""Episodes are assigned to the splits by repeating this pattern."""
TIE_MARGIN = 0.02
"""Keys whose mean relative errors differ by at most this count as equally good."""
_USEFUL_ERROR = 0.9
"""A key is recommended only if its relative error for some column is at most this."""
_MAX_TARGETS = 6
_MIN_COMMON_EPISODES = 10
_PREFERRED_WORDS = {"action", "actions", "state", "states", "proprio", "qpos"}
_OTHER_WORDS = {"pos", "position", "pose", "joint", "joints", "eef", "ee", "gripper"}
_EXCLUDED_WORDS = {"annotation", "index"}
"""Such columns hold indices of texts, like GR00T's `annotation.human.action.task_description`."""
_PENALTIES = np.logspace(-5, 6, 23)
_LATENT_STD_FLOOR = 1e-4
_TARGET_STD_FLOOR = 1e-2


class ProbeScore(NamedTuple):
    """How well one key predicts one column on the test episodes."""

    relative: float
    """The squared error of the z-scored column, as a fraction of that of predicting the mean."""
    rms: float
    """The probe's root mean square error, in the column's units."""
    baseline_rms: float
    """The root mean square error of predicting the mean, in the column's units."""


class ProbeSuite:
    """Probes several keys on the same episodes, so that their scores can be compared.

    `keys` are those that have enough episodes in common to be probed, and `positions` are those
    episodes, shuffled. `run` adds a key's scores to `scores`, by column. `notes` gets a sentence
    for each thing that is left out.
    """

    def __init__(self, snapshot: Snapshot, keys: list[StoredKey], targets: list[StoredKey]):
        self.notes: list[str] = []
        self.keys: list[StoredKey] = []
        self.scores: dict[StoredKey, dict[str, ProbeScore]] = {}
        self.unit = snapshot.manifest.unit
        self.snapshot = snapshot
        self._targets = targets
        # Ignore episodes that the source has lost, since a key encoded later cannot have them.
        common = ~snapshot.table["departed"].astype(bool)
        candidates = [stored for stored in keys if stored.stream.kind != "texts"]
        for stored in sorted(candidates, key=lambda each: -(common & each.present).sum()):
            needed = min(_MIN_COMMON_EPISODES, common.sum()) if self.keys else 1
            if (common & stored.present).sum() >= needed:
                self.keys.append(stored)
                common &= stored.present
            else:
                self.notes.append(
                    f"{stored.key} is not probed, as it shares fewer than "
                    f"{text.count(needed, self.unit)} with the other keys. Encode more with it."
                )
        # Keep only as many episodes as fit within every key's limit on rows.
        self.positions = np.flatnonzero(common)
        for stored in self.keys:
            indices = subsample.choose_rows(stored, subsample.shuffled(stored, self.positions))
            self.positions = np.array(list(indices), np.int64)

    def exclude(self, outliers: Collection[int]) -> None:
        """Leave out the episodes with these numbers, unless they are more than half of all.

        A single outlier among the test episodes would dominate every score.
        """
        is_outlier = np.isin(self.snapshot.numbers[self.positions], list(outliers))
        if 0 < is_outlier.sum() <= len(is_outlier) / 2:
            names = text.some_episodes(self.snapshot.numbers[self.positions[is_outlier]], self.unit)
            self.notes.append(f"The probes leave out the outliers: {names}.")
            self.positions = self.positions[~is_outlier]

    def count(self, split: int) -> int:
        """Return the number of episodes in the split `FIT`, `TUNE` or `TEST`."""
        return int((np.resize(_SPLIT_CYCLE, len(self.positions)) == split).sum())

    def run(self, stored: StoredKey) -> None:
        """Fit and score a probe from this key to each target column."""
        if not self.count(TEST):
            return
        _log.info("Probing %s on %d %ss", stored.key, len(self.positions), self.unit)
        sample = subsample.Subsample.read(stored, self.positions)
        splits = sample.per_row(np.resize(_SPLIT_CYCLE, len(sample.indices)))
        # Columns that are finite in the same rows need only one eigendecomposition between them.
        groups: dict[bytes, dict[str, Array]] = defaultdict(dict)
        for column in self._targets:
            values = _read_target(column, stored, sample.indices)
            groups[np.isfinite(values).all(1).tobytes()][column.key] = values
        scores: dict[str, ProbeScore] = {}
        for mask, targets in groups.items():
            finite = np.frombuffer(mask, bool)
            if len(set(splits[finite])) == len(SPLITS):
                targets = {name: values[finite] for name, values in targets.items()}
                scores |= _fit_probes(sample.values[finite], targets, splits[finite])
                cause = f"is constant in the fitted {self.unit}s"
            else:
                cause = f"is NaN or absent in too many {self.unit}s"
            for name in sorted(targets.keys() - scores.keys()):
                self.notes.append(f"{name} is not predicted, as it {cause}.")
        if scores:
            self.scores[stored] = {c.key: scores[c.key] for c in self._targets if c.key in scores}

    def relative_errors(self, stored: StoredKey) -> dict[str, float]:
        """Return a probed key's relative error for each column."""
        return {name: score.relative for name, score in self.scores[stored].items()}

    @property
    def baselines(self) -> dict[str, float]:
        """The root mean square error of predicting the mean, for each column that has a score."""
        return {
            name: score.baseline_rms
            for scores in self.scores.values()
            for name, score in scores.items()
        }


def choose_targets(snapshot: Snapshot, names: str | Sequence[str] | None) -> list[StoredKey]:
    """Return the named columns, or by default those whose names suggest a state or an action."""
    keys = [key for key in snapshot.keys if not snapshot.is_latent(key)]
    if isinstance(names, str):
        names = [names]
    if names:
        resolved = dict.fromkeys(text.resolve(name, keys, "column") for name in names)
        return [snapshot.stored_key(key) for key in resolved]
    columns = [snapshot.stored_key(key) for key in sorted(set(keys) - NUMBERING - CLOCKS)]
    columns = [column for column in columns if np.prod(column.spec.shape) <= subsample.MAX_WIDTH]
    columns = [column for column in columns if not words(column.key) & _EXCLUDED_WORDS]
    preferred = [column for column in columns if words(column.key) & _PREFERRED_WORDS]
    # The plainest names come first, such as `action` before `action.left_arm`.
    preferred.sort(key=lambda column: len(words(column.key) - _PREFERRED_WORDS))
    others = [column for column in columns if words(column.key) & _OTHER_WORDS]
    matching = list(dict.fromkeys(preferred + others))
    return (matching or columns)[:_MAX_TARGETS]


def recommend(suite: ProbeSuite) -> tuple[str | None, str]:
    """Return the key to train on, or None, and a sentence or two that give the reason."""
    tested = suite.count(TEST)
    if not suite.scores:
        missing = "a column to predict" if tested else f"three {suite.unit}s"
        return None, f"Nothing was probed. That takes latents of frames, and at least {missing}."
    held_out = text.count(tested, f"held-out {suite.unit}")
    caution = f" That rests on {held_out}." if tested < 5 else ""
    by_key = {key: [s.relative for s in scores.values()] for key, scores in suite.scores.items()}
    # No error counts as more than 1, because one can always predict the mean instead.
    errors = {key: fmean(min(error, 1) for error in by_key[key]) for key in by_key}
    useful = [key for key in by_key if min(by_key[key]) <= _USEFUL_ERROR]
    if not useful:
        return None, (
            f"No probed key predicts {text.listing(suite.baselines)} much better than the mean "
            f"does. Try another encoder, pooling or camera, or more {suite.unit}s.{caution}"
        )
    lowest = min(useful, key=lambda key: errors[key])
    ties = [key for key in useful if errors[key] <= errors[lowest] + TIE_MARGIN]
    best = min(ties, key=lambda key: (key.spec.nbytes, errors[key]))
    reason = f"its probes leave {errors[best]:.0%} of the error of predicting the mean"
    if best is not lowest:
        fraction = best.spec.nbytes / lowest.spec.nbytes
        reason += f", and {lowest.key}'s {errors[lowest]:.0%}, at {1 / fraction:.3g} times the size"
    elif others := [key for key in errors if key is not best and errors[key] >= errors[best]]:
        second = min(others, key=lambda key: errors[key])
        reason += f", and the next best, {second.key}, {errors[second]:.0%}"
    entry = best.snapshot.manifest.encoders.get(best.stream.encoder or "")
    pool = f" (--pool {entry.recipe['pool']})" if entry and entry.recipe.get("pool") else ""
    return best.key, f"Train on {best.key}{pool}: {reason}.{caution}"


def _read_target(column: StoredKey, stored: StoredKey, indices: subsample.RowIndices) -> Array:
    """Return a column's values at the frames of these rows of `stored`, as `[rows, elements]`.

    Frames that the column lacks are NaN. An element is dropped if it is finite less than half as
    often as the most complete element, so that it does not make the other elements unusable.
    """
    chunks = []
    for position, rows in indices.items():
        frames = subsample.frame_numbers(stored, position, rows)
        chunk = np.full((len(frames), *column.spec.shape), np.nan)
        if (present := frames < column.counts[position]).any():
            chunk[present] = column.episode(position)[frames[present]]
        chunks.append(chunk.reshape(len(frames), -1))
    values = np.concatenate(chunks)
    finite_counts = np.isfinite(values).sum(0)
    return np.asarray(values[:, finite_counts >= finite_counts.max() / 2])


def _fit_probes(latents: Array, targets: dict[str, Array], splits: Array) -> dict[str, ProbeScore]:
    """Score a ridge regression from `latents` to each target. A constant target gets no score.

    `splits` gives the split of each row. The latents are first rotated onto the principal
    components of the fitted rows, where solving for each penalty takes only a division.
    """
    scale = _floored_std(latents, _LATENT_STD_FLOOR) * np.float32(np.sqrt(latents.shape[1]))
    latents = (latents - latents[splits == FIT].mean(0)) / scale
    fitted = latents[splits == FIT]
    # Both branches give the same features, each by decomposing the smaller matrix.
    if fitted.shape[1] > len(fitted):
        products = (latents @ fitted.T).astype(np.float64)
        eigenvalues, vectors = np.linalg.eigh(products[splits == FIT])
        kept = eigenvalues > 1e-7 * eigenvalues[-1]
        features = products @ (vectors[:, kept] / np.sqrt(eigenvalues[kept]))
    else:
        eigenvalues, vectors = np.linalg.eigh(fitted.T.astype(np.float64) @ fitted)
        kept = eigenvalues > 1e-7 * eigenvalues[-1]
        features = latents @ vectors[:, kept]
    scores = {name: _ridge(features, eigenvalues[kept], targets[name], splits) for name in targets}
    return {name: score for name, score in scores.items() if score}


def _ridge(features: Array, eigenvalues: Array, target: Array, splits: Array) -> ProbeScore | None:
    """Fit, tune and test one regression. Return None if the target does not vary.

    `features` are coordinates along principal components, which have these `eigenvalues`.
    """
    fit, tune, test = (splits == split for split in SPLITS)
    target = target[:, np.ptp(target[fit], axis=0) > 0]
    std = _floored_std(target, _TARGET_STD_FLOOR)
    target = (target - target[fit].mean(0)) / std
    if not target[test].any():
        return None
    covariance = features[fit].T @ target[fit]
    candidates = (covariance / (eigenvalues + penalty)[:, None] for penalty in _PENALTIES)
    tuning = features[tune]
    weights = min(candidates, key=lambda each: _mean_square(tuning @ each - target[tune]))
    residuals = features[test] @ weights - target[test]
    # The target is centred, so its own values are the residuals of predicting the mean.
    return ProbeScore(
        relative=_mean_square(residuals) / _mean_square(target[test]),
        rms=float(np.sqrt(_mean_square(residuals * std))),
        baseline_rms=float(np.sqrt(_mean_square(target[test] * std))),
    )


def _mean_square(values: Array) -> float:
    return float(np.square(values).mean())


def _floored_std(values: Array, floor: float) -> Array:
    """Return each dimension's standard deviation, raised to at least `floor` times the largest.

    The floor keeps z-scoring from magnifying noise, such as an idle joint's. Rows of all splits are
    used, as a dimension that moves only in held-out episodes would otherwise dominate the error.
    """
    std = values.std(0)
    return np.asarray(np.maximum(std, floor * std.max(initial=0) or 1))
