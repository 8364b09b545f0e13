"""Decide which dataset, and which of its samples, comes at each position of a mixture's epoch.

A sample's *turn* is the number of samples that its dataset has given before it, since the start of
epoch 0. A dataset of n samples goes through a new permutation of them every n turns.
docs/format.md defines the order, which may never change.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from latentcache._util.arrays import concat_ranges
from latentcache._util.types import Array
from latentcache.sampling import rng

_SECTION_BITS = 12
_SECTION = 1 << _SECTION_BITS
"""An epoch is arranged in sections of this many positions, each without regard to the others."""
_SECTIONS_AT_ONCE = 16


class MixtureOrder:
    """The order of datasets with these sizes and weights.

    Both orders return each sample's dataset, and its slot among that dataset's samples.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float]) -> None:
        self.sizes, self.epoch_size = np.array(sizes), sum(sizes)
        self.shares = _whole_ratio(weights)
        """The smallest whole numbers that have the same ratio as the weights."""
        self._follows_sizes = self.shares == _whole_ratio(sizes)

    def shuffled(self, positions: Array, seed: int, epoch: int) -> tuple[Array, Array]:
        """Spread each dataset evenly over the epoch. The positions must be in ascending order."""
        sections = positions >> _SECTION_BITS
        firsts = np.flatnonzero(np.r_[True, sections[1:] != sections[:-1]])
        # One of many ranks has few positions in each section, so limit the sections in memory.
        parts = np.split(positions, firsts[_SECTIONS_AT_ONCE::_SECTIONS_AT_ONCE])
        found = [self._arrange(part, seed, epoch) for part in parts]
        datasets, turns = found[0] if len(found) == 1 else np.concatenate(found, axis=1)
        return datasets, self._slots(datasets, turns, seed)

    def unshuffled(self, indices: Array, epochs: Array | int, seed: int) -> tuple[Array, Array]:
        """Put each dataset's part of the epoch after that of the previous one."""
        if self._follows_sizes:
            epochs = 0  # Every epoch has every sample once, so they can come in their own order.
        distinct, which = np.unique(epochs, return_inverse=True)
        starts = distinct.astype(object) * self.epoch_size
        before, counts = self._turns_between(starts, starts + self.epoch_size)
        # With these epochs laid end to end, one search finds both the epoch and the dataset.
        ends, indices = np.cumsum(counts), indices + which * self.epoch_size
        cells = np.searchsorted(ends, indices, side="right")
        datasets = cells % len(self.sizes)
        turns = indices + (before + counts - ends).take(cells)
        return datasets, turns if self._follows_sizes else self._slots(datasets, turns, seed)

    def _arrange(self, positions: Array, seed: int, epoch: int) -> tuple[Array, Array]:
        """Return the dataset and the turn at each position."""
        sections = positions >> _SECTION_BITS
        is_first = np.r_[True, sections[1:] != sections[:-1]]
        starts = sections[is_first] << _SECTION_BITS
        stops = np.minimum(starts + _SECTION, self.epoch_size)
        passed = epoch * self.epoch_size
        before, counts = self._turns_between(*np.array([starts, stops], object) + passed)

        # List the samples by section, dataset and turn. If a dataset has c of them in a section,
        # its j-th gets a random time between j / c and (j + 1) / c. Then sort each section by time.
        cells, ranks = concat_ranges(np.zeros_like(counts), counts)
        listed = np.arange(len(cells))
        counters = listed + np.repeat(starts - _SECTION * np.arange(len(starts)), stops - starts)
        times = ranks << 32
        times += rng.draw(rng.keys("mixture", seed, epoch)[0], counters)
        times //= counts.take(cells)
        # Sorting numbers that hold the section, the time and the index is faster than `argsort`.
        times |= listed >> _SECTION_BITS << 32
        times <<= 16
        times |= listed
        times.sort()

        wanted = (np.cumsum(is_first) - 1 << _SECTION_BITS) + (positions & _SECTION - 1)
        chosen = times.take(wanted) & 0xFFFF
        cells = cells.take(chosen)
        datasets = np.tile(np.arange(len(self.sizes)), len(starts)).take(cells)
        return datasets, before.take(cells) + ranks.take(chosen)

    def _turns_between(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Return each dataset's first turn and its number of turns, for each of some ranges.

        The ranges count samples from the start of epoch 0. They are Python's integers, which cannot
        overflow. The results are flat, with all datasets of the first range first.
        """
        left, shares_left = np.concatenate([starts, stops]), sum(self.shares)
        turns = np.zeros((len(left), len(self.shares)), np.int64)
        for dataset, share in enumerate(self.shares):
            if share:
                turns[:, dataset] = taken = left * share // shares_left
                left, shares_left = left - taken, shares_left - share
        before, after = turns.reshape(2, -1)
        return before, after - before

    def _slots(self, datasets: Array, turns: Array, seed: int) -> Array:
        sizes = self.sizes.take(datasets)
        passes, places = np.divmod(turns, sizes)
        return rng.shuffle_each(places, sizes, passes * len(self.sizes) + datasets, seed)


def _whole_ratio(numbers: Sequence[float]) -> list[int]:
    fractions = [Fraction(number) for number in numbers]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    whole = [int(fraction * scale) for fraction in fractions]
    divisor = math.gcd(*whole)
    return [number // divisor for number in whole]
