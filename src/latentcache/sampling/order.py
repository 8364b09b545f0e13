"""Shuffles and draws, computed from the seed and the position alone.

Only integer arithmetic is used, never NumPy's generators, so the sequences are the same under
every NumPy and in every release. Nothing has state, so any process can start anywhere.
"""

import hashlib

import numpy as np

from latentcache.store.tensorfile import Array

_ROUNDS = 8
_FEWEST_BITS = 8
"""A Feistel network on fewer bits is visibly uneven."""


def keys(purpose: str, *numbers: int) -> Array:
    """Eight 64-bit words. Hashing keeps neighbouring seeds and epochs unrelated."""
    message = ":".join([purpose, *(str(int(number)) for number in numbers)])
    return np.frombuffer(hashlib.blake2b(message.encode()).digest(), "<u8")


def draw(key: np.uint64, counters: Array) -> Array:
    """32 uniform bits for each counter, in a uint64: SplitMix64, jumped to that step."""
    mixed: Array = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed >> np.uint64(32)


def shuffle(positions: Array, size: int, seed: int, epoch: int) -> Array:
    """The values at these positions of a permutation of `range(size)`."""
    round_keys = keys("order", seed, epoch).astype(np.uint32)
    bits = max(_FEWEST_BITS, (size - 1).bit_length())
    values = _feistel(positions, bits, round_keys)
    # The network permutes a power of two. Values beyond the size walk on until they are inside.
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = again = _feistel(values[outside], bits, round_keys)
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
