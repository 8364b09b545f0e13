"""An iterator of batches, which can say where it stands and go on from there."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from latentcache.errors import UsageError
from latentcache.sampling import rng
from latentcache.sampling.backend import Backend, Batch
from latentcache.sampling.query import SampleQuery
from latentcache.sampling.rng import RngContext
from latentcache.sampling.schedule import BatchGroup, Schedule
from latentcache.sampling.state import require_same

_STATE_FORMAT = 1


class Cursor(NamedTuple):
    seed: int
    epoch: int
    position: int


Launched = tuple[Callable[[], Batch], Cursor]
"""A batch, and the place after it."""


class Batches(Iterator[Batch]):
    """Made by `Samples.batches`. Its length counts the batches from where it began."""

    def __init__(
        self,
        bound: SampleQuery,
        identify: Callable[[], dict[str, str]],
        backend: Backend,
        schedule: Schedule,
        place: Cursor,
        *,
        epochs: int,
        prefetch: int,
    ) -> None:
        self._bound, self._identify, self._backend = bound, identify, backend
        self._prefetch, self._end = prefetch, place.epoch + epochs
        self._launched: Generator[Launched, None, None]
        self._begin(schedule, place)

    def __len__(self) -> int:
        return self._length

    def __next__(self) -> Batch:
        batch, self._place = next(self._launched)
        return batch()

    def __reduce__(self) -> NoReturn:
        raise UsageError("Batches cannot be pickled or copied. Save their `state_dict()` instead.")

    def close(self) -> None:
        """Stop working ahead. Dropping the iterator does the same."""
        self._launched.close()

    def state_dict(self) -> dict[str, Any]:
        """Where all ranks stand after the batches that were handed out. It fits in JSON."""
        place = {name: int(value) for name, value in self._place._asdict().items()}
        shuffle, samples = self._schedule.shuffle, dict(self._identify())
        return {"format": _STATE_FORMAT, **place, "shuffle": shuffle, "samples": samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, with its seed and order, under any batch size and world size."""
        try:
            place, samples = (
                Cursor(*(state[name] for name in Cursor._fields)),
                dict(state["samples"]),
            )
            schedule = replace(self._schedule, shuffle=bool(state["shuffle"]))
            is_sound = state["format"] == _STATE_FORMAT and all(
                n >= 0 and n % 1 == 0 for n in place
            )
        except (KeyError, TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise UsageError("This is no state of batches. Give what `state_dict` returned.")
        require_same(samples, self._identify())
        self.close()
        self._begin(schedule, Cursor(*map(int, place)))

    def _begin(self, schedule: Schedule, place: Cursor) -> None:
        if place.position > schedule.size:
            raise UsageError(
                f"start is {place.position:,}. Give a position up to the epoch's {schedule.size:,}."
            )
        self._schedule, self._place = schedule, place
        epochs = range(place.epoch, max(self._end, place.epoch + 1))
        self._length = schedule.count(place.position) + (len(epochs) - 1) * schedule.count(0)
        # The generators do not refer to this object, so they end as soon as it is dropped.
        self._launched = _launch(self._bound, self._backend, schedule, place, epochs)
        if self._prefetch:
            self._launched = _ahead(self._launched, self._prefetch)


def _launch(
    bound: SampleQuery, backend: Backend, schedule: Schedule, place: Cursor, epochs: range
) -> Generator[Launched, None, None]:
    for epoch in epochs:
        bound.spec.snapshot.require_current()
        for steps in schedule.steps(place.position if epoch == place.epoch else 0):
            make = partial(next, _make(bound, backend, schedule, steps, place.seed, epoch))
            for end in steps.ends:
                yield backend.launch(make), Cursor(place.seed, epoch, end)


def _make(
    bound: SampleQuery,
    backend: Backend,
    schedule: Schedule,
    steps: BatchGroup,
    seed: int,
    epoch: int,
) -> Iterator[Batch]:
    if not steps.size:  # A rank without a sample makes one, for the shapes, and serves none of it.
        [one] = _make(
            bound, backend, schedule, BatchGroup(np.zeros(1, int), 1, range(0)), seed, epoch
        )
        yield {name: values[:0] for name, values in one.items()}
        return
    positions, size = steps.positions, schedule.size
    moment = RngContext(
        seed=seed, epoch=epoch, positions=positions, batch_size=steps.size, size=size
    )
    samples = rng.shuffle(positions, size, seed, epoch) if schedule.shuffle else positions
    yield from bound.batches(samples, moment, backend)


def _ahead(items: Iterator[Launched], count: int) -> Generator[Launched, None, None]:
    """Keep `count` items ready or in the making, on another thread."""
    worker = ThreadPoolExecutor(1, "latentcache-prefetch")
    try:
        coming = deque(worker.submit(next, items, None) for _ in range(count))
        while item := coming.popleft().result():
            coming.append(worker.submit(next, items, None))
            yield item
    finally:
        worker.shutdown(cancel_futures=True)
