"""Which positions of an epoch one rank takes, step by step."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import UsageError

_MOST_POSITIONS = 1 << 15
_MOST_ROWS = 1 << 20
"""Index arithmetic is done for so many at once, which spreads the cost of its calls."""


class BatchGroup(NamedTuple):
    """Batches of one size."""

    positions: Array
    size: int
    ends: range
    """Where all ranks together stand after each."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    size: int
    batch_size: int
    rank: int
    world_size: int
    shuffle: bool
    drop_last: bool
    rows: int
    """How many a sample takes."""

    def count(self, start: int) -> int:
        full, short = self._cut(start)
        return full + len(short)

    def steps(self, start: int) -> Iterator[BatchGroup]:
        step, (full, short) = self.batch_size * self.world_size, self._cut(start)
        own = self.rank * self.batch_size + np.arange(min(self.batch_size, self.size))
        most = min(_MOST_POSITIONS, _MOST_ROWS // max(1, self.rows)) // self.batch_size
        stop, together = start + full * step, 1
        while start < stop:
            end = min(start + together * step, stop)
            positions = np.add.outer(np.arange(start, end, step), own).ravel()
            yield BatchGroup(positions, self.batch_size, range(start + step, end + 1, step))
            # The first batch does not wait for the arithmetic of many.
            start, together = end, max(1, min(4 * together, most))
        for count in short:
            low, high = (-(-count * rank // self.world_size) for rank in (self.rank, self.rank + 1))
            start += count
            yield BatchGroup(
                start - count + np.arange(low, high), high - low, range(start, start + 1)
            )

    def _cut(self, start: int) -> tuple[int, list[int]]:
        """The number of full steps, and how many positions each of the others takes in all."""
        world, step = self.world_size, self.batch_size * self.world_size
        full, rest = divmod(self.size - start, step)
        if self.drop_last or not rest:
            return full, []
        if self.shuffle:
            return full, [rest - rest % world] if rest >= world else []
        if rest < world < step and full:  # The step before lends each rank a sample.
            return full - 1, [step - world, rest + world]
        return full, [rest]


def place_in_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    group = sys.modules.get("torch.distributed")  # Unless it is imported, there is no group.
    if group and group.is_available() and group.is_initialized() and world_size != 1:
        rank = group.get_rank() if rank is None else rank
        world_size = world_size or group.get_world_size()
    world_size = world_size or 1
    if (rank is None and world_size > 1) or (rank or 0) >= world_size:
        raise UsageError(
            f"rank is {rank} in a world of {world_size}. Give both, with rank from 0 to "
            "world_size - 1."
        )
    return rank or 0, world_size
