"""Running an encoder: threads decode and resize ahead of it, and another writes behind it."""

import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, Protocol

from latentcache._util.parallel import ParallelReader
from latentcache._util.progress import track
from latentcache._util.types import Array
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.errors import SourceError
from latentcache.pipeline.tasks import Task, by_kind
from latentcache.pipeline.worker.batching import Batcher, ClipBatcher, PendingBatch, VariantBatcher
from latentcache.pipeline.worker.inputs import InputChunk, Items, read_items
from latentcache.scan.diff import SourceDiff
from latentcache.scan.parent_rows import ParentRows
from latentcache.scan.scanner import Problem, SourceChanged, SourceScanner

_BYTES_AHEAD_PER_THREAD = 16 << 20
_BATCHES_BEHIND = 2


class Destination(Protocol):
    def write(self, task: Task, tensors: dict[str, Array], items: int) -> None: ...

    def fail(self, task: Task, problem: Problem) -> None: ...


class TaskLoop:
    def __init__(self, loaded: LoadedEncoder, batch_size: int | None) -> None:
        self._loaded_encoder, self._batch_size = loaded, batch_size
        self._runners: dict[str, Batcher] = {}

    def run(
        self, scanner: SourceScanner, parents: ParentRows, tasks: Sequence[Task], to: Destination
    ) -> Generator[int, None, None]:
        """Yield how many more items are through. Close it to stop early."""
        for runner, own in self._by_runner(tasks):
            yield from _run(scanner, parents, own, runner, to)

    def estimate_seconds(
        self, scanner: SourceScanner, parents: ParentRows, tasks: Sequence[Task]
    ) -> float:
        """Time the decoder and the model on the first items of each stream."""
        seconds = 0.0
        for runner, alike in self._by_runner(tasks):
            per_item: dict[object, float] = {}
            for name in dict.fromkeys(task.name for task in alike):
                own = [task for task in alike if task.name == name]
                timings = (_time_reading(scanner, parents, task, runner) for task in own)
                if (timing := next(filter(None, timings), None)) is None:
                    continue
                first, reading = timing
                if (shape := getattr(first, "shape", ())[1:]) not in per_item:
                    per_item[shape] = runner.seconds_per_item(first)
                stages = reading / scanner.threads, per_item[shape]
                passes = sum(task.items for task in own) * runner.passes_per_item
                seconds += passes * (sum if runner.on_cpu else max)(stages)
        return seconds

    def _by_runner(self, tasks: Sequence[Task]) -> Iterator[tuple[Batcher, list[Task]]]:
        for kind, own in by_kind(tasks).items():
            if kind not in self._runners:
                usual = VariantBatcher if self._loaded_encoder.settings.variants else Batcher
                runner = ClipBatcher if kind == "clips" else usual
                self._runners[kind] = runner(self._loaded_encoder.encoder(kind), self._batch_size)
            yield self._runners[kind], own


def run_tasks(
    loaded: LoadedEncoder,
    diff: SourceDiff,
    tasks: Sequence[Task],
    to: Destination,
    *,
    progress: bool,
) -> None:
    """In this process, with an encoder that is at hand."""
    counts = TaskLoop(loaded, None).run(diff.scanner, diff.parents, tasks, to)
    total = sum(task.items for task in tasks)
    with track("Encoding again", total, "rows", progress=progress) as advance, closing(counts):
        for count in counts:
            advance(count)


def _run(
    scanner: SourceScanner,
    parents: ParentRows,
    tasks: Sequence[Task],
    runner: Batcher,
    to: Destination,
) -> Generator[int, None, None]:
    def read(task: Task) -> Iterator[InputChunk | tuple[Task, Problem]]:
        try:
            for items in read_items(scanner, parents, task, runner.encoder):
                yield InputChunk(task, items)
        except SourceError as error:
            scanner.require_unchanged(task.episode, task.stream.input)
            yield task, Problem(task.stream.input, str(error))

    def store(launch: PendingBatch) -> int:
        shares = list(launch())
        for share in shares:
            to.write(*share)
        return sum(share.items for share in shares)

    feed = ParallelReader(
        tasks,
        read,
        frames=lambda task: task.items,
        threads=scanner.threads,
        ahead=_BYTES_AHEAD_PER_THREAD,
        weigh=lambda piece: piece.nbytes if isinstance(piece, InputChunk) else 0,
    )
    writes: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(1, "latentcache-write") as writer, closing(feed.pieces()) as pieces:

        def sound_pieces() -> Iterator[InputChunk]:
            for piece in pieces:
                if isinstance(piece, InputChunk):
                    yield piece
                else:
                    writes.append(writer.submit(to.fail, *piece))
                    yield InputChunk(
                        piece[0], []
                    )  # The runner lets go of what it holds for the task.

        for launch in runner.launches(sound_pieces()):
            writes.append(writer.submit(store, launch))
            while writes and (len(writes) > _BATCHES_BEHIND or writes[0].done()):
                yield writes.popleft().result() or 0
        for write in writes:
            yield write.result() or 0


def _time_reading(
    scanner: SourceScanner, parents: ParentRows, task: Task, runner: Batcher
) -> tuple[Items, float] | None:
    """A task's first items and the seconds for each further one, unless its episode is bad."""
    try:
        pieces = read_items(scanner, parents, task, runner.encoder)
        first = next(pieces)
        started, count = time.perf_counter(), 0
        for items in pieces:
            count += len(items)
            if time.perf_counter() - started > 0.5:
                break
    except (SourceError, SourceChanged):
        return None
    return first, (time.perf_counter() - started) / max(count, 1)
