"""Reads in several threads, ahead of one consumer and within a memory limit."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Generic, TypeVar

Item = TypeVar("Item")
Piece = TypeVar("Piece")
Result = TypeVar("Result")

_LONGEST_RUN = 2048
"""A run of items ends once it has this many frames."""
_MOST_THREADS = 32
_shared_thread: ContextVar[ThreadPoolExecutor] = ContextVar("shared_thread")


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads(*, shared: bool = False) -> int:
    """Return the number of reading threads to use if the user has not chosen one.

    With `shared`, the cores are divided among the processes that torchrun started on this machine.
    """
    world_size = os.environ.get("LOCAL_WORLD_SIZE", "") if shared else ""
    processes = max(1, int(world_size)) if world_size.isdecimal() else 1
    return min(max(1, count_cores() // processes), _MOST_THREADS)


def call_in_shared_thread(work: Callable[[], Result]) -> Result:
    """Return `work()`. All the threads of a `ParallelReader` hand such calls to one more thread.

    This is for work that runs in parallel by itself. Any other thread calls `work` directly.
    """
    shared = _shared_thread.get(None)
    return shared.submit(work).result() if shared else work()


class ParallelReader(Generic[Item, Piece]):
    """Calls `read` on each item in background threads, and yields the pieces that it produces.

    The pieces of one item stay in order, but those of different items may be interleaved. Each
    thread takes a run of consecutive items, because those tend to share a file or a chunk.

    Among the pieces that are ready, the consumer gets the one from the earliest item. So if the
    consumer is slow, items finish one after another. If it is fast, no thread waits for another.
    """

    def __init__(
        self,
        items: Sequence[Item],
        read: Callable[[Item], Iterable[Piece]],
        *,
        frames: Callable[[Item], int] | None,
        threads: int,
        ahead: int = 64,
        size_of: Callable[[Piece], int] = lambda _: 1,
    ) -> None:
        """`frames(item)` is an item's length, which is used to divide the work evenly.

        If `frames` is None, the threads take one item at a time, and all pieces are yielded in the
        order of their items.

        `size_of(piece)` is a piece's size, such as its bytes. A thread pauses while the pieces that
        wait in its queue have a total size of `ahead` or more.
        """
        self._items, self._read, self._ahead, self._size_of = items, read, ahead, size_of
        self._in_order = frames is None
        self._runs = (
            _split_into_runs([frames(item) for item in items], threads)
            if frames
            else deque(range(at, at + 1) for at in range(len(items)))
        )
        self._reading: dict[int, int] = {}
        """The position at which each thread's current run starts."""
        self._queues: list[deque[tuple[int, Piece]]] = [deque() for _ in range(threads)]
        self._sizes = [0] * threads
        """The total size of the pieces in each queue."""
        self._active = threads
        self._error: BaseException | None = None
        self._stopped = False
        self._shared_thread = ThreadPoolExecutor(1, "latentcache-shared")
        lock = threading.Lock()
        self._ready = threading.Condition(lock)
        """The consumer waits on this for a piece. Each thread waits on its own `_room`."""
        self._room = [threading.Condition(lock) for _ in range(threads)]

    def pieces(self) -> Generator[Piece, None, None]:
        """Start the threads and yield their pieces. Close the generator to stop them early."""
        threads = [
            threading.Thread(target=self._fill, args=(n,), name="latentcache-read", daemon=True)
            for n in range(len(self._queues))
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
            self._shared_thread.shutdown()

    def _take(self) -> tuple[int, Piece] | None:
        """Wait for a piece. Returns its item's position and the piece, or None at the end."""
        with self._ready:
            self._ready.wait_for(
                lambda: self._error or self._next_queue() is not None or not self._active
            )
            if self._error:
                raise self._error
            if (number := self._next_queue()) is None:
                return None
            taken = self._queues[number].popleft()
            self._sizes[number] -= self._size_of(taken[1])
            self._room[number].notify()
            return taken

    def _next_queue(self) -> int | None:
        """Return the number of the queue whose first piece is due, if any is."""
        heads = [(queue[0][0], number) for number, queue in enumerate(self._queues) if queue]
        if not heads:
            return None
        position, number = min(heads)
        is_early = self._in_order and position > min(self._reading.values(), default=position)
        return None if is_early else number

    def _fill(self, number: int) -> None:
        """Read runs of items into the queue of thread `number`, until no run is left."""
        _shared_thread.set(self._shared_thread)
        try:
            while run := self._next_run(number):
                for position in run:
                    for piece in self._read(self._items[position]):
                        if not self._put(number, position, piece):
                            return
        except BaseException as error:
            self._error = error
        finally:
            with self._ready:
                self._active -= 1
                self._ready.notify()

    def _next_run(self, number: int) -> range | None:
        with self._ready:
            self._reading.pop(number, None)
            self._ready.notify()
            if not self._runs:
                return None
            self._reading[number] = self._runs[0].start
            return self._runs.popleft()

    def _put(self, number: int, position: int, piece: Piece) -> bool:
        """Queue a piece and wait for room. Returns False if the consumer has stopped."""
        with self._ready:
            self._queues[number].append((position, piece))
            self._sizes[number] += self._size_of(piece)
            self._ready.notify()
            self._room[number].wait_for(lambda: self._stopped or self._sizes[number] < self._ahead)
            return not self._stopped


def _split_into_runs(frames: list[int], threads: int) -> deque[range]:
    """Group items with these numbers of frames into ranges of consecutive positions.

    The runs get shorter towards the end, so that the threads finish at about the same time.
    """
    runs: deque[range] = deque()
    start, taken, left = 0, 0, sum(frames)
    for position, count in enumerate(frames):
        taken += count
        if taken >= min(_LONGEST_RUN, left / (4 * threads)) or position == len(frames) - 1:
            runs.append(range(start, position + 1))
            start, taken, left = position + 1, 0, left - taken
    return runs
