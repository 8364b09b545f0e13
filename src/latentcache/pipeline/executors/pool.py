"""Stations in other processes, any of which may die. Each takes its next order when it is free."""

import itertools
import pickle
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from operator import methodcaller
from typing import Any, Protocol

from latentcache._util import text
from latentcache.errors import EncoderError, UsageError, warn
from latentcache.pipeline.executors import Workload
from latentcache.pipeline.tasks import Task
from latentcache.pipeline.worker.protocol import WorkerConfig, WorkResult
from latentcache.scan.scanner import Problem

SECONDS_TO_COMMIT = 20
_TRIES = 3
_ORDER_SECONDS = 60
"""Between orders the decoders run dry, so an order should be long beside an episode."""

EpisodeTasks = list[Task]
"""The tasks of one episode."""


class WorkerDied(Exception):
    """A station's process has ended. The message says how."""


class WorkerHandle(Protocol):
    """The way to one station."""

    @property
    def is_started(self) -> bool: ...

    def is_ready(self) -> bool:
        """Start the station unless it is started, and wait a moment for it."""

    def call(self, method: str, *args: Any) -> Iterator[Any]:
        """As `Station.call`."""

    def stop(self) -> None:
        """Ask it to commit and end. Any thread may call this."""

    def close(self) -> None:
        """Wait a little for that, and then end it."""


def pack(brief: WorkerConfig) -> bytes:
    try:
        if b"__main__" in (packed := pickle.dumps(brief)) and brief.spec.model:
            raise pickle.PicklingError("it is defined in the main script")
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(
            f"The encoder cannot be sent to other processes ({error}). Name a function that makes "
            'it, as in encoder="file.py:factory".'
        ) from error
    return packed


class PoolExecutor:
    def __init__(
        self, hands: Sequence[WorkerHandle], dismiss: Callable[[], None] = lambda: None
    ) -> None:
        self._hands, self._dismiss, self.size = hands, dismiss, len(hands)
        self._threads = ThreadPoolExecutor(self.size, "latentcache-crew")

    def ask(self, method: str, *args: Any) -> Any:
        for _ in range(_TRIES + self.size - 1):
            try:
                # One is enough, and any will do: another may wait for a node that never comes.
                while not (hand := next(filter(methodcaller("is_ready"), self._started()), None)):
                    pass
                [answer] = hand.call(method, *args)
                return answer
            except WorkerDied as lost:
                cause = lost
        raise _keeps_dying(cause)

    def work(self, load: Workload) -> WorkResult:
        board = _WorkQueue(load, self.size)
        try:
            for shift in as_completed(self._threads.submit(board.serve, h) for h in self._hands):
                shift.result()
        finally:
            board.end()
        if board.deaths:
            warn(
                f"{text.count(len(board.deaths), 'worker')} ended early ({board.deaths[0]}). "
                "Their unfinished episodes were tried again."
            )
        return board.outcome

    def close(self) -> None:
        for hand in self._hands:
            hand.stop()
        for hand in self._hands:
            hand.close()
        self._threads.shutdown()
        self._dismiss()

    def _started(self) -> Sequence[WorkerHandle]:
        return [hand for hand in self._hands if hand.is_started] or self._hands[:1]


class _WorkQueue:
    """The episodes that wait, and those that a dead worker left."""

    def __init__(self, load: Workload, hands: int) -> None:
        self._load, self._hands = load, hands
        self._waiting = deque(_by_episode(load.tasks))
        self._left = sum(task.items for task in load.tasks)
        self._suspects: deque[list[EpisodeTasks]] = deque()
        self._strikes: Counter[Task] = Counter()
        self._busy, self._finished, self._ended = 0, 0, False
        self._changed = threading.Condition()
        self.outcome, self.deaths = WorkResult(), list[str]()

    def serve(self, hand: WorkerHandle) -> None:
        """Keep one hand busy until nothing is left."""
        items, stillborn = 0.0, 0
        while not self._is_over():
            try:
                if not hand.is_ready():
                    continue
            except WorkerDied as lost:
                if (stillborn := stillborn + 1) == _TRIES:
                    raise _keeps_dying(lost) from None
                continue
            stillborn = 0
            if lots := self._take(items):
                started = time.monotonic()
                done = self._run(hand, lots)
                # The first orders are short, to learn the rate.
                items = min(8 * done, _ORDER_SECONDS * done / (time.monotonic() - started))

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _is_over(self) -> bool:
        return self._ended or not (self._waiting or self._suspects or self._busy)

    def _take(self, items: float) -> list[EpisodeTasks]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._suspects or self._is_over())
            if self._is_over():
                return []
            self._busy += 1
            if self._suspects:
                return self._suspects.popleft()
            # Orders shrink towards the end, so that the hands finish together.
            lots, stop = (
                list[EpisodeTasks](),
                self._left - min(items, self._left / (2 * self._hands)),
            )
            while self._waiting and (not lots or self._left > stop):
                lots.append(self._waiting.popleft())
                self._left -= sum(task.items for task in lots[-1])
            return lots

    def _run(self, hand: WorkerHandle, lots: list[EpisodeTasks]) -> int:
        """Returns how many items it got through."""
        tasks, counted = [task for lot in lots for task in lot], 0
        with self._changed:  # Sources may build their tables on first use.
            order = self._load.order(tasks)
        try:
            for news in hand.call("work", order):
                with self._changed:
                    if isinstance(news, WorkResult):
                        self.outcome.add(news)
                        self._finished += 1
                    else:
                        self._load.advance(news)
                        counted += news
        except WorkerDied as lost:
            undone = [] if self._ended else self._load.undone(tasks)
            with self._changed:
                saved = sum(task.items for task in tasks) - sum(task.items for task in undone)
                self._load.advance(saved - counted)
                self._suspect(_by_episode(undone), lost, was_alone=len(lots) == 1)
            counted = 0
        with self._changed:
            self._busy -= 1
            self._changed.notify_all()
        return counted

    def _suspect(self, lots: list[EpisodeTasks], lost: WorkerDied, *, was_alone: bool) -> None:
        """Try them again in smaller orders, until one episode has a worker to itself."""
        self.deaths.append(str(lost))
        if was_alone and lots:
            self._strikes.update(lots[0])
            if self._strikes[lots[0][0]] == _TRIES:
                cause = f"its worker died {_TRIES} times while it read or encoded it ({lost})"
                for task in lots.pop():
                    self.outcome.failures[task.name, task.input] = Problem(None, cause)
        if not self._finished and len(self.deaths) > _TRIES * (self._hands + _TRIES):
            raise _keeps_dying(lost)
        step = max(1, -(-len(lots) // 4))
        self._suspects += (lots[at : at + step] for at in range(0, len(lots), step))


def _by_episode(tasks: Sequence[Task]) -> list[EpisodeTasks]:
    return [list(lot) for _, lot in itertools.groupby(tasks, lambda task: task.episode.number)]


def _keeps_dying(lost: WorkerDied) -> EncoderError:
    return EncoderError(
        f"The workers keep dying ({lost}). If memory runs out, use fewer workers or a smaller "
        "--batch-size. Otherwise encode in one process, to see the fault. Finished work is kept."
    )
