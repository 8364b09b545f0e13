"""Measures how far computed values are from the values that they should equal.

Every comparison in latentcache uses this relative error. A cosine or a correlation would not do,
since both accept `10 * z + 5` in place of `z`.
"""

import math
from dataclasses import dataclass

import numpy as np

from latentcache._util.types import Array
from latentcache.encoders.settings import Settings

CANARY_TOLERANCE = 1e-4
"""This is above float32's differences between devices, and below float16's rounding."""
HALF_PRECISION_CANARY_TOLERANCE = 0.1

# The relative error that rounding alone can give one row, by storage type and by compute type.
# Another batch size or device changes the order in which numbers are added.
_STORAGE_ERROR = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 8e-3}
_COMPUTE_ERROR = {"float32": 0.0, "float16": 0.02, "bfloat16": 0.15}
_LARGEST_REPORTED = 1e30
"""JSON has no infinity."""


def rounding_error(settings: Settings, *, exact: bool) -> float:
    """Return the relative error that rounding can explain. `exact` means float32 weights."""
    precision = settings.precision if exact else "bfloat16"
    return _STORAGE_ERROR[str(settings.dtype)] + _COMPUTE_ERROR[precision]


def relative_error(found: Array, expected: Array) -> float:
    """Return the norm of the difference over the norm of `expected`, taking each as one row."""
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
    _worst_squares: float = 0.0
    _expected_squares: float = 0.0

    def add(self, found: Array) -> "RowError":
        """Compare the next rows, and return self."""
        expected = self.expected[self.rows : self.rows + len(found)].astype(np.float64)
        self.rows += len(found)
        finite = np.isfinite(expected)
        if not np.array_equal(np.isfinite(found), finite):
            self.absolute = self._worst_squares = math.inf
            return self
        difference = np.subtract(found, expected, out=np.zeros_like(expected), where=finite)
        squares = np.square(difference).reshape(len(found), -1).sum(1)
        self.absolute = max(self.absolute, float(np.abs(difference).max(initial=0)))
        self._worst_squares = max(self._worst_squares, float(squares.max()))
        self._expected_squares += float(np.square(expected[finite]).sum())
        return self

    @property
    def relative(self) -> float:
        """The norm of the worst row's difference, over the root mean square norm of a row."""
        return math.sqrt(self._worst_squares / max(self._expected_squares / self.rows, 1e-60))

    def errors(self) -> dict[str, float]:
        """Return both errors under the names that `verify` reports."""
        errors = {"absolute_error": self.absolute, "relative_error": self.relative}
        return {name: min(error, _LARGEST_REPORTED) for name, error in errors.items()}
