"""The samples of several datasets, served together."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from latentcache._util.hashing import digest
from latentcache._util.types import Array
from latentcache.sampling.base import BaseSamples
from latentcache.sampling.mixture.order import MixtureOrder
from latentcache.sampling.mixture.query import MixtureQuery
from latentcache.sampling.rng import RngContext
from latentcache.sampling.samples import Samples
from latentcache.sampling.stats import Stats


class Mixture(BaseSamples):
    """The samples of several datasets, each of which fills a set fraction of the batches.

    Get one from `mix`, and use it as you would use `Samples`. Its batches also have `dataset`,
    int64 `[B]`: the position of each sample's dataset in `datasets`. `len(mixture)` is the number
    of samples in an epoch, which is the sum of the datasets' lengths. Without `shuffle`, an epoch
    serves one dataset's part after the other's. A `Mixture` can be pickled.

    Example:
        cache, fields = lc.open("cache"), {"action": lc.Window("action", normalize="zscore")}
        parts = {"sim": cache.select([0, 1, 2, 3]), "real": cache.select([4, 5])}
        mixed = lc.mix({name: part.samples(fields) for name, part in parts.items()})
        mixed.stats["real"]["action"].mean
    """

    datasets: Mapping[str, Samples]
    """The `Samples` that were given to `mix`, by name."""
    weights: Mapping[str, float]
    """Each dataset's fraction of the samples, by name. The fractions add up to 1."""
    stats: Mapping[str, Mapping[str, Stats]]
    """The `Samples.stats` of each dataset, by its name, as in `stats["real"]["action"]`."""
    training: bool
    """Whether any dataset's samples are training samples."""

    def __init__(self, datasets: Mapping[str, Samples], weights: list[float]) -> None:
        self.datasets, self._given_weights = dict(datasets), weights
        self._samples = samples = list(datasets.values())
        self._order = MixtureOrder(list(map(len, samples)), weights)
        self._first_numbers = np.cumsum(self._order.sizes) - self._order.sizes
        shares, total = self._order.shares, sum(self._order.shares)
        self.weights = {name: share / total for name, share in zip(datasets, shares, strict=True)}
        self.stats = {name: each.stats for name, each in datasets.items()}
        self.training = any(each.training for each in samples)
        self._query = query = MixtureQuery([each._query for each in samples])
        super().__init__(query.stores)

    def __len__(self) -> int:
        return self._order.epoch_size

    def __repr__(self) -> str:
        parts = ", ".join(f"{100 * share:.3g}% {name}" for name, share in self.weights.items())
        return f"<{len(self):,} samples of {', '.join(self._query.readers)}: {parts}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Users' pickles name this class and hold these arguments, so neither may change.
        return Mixture, (self.datasets, self._given_weights)

    def _shuffled(self, context: RngContext) -> Array:
        found = self._order.shuffled(context.positions, context.seed, context.epoch)
        return self._draw(*found, context)

    def _unshuffled(self, indices: Array, epochs: Array | int, context: RngContext) -> Array:
        return self._draw(*self._order.unshuffled(indices, epochs, context.seed), context)

    def _draw(self, datasets: Array, slots: Array, context: RngContext) -> Array:
        """Return the mixture's number for the sample in each slot of each dataset."""
        for dataset, samples in enumerate(self._samples):
            if samples._weights:
                own = np.flatnonzero(datasets == dataset)
                own_context = context._replace(positions=context.positions.take(own))
                slots[own] = samples._weights.draw(slots.take(own), own_context)
        numbers: Array = slots + self._first_numbers.take(datasets)
        return numbers

    @cached_property
    def _identity(self) -> dict[str, str]:
        identity = {
            "the datasets or their order": digest(list(self.datasets)),
            "the datasets' weights": digest(self._order.shares),
        }
        for name, samples in self.datasets.items():
            identity |= {f"{what} in {name}": value for what, value in samples._identity.items()}
        return identity

    @property
    def _has_curriculum(self) -> bool:
        return any(samples._has_curriculum for samples in self._samples)

    def _require_on_disk(self) -> None:
        for samples in self._samples:
            samples._require_on_disk()
        self._notice_edits()
