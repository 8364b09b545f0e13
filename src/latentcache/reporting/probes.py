"""Which columns are predicted on which episodes, and what follows from the scores."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from latentcache import text
from latentcache.pipeline.survey import CLOCKS, NUMBERING
from latentcache.reporting import ridge
from latentcache.reporting.draws import MOST_WIDTH, Draw, frames_of, pick, shuffled
from latentcache.sources.names import words
from latentcache.store.snapshot import Rows, Snapshot
from latentcache.store.tensorfile import Array

TIE = 0.02
_SIGNAL = 0.9
_MOST_TARGETS = 6
_ENOUGH_EPISODES = 10
_SIDES = np.array([ridge.FIT, ridge.TUNE, ridge.TEST, ridge.FIT, ridge.FIT])
"""Episodes are dealt to the sides in this order."""
_FIRST_CHOICE = {"action", "actions", "state", "states", "proprio", "qpos"}
_SECOND_CHOICE = {"pos", "position", "pose", "joint", "joints", "eef", "ee", "gripper"}


class Trial:
    """All keys are probed on the same episodes, so that their scores compare."""

    def __init__(self, snapshot: Snapshot, keys: Sequence[Rows], named: Sequence[str] | None):
        self.notes: list[str] = []
        self.targets = _choose_targets(snapshot, named)
        self.keys: list[Rows] = []
        self.unit = snapshot.manifest.unit
        shared = np.ones(len(snapshot.uids), bool)
        for rows in sorted(keys, key=lambda rows: -rows.present.sum()):
            if rows.stream.kind == "texts":
                continue
            if (shared & rows.present).sum() >= min(
                _ENOUGH_EPISODES, shared.sum()
            ) or not self.keys:
                self.keys.append(rows)
                shared &= rows.present
            else:
                self.notes.append(
                    f"{rows.key} is not probed, as it shares fewer than {_ENOUGH_EPISODES} "
                    f"{self.unit}s with the other keys. Encode more with it."
                )
        self.positions = np.flatnonzero(shared)
        for rows in self.keys:
            self.positions = np.array(list(pick(rows, shuffled(rows, self.positions))), np.int64)
        self._sides = dict(
            zip(self.positions.tolist(), np.resize(_SIDES, len(self.positions)), strict=True)
        )

    def count(self, side: int) -> int:
        return list(self._sides.values()).count(side)

    def run(self, rows: Rows, draw: Draw) -> dict[str, ridge.Score]:
        """`draw` is used if it is of the trial's episodes."""
        if rows not in self.keys or not self.count(ridge.TEST):
            return {}
        if list(draw.picks) != list(self._sides):
            draw = Draw.of(rows, pick(rows, self.positions))
        targets = {column.key: _gather(column, rows, draw) for column in self.targets}
        known = {name: np.isfinite(values).all(1) for name, values in targets.items()}
        for name in [name for name in targets if known[name].mean() < 0.5]:
            del targets[name], known[name]
            note = f"{name} is not predicted, as it is NaN or absent in most rows."
            self.notes += [note] * (note not in self.notes)
        usable = np.all([np.ones(len(draw.values), bool), *known.values()], axis=0)
        sides = np.array([self._sides[at] for at in draw.positions[usable].tolist()])
        if not targets or len(set(sides)) < 3:
            return {}
        return ridge.probe(draw.values[usable], {n: t[usable] for n, t in targets.items()}, sides)


def verdict(
    trial: Trial, scores: Mapping[Rows, Mapping[str, ridge.Score]]
) -> tuple[str | None, str]:
    """The key to train on, and the reason in a sentence or two."""
    if not scores:
        lack = "a column that varies" if trial.count(ridge.TEST) else f"three {trial.unit}s"
        return None, f"Nothing was probed. That takes latents of frames, and at least {lack}."
    errors = {rows: fmean(s.relative for s in own.values()) for rows, own in scores.items()}
    lowest = min(errors, key=errors.__getitem__)
    tested = trial.count(ridge.TEST)
    caution = f" That rests on {text.count(tested, f'held-out {trial.unit}')}." * (tested < 5)
    if min(score.relative for score in scores[lowest].values()) > _SIGNAL:
        return None, (
            f"No key predicts {text.listing(scores[lowest])} much better than the mean does. Try "
            f"another encoder, pooling or camera, or more {trial.unit}s.{caution}"
        )
    ties = [rows for rows in errors if errors[rows] <= errors[lowest] + TIE]
    best = min(ties, key=lambda rows: (rows.spec.nbytes, errors[rows]))
    reason = f"its probes leave {errors[best]:.0%} of the error of predicting the mean"
    if best is not lowest:
        share = best.spec.nbytes / lowest.spec.nbytes
        reason += f", and {lowest.key}'s {errors[lowest]:.0%}, at {1 / share:.3g} times the size"
    elif others := [rows for rows in errors if rows is not best]:
        second = min(others, key=errors.__getitem__)
        reason += f", and the next best, {second.key}, {errors[second]:.0%}"
    entry = best.snapshot.manifest.encoders.get(best.stream.encoder or "")
    pool = f" (--pool {entry.recipe['pool']})" if entry and entry.recipe.get("pool") else ""
    return best.key, f"Train on {best.key}{pool}: {reason}.{caution}"


def _choose_targets(snapshot: Snapshot, named: Sequence[str] | None) -> list[Rows]:
    keys = [key for key in snapshot.keys if not snapshot.is_latent(key)]
    if named:
        return [
            snapshot.rows(key)
            for key in dict.fromkeys(text.resolve(n, keys, "column") for n in named)
        ]
    columns = [snapshot.rows(key) for key in sorted(set(keys) - NUMBERING - CLOCKS)]
    columns = [rows for rows in columns if np.prod(rows.spec.shape) <= MOST_WIDTH]
    first, second = (
        [c for c in columns if words(c.key) & kind] for kind in (_FIRST_CHOICE, _SECOND_CHOICE)
    )
    first.sort(key=lambda column: len(words(column.key) - _FIRST_CHOICE))
    return list(dict.fromkeys(first + second or columns))[:_MOST_TARGETS]


def _gather(column: Rows, rows: Rows, draw: Draw) -> Array:
    """A column's values at the frames of the drawn rows. NaN where it has none."""
    pieces = []
    for position, places in draw.picks.items():
        frames = frames_of(rows, position, places)
        piece = np.full((len(frames), *column.spec.shape), np.nan)
        if (held := frames < column.counts[position]).any():
            piece[held] = column.episode(position)[frames[held]]
        pieces.append(piece.reshape(len(frames), -1))
    return np.concatenate(pieces)
