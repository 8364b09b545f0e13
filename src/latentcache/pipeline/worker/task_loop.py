"""Runs tasks through an encoder, while threads decode ahead of it and another writes behind it.

A `Worker` uses this, and so do `verify --reencode` and `verify --repair`, through `run_tasks`.
"""

import math
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, Protocol

from latentcache._util.kinds import StreamKind
from latentcache._util.parallel import ParallelReader
from latentcache._util.progress import track
from latentcache._util.types import Array
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.errors import SourceError
from latentcache.pipeline.plan import Task, TaskInputs, by_kind
from latentcache.pipeline.worker.batching import Batcher, ClipBatcher, PendingBatch, VariantBatcher
from latentcache.pipeline.worker.inputs import InputChunk, Items, read_items
from latentcache.scan.diff import SourceDiff
from latentcache.scan.scanner import Problem, SourceChanged

_BYTES_AHEAD_PER_THREAD = 16 << 20
_BATCHES_BEHIND = 2

_Counts = Generator[int, None, None]
"""Yields the numbers of newly finished items while tasks run. Closing it stops the work."""


class Destination(Protocol):
    """Receives the rows of tasks, always on the same thread. In a build, it is a `RowWriter`."""

    def write(self, task: Task, tensors: dict[str, Array], items: int) -> None:
        """Take the rows that the next `items` of a task gave."""

    def fail(self, task: Task, problem: Problem) -> None:
        """Take note that a task's input cannot be read, so that its block stays incomplete."""


class TaskLoop:
    """Runs tasks through one encoder. A batch size that had to be lowered stays so between runs."""

    def __init__(self, loaded: LoadedEncoder, batch_size: int | None) -> None:
        self._loaded, self._batch_size = loaded, batch_size
        self._batchers: dict[str, Batcher] = {}

    def run(self, inputs: TaskInputs, tasks: Sequence[Task], to: Destination) -> _Counts:
        """Encode the tasks, and pass their rows on to `to`."""
        for kind, same_kind in by_kind(tasks).items():
            yield from _run(self._batcher(kind), inputs, same_kind, to)

    def estimate(self, inputs: TaskInputs, tasks: Sequence[Task]) -> float:
        """Estimate the seconds for `run` by timing the first items of each stream."""
        seconds = 0.0
        for kind, same_kind in by_kind(tasks).items():
            batcher = self._batcher(kind)
            encoding_by_shape: dict[object, float] = {}
            for name in dict.fromkeys(task.name for task in same_kind):
                of_stream = [task for task in same_kind if task.name == name]
                timings = (_time_reading(inputs, task, batcher) for task in of_stream)
                if (timing := next(filter(None, timings), None)) is None:
                    continue
                first, reading = timing
                if (shape := getattr(first, "shape", ())[1:]) not in encoding_by_shape:
                    encoding_by_shape[shape] = batcher.seconds_per_item(first)
                stages = reading / inputs.scanner.threads, encoding_by_shape[shape]
                passes = sum(task.items for task in of_stream) * batcher.passes_per_item
                # On a CPU the two stages compete for the cores. On an accelerator they overlap.
                seconds += passes * (sum(stages) if batcher.on_cpu else max(stages))
        return seconds

    def _batcher(self, kind: StreamKind) -> Batcher:
        if kind not in self._batchers:
            usual = VariantBatcher if self._loaded.settings.variants else Batcher
            batcher = ClipBatcher if kind == "clips" else usual
            self._batchers[kind] = batcher(self._loaded.encoder(kind), self._batch_size)
        return self._batchers[kind]


def run_tasks(
    loaded: LoadedEncoder, diff: SourceDiff, tasks: list[Task], to: Destination, *, progress: bool
) -> None:
    """Encode tasks again in this process, with an encoder that is already loaded."""
    inputs = TaskInputs(diff.scanner, diff.parents)
    counts = TaskLoop(loaded, batch_size=None).run(inputs, tasks, to)
    total = sum(task.items for task in tasks)
    with track("Encoding again", total, "rows", progress=progress) as advance, closing(counts):
        for count in counts:
            advance(count)


def _run(batcher: Batcher, inputs: TaskInputs, tasks: list[Task], to: Destination) -> _Counts:
    """Run tasks of one kind. The calling thread only starts batches on the device."""
    total = max(1, sum(task.items for task in tasks))

    def read(task: Task) -> Iterator[InputChunk | tuple[Task, Problem]]:
        # A task that is more than one thread's share of the work gets several.
        threads = math.ceil(inputs.scanner.threads * task.items / total)
        try:
            for items in read_items(inputs, task, batcher.encoder, threads):
                yield InputChunk(task, items)
        except SourceError as error:
            for camera in task.stream.cameras:
                inputs.scanner.require_unchanged(task.episode, camera)
            yield task, Problem(task.stream.input, str(error))

    def write(pending: PendingBatch) -> int:
        finished = list(pending())
        for task, tensors, items in finished:
            to.write(task, tensors, items)
        return sum(rows.items for rows in finished)

    reader = ParallelReader(
        tasks,
        read,
        frames=lambda task: task.items,
        threads=inputs.scanner.threads,
        ahead=_BYTES_AHEAD_PER_THREAD,
        size_of=lambda chunk: chunk.nbytes if isinstance(chunk, InputChunk) else 0,
    )
    writes: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(1, "latentcache-write") as writer, closing(reader.pieces()) as decoded:

        def chunks() -> Iterator[InputChunk]:
            for chunk in decoded:
                if isinstance(chunk, InputChunk):
                    yield chunk
                else:
                    task, problem = chunk
                    writes.append(writer.submit(to.fail, task, problem))
                    yield InputChunk(task, [])  # The batcher then drops what it holds of the task.

        for pending in batcher.start_batches(chunks()):
            writes.append(writer.submit(write, pending))
            while writes and (len(writes) > _BATCHES_BEHIND or writes[0].done()):
                yield writes.popleft().result() or 0
        for future in writes:
            yield future.result() or 0


def _time_reading(inputs: TaskInputs, task: Task, batcher: Batcher) -> tuple[Items, float] | None:
    """Return a task's first items and the seconds to read each further one, or None if bad."""
    try:
        chunks = read_items(inputs, task, batcher.encoder)
        first = next(chunks)
        started, count = time.perf_counter(), 0
        for items in chunks:
            count += len(items)
            if time.perf_counter() - started > 0.5:
                break
    except (SourceError, SourceChanged):
        return None
    return first, (time.perf_counter() - started) / max(count, 1)
