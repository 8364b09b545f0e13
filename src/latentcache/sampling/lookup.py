"""Find which of many consecutive ranges a number lies in, faster than a binary search does."""

import numpy as np

from latentcache._util.types import Array

_CHUNK = 1 << 16


class RangeLookup:
    """Ranges that follow each other from 0 on. Range i stops before `ends[i]`, and may be empty."""

    def __init__(self, ends: Array, *, steps: int = 1) -> None:
        """`steps` is how many ranges to try in turn. More suit ranges of very different sizes."""
        self.ends, self._steps = ends, steps
        total = int(ends[-1]) if len(ends) else 0
        # This table holds the range of every `2**shift`-th number. From there, nearly every
        # number's range is a step or two away, where a binary search would take twenty.
        self._shift = max(0, (total // max(1, len(ends))).bit_length() - 1)
        count = -(-total >> self._shift)
        self._guess = np.empty(count, index_dtype(len(ends)))
        for start in range(0, count, _CHUNK):
            numbers = np.arange(start, min(start + _CHUNK, count)) << self._shift
            self._guess[start : start + _CHUNK] = self._search(numbers)

    def find(self, numbers: Array) -> Array:
        """Return the range that each number lies in."""
        ranges: Array = self._guess.take(numbers >> self._shift).astype(np.int64, copy=False)
        for _ in range(self._steps):
            ranges += numbers >= self.ends.take(ranges)
        if len(further := np.flatnonzero(numbers >= self.ends.take(ranges))):
            ranges[further] = self._search(numbers[further])
        return ranges

    def _search(self, numbers: Array) -> Array:
        # Given numbers of a wider type, NumPy would convert all of `ends` on every call.
        return self.ends.searchsorted(numbers.astype(self.ends.dtype, copy=False), "right")


def index_dtype(largest: int) -> type[np.signedinteger]:
    """Return int32 if it can hold numbers up to `largest`, and otherwise int64."""
    return np.int32 if largest < 2**31 else np.int64
