"""Which columns are predicted on which episodes, and what follows from the scores."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.reporting.subsample import MOST_WIDTH, Draw, frames_of, pick, shuffled
from latentcache.scan.scanner import CLOCKS, NUMBERING
from latentcache.sources.names import words
from latentcache.store.snapshot import Snapshot, StoredKey

FIT, TUNE, TEST = range(3)
TIE = 0.02
_SIGNAL = 0.9
_MOST_TARGETS = 6
_ENOUGH_EPISODES = 10
_SIDES = np.array([FIT, TUNE, TEST, FIT, FIT])
"""Episodes are dealt to the sides in this order."""
_FIRST_CHOICE = {"action", "actions", "state", "states", "proprio", "qpos"}
_SECOND_CHOICE = {"pos", "position", "pose", "joint", "joints", "eef", "ee", "gripper"}
_NO_CHOICE = {"annotation", "index"}
"""Such columns number texts, as GR00T's `annotation.human.action.task_description` does."""


class Score(NamedTuple):
    relative: float
    """The squared error of z-scored targets, over that of predicting the mean."""
    error: float
    baseline: float
    """The root mean square errors of the probe and of the mean, in the target's units."""


class ProbeSuite:
    """All keys are probed on the same episodes, so that their scores compare."""

    def __init__(self, snapshot: Snapshot, keys: Sequence[StoredKey], named: Sequence[str] | None):
        self.notes: list[str] = []
        self.keys: list[StoredKey] = []
        self.scores: dict[StoredKey, dict[str, Score]] = {}
        self.unit = snapshot.manifest.unit
        self._snapshot, self._targets = snapshot, _choose_targets(snapshot, named)
        # A newer key cannot have the episodes that the source has lost.
        shared = ~snapshot.table["departed"].astype(bool)
        for rows in sorted(keys, key=lambda rows: -(shared & rows.present).sum()):
            if rows.stream.kind == "texts":
                continue
            enough = min(_ENOUGH_EPISODES, shared.sum()) if self.keys else 1
            if (shared & rows.present).sum() >= enough:
                self.keys.append(rows)
                shared &= rows.present
            else:
                self.notes.append(
                    f"{rows.key} is not probed, as it shares fewer than "
                    f"{text.count(enough, self.unit)} with the other keys. Encode more with it."
                )
        self.positions = np.flatnonzero(shared)
        for rows in self.keys:
            self.positions = np.array(list(pick(rows, shuffled(rows, self.positions))), np.int64)

    def leave_out(self, outliers: Collection[int]) -> None:
        """One such episode among the held-out ones would decide every score."""
        is_out = np.isin(self._snapshot.numbers[self.positions], list(outliers))
        if 0 < is_out.sum() <= len(is_out) / 2:
            names = text.some_episodes(self._snapshot.numbers[self.positions[is_out]], self.unit)
            self.notes.append(f"The probes leave out the outliers: {names}.")
            self.positions = self.positions[~is_out]

    def count(self, side: int) -> int:
        return int((np.resize(_SIDES, len(self.positions)) == side).sum())

    def run(self, rows: StoredKey) -> None:
        if not self.count(TEST):
            return
        draw = Draw.of(rows, pick(rows, self.positions))
        sides = np.resize(_SIDES, len(draw.picks)).repeat(list(map(len, draw.picks.values())))
        # Columns that are known in the same rows share the costly part of the fit.
        groups: dict[bytes, dict[str, Array]] = defaultdict(dict)
        for column in self._targets:
            values = _gather(column, rows, draw)
            groups[np.isfinite(values).all(1).tobytes()][column.key] = values
        scores: dict[str, Score] = {}
        for mask, targets in groups.items():
            known, cause = np.frombuffer(mask, bool), "is NaN or absent in too many"
            if len(set(sides[known])) == 3:
                targets = {name: values[known] for name, values in targets.items()}
                scores |= probe(draw.values[known], targets, sides[known])
                cause = "is constant in the fitted"
            for name in sorted(targets.keys() - scores.keys()):
                note = f"{name} is not predicted, as it {cause} {self.unit}s."
                self.notes += [note] * (note not in self.notes)
        if scores:
            self.scores[rows] = {c.key: scores[c.key] for c in self._targets if c.key in scores}


