"""The canary: an encoder's answer to fixed inputs.

A digest of the weights cannot see edited code, a changed helper or a library upgrade. The
canary does, because it runs them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentcache.encoders.base import Batch, Encoder
from latentcache.errors import EncoderError

Answer = Mapping[str, NDArray[Any]]

TOLERANCE = 1e-4
"""Above float32's differences between devices, and below float16's rounding."""
HALF_PRECISION_TOLERANCE = 0.1


def ask(encoder: Encoder, batch: Batch) -> Answer:
    return {name: rows.cpu().numpy() for name, rows in encoder.encode(batch, exactly=True).items()}


def require_repeatable(encoder: Encoder, batch: Batch, answer: Answer) -> None:
    """Rows must depend on their input alone: not on chance, their batch or earlier calls."""
    singles = [ask(encoder, batch[at : at + 1]) for at in range(len(batch))]
    try:
        joined = {name: np.concatenate([single[name] for single in singles]) for name in answer}
    except (KeyError, ValueError):
        joined = {}
    error = relative_error(joined, answer)
    if error > (10 * TOLERANCE if encoder.model().exact else HALF_PRECISION_TOLERANCE):
        raise EncoderError(
            f"The encoder gives one {encoder.item} different results alone and in a batch, or from "
            f"call to call (relative error {error:.2g}), so its latents cannot be cached. Remove "
            "sampling, dropout, statistics over the batch and unmasked padding; for a VAE, return "
            "`mu` and `logvar`."
        )


def relative_error(found: Answer, expected: Answer) -> float:
    """The largest, over the outputs, of the difference's norm over the expected norm."""
    if {n: a.shape for n, a in found.items()} != {n: a.shape for n, a in expected.items()}:
        return np.inf
    errors = [0.0]
    for name in expected:
        ours, theirs = found[name].astype(np.float64), expected[name].astype(np.float64)
        finite = np.isfinite(theirs)
        if (np.isfinite(ours) != finite).any():
            return np.inf
        if difference := np.sqrt(np.square(ours[finite] - theirs[finite]).sum()):
            errors.append(float(difference / max(np.sqrt(np.square(theirs[finite]).sum()), 1e-30)))
    return max(errors)
