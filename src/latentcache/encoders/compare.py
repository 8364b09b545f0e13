"""Measures how far computed values are from the values that they should equal.

Every comparison in latentcache uses this relative error. A cosine or a correlation would not do,
since both accept `10 * z + 5` in place of `z`.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentcache._util.types import Array
from latentcache.encoders.settings import Precision

CANARY_TOLERANCE = 1e-4
"""This is above float32's differences between devices, and below float16's rounding."""
_CANARY_ON_OTHER_KERNELS = {"float32": CANARY_TOLERANCE, "float16": 0.02, "bfloat16": 0.1}
_CANARY_ON_SAME_KERNELS = {"float32": CANARY_TOLERANCE, "float16": 3e-3, "bfloat16": 0.02}

# The relative error that rounding alone can give one row, by storage type and by compute type.
# Another batch size or device changes the order in which numbers are added.
_STORAGE_ERROR = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 8e-3}
_COMPUTE_ERROR = {"float32": 0.0, "float16": 0.02, "bfloat16": 0.15}
_LARGEST_REPORTED = 1e30
"""JSON has no infinity."""
_ROWS_AT_ONCE = 64
_OUTLIER_RATIO = 8
"""A channel is an outlier if it is more than this many times as large as the median channel."""
_NEGLIGIBLE = 5e-7
"""A channel under this fraction of the largest is zero but for rounding, and is no median."""
_LEAST_WEIGHT = 1e-3
"""No outlier is scaled down further, as the other channels may hold only its rounding errors."""


def canary_tolerance(precision: Precision, *, same_kernels: bool = False) -> float:
    """Return the relative error that rounding explains in the canary of a model of this type."""
    return (_CANARY_ON_SAME_KERNELS if same_kernels else _CANARY_ON_OTHER_KERNELS)[precision]


def row_tolerance(computed_in: Precision, stored_in: Precision) -> float:
    """Return the relative error that rounding explains in a row."""
    return _COMPUTE_ERROR[computed_in] + _STORAGE_ERROR[stored_in]


def relative_error(found: Array, expected: Array) -> float:
    """Return `RowError.relative`, taking each of the two arrays as one row."""
    return RowError(expected[None]).add(found[None]).relative


@dataclass
class RowError:
    """Compares rows with the `expected` ones, a few at a time.

    The error is infinite if the shapes differ, or if only one side has NaN or infinity somewhere.
    """

    expected: Array
    rows: int = 0
    """The number of rows compared so far."""
    absolute: float = 0.0
    """The largest difference in any one value."""
    relative: float = 0.0
    """The norm of the worst row's difference, over the root mean square norm of a row.

    One huge channel would hide all others in that norm. So the error is also taken with such
    outliers scaled down, and the larger of the two counts."""

    def add(self, found: Array) -> "RowError":
        """Compare the next rows, and return self."""
        expected = self.expected[self.rows : self.rows + len(found)].astype(np.float64)
        self.rows += len(found)
        finite = np.isfinite(expected)
        if not np.array_equal(np.isfinite(found), finite):
            self.absolute = self.relative = math.inf
            return self
        difference = np.subtract(found, expected, out=np.zeros_like(expected), where=finite)
        squares = np.square(difference).reshape(len(found), -1)
        self.absolute = max(self.absolute, float(np.abs(difference).max(initial=0)))
        for weights in self._weights:
            self.relative = max(self.relative, math.sqrt((squares * weights).sum(1).max()))
        return self

    @cached_property
    def _weights(self) -> tuple[Array, Array]:
        """Two sets of factors for a row's squared differences: plain, and with outliers scaled."""
        sizes = np.zeros(self.expected[0].size)  # The mean square of each channel.
        for at in range(0, len(self.expected), _ROWS_AT_ONCE):
            rows = self.expected[at : at + _ROWS_AT_ONCE].astype(np.float64)
            sizes += np.square(rows).sum(0, where=np.isfinite(rows)).ravel() / len(self.expected)
        plain = np.full_like(sizes, 1 / max(sizes.sum(), 1e-60))
        if not sizes.any():
            return plain, plain
        median = np.quantile(sizes[sizes >= _NEGLIGIBLE**2 * sizes.max()], 0.5, method="lower")
        limit = max(_OUTLIER_RATIO**2 * median, _LEAST_WEIGHT**2 * sizes.max())
        scaled = limit / np.maximum(sizes, limit)
        return plain, scaled / (scaled * sizes).sum()

    def errors(self) -> dict[str, float]:
        """Return both errors under the names that `verify` reports."""
        errors = {"absolute_error": self.absolute, "relative_error": self.relative}
        return {name: min(error, _LARGEST_REPORTED) for name, error in errors.items()}
