"""Running an encoder: threads decode and resize ahead of it, and another writes behind it."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Protocol

from latentcache.encoders.kit import Kit
from latentcache.errors import SourceError
from latentcache.pipeline.census import Census
from latentcache.pipeline.clips import ClipRunner
from latentcache.pipeline.feed import Feed
from latentcache.pipeline.inputs import Items, Piece, read_items
from latentcache.pipeline.runners import Launch, Runner, VariantRunner
from latentcache.pipeline.survey import Problem, SourceChanged
from latentcache.pipeline.tasks import Task
from latentcache.progress import Advance, track
from latentcache.store.tensorfile import Array

_BYTES_AHEAD_PER_THREAD = 16 << 20
_BATCHES_BEHIND = 2


class Destination(Protocol):
    def write(self, task: Task, tensors: dict[str, Array], items: int) -> None: ...

    def fail(self, task: Task, problem: Problem) -> None: ...


class Worker:
    def __init__(self, kit: Kit, batch_size: int | None, *, show: bool) -> None:
        self._kit, self._batch_size, self._show = kit, batch_size, show
        self._runners: dict[str, Runner] = {}

    def run(self, census: Census, tasks: Sequence[Task], destination: Destination) -> None:
        for runner, own in self._by_runner(tasks):
            stream = own[0].stream
            label = f"Encoding {stream.encoder} on {self._kit.device}"
            unit = "frames" if stream.kind == "clips" else stream.kind
            with track(label, sum(task.items for task in own), unit, show=self._show) as advance:
                _run(census, own, runner, destination, advance)

    def estimate_seconds(self, census: Census, tasks: Sequence[Task]) -> float:
        """Time the decoder and the model on the first items of each stream."""
        seconds = 0.0
        for runner, alike in self._by_runner(tasks):
            per_item: dict[object, float] = {}
            for name in dict.fromkeys(task.name for task in alike):
                own = [task for task in alike if task.name == name]
                timings = (_time_reading(census, task, runner) for task in own)
                if (timing := next(filter(None, timings), None)) is None:
                    continue
                first, reading = timing
                if (shape := getattr(first, "shape", ())[1:]) not in per_item:
                    per_item[shape] = runner.seconds_per_item(first)
                stages = reading / census.survey.threads, per_item[shape]
                passes = sum(task.items for task in own) * runner.passes_per_item
                seconds += passes * (sum if runner.on_cpu else max)(stages)
        return seconds

    def _by_runner(self, tasks: Sequence[Task]) -> Iterator[tuple[Runner, list[Task]]]:
        """Texts come first, as their model is the one that the canaries left in memory."""
        for kind in sorted({task.stream.kind for task in tasks}, key=lambda kind: kind != "texts"):
            if kind not in self._runners:
                usual = VariantRunner if self._kit.settings.variants else Runner
                runner = ClipRunner if kind == "clips" else usual
                self._runners[kind] = runner(self._kit.encoder(kind), self._batch_size)
            yield self._runners[kind], [task for task in tasks if task.stream.kind == kind]


def _run(
    census: Census, tasks: Sequence[Task], runner: Runner, to: Destination, advance: Advance
) -> None:
    def read(task: Task) -> Iterator[Piece | tuple[Task, Problem]]:
        try:
            for items in read_items(census, task, runner.encoder):
                yield Piece(task, items)
        except SourceError as error:
            census.survey.require_unchanged(task.episode, task.stream.input)
            yield task, Problem(task.stream.input, str(error))

    def store(launch: Launch) -> None:
        for share in launch():
            to.write(*share)
            advance(share.items)

    feed = Feed(
        tasks,
        read,
        frames=lambda task: task.items,
        threads=census.survey.threads,
        ahead=_BYTES_AHEAD_PER_THREAD,
        weigh=lambda piece: piece.nbytes if isinstance(piece, Piece) else 0,
    )
    writes: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1, "latentcache-write") as writer, closing(feed.pieces()) as pieces:

        def sound_pieces() -> Iterator[Piece]:
            for piece in pieces:
                if isinstance(piece, Piece):
                    yield piece
                else:
                    writes.append(writer.submit(to.fail, *piece))
                    yield Piece(piece[0], [])  # The runner lets go of what it holds for the task.

        for launch in runner.launches(sound_pieces()):
            writes.append(writer.submit(store, launch))
            while writes and (len(writes) > _BATCHES_BEHIND or writes[0].done()):
                writes.popleft().result()
        for write in writes:
            write.result()


def _time_reading(census: Census, task: Task, runner: Runner) -> tuple[Items, float] | None:
    """A task's first items and the seconds for each further one, unless its episode is bad."""
    try:
        pieces = read_items(census, task, runner.encoder)
        first = next(pieces)
        started, count = time.perf_counter(), 0
        for items in pieces:
            count += len(items)
            if time.perf_counter() - started > 0.5:
                break
    except (SourceError, SourceChanged):
        return None
    return first, (time.perf_counter() - started) / max(count, 1)
