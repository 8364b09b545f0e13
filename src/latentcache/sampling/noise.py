"""Standard normal noise for drawing from a posterior.

The noise depends only on the seed, the epoch, the sample's position and the row's key and frame.
So two fields of one sample get the same draw for the same frame, and neither the device nor the
batch size changes it.
"""

from functools import cache
from statistics import NormalDist

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling import rng
from latentcache.sampling.backend import AnyArray, Backend, SampleIndices
from latentcache.store.snapshot import StoredKey

_LEVELS = 1 << 16
"""The noise takes this many distinct values."""


def row_seeds(mean: StoredKey, indices: SampleIndices, offsets: Array) -> Array:
    """Return a 64-bit seed for each sample and offset, as `[samples, T]`."""
    context = indices.context
    key = rng.keys(f"noise:{mean.key}", context.seed, context.epoch)[0]
    frame_ids = mean.snapshot.uids[indices.blocks].view(np.int64) + indices.frames + offsets
    return np.ascontiguousarray(rng.bits(rng.bits(key, context.positions), frame_ids).T)


def normal(seeds: Array, width: int, backend: Backend) -> AnyArray:
    """Return `width` values of noise for each seed, as float32 `[*seeds.shape, width]`."""
    # Each word of 64 random bits is cut into four 16-bit indices into the table of quantiles.
    counters = np.arange((width + 3) // 4) * rng.GAMMA
    words = rng.mix(backend.put(seeds)[..., None] + backend.put(counters))
    levels = backend.cast(words.view(backend.dtype("int16"))[..., :width], "int32")
    return backend.constant("quantiles", _quantiles)[levels]


@cache
def _quantiles() -> Array:
    """Return the standard normal's quantiles at evenly spaced probabilities."""
    inverse = NormalDist().inv_cdf
    return np.array([inverse((level + 0.5) / _LEVELS) for level in range(_LEVELS)], np.float32)
