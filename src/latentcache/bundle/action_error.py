"""Measures how far actions are from those in a recording, and says how far rounding explains.

The error is taken in the units of the policy's own output. In the dataset's units, a large mean or
reference would hide it: actions of 100 and 101 differ by 1%, even if the policy gave 0 for 1.
"""

from collections.abc import Sequence

import numpy as np
import torch

from latentcache._util.types import Array, Json
from latentcache.bundle.policy import PolicyBatch, PolicyCaller
from latentcache.encoders.settings import Precision

_TOLERANCES: dict[Precision, float] = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.05}
"""The relative error that another device can cause in an action, even from the same latents."""
_LEAST_TOLERANCES: dict[Precision, float] = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 0.016}
"""For half precision, twice the distance between neighbouring numbers."""
_ACTION_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_TINY = 1e-30


def output_units(policy: PolicyCaller, batch: PolicyBatch) -> Json:
    """Return a case's `zero` and `unit`: the actions for an output of 0, and what 1 adds."""
    shape = policy.output_shape(batch)
    zero, one = (policy.to_actions(torch.full(shape, value), batch)[0] for value in (0.0, 1.0))
    return {"zero": zero, "unit": np.maximum(one - zero, _ACTION_ROUNDING * np.abs(zero) + _TINY)}


def action_error(found: Sequence[Array], cases: Sequence[Json]) -> float:
    """Return the norm of the worst case's difference, over the typical norm of an output."""
    differences = []
    for actions, case in zip(found, cases, strict=True):
        expected = case["actions"].astype(float)
        if actions.shape != expected.shape:
            return np.inf
        rounding = _ACTION_ROUNDING * np.maximum(np.abs(expected), np.abs(case.get("zero", 0)))
        difference = np.maximum(np.abs(actions - expected) - rounding, 0)
        differences.append(difference / case.get("unit", 1))
    return _relative(np.array(differences), _outputs(cases))


def action_tolerance(precision: Precision, cases: Sequence[Json]) -> float:
    """Return the `action_error` that rounding explains, for a policy that computes in this type.

    If the recorded actions are close together, it is lowered so that always predicting their mean
    fails. The two neighbouring samples that latentcache 0.1 recorded are too alike for that.
    """
    if "unit" not in cases[0]:
        return _TOLERANCES[precision]
    outputs = _outputs(cases)
    error_of_the_mean = _relative(outputs - outputs.mean(0), outputs)
    return min(_TOLERANCES[precision], max(error_of_the_mean / 2, _LEAST_TOLERANCES[precision]))


def _outputs(cases: Sequence[Json]) -> Array:
    return np.array(
        [(c["actions"].astype(float) - c.get("zero", 0)) / c.get("unit", 1) for c in cases]
    )


def _relative(differences: Array, outputs: Array) -> float:
    worst = np.square(differences).reshape(len(differences), -1).sum(1).max()
    return float(np.sqrt(worst / max(np.square(outputs).sum() / len(outputs), _TINY)))
