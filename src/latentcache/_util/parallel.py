"""Reading in several threads, ahead of one consumer and in bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Piece = TypeVar("Piece")

_LONGEST_RUN = 2048
_MOST_THREADS = 32


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads(*, shared: bool = False) -> int:
    """`shared` leaves their part to the other processes that torchrun started here."""
    local = os.environ.get("LOCAL_WORLD_SIZE", "") if shared else ""
    processes = max(1, int(local)) if local.isdecimal() else 1
    return min(max(1, count_cores() // processes), _MOST_THREADS)


class ParallelReader(Generic[Item, Piece]):
    """Yields the pieces that `read` makes of each item, in order within an item.

    A thread takes a run of neighbouring items, which tend to share a file or a chunk. Of the
    pieces that are ready, the consumer gets the earliest. So behind a slow consumer items finish
    one after another, and before a fast one no thread waits for another.
    """

    def __init__(
        self,
        items: Sequence[Item],
        read: Callable[[Item], Iterable[Piece]],
        *,
        frames: Callable[[Item], int],
        threads: int,
        ahead: int = 64,
        weigh: Callable[[Piece], int] = lambda _: 1,
    ) -> None:
        """Each thread pauses once its waiting pieces together `weigh` more than `ahead`."""
        self._items, self._read, self._ahead, self._weigh = items, read, ahead, weigh
        self._runs = _cut([frames(item) for item in items], threads)
        self._lanes: list[deque[tuple[int, Piece]]] = [deque() for _ in range(threads)]
        self._weights = [0] * threads
        self._active = threads
        self._error: BaseException | None = None
        self._stopped = False
        lock = threading.Lock()
        self._ready = threading.Condition(lock)
        self._room = [threading.Condition(lock) for _ in range(threads)]

    def pieces(self) -> Generator[Piece, None, None]:
        """Close the generator to stop the threads early."""
        threads = [
            threading.Thread(target=self._fill, args=(lane,), name="latentcache-read", daemon=True)
            for lane in range(len(self._lanes))
        ]
        try:
            for thread in threads:
                thread.start()
            while (taken := self._take()) is not None:
                yield taken[1]
        finally:
            with self._ready:
                self._stopped = True
                for room in self._room:
                    room.notify()
            for thread in threads:
                if thread.is_alive():
                    thread.join()

    def _take(self) -> tuple[int, Piece] | None:
        with self._ready:
            self._ready.wait_for(lambda: self._error or any(self._lanes) or not self._active)
            if self._error:
                raise self._error
            heads = [(queue[0][0], lane) for lane, queue in enumerate(self._lanes) if queue]
            if not heads:
                return None
            lane = min(heads)[1]
            taken = self._lanes[lane].popleft()
            self._weights[lane] -= self._weigh(taken[1])
            self._room[lane].notify()
            return taken

    def _fill(self, lane: int) -> None:
        try:
            while run := self._next_run():
                for position in run:
                    for piece in self._read(self._items[position]):
                        if not self._put(lane, position, piece):
                            return
        except BaseException as error:
            self._error = error
        finally:
            with self._ready:
                self._active -= 1
                self._ready.notify()

    def _next_run(self) -> range | None:
        with self._ready:
            return self._runs.popleft() if self._runs else None

    def _put(self, lane: int, position: int, piece: Piece) -> bool:
        with self._ready:
            self._lanes[lane].append((position, piece))
            self._weights[lane] += self._weigh(piece)
            self._ready.notify()
            self._room[lane].wait_for(lambda: self._stopped or self._weights[lane] < self._ahead)
            return not self._stopped


def _cut(frames: list[int], threads: int) -> deque[range]:
    """Runs get shorter towards the end, so that the threads finish together."""
    runs: deque[range] = deque()
    start, taken, left = 0, 0, sum(frames)
    for position, count in enumerate(frames):
        taken += count
        if taken >= min(_LONGEST_RUN, left / (4 * threads)) or position == len(frames) - 1:
            runs.append(range(start, position + 1))
            start, taken, left = position + 1, 0, left - taken
    return runs
