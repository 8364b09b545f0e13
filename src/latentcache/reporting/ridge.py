"""Ridge regression, with its penalty chosen on episodes that are neither fitted nor scored."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array

FIT, TUNE, TEST = range(3)
_PENALTIES = np.logspace(-5, 6, 23)
_QUIET_VALUE, _QUIET_TARGET = 1e-4, 1e-2
"""Of the greatest spread. What is quieter, such as an idle joint's noise, is not magnified."""


class Score(NamedTuple):
    relative: float
    """The squared error of z-scored targets, over that of predicting the mean."""
    error: float
    baseline: float
    """The root mean square errors of the probe and of the mean, in the target's units."""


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
