"""The noise of draws from a posterior. docs/format.md defines it, and it may not change."""

from functools import cache
from statistics import NormalDist

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling import rng
from latentcache.sampling.backend import AnyArray, Backend, SampleIndices
from latentcache.store.snapshot import StoredKey

_NOISE_LEVELS = 1 << 16
"""A posterior's noise takes this many distinct values."""


def noise_seeds(mean: StoredKey, indices: SampleIndices, offsets: Array) -> Array:
    """Return a 64-bit seed for each sample and offset, as `[samples, T]`.

    It depends only on the run's seed, the epoch, the sample's position and the row's key and frame.
    So two fields of one sample get the same noise for the same frame, and neither the device nor
    the batch size changes it.
    """
    context = indices.context
    key = rng.keys(f"noise:{mean.key}", context.seed, context.epoch)[0]
    frame_ids = mean.snapshot.uids[indices.blocks].view(np.int64) + indices.frames + offsets
    return np.ascontiguousarray(rng.bits(rng.bits(key, context.positions), frame_ids).T)


def normal_noise(seeds: Array, width: int, backend: Backend) -> AnyArray:
    """Return `width` standard normal values for each seed, as float32 `[*seeds.shape, width]`."""
    # Each word of 64 random bits is cut into four 16-bit indices into the table of quantiles.
    counters = np.arange((width + 3) // 4) * rng.GAMMA
    words = rng.mix(backend.put(seeds)[..., None] + backend.put(counters))
    levels = backend.cast(words.view(backend.dtype("int16"))[..., :width], "int32")
    return backend.constant("quantiles", _normal_quantiles)[levels]


@cache
def _normal_quantiles() -> Array:
    """Return the standard normal's quantiles at evenly spaced probabilities."""
    probabilities = (np.arange(_NOISE_LEVELS) + 0.5) / _NOISE_LEVELS
    return np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())), np.float32)
