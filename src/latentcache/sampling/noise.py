"""Standard normal noise that is a function of the sample's position and the row's frame.

So a frame that two fields of a sample take is drawn once, and no device or batch size matters.
"""

from functools import cache
from statistics import NormalDist

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling import rng
from latentcache.sampling.backend import Backend, Data, SampleIndices
from latentcache.store.snapshot import StoredKey

_LEVELS = 1 << 16


def seeds(rows: StoredKey, picks: SampleIndices, offsets: Array) -> Array:
    """64 bits for each sample and offset: `[samples, T]`."""
    moment, key = picks.moment, rows.key
    samples = rng.bits(rng.keys(f"noise:{key}", moment.seed, moment.epoch)[0], moment.positions)
    frames = rows.snapshot.uids[picks.blocks].view(np.int64) + picks.frames + offsets
    return np.ascontiguousarray(rng.bits(samples, frames).T)


def normal(seeds: Array, width: int, backend: Backend) -> Data:
    """float32 `[*seeds.shape, width]`. Each 64 random bits look up four quantiles."""
    counters = np.arange(-(-width // 4)) * rng.GAMMA
    words = rng.mix(backend.put(seeds)[..., None] + backend.put(counters))
    levels = backend.cast(words.view(backend.dtype("int16"))[..., :width], "int32")
    return backend.constant("quantiles", _quantiles)[levels]


@cache
def _quantiles() -> Array:
    inverse = NormalDist().inv_cdf
    return np.array([inverse((level + 0.5) / _LEVELS) for level in range(_LEVELS)], np.float32)
