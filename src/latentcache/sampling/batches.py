"""Iterate over one rank's batches, prefetch them, and resume from a state."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from latentcache._util import text
from latentcache.errors import MismatchError, UsageError
from latentcache.sampling.backend import Backend, Batch
from latentcache.sampling.rng import RngContext
from latentcache.sampling.schedule import BatchGroup, Schedule

if TYPE_CHECKING:
    from latentcache.sampling.base import BaseSamples

_STATE_FORMAT = 1


class Cursor(NamedTuple):
    """A point in a training run. The field names are keys of the saved state."""

    seed: int
    epoch: int
    position: int
    """The number of this epoch's samples that all ranks together have passed."""


Launched = tuple[Callable[[], Batch], Cursor]
"""The result of `Backend.launch` for one batch, and the cursor after that batch."""


class Batches(Iterator[Batch]):
    """An iterator of batches, which can save its position and resume from it.

    Get one from `Samples.batches`. `len(batches)` is the number of batches from the point where it
    began or resumed, and does not shrink as you iterate. It cannot be pickled or copied: save its
    `state_dict` instead. If `next` is interrupted, as by Ctrl-C, the next call gives the batch that
    was being made.

    Example:
        samples = lc.open("cache").samples({"action": lc.Window("action")})
        batches = samples.batches(64, epochs=2)
        for batch in batches:
            checkpoint = {"batches": batches.state_dict()}
    """

    _launched: Generator[Launched, None, None]
    _was_interrupted: bool

    def __init__(
        self,
        samples: "BaseSamples",
        backend: Backend,
        schedule: Schedule,
        start: Cursor,
        prefetch: int,
    ) -> None:
        self._samples, self._backend, self._prefetch = samples, backend, prefetch
        self._begin(schedule, start)

    def __len__(self) -> int:
        return self._length

    def __next__(self) -> Batch:
        if self._prefetch:
            self._require_same_process()
        if self._was_interrupted:  # An exception ends a generator for good.
            self._launched.close()
            self._launch()
        self._was_interrupted = True
        if (launched := next(self._launched, None)) is None:
            self._was_interrupted = False
            raise StopIteration
        receive, cursor = launched
        batch = receive()
        self._cursor, self._was_interrupted = cursor, False
        return batch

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
        self._was_interrupted = False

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
        shuffle, identity = self._schedule.shuffle, dict(self._samples._identity)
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
            MismatchError: The episodes, their rows, the fields, the statistics, the filter or the
                weights have changed. The message says which.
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
        _require_same_samples(saved_identity, self._samples._identity)
        self.close()
        self._begin(schedule, Cursor(*map(int, cursor)))

    def _begin(self, schedule: Schedule, start: Cursor) -> None:
        if start.position > (size := schedule.epoch_size):
            raise UsageError(
                f"start is {start.position:,}. Give a position up to the epoch's {size:,}."
            )
        self._schedule, self._cursor = schedule, start
        self._stop_epoch = max(schedule.stop_epoch, start.epoch + 1)
        later_epochs = self._stop_epoch - start.epoch - 1
        self._length = schedule.count(start.position) + later_epochs * schedule.count(0)
        self._process: int | None = None
        """The id of the process in which the prefetching thread runs, once it has started."""
        self._launch()

    def _launch(self) -> None:
        """Prepare to make the batches after the cursor."""
        # These generators hold no reference to `self`, so they end as soon as it is dropped.
        self._launched = _launch_all(
            self._samples, self._backend, self._schedule, self._cursor, self._stop_epoch
        )
        if self._prefetch:
            self._launched = _prefetched(self._launched, self._prefetch)
        self._was_interrupted = False

    def _require_same_process(self) -> None:
        self._process = self._process or os.getpid()
        if self._process != os.getpid():
            raise UsageError(
                "These batches are prefetched by a thread of the parent process, which a forked "
                "child does not have. Call `batches` again in the child, and `load_state_dict` to "
                "go on from the same position."
            )


def _launch_all(
    samples: "BaseSamples", backend: Backend, schedule: Schedule, start: Cursor, stop_epoch: int
) -> Generator[Launched, None, None]:
    """Launch this rank's batches one by one, from `start` to the end of the last epoch."""

    def make_batches(group: BatchGroup, epoch: int) -> Iterator[Batch]:
        # A rank with an empty batch still needs the shapes, so it makes one sample and cuts it off.
        positions = group.positions if group.batch_size else np.zeros(1, int)
        size, seed = schedule.epoch_size, start.seed
        context = RngContext(seed, epoch, positions, group.batch_size or 1, epoch_size=size)
        if schedule.shuffle:
            numbers = samples._shuffled(context)
        else:
            numbers = samples._unshuffled(positions, epoch, context)
        if group.batch_size:
            yield from samples._query.batches(numbers, context, backend)
        else:
            [batch] = samples._query.batches(numbers, context, backend)
            yield {name: values[:0] for name, values in batch.items()}

    for epoch in range(start.epoch, stop_epoch):
        samples._require_on_disk()
        for group in schedule.groups(start.position if epoch == start.epoch else 0):
            make_next = partial(next, make_batches(group, epoch))
            for end in group.ends:
                yield backend.launch(make_next), Cursor(start.seed, epoch, end)


def _prefetched(items: Iterator[Launched], count: int) -> Generator[Launched, None, None]:
    """Yield `items`, while another thread keeps the next `count` of them ready or under way."""
    executor = ThreadPoolExecutor(1, "latentcache-prefetch")
    process = os.getpid()
    try:
        pending = deque(executor.submit(next, items, None) for _ in range(count))
        while item := pending.popleft().result():
            pending.append(executor.submit(next, items, None))
            yield item
    finally:
        if os.getpid() == process:  # A forked child may have inherited the executor's locks held.
            executor.shutdown(cancel_futures=True)


def _require_same_samples(saved: Mapping[str, Any], current: Mapping[str, str]) -> None:
    """Compare two values of `SampleQuery.identity`, and raise an error that names what differs."""
    if changed := [name for name in {*saved, *current} if saved.get(name) != current.get(name)]:
        raise MismatchError(
            f"This state was saved for other samples. What differs: {text.listing(changed)}. "
            "Open the cache's version of that time with the same fields and split, or begin a new "
            "epoch without the state."
        )
