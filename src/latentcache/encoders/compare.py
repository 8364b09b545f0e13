"""How far rows are from those that they should equal."""

import math
from dataclasses import dataclass

import numpy as np

from latentcache._util.types import Array
from latentcache.encoders.settings import Settings

# The relative error that rounding alone can give one row, by storage type and by compute type.
# Another batch or device changes the order of the sums.
_STORAGE_ERROR = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 8e-3}
_COMPUTE_ERROR = {"float32": 0.0, "float16": 0.02, "bfloat16": 0.15}


def rounding_error(settings: Settings, *, exact: bool) -> float:
    precision = settings.precision if exact else "bfloat16"
    return _STORAGE_ERROR[str(settings.dtype)] + _COMPUTE_ERROR[precision]


@dataclass
class RowError:
    """By absolute and relative error. A correlation would pass `10 * z + 5`."""

    expected: Array
    rows: int = 0
    absolute: float = 0.0
    _worst: float = 0.0
    _squares: float = 0.0

    def add(self, found: Array) -> "RowError":
        """Compare the next rows."""
        expected = self.expected[self.rows : self.rows + len(found)].astype(np.float64)
        self.rows += len(found)
        if expected.shape == found.shape:
            gap = np.abs(found.astype(np.float64) - expected).reshape(len(found), -1)
            gap = np.nan_to_num(gap, nan=1e30, posinf=1e30)
            self.absolute = max(self.absolute, float(gap.max()))
            self._worst = max(self._worst, float(np.square(gap).sum(1).max()))
            self._squares += float(np.square(expected[np.isfinite(expected)]).sum())
        return self

    @property
    def relative(self) -> float:
        """The worst row's error over the usual norm of a row."""
        return math.sqrt(self._worst / max(self._squares / self.rows, 1e-30))

    def errors(self) -> dict[str, float]:
        return {"absolute_error": self.absolute, "relative_error": self.relative}
