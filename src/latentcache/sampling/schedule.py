"""Divide the epochs into batches for each rank."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import UsageError

# A group of batches has at most this many samples, and reads at most this many rows.
_MAX_GROUP_SAMPLES = 1 << 15
_MAX_GROUP_ROWS = 1 << 20


class BatchGroup(NamedTuple):
    """Consecutive batches of one size, whose index arithmetic is done together.

    For a single batch, the overhead of each NumPy call would outweigh the arithmetic.
    """

    positions: Array
    """The position in the epoch of each sample, batch after batch."""
    batch_size: int
    ends: range
    """For each batch, the position that all ranks together have reached after it."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How one rank goes through the epochs. `Samples.batches` explains the options.

    In one step, every rank takes one batch. Together they take the next `batch_size * world_size`
    positions of the epoch, with rank 0 first.
    """

    epoch_size: int
    """The number of samples in an epoch."""
    stop_epoch: int
    """The first epoch that is not served."""
    batch_size: int
    rank: int
    world_size: int
    shuffle: bool
    drop_last: bool
    rows_per_sample: int

    def count(self, start: int) -> int:
        """Return the number of batches from position `start` to the end of the epoch."""
        full_steps, last_steps = self._divide(start)
        return full_steps + len(last_steps)

    def groups(self, start: int) -> Iterator[BatchGroup]:
        """Yield this rank's batches, from position `start` to the end of the epoch."""
        full_steps, last_steps = self._divide(start)
        step = self.batch_size * self.world_size
        own = self.rank * self.batch_size + np.arange(min(self.batch_size, self.epoch_size))
        max_samples = min(_MAX_GROUP_SAMPLES, _MAX_GROUP_ROWS // max(1, self.rows_per_sample))
        stop = start + full_steps * step
        group_steps = 1  # Groups start small and grow, so that the first batch comes quickly.
        while start < stop:
            end = min(start + group_steps * step, stop)
            positions = np.add.outer(np.arange(start, end, step), own).ravel()
            yield BatchGroup(positions, self.batch_size, range(start + step, end + 1, step))
            start = end
            group_steps = max(1, min(4 * group_steps, max_samples // self.batch_size))
        for count in last_steps:
            # Each rank's part begins at `count * rank / world_size`, rounded up.
            low, high = (-(-count * rank // self.world_size) for rank in (self.rank, self.rank + 1))
            end = start + count
            yield BatchGroup(start + np.arange(low, high), high - low, range(end, end + 1))
            start = end

    def _divide(self, start: int) -> tuple[int, list[int]]:
        """Return the number of full steps, and the size over all ranks of each step after them."""
        ranks, step = self.world_size, self.batch_size * self.world_size
        full_steps, rest = divmod(self.epoch_size - start, step)
        if self.drop_last or not rest:
            return full_steps, []
        if self.shuffle:
            return full_steps, [rest - rest % ranks] if rest >= ranks else []
        if rest < ranks < step and full_steps:
            # Move one sample per rank from the last full step, so that no batch is empty.
            return full_steps - 1, [step - ranks, rest + ranks]
        return full_steps, [rest]


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size, taking those not given from `torch.distributed`."""
    dist = sys.modules.get("torch.distributed")  # If it is not imported, it is not initialised.
    if dist and dist.is_available() and dist.is_initialized() and world_size != 1:
        rank = dist.get_rank() if rank is None else rank
        world_size = world_size or dist.get_world_size()
    world_size = world_size or 1
    if (rank is None and world_size > 1) or (rank or 0) >= world_size:
        raise UsageError(
            f"rank is {rank} in a world of {world_size}. Give both, with rank from 0 to "
            "world_size - 1."
        )
    return rank or 0, world_size
