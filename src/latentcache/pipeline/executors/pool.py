"""Runs workers in other processes, any of which may die. Each takes more tasks when it is free."""

import itertools
import logging
import math
import pickle
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any, Protocol, cast

from latentcache._util import text
from latentcache._util.types import Json
from latentcache.errors import EncoderError, UsageError, warn
from latentcache.pipeline.executors import T, Workload
from latentcache.pipeline.plan import Binding, Task
from latentcache.pipeline.worker.protocol import WorkerApi, WorkerConfig, WorkRequest, WorkResult
from latentcache.pipeline.worker.worker import Worker
from latentcache.scan.scanner import Problem
from latentcache.store.manifest import Manifest, Stream

_log = logging.getLogger(__name__)
SECONDS_TO_COMMIT = 20
"""How long a worker that has been told to stop may take to commit, before it is killed."""
_TRIES = 3
_SECONDS_PER_REQUEST = 60
"""The decoders idle between two requests, so a request should take much longer than an episode."""

EpisodeTasks = list[Task]
"""The tasks of one episode, which always go to the same worker."""


class WorkerDied(Exception):
    """A worker's process has ended. The message says how."""


class WorkerHandle(WorkerApi, Protocol):
    """Stands for a `Worker` in another process, and sends each call there.

    A subclass starts and stops the process, and implements `send`. Any call may raise `WorkerDied`,
    after which `is_ready` starts a new process.
    """

    @property
    def is_started(self) -> bool:
        """Whether the worker has a process, which may still be loading the encoder."""

    def is_ready(self) -> bool:
        """Start the worker if necessary, wait a moment, and return whether it takes calls."""

    def send(self, call: partial[Any]) -> Iterator[Any]:
        """Pickle a call for `Worker.answer` to run, and return the messages that come back."""

    def stop(self) -> None:
        """Ask the worker to commit and end. Any thread may call this."""

    def close(self) -> None:
        """Wait a little for the worker to stop, and then kill it."""

    def describe(self) -> tuple[str, Json]:
        return self._ask(partial(Worker.describe))

    def bind(
        self,
        base: Manifest | None,
        streams: Mapping[str, Stream],
        rejected: Mapping[str, list[str]],
    ) -> Binding:
        return self._ask(partial(Worker.bind, base=base, streams=streams, rejected=rejected))

    def compare(self, request: WorkRequest) -> list[str]:
        return self._ask(partial(Worker.compare, request=request))

    def count_rows(self, tasks: Sequence[Task]) -> list[int]:
        return self._ask(partial(Worker.count_rows, tasks=tasks))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return self._ask(partial(Worker.count_tokens, texts=texts))

    def estimate(self, request: WorkRequest) -> float:
        return self._ask(partial(Worker.estimate, request=request))

    def work(self, request: WorkRequest) -> Iterator[int | WorkResult]:
        return self.send(partial(Worker.work, request=request))

    def _ask(self, call: partial[T]) -> T:
        [answer] = self.send(call)
        return cast(T, answer)


def pickle_config(config: WorkerConfig) -> bytes:
    """Pickle a worker's config, or explain why an encoder object cannot go to another process."""
    try:
        if b"__main__" in (pickled := pickle.dumps(config)) and config.spec.model:
            raise pickle.PicklingError("it is defined in the main script")
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(
            f"The encoder cannot be sent to other processes ({error}). Name a function that makes "
            'it, as in encoder="file.py:factory".'
        ) from error
    return pickled


class PoolExecutor:
    """An `Executor` whose workers run in other processes. One thread here serves each worker."""

    def __init__(
        self, workers: Sequence[WorkerHandle], disconnect: Callable[[], None] = lambda: None
    ) -> None:
        self._workers, self._disconnect, self.size = workers, disconnect, len(workers)
        self._threads = ThreadPoolExecutor(self.size, "latentcache-pool")
        _log.info("Using %d x %s.", self.size, type(workers[0]).__name__)

    def ask(self, question: Callable[[WorkerApi], T]) -> T:
        for _ in range(_TRIES + self.size - 1):
            try:
                return question(self._any_ready_worker())
            except WorkerDied as died:
                cause = died
        raise _keeps_dying(cause)

    def work(self, workload: Workload) -> WorkResult:
        queue = _WorkQueue(workload, self.size)
        try:
            for future in as_completed(self._threads.submit(queue.serve, w) for w in self._workers):
                future.result()
        finally:
            queue.end()
        if queue.deaths:
            warn(
                f"{text.count(len(queue.deaths), 'worker')} ended early ({queue.deaths[0]}). "
                "Their unfinished episodes were tried again."
            )
        return queue.result

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()
        self._disconnect()

    def _any_ready_worker(self) -> WorkerHandle:
        """Wait for whichever worker is ready first, as another may never get a node."""
        while True:
            for worker in [w for w in self._workers if w.is_started] or self._workers[:1]:
                if worker.is_ready():
                    return worker


