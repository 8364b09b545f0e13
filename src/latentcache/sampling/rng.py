"""Shuffles and draws, computed from the seed and the position alone.

Only integer arithmetic is used, never NumPy's generators, so the sequences are the same under
every NumPy and in every release. Nothing has state, so any process can start anywhere.
"""

import hashlib
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import UsageError, warn

Words = TypeVar("Words")

GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
_ROUNDS = 8
_FEWEST_BITS = 8
"""A Feistel network on fewer bits is visibly uneven."""


def keys(purpose: str, *numbers: int) -> Array:
    """Eight 64-bit words. Hashing keeps neighbouring seeds and epochs unrelated."""
    message = ":".join([purpose, *(str(int(number)) for number in numbers)])
    return np.frombuffer(hashlib.blake2b(message.encode()).digest(), "<i8")


def mix(words: Words) -> Words:
    """SplitMix64's output function, in place. The words are int64, which torch has too."""
    mixed: Any = words
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 0)):
        high = mixed >> shift
        high &= (1 << 64 - shift) - 1
        mixed ^= high
        if factor:
            mixed *= factor - (1 << 64)
    return words


def bits(key: Array, counters: Array) -> Array:
    """64 uniform bits for each counter: SplitMix64, jumped to that step."""
    return mix(counters.astype(np.int64, copy=False) * GAMMA + key)


def draw(key: Array, counters: Array) -> Array:
    """The top 32 of those bits."""
    return (bits(key, counters).view(np.uint64) >> np.uint64(32)).view(np.int64)


def shuffle(positions: Array, size: int, seed: int, epoch: int) -> Array:
    """The values at these positions of a permutation of `range(size)`."""
    round_keys = keys("order", seed, epoch).astype(np.uint32)
    bits = max(_FEWEST_BITS, (size - 1).bit_length())
    step = partial(_feistel, bits=bits, round_keys=round_keys)
    if bits == _FEWEST_BITS:  # Walks are long in a tiny epoch, so each step is looked up.
        step = partial(np.take, step(np.arange(1 << bits)))
    values = step(positions)
    # The network permutes a power of two. Values beyond the size walk on until they are inside.
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = again = step(values[outside])
        outside = outside[again >= size]
    return values


def _feistel(values: Array, bits: int, round_keys: Array) -> Array:
    widths = bits - bits // 2, bits // 2
    halves = [(values >> widths[1]).astype(np.uint32), values.astype(np.uint32)]
    halves[1] &= np.uint32((1 << widths[1]) - 1)
    for step in range(_ROUNDS):
        side = step % 2
        mixed = halves[1 - side] + round_keys[step]
        mixed *= np.uint32(0x85EBCA6B)
        mixed ^= mixed >> np.uint32(15)
        mixed *= np.uint32(0xC2B2AE35)
        mixed >>= np.uint32(32 - widths[side])
        halves[side] ^= mixed
    joined: Array = halves[0].astype(np.int64) << widths[1]
    joined |= halves[1]
    return joined


@dataclass(frozen=True, kw_only=True)
class RngContext:
    """Where some samples stand in a run. Chance depends on nothing else."""

    seed: int
    epoch: int
    positions: Array
    """Each sample's own."""
    batch_size: int
    """They are served this many at a time, which changes no draw."""
    size: float
    """Of an epoch. Infinite where positions do not come in order, and so tell no time."""

    def draw(self, purpose: str, word: int = 0) -> Array:
        """32 random bits for each sample."""
        return draw(keys(purpose, self.seed, self.epoch)[word], self.positions)

    def below(self, bounds: Array | int, purpose: str, word: int = 0) -> Array:
        """A uniform whole number below each bound."""
        scaled: Array = self.draw(purpose, word) * bounds
        scaled >>= 32
        return scaled

    def epochs(self) -> Array:
        """How long training has gone on."""
        return self.epoch + self.positions / self.size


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
