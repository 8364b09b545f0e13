"""Chooses the samples of a bundle's recording, so that they differ as much as they can.

A change that affects only some frames, such as dark ones, is then likely to affect one of them.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch

from latentcache._util.types import Array
from latentcache.bundle.save.describe import TrainingData
from latentcache.errors import UsageError
from latentcache.sampling.backend import Batch
from latentcache.sampling.samples import Samples

_RECORDED = 6
_BATCH_SIZE, _MOST_CANDIDATES = 32, 512
_MOST_VALUES = 512
"""Samples are compared by at most this many evenly spaced values of each input."""


def choose_samples(
    data: TrainingData, episodes: Array, is_usable: Callable[[int], bool]
) -> list[tuple[int, Batch]]:
    """Return a few samples, each as its episode's position in the cache and a batch of one.

    They come from different `episodes` if there are enough. `is_usable(position)` may be slow, and
    is called only for an episode that is about to be chosen.
    """
    samples = data.samples_of(episodes, for_replay=True)
    positions, features = _candidates(data, samples, episodes)
    order = list(_farthest_first(features))
    first_of_each = {positions[at]: at for at in reversed(order)}.values()
    # Each episode gets its turn before any is taken a second time.
    order.sort(key=lambda at: at not in first_of_each)
    usable = (at for at in order if is_usable(positions[at]))
    chosen = [(positions[at], _one(samples, at)) for at in itertools.islice(usable, _RECORDED)]
    # Only a few episodes of a large dataset may be on this machine, and no candidate among them.
    others = np.setdiff1d(episodes, positions)
    for position in filter(is_usable, [] if chosen else others.tolist()):
        with suppress(UsageError):  # The episode is too short to give a sample.
            return choose_samples(data, np.array([position]), is_usable)
    return chosen


def _candidates(data: TrainingData, samples: Samples, episodes: Array) -> tuple[list[int], Array]:
    """Return the episode and the features of each of the first samples of a shuffled epoch."""
    inputs = [f.name for group in data.inputs for f in group if f.keys and not f.mask]
    position_of = dict(
        zip(data.snapshot.numbers[episodes].tolist(), episodes.tolist(), strict=True)
    )
    positions: list[int] = []
    values: dict[str, list[Array]] = {name: [] for name in inputs}
    batches = samples.batches(_BATCH_SIZE, world_size=1)
    for batch in itertools.islice(batches, _MOST_CANDIDATES // _BATCH_SIZE):
        positions += map(position_of.__getitem__, batch["episode"].tolist())
        for name in inputs:
            flat = batch[name].reshape(len(batch[name]), -1)
            taken = torch.linspace(0, flat.shape[1] - 1, min(flat.shape[1], _MOST_VALUES)).long()
            values[name].append(flat[:, taken].double().numpy())
    # Each input gets the same weight, whatever its units and its size.
    centred = [each - each.mean(0) for each in map(np.concatenate, values.values())]
    scaled = [each / (np.linalg.norm(each) or 1) for each in centred]
    return positions, np.concatenate([np.zeros((len(positions), 1)), *scaled], 1)


def _farthest_first(features: Array) -> Iterator[int]:
    """Yield all rows' numbers. The next is always the farthest from the mean and those so far."""
    products = features @ features.T
    norms = products.diagonal()
    nearest = norms.copy()
    for _ in features:
        yield (at := int(nearest.argmax()))
        nearest = np.minimum(nearest, norms + norms[at] - 2 * products[at])
        nearest[at] = -np.inf


def _one(samples: Samples, at: int) -> Batch:
    """Return the sample at a position of the shuffled epoch, as a batch of one."""
    return next(samples.batches(1, start=at, world_size=1))
