"""Weighted draws and the order of mixtures, against the plain definitions in docs/format.md."""

import bisect
import hashlib
import itertools
import math
import struct
from fractions import Fraction

import numpy as np

import latentcache as lc
from support import gather

FIELDS = {"a": lc.Window("action")}
SEED, EPOCH = 3, 2


def words(text):
    return struct.unpack("<8Q", hashlib.blake2b(text.encode()).digest())


def draw(key, n):
    z = (key + n * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return (z ^ z >> 31) >> 32


def turns_before(weights, count):
    turns = []
    for d, weight in enumerate(weights):
        turns.append(math.floor((count - sum(turns)) * weight / sum(weights[d:])))
    return turns


def slot_of(turn, dataset, sizes):
    n, keys = sizes[dataset], words(f"mixture order:{SEED}")
    side, value = math.ceil(math.sqrt(n)), turn % n
    while True:
        halves = list(divmod(value, side))
        for r in range(6):
            key = keys[r] + (turn // n * len(sizes) + dataset) * 0x9E3779B9
            x = (halves[1 - r % 2] + key) * 0x85EBCA6B % 2**32
            x = (x ^ x >> 15) * 0xC2B2AE35 % 2**32
            halves[r % 2] = (halves[r % 2] + ((x >> 16) * side >> 16)) % side
        if (value := halves[0] * side + halves[1]) < n:
            return value


def test_weighted_draws_follow_their_definition(flat_cache):
    weights = np.random.default_rng(0).exponential(size=500) ** 3
    samples = flat_cache(500).samples(FIELDS, weights=lambda _: weights)

    sums, key = list(itertools.accumulate(weights.tolist())), words(f"weights:{SEED}:{EPOCH}")[0]
    ends = [round(each / sums[-1] * (500 << 24)) for each in sums]
    expected = [bisect.bisect(ends, (slot << 24) + (draw(key, slot) >> 8)) for slot in range(500)]
    assert gather(samples, 64, seed=SEED, epoch=EPOCH, shuffle=False)["frame"].tolist() == expected


def test_the_order_of_a_mixture_follows_its_definition(flat_cache):
    sizes, weights = [4000, 7, 900], [0.3, 0.1, 2]
    cache, size = flat_cache(*sizes), sum(sizes)
    parts = {str(e): cache.select([e]).samples(FIELDS) for e in range(3)}
    mixed = lc.mix(parts, dict(zip(parts, weights, strict=True)))

    expected, key = [], words(f"mixture:{SEED}:{EPOCH}")[0]
    for a, b in ((0, 4096), (4096, size)):
        first, stop = (turns_before([*map(Fraction, weights)], EPOCH * size + p) for p in (a, b))
        listed = [(d, j) for d in range(3) for j in range(stop[d] - first[d])]
        times = [
            ((j << 32) + draw(key, a + i)) // (stop[d] - first[d])
            for i, (d, j) in enumerate(listed)
        ]
        for _, (d, j) in sorted(zip(times, listed, strict=True)):
            expected.append((d, slot_of(first[d] + j, d, sizes)))
    served = gather(mixed, 500, seed=SEED, epoch=EPOCH)
    assert list(zip(served["dataset"].tolist(), served["frame"].tolist(), strict=True)) == expected
