"""Means and deviations, for z-score normalisation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from latentcache.errors import UsageError
from latentcache.sampling.gather import copy_rows, ranges, take
from latentcache.store.snapshot import Rows
from latentcache.store.tensorfile import Array

STD_FLOOR = 1e-6
_BYTES_AT_A_TIME = 2 << 20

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

    def normalize(self, values: Values) -> Values:
        """Z-score a NumPy array or torch tensor whose last axes are a row's."""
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


def compute_stats(rows: Rows, positions: Array) -> Stats:
    """The population mean and deviation over some episodes, leaving out NaN and infinity."""
    count = mean = squares = np.zeros(rows.spec.shape).ravel()
    for piece in _pieces(rows, positions):
        values = piece.reshape(len(piece), -1)
        # With a narrow row, NumPy sums far faster along the last axis.
        values = np.array(values.T, float, order="C" if values.shape[1] < 32 else "K")
        gaps = ~np.isfinite(values)
        added = len(piece) - gaps.sum(1)
        values[gaps] = 0
        centre = values.sum(1) / np.maximum(added, 1)
        values -= centre[:, None]
        values[gaps] = 0
        # Chan's update, which stays exact where a mean is large beside its deviation.
        step, share = centre - mean, added / np.maximum(count + added, 1)
        squares = squares + np.einsum("ij,ij->i", values, values) + step**2 * count * share
        mean, count = mean + step * share, count + added
    std = np.where(count > 0, np.sqrt(squares / np.maximum(count, 1)), 1)
    return Stats(mean.reshape(rows.spec.shape), std.reshape(rows.spec.shape))


def _pieces(rows: Rows, positions: Array) -> Iterator[Array]:
    step = max(1, _BYTES_AT_A_TIME // rows.spec.nbytes)
    group = np.cumsum(rows.counts[positions]) // step
    for episodes in np.split(positions, np.flatnonzero(np.diff(group)) + 1):
        owner, places = ranges(rows.start[episodes], rows.counts[episodes])
        shards = rows.shard[episodes][owner]
        for at in range(0, len(places), step):
            yield take(rows, shards[at : at + step], places[at : at + step], copy_rows)
