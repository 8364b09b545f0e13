"""Shuffles and random draws, computed from the seed and the position alone.

They use integer arithmetic and none of NumPy's generators, so the sequences are the same with every
NumPy and in every release. Nothing has state, so any process can start anywhere. docs/format.md
defines the sequences, and neither they nor the strings given to `keys` may change.
"""

import hashlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.types import Array

GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
"""SplitMix64's increment, as a signed 64-bit integer."""
_ROUNDS = 8
_SQUARE_ROUNDS = 6
_MIN_BITS = 8
"""A Feistel network on fewer bits gives visibly uneven permutations."""


def keys(purpose: str, *numbers: int) -> Array:
    """Derive eight 64-bit keys. Hashing keeps neighbouring seeds and epochs unrelated."""
    message = ":".join([purpose, *(str(int(number)) for number in numbers)])
    return np.frombuffer(hashlib.blake2b(message.encode()).digest(), "<i8")


def mix(words: Any) -> Any:
    """Apply SplitMix64's output function to an int64 array or tensor, in place, and return it.

    The words are signed because torch has no arithmetic on uint64.
    """
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 0)):
        high = words >> shift
        high &= (1 << 64 - shift) - 1  # Clear the copies of the sign bit.
        words ^= high
        if factor:
            words *= factor - (1 << 64)
    return words


def bits(key: Array, counters: Array) -> Array:
    """Return 64 random bits for each counter: the output of SplitMix64 at that step."""
    words: Array = mix(counters.astype(np.int64, copy=False) * GAMMA + key)
    return words


def draw(key: Array, counters: Array) -> Array:
    """Return a random integer below `2**32` for each counter: the top half of `bits`."""
    return (bits(key, counters).view(np.uint64) >> np.uint64(32)).view(np.int64)


class RngContext(NamedTuple):
    """Where some samples are in a training run. Their random draws depend on nothing else."""

    seed: int
    epoch: int
    positions: Array
    """The position of each sample in the epoch."""
    batch_size: int
    """The number of samples that are served at a time. It changes no draw."""
    epoch_size: float
    """The samples in an epoch, or infinity if positions do not show progress, as in a dataset."""

    def draw(self, purpose: str, key_index: int = 0) -> Array:
        """Draw an integer below `2**32` for each sample. Each purpose and key is independent."""
        return draw(keys(purpose, self.seed, self.epoch)[key_index], self.positions)

    def below(self, bounds: Array | int, purpose: str) -> Array:
        """Draw an integer for each sample, uniformly from 0 to below its bound."""
        scaled: Array = self.draw(purpose) * bounds
        scaled >>= 32
        return scaled

    def elapsed_epochs(self) -> Array:
        """Return how far training has come at each sample, such as 2.5 epochs."""
        return self.epoch + self.positions / self.epoch_size


def shuffle(positions: Array, size: int, seed: int, epoch: int) -> Array:
    """Return the values at these positions of a random permutation of `range(size)`."""
    round_keys = keys("order", seed, epoch).astype(np.uint32)
    width = max(_MIN_BITS, (size - 1).bit_length())
    permute = partial(_feistel, width=width, round_keys=round_keys)
    if width == _MIN_BITS:  # A tiny epoch repeats the loop below often, so use a lookup table.
        permute = partial(np.take, permute(np.arange(1 << width)))
    values = permute(positions)
    # The network permutes a power of two. Apply it again to any value that is not below `size`,
    # which is known as cycle walking.
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = again = permute(values[outside])
        outside = outside[again >= size]
    return values


def shuffle_each(positions: Array, sizes: Array, permutations: Array, seed: int) -> Array:
    """Like `shuffle`, but each position has its own size, and the number of its own permutation.

    This network permutes the smallest square that holds `size`, so few values need a second pass.
    """
    round_keys = keys("mixture order", seed).astype(np.uint32)[:_SQUARE_ROUNDS]
    sides = np.ceil(np.sqrt(sizes)).astype(np.uint32)
    offsets = permutations.astype(np.uint32) * np.uint32(0x9E3779B9)
    values = _square_feistel(positions, sides, offsets, round_keys)
    outside = np.flatnonzero(values >= sizes)
    while len(outside):
        again = _square_feistel(values[outside], sides[outside], offsets[outside], round_keys)
        values[outside] = again
        outside = outside[again >= sizes[outside]]
    return values


def _square_feistel(values: Array, sides: Array, offsets: Array, round_keys: Array) -> Array:
    """Permute the integers below `sides**2` with a Feistel network that adds modulo the side."""
    halves = np.divmod(values.astype(np.uint32), sides)
    for round_index, key in enumerate(round_keys):
        changing, other = halves[round_index % 2], halves[1 - round_index % 2]
        mixed = _scramble(other + offsets + key)
        mixed >>= np.uint32(16)
        mixed *= sides
        mixed >>= np.uint32(16)
        changing += mixed
        # Where `changing` is below the side, the difference wraps around to a larger number.
        np.minimum(changing, changing - sides, out=changing)
    joined: Array = (halves[0] * sides + halves[1]).astype(np.int64)
    return joined


def _scramble(words: Array) -> Array:
    """Make the top bits of each uint32 depend on all of its bits, in place."""
    words *= np.uint32(0x85EBCA6B)
    words ^= words >> np.uint32(15)
    words *= np.uint32(0xC2B2AE35)
    return words


def _feistel(values: Array, width: int, round_keys: Array) -> Array:
    """Permute the integers of `width` bits with a Feistel network."""
    half_widths = width - width // 2, width // 2
    halves = [(values >> half_widths[1]).astype(np.uint32), values.astype(np.uint32)]
    halves[1] &= np.uint32((1 << half_widths[1]) - 1)
    for round_index in range(_ROUNDS):
        changing = round_index % 2
        mixed = _scramble(halves[1 - changing] + round_keys[round_index])
        mixed >>= np.uint32(32 - half_widths[changing])
        halves[changing] ^= mixed
    joined: Array = halves[0].astype(np.int64) << half_widths[1]
    joined |= halves[1]
    return joined
