"""What normalising subtracts, and what it divides by."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from latentcache._util.types import Array
from latentcache.errors import UsageError

STD_FLOOR = 1e-6

Method = Literal["zscore", "minmax", "quantile"]
Values = TypeVar("Values")


@dataclass(frozen=True, init=False, eq=False)
class Stats:
    """A mean and a deviation for each element of a row. Deviations are at least 1e-6."""

    mean: Array
    std: Array

    def __init__(self, mean: ArrayLike, std: ArrayLike) -> None:
        try:
            centre, spread = np.broadcast_arrays(np.asarray(mean, float), np.asarray(std, float))
            if not (np.isfinite(centre).all() and np.isfinite(spread).all()) or (spread < 0).any():
                raise ValueError("a value is NaN, infinite, or a negative deviation")
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"These statistics cannot be used: {error}. Give finite numbers of one shape."
            ) from error
        for name, values in (("mean", centre), ("std", np.maximum(spread, STD_FLOOR))):
            frozen = np.array(values)
            frozen.flags.writeable = False
            object.__setattr__(self, name, frozen)

    @classmethod
    def from_range(cls, low: ArrayLike, high: ArrayLike) -> "Stats":
        """Statistics that map `low` to -1 and `high` to 1. Nothing is clipped."""
        try:
            ends = np.asarray(low, float), np.asarray(high, float)
            return cls((ends[1] + ends[0]) / 2, (ends[1] - ends[0]) / 2)
        except (TypeError, ValueError) as error:
            raise UsageError(
                "This range cannot be used. Give finite numbers of one shape, with no `low` above "
                "its `high`."
            ) from error

    def normalize(self, values: Values) -> Values:
        """Scale a NumPy array or torch tensor whose last axes are a row's."""
        mean, std = self._like(values)
        scaled: Values = (values - mean) / std
        return scaled

    def denormalize(self, values: Values) -> Values:
        """Undo `normalize`, as on a policy's output."""
        mean, std = self._like(values)
        restored: Values = values * std + mean
        return restored

    def _like(self, values: Any) -> tuple[Any, Any]:
        if hasattr(values, "new_tensor"):
            like = values if values.is_floating_point() else values.float()
            return like.new_tensor(self.mean), like.new_tensor(self.std)
        dtype = np.result_type(np.asarray(values), np.float32)
        return self.mean.astype(dtype), self.std.astype(dtype)
