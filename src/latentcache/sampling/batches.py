"""Divide the epochs into batches for each rank, iterate over them, and resume from a state."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import MismatchError, UsageError
from latentcache.sampling import rng
from latentcache.sampling.backend import Backend, Batch
from latentcache.sampling.query import SampleQuery

_STATE_FORMAT = 1
# A group of batches has at most this many samples, and reads at most this many rows.
_MAX_GROUP_SAMPLES = 1 << 15
_MAX_GROUP_ROWS = 1 << 20


class Cursor(NamedTuple):
    """A point in a training run. The field names are keys of the saved state."""

    seed: int
    epoch: int
    position: int
    """The number of this epoch's samples that all ranks together have passed."""


Launched = tuple[Callable[[], Batch], Cursor]
"""The result of `Backend.launch` for one batch, and the cursor after that batch."""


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


class Batches(Iterator[Batch]):
    """An iterator of batches, which can save its position and resume from it.

    Get one from `Samples.batches`. `len(batches)` is the number of batches from the point where it
    began or resumed, and does not shrink as you iterate. It cannot be pickled or copied: save its
    `state_dict` instead.

    Example:
        samples = lc.open("cache").samples({"action": lc.Window("action")})
        batches = samples.batches(64, epochs=2)
        for batch in batches:
            checkpoint = {"batches": batches.state_dict()}
    """

    _launched: Generator[Launched, None, None]

    def __init__(
        self, query: SampleQuery, backend: Backend, schedule: Schedule, start: Cursor, prefetch: int
    ) -> None:
        self._query, self._backend, self._prefetch = query, backend, prefetch
        self._begin(schedule, start)

    def __len__(self) -> int:
        return self._length

    def __next__(self) -> Batch:
        receive, self._cursor = next(self._launched)
        return receive()

    def __reduce__(self) -> NoReturn:
        raise UsageError("Batches cannot be pickled or copied. Save their `state_dict()` instead.")

    def close(self) -> None:
        """End the iteration, and stop the thread that prefetches batches.

        The same happens when the iterator is garbage-collected, so you seldom need to call this.

        Example:
            samples = lc.open("cache").samples({"action": lc.Window("action")})
            batches = samples.batches(64, prefetch=2)
            first = next(batches)
            batches.close()
        """
        self._launched.close()

    def state_dict(self) -> dict[str, Any]:
        """Return the iterator's position, to save with a training checkpoint.

        The position counts the batches that your loop has received, not those that were
        prefetched.

        Returns:
            A small dict that can be written as JSON, and is the same on every rank.

        Example:
            batches = lc.open("cache").samples({"action": lc.Window("action")}).batches(64)
            next(batches)
            batches.state_dict()["position"]  # 64
        """
        cursor = {name: int(value) for name, value in self._cursor._asdict().items()}
        shuffle, identity = self._schedule.shuffle, dict(self._query.identity)
        return {"format": _STATE_FORMAT, **cursor, "shuffle": shuffle, "samples": identity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved position.

        The state's seed, epoch, position and `shuffle` replace this iterator's. Iteration then
        runs to the end of this iterator's last epoch, or of the state's epoch if that is later.

        The batch size and the number of ranks may differ from those of the saved run. The cache
        may have moved, or have gained other encoders or cameras.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: The episodes, their rows, the fields or the statistics have changed. The
                message says which.
            UsageError: `state` is not a saved state.

        Example:
            samples = lc.open("cache").samples({"action": lc.Window("action")})
            batches = samples.batches(64, epochs=10)
            next(batches)
            state = batches.state_dict()

            resumed = samples.batches(64, epochs=10)
            resumed.load_state_dict(state)
            second_batch = next(resumed)
        """
        try:
            cursor = Cursor(state["seed"], state["epoch"], state["position"])
            saved_identity = dict(state["samples"])
            schedule = replace(self._schedule, shuffle=bool(state["shuffle"]))
            is_whole = all(number >= 0 and number % 1 == 0 for number in cursor)
            is_valid = is_whole and state["format"] == _STATE_FORMAT
        except (KeyError, TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise UsageError("This is no state of batches. Give what `state_dict` returned.")
        _require_same_samples(saved_identity, self._query.identity)
        self.close()
        self._begin(schedule, Cursor(*map(int, cursor)))

    def _begin(self, schedule: Schedule, start: Cursor) -> None:
        if start.position > (size := schedule.epoch_size):
            raise UsageError(
                f"start is {start.position:,}. Give a position up to the epoch's {size:,}."
            )
        self._schedule, self._cursor = schedule, start
        epochs = range(start.epoch, max(schedule.stop_epoch, start.epoch + 1))
        self._length = schedule.count(start.position) + (len(epochs) - 1) * schedule.count(0)
        # These generators hold no reference to `self`, so they end as soon as it is dropped.
        self._launched = _launch_all(self._query, self._backend, schedule, start, epochs)
        if self._prefetch:
            self._launched = _prefetched(self._launched, self._prefetch)


def _launch_all(
    query: SampleQuery, backend: Backend, schedule: Schedule, start: Cursor, epochs: range
) -> Generator[Launched, None, None]:
    """Launch this rank's batches one by one, from `start` to the end of the last epoch."""

    def make_batches(group: BatchGroup, epoch: int) -> Iterator[Batch]:
        # A rank with an empty batch still needs the shapes, so it makes one sample and cuts it off.
        positions = group.positions if group.batch_size else np.zeros(1, int)
        size, seed = schedule.epoch_size, start.seed
        context = rng.RngContext(seed, epoch, positions, group.batch_size or 1, epoch_size=size)
        numbers = rng.shuffle(positions, size, seed, epoch) if schedule.shuffle else positions
        if group.batch_size:
            yield from query.batches(numbers, context, backend)
        else:
            [batch] = query.batches(numbers, context, backend)
            yield {name: values[:0] for name, values in batch.items()}

    for epoch in epochs:
        query.spec.snapshot.require_on_disk()
        for group in schedule.groups(start.position if epoch == start.epoch else 0):
            make_next = partial(next, make_batches(group, epoch))
            for end in group.ends:
                yield backend.launch(make_next), Cursor(start.seed, epoch, end)


def _prefetched(items: Iterator[Launched], count: int) -> Generator[Launched, None, None]:
    """Yield `items`, while another thread keeps the next `count` of them ready or under way."""
    executor = ThreadPoolExecutor(1, "latentcache-prefetch")
    try:
        pending = deque(executor.submit(next, items, None) for _ in range(count))
        while item := pending.popleft().result():
            pending.append(executor.submit(next, items, None))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)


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


def _require_same_samples(saved: Mapping[str, Any], current: Mapping[str, str]) -> None:
    """Compare two values of `SampleQuery.identity`, and raise an error that names what differs."""
    if changed := [name for name in {*saved, *current} if saved.get(name) != current.get(name)]:
        raise MismatchError(
            f"This state was saved for other samples. What differs: {text.listing(changed)}. "
            "Open the cache's version of that time with the same fields and split, or begin a new "
            "epoch without the state."
        )