class _WorkQueue:
    """Deals out episodes to the workers, and retries those that a dead worker left unfinished."""

    def __init__(self, workload: Workload, workers: int) -> None:
        self._workload, self._workers = workload, workers
        self._waiting = deque(_by_episode(workload.tasks))
        self._waiting_items = sum(task.items for task in workload.tasks)
        self._retries: deque[list[EpisodeTasks]] = deque()
        self._attempts: Counter[Task] = Counter()
        """How often a worker has died while it had only this task's episode."""
        self._running_requests = self._finished_requests = 0
        self._ended = False
        self._lock = threading.Condition()
        self.result = WorkResult()
        self.deaths: list[str] = []

    def serve(self, worker: WorkerHandle) -> None:
        """Keep one worker busy until nothing is left."""
        items, start_failures = 0.0, 0
        while not self._is_over():
            try:
                if not worker.is_ready():
                    continue
            except WorkerDied as died:
                start_failures += 1
                if start_failures == _TRIES:
                    raise _keeps_dying(died) from None
                continue
            start_failures = 0
            if episodes := self._take(items):
                started = time.monotonic()
                done = self._run(worker, episodes)
                # Requests start small and grow by at most 8 times, while the rate becomes known.
                items = min(8 * done, _SECONDS_PER_REQUEST * done / (time.monotonic() - started))

    def end(self) -> None:
        """Make every `serve` return after its current request."""
        with self._lock:
            self._ended = True
            self._lock.notify_all()

    def _is_over(self) -> bool:
        return self._ended or not (self._waiting or self._retries or self._running_requests)

    def _take(self, items: float) -> list[EpisodeTasks]:
        """Wait for episodes, and take about `items` worth of them. Return none once all is over."""
        with self._lock:
            self._lock.wait_for(lambda: self._waiting or self._retries or self._is_over())
            if self._is_over():
                return []
            self._running_requests += 1
            if self._retries:
                return self._retries.popleft()
            # Requests shrink towards the end, so that the workers finish together.
            leave = self._waiting_items - min(items, self._waiting_items / (2 * self._workers))
            episodes: list[EpisodeTasks] = []
            while self._waiting and (not episodes or self._waiting_items > leave):
                episodes.append(self._waiting.popleft())
                self._waiting_items -= sum(task.items for task in episodes[-1])
            return episodes

    def _run(self, worker: WorkerHandle, episodes: list[EpisodeTasks]) -> int:
        """Have a worker run some episodes. Return the number of items done, or 0 if it died."""
        tasks, done = list(itertools.chain(*episodes)), 0
        with self._lock:  # A source may build its tables on first use.
            request = self._workload.make_request(tasks)
        try:
            for message in worker.work(request):
                with self._lock:
                    if isinstance(message, WorkResult):
                        self.result.add(message)
                        self._finished_requests += 1
                    else:
                        self._workload.advance(message)
                        done += message
        except WorkerDied as died:
            unfinished = [] if self._ended else self._workload.unfinished(tasks)
            with self._lock:
                saved = sum(task.items for task in tasks) - sum(task.items for task in unfinished)
                self._workload.advance(saved - done)  # Take back what was counted but not saved.
                self._retry(_by_episode(unfinished), died, was_alone=len(episodes) == 1)
            done = 0
        with self._lock:
            self._running_requests -= 1
            self._lock.notify_all()
        return done

    def _retry(self, episodes: list[EpisodeTasks], died: WorkerDied, *, was_alone: bool) -> None:
        """Queue a dead worker's episodes in smaller requests, to find the one that kills workers.

        An episode counts as bad once it has had a worker to itself and killed it `_TRIES` times.
        """
        self.deaths.append(str(died))
        if was_alone and episodes:
            self._attempts.update(episodes[0])
            if self._attempts[episodes[0][0]] == _TRIES:
                cause = f"its worker died {_TRIES} times while it read or encoded it ({died})"
                for task in episodes.pop():
                    self.result.failures[task.name, task.input] = Problem(None, cause)
        if not self._finished_requests and len(self.deaths) > _TRIES * (self._workers + _TRIES):
            raise _keeps_dying(died)
        step = max(1, math.ceil(len(episodes) / 4))
        self._retries += (episodes[at : at + step] for at in range(0, len(episodes), step))


def _by_episode(tasks: Sequence[Task]) -> list[EpisodeTasks]:
    return [list(group) for _, group in itertools.groupby(tasks, lambda task: task.episode.number)]


def _keeps_dying(died: WorkerDied) -> EncoderError:
    return EncoderError(
        f"The workers keep dying ({died}). If memory runs out, use fewer workers or a smaller "
        "--batch-size. Otherwise encode in one process, to see the fault. Finished work is kept."
    )
