"""Shuffles and draws, computed from the seed and the position alone.

Only integer arithmetic is used, never NumPy's generators, so the sequences are the same under
every NumPy and in every release. Nothing has state, so any process can start anywhere.
"""

import hashlib
from functools import partial
from typing import Any, TypeVar

import numpy as np

from latentcache._util.types import Array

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
