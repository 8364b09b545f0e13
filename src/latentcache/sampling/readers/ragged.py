"""Values of unequal length, padded with zeros."""

import numpy as np

from latentcache.sampling.gather import Backend, Batch
from latentcache.sampling.picks import Picks
from latentcache.sampling.values import Read, Values
from latentcache.store.tensorfile import Array


def plan_ragged(values: Values, at: Picks, offsets: Array, counts: Array, backend: Backend) -> Read:
    """Take rows at those `offsets` that are from 0 to below a sample's count, and else zeros."""
    wanted = offsets.reshape(-1, 1)
    is_pad = ((wanted < 0) | (wanted >= counts)).T.reshape(-1, *offsets.shape)
    inside = np.maximum(np.minimum(wanted, counts - 1), 0)
    read = values.plan(at, inside, offsets.shape, backend)

    def padded(these: slice) -> Batch:
        batch, mask = read(these), backend.put(is_pad[these].copy())
        for each in batch.values():
            each[mask] = 0
        return batch | {f"{values.name}_is_pad": mask}

    return padded
