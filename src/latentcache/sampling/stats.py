"""The statistics that values are normalised with.

Users pickle `Stats`, so this module's path and the attribute names must not change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from latentcache._util.hashing import Hasher, array_bytes
from latentcache._util.types import Array
from latentcache.errors import UsageError

NO_SPREAD = 1e-6
"""An element whose standard deviation is at most this counts as constant."""

Method = Literal["zscore", "minmax", "quantile"]
ArrayOrTensor = TypeVar("ArrayOrTensor")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Stats:
    """A mean and a standard deviation for each element of a row.

    Normalising computes `(values - mean) / std`. `Cache.stats` computes these statistics from the
    cache. To use your own, construct a `Stats` and give it to a field as `normalize=`.

    Args:
        mean: The values to subtract, in the shape of one row or any shape that broadcasts to it.
        std: The values to divide by, in a shape that broadcasts with `mean`. A value of 1e-6 or
            less becomes 1, so that an element that never varied is shifted and not magnified.

    Raises:
        UsageError: A value is NaN or infinite, a standard deviation is negative, or the shapes do
            not broadcast.

    Example:
        stats = lc.Stats(mean=[256, 256], std=[100, 100])
        samples = lc.open("cache").samples({"action": lc.Window("action", normalize=stats)})
    """

    mean: Array
    """The values that normalising subtracts, as a read-only float64 array."""
    std: Array
    """The values that normalising divides by, in the shape of `mean`. Each is above 1e-6."""
    _given_std: Array
    """`std` as it was given, before small values became 1."""

    def __init__(self, mean: ArrayLike, std: ArrayLike) -> None:
        try:
            mean, std = np.broadcast_arrays(np.asarray(mean, float), np.asarray(std, float))
            if not (np.isfinite(mean).all() and np.isfinite(std).all()) or (std < 0).any():
                raise ValueError("a value is NaN, infinite, or a negative deviation")
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"These statistics cannot be used: {error}. Give finite numbers of one shape."
            ) from error
        arrays = {"mean": mean, "std": np.where(std > NO_SPREAD, std, 1), "_given_std": std}
        for name, values in arrays.items():
            frozen = np.array(values)
            frozen.flags.writeable = False
            object.__setattr__(self, name, frozen)

    def __repr__(self) -> str:
        return f"Stats(mean={self.mean!r}, std={self.std!r})"

    def __setstate__(self, state: dict[str, Array]) -> None:
        # A pickle of latentcache 0.1 has only `mean` and `std`, with 1e-6 for a constant element.
        Stats.__init__(self, state["mean"], state.get("_given_std", state["std"]))

    @classmethod
    def from_range(cls, low: ArrayLike, high: ArrayLike) -> "Stats":
        """Make statistics that map `low` to -1 and `high` to 1.

        Values outside the range are not clipped, so normalising can be undone. Where `low` and
        `high` are equal, that value is mapped to 0 and nothing is scaled.

        Args:
            low: The values that become -1, in the shape of one row or any shape that broadcasts
                to it.
            high: The values that become 1, in a shape that broadcasts with `low`.

        Returns:
            A `Stats` whose `mean` is the middle of the range, and whose `std` is half its width.

        Raises:
            UsageError: A value is NaN or infinite, a `low` is above its `high`, or the shapes do
                not broadcast.

        Example:
            stats = lc.Stats.from_range([0, 0], [512, 512])
            stats.normalize(np.array([0.0, 384.0]))  # [-1.0, 0.5]
        """
        try:
            low, high = np.asarray(low, float), np.asarray(high, float)
            return cls((high + low) / 2, (high - low) / 2)
        except (TypeError, ValueError) as error:
            raise UsageError(
                "This range cannot be used. Give finite numbers of one shape, with no `low` above "
                "its `high`."
            ) from error

    def normalize(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """Compute `(values - mean) / std`.

        Args:
            values: A NumPy array or a torch tensor, whose last axes have the shape of `mean`.

        Returns:
            A new floating-point array, or a new tensor on the same device.

        Example:
            cache = lc.open("cache")
            scaled = cache.stats("action").normalize(cache.read("action", episode=3))
        """
        mean, std = self._converted_for(values)
        scaled: ArrayOrTensor = (values - mean) / std
        return scaled

    def denormalize(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """Compute `values * std + mean`, which undoes `normalize`.

        Use it to turn a policy's output back into the dataset's units.

        Args:
            values: A NumPy array or a torch tensor, whose last axes have the shape of `mean`.

        Returns:
            A new floating-point array, or a new tensor on the same device.

        Example:
            predicted = torch.zeros(8, 2)
            actions = lc.open("cache").stats("action").denormalize(predicted)
        """
        mean, std = self._converted_for(values)
        restored: ArrayOrTensor = values * std + mean
        return restored

    def _converted_for(self, values: Any) -> tuple[Any, Any]:
        """Return `mean` and `std` in a type, and on a device, that suit `values`."""
        if hasattr(values, "new_tensor"):  # This recognises a tensor without importing torch.
            like = values if values.is_floating_point() else values.float()
            return like.new_tensor(self.mean), like.new_tensor(self.std)
        dtype = np.result_type(np.asarray(values), np.float32)
        return self.mean.astype(dtype), self.std.astype(dtype)


def exact_stats(mean: ArrayLike, std: ArrayLike) -> Stats:
    """Return statistics that use `std` as it is, however small, to repeat a stored result."""
    stats = Stats(mean, std)
    object.__setattr__(stats, "std", stats._given_std)
    return stats


def map_stats(change: Callable[..., Array], *stats: Stats) -> Stats:
    """Apply `change` to the statistics' means, and again to their standard deviations."""
    return Stats(change(*(s.mean for s in stats)), change(*(s._given_std for s in stats)))


def stats_digest(stats: Stats) -> str:
    """Return the digest by which a saved sampler state recognises these statistics."""
    # Saved states have `NO_SPREAD` for a constant element. The values are rounded to float32,
    # because sums in float64 differ from one processor to another.
    rounded = np.array([stats.mean, np.maximum(stats._given_std, NO_SPREAD)], np.float32)
    return Hasher(array_bytes(rounded)).hexdigest()
