"""Dividing episodes between training and validation."""

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import UsageError, warn
from latentcache.sampling.rng import draw, keys


def validation_mask(uids: Array, fraction: float, seed: int) -> Array:
    """Each episode's side follows from its own uid, so no other episode can move it."""
    if not 0 < fraction < 1:
        raise UsageError(
            f"val cannot be {fraction!r}. Give a fraction between 0 and 1, or a list of episodes."
        )
    if len(uids) < 2:
        raise UsageError("A split needs at least two episodes. Encode or select more.")
    scores = draw(keys("split", seed)[0], uids) / 2**32
    mask: Array = scores < fraction
    if mask.all() or not mask.any():
        side = "training" if mask.all() else "validation"
        mask[np.abs(scores - fraction).argmin()] ^= True
        warn(
            f"With val={fraction} and seed={seed}, none of {len(uids)} episodes falls to {side}, "
            "so it takes the nearest. That one may change sides when episodes are added."
        )
    return mask