def verdict(trial: ProbeSuite) -> tuple[str | None, str]:
    """The key to train on, and the reason in a sentence or two."""
    tested = trial.count(TEST)
    if not trial.scores:
        lack = "a column to predict" if tested else f"three {trial.unit}s"
        return None, f"Nothing was probed. That takes latents of frames, and at least {lack}."
    caution = f" That rests on {text.count(tested, f'held-out {trial.unit}')}." * (tested < 5)
    shares = {rows: [s.relative for s in own.values()] for rows, own in trial.scores.items()}
    # Where a probe does worse than the mean, the mean is there to be had.
    errors = {rows: fmean(min(share, 1) for share in own) for rows, own in shares.items()}
    useful = [rows for rows in shares if min(shares[rows]) <= _SIGNAL]
    if not useful:
        names = text.listing({name for own in trial.scores.values() for name in own})
        return None, (
            f"No probed key predicts {names} much better than the mean does. Try another "
            f"encoder, pooling or camera, or more {trial.unit}s.{caution}"
        )
    lowest = min(useful, key=errors.__getitem__)
    ties = [rows for rows in useful if errors[rows] <= errors[lowest] + TIE]
    best = min(ties, key=lambda rows: (rows.spec.nbytes, errors[rows]))
    reason = f"its probes leave {errors[best]:.0%} of the error of predicting the mean"
    if best is not lowest:
        share = best.spec.nbytes / lowest.spec.nbytes
        reason += f", and {lowest.key}'s {errors[lowest]:.0%}, at {1 / share:.3g} times the size"
    elif others := [rows for rows in errors if rows is not best and errors[rows] >= errors[best]]:
        second = min(others, key=errors.__getitem__)
        reason += f", and the next best, {second.key}, {errors[second]:.0%}"
    entry = best.snapshot.manifest.encoders.get(best.stream.encoder or "")
    pool = f" (--pool {entry.recipe['pool']})" if entry and entry.recipe.get("pool") else ""
    return best.key, f"Train on {best.key}{pool}: {reason}.{caution}"


def _choose_targets(snapshot: Snapshot, named: Sequence[str] | None) -> list[StoredKey]:
    keys = [key for key in snapshot.keys if not snapshot.is_latent(key)]
    if named:
        return [
            snapshot.rows(key)
            for key in dict.fromkeys(text.resolve(n, keys, "column") for n in named)
        ]
    columns = [snapshot.rows(key) for key in sorted(set(keys) - NUMBERING - CLOCKS)]
    columns = [
        c for c in columns if np.prod(c.spec.shape) <= MOST_WIDTH and not words(c.key) & _NO_CHOICE
    ]
    first, second = (
        [c for c in columns if words(c.key) & kind] for kind in (_FIRST_CHOICE, _SECOND_CHOICE)
    )
    first.sort(key=lambda column: len(words(column.key) - _FIRST_CHOICE))
    return list(dict.fromkeys(first + second or columns))[:_MOST_TARGETS]


def _gather(column: StoredKey, rows: StoredKey, draw: Draw) -> Array:
    """A column's values at the frames of the drawn rows. NaN where it has none.

    Elements that are known in far fewer rows than the others are left out.
    """
    pieces = []
    for position, places in draw.picks.items():
        frames = frames_of(rows, position, places)
        piece = np.full((len(frames), *column.spec.shape), np.nan)
        if (held := frames < column.counts[position]).any():
            piece[held] = column.episode(position)[frames[held]]
        pieces.append(piece.reshape(len(frames), -1))
    values = np.concatenate(pieces)
    known = np.isfinite(values).sum(0)
    return np.asarray(values[:, known >= known.max() / 2])


_PENALTIES = np.logspace(-5, 6, 23)
_QUIET_VALUE, _QUIET_TARGET = 1e-4, 1e-2
"""Of the greatest spread. What is quieter, such as an idle joint's noise, is not magnified."""


def probe(values: Array, targets: Mapping[str, Array], sides: Array) -> dict[str, Score]:
    """`sides` has each row's. A target that does not vary gets no score."""
    scale = _spread(values, _QUIET_VALUE) * np.float32(np.sqrt(values.shape[1]))
    values = (values - values[sides == FIT].mean(0)) / scale
    fitted = values[sides == FIT]
    # Either way `features` are the rows' places along the fitted rows' principal components.
    if fitted.shape[1] > len(fitted):
        products = (values @ fitted.T).astype(np.float64)
        sizes, vectors = np.linalg.eigh(products[sides == FIT])
        kept = sizes > 1e-7 * sizes[-1]
        features = products @ (vectors[:, kept] / np.sqrt(sizes[kept]))
    else:
        sizes, vectors = np.linalg.eigh(fitted.T.astype(np.float64) @ fitted)
        kept = sizes > 1e-7 * sizes[-1]
        features = values @ vectors[:, kept]
    scores = (_score(features, sizes[kept], target, sides) for target in targets.values())
    return {name: score for name, score in zip(targets, scores, strict=True) if score}


def _spread(values: Array, quiet: float) -> Array:
    """Over all sides, or whatever moves only in held-out episodes would swamp the rest."""
    spread = values.std(0)
    return np.asarray(np.maximum(spread, quiet * spread.max(initial=0) or 1))


def _score(features: Array, sizes: Array, target: Array, sides: Array) -> Score | None:
    fit, tune, test = (sides == side for side in (FIT, TUNE, TEST))
    target = target[:, np.ptp(target[fit], axis=0) > 0]
    spread = _spread(target, _QUIET_TARGET)
    target = (target - target[fit].mean(0)) / spread
    if not target[test].any():
        return None
    along, tuning = features[fit].T @ target[fit], features[tune]
    weights = min(
        (along / (sizes + penalty)[:, None] for penalty in _PENALTIES),
        key=lambda each: float(np.square(tuning @ each - target[tune]).mean()),
    )
    missed, baseline = features[test] @ weights - target[test], target[test]
    error, of_the_mean = (float(np.sqrt(np.square(e * spread).mean())) for e in (missed, baseline))
    return Score(float(np.square(missed).mean() / np.square(baseline).mean()), error, of_the_mean)
