"""Where finished rows go: checked, gathered into blocks, and written as parts."""

import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, closing

from latentcache._util import text
from latentcache._util.progress import track
from latentcache._util.types import Array
from latentcache.errors import EncoderError, SourceError
from latentcache.pipeline.tasks import Task
from latentcache.pipeline.worker.protocol import Failures
from latentcache.scan.scanner import Problem, SourceChanged, column_digest
from latentcache.sources import Source
from latentcache.sources.base import explain_read_errors
from latentcache.store import parts
from latentcache.store.clips import RECORD
from latentcache.store.directory import CacheDir
from latentcache.store.shards import ROWS, BlockBuffer
from latentcache.store.tensorfile import nonfinite_rows

PART_SECONDS = 3.0
"""How much finished work a kill may cost, besides the episodes in progress."""


class RowWriter:
    """Used by one thread at a time. Closing it commits every finished block."""

    def __init__(
        self,
        folder: CacheDir,
        source: Source,
        tasks: Iterable[Task],
        *,
        finite: Collection[str],
        skip_bad: bool,
    ) -> None:
        """`finite` names the columns that, like latents, must hold no NaN or infinity."""
        self.failures: Failures = {}
        self._failed: set[int] = set()
        self._source, self._finite, self._skip_bad = source, finite, skip_bad
        self._unit = source.unit
        self._committed = time.monotonic()
        self._buffers: dict[Task, BlockBuffer] = {}
        self._items: Counter[Task] = Counter()
        self._writers: dict[str, parts.PartWriter] = {}
        for name, stream in {task.name: task.stream for task in tasks}.items():
            parts.write_label(folder, stream)
            self._writers[name] = parts.PartWriter(folder, stream)

    def write(self, task: Task, tensors: Mapping[str, Array], items: int) -> None:
        """Add the rows that the next `items` of a task gave."""
        if task.episode.number in self._failed:
            return
        stream = task.stream
        found = {name: (rows.dtype.name, rows.shape[1:]) for name, rows in tensors.items()}
        if found != {name: (spec.dtype, spec.shape) for name, spec in stream.tensors.items()}:
            raise EncoderError(
                f"In {self._unit} {task.episode.number}, the encoder's outputs for {stream.input} "
                f"changed in name, type or shape, to {found}. Make all rows alike."
            )
        if task not in self._buffers:
            self._buffers[task] = self._writers[task.name].begin(task.input)
        buffer = self._buffers[task]
        bad = {row for rows in tensors.values() for row in nonfinite_rows(rows).tolist()}
        if bad and (stream.encoder or task.name in self._finite):
            frame = tensors[RECORD][min(bad), -1] if task.cuts else buffer.rows + min(bad)
            self._refuse_nonfinite(task, frame)
            return
        buffer.append(tensors, len(bad))
        self._items[task] += items
        if self._items[task] == task.items:
            self._writers[task.name].add(self._buffers.pop(task))
            if time.monotonic() - self._committed > PART_SECONDS:
                self.commit()

    def fail(self, task: Task, problem: Problem) -> None:
        self.failures[task.name, task.input] = problem
        self._failed.add(task.episode.number)
        for other in [t for t in self._buffers if t.episode == task.episode]:
            self._buffers.pop(other).close()

    def copy_columns(self, tasks: Iterable[Task], *, progress: bool) -> None:
        ordered = sorted(tasks, key=lambda task: task.episode.number)
        episodes = [list(own) for _, own in itertools.groupby(ordered, lambda task: task.episode)]
        with track("Copying", len(episodes), "episodes", progress=progress) as advance:
            for own in episodes:
                self._copy_episode(own)
                advance(1)

    def _copy_episode(self, tasks: list[Task]) -> None:
        episode, source = tasks[0].episode, self._source
        try:
            with explain_read_errors():
                columns = source.rows(episode).columns
        except SourceError as error:  # They could be read a moment ago.
            raise SourceChanged(source.path) from error
        for task in tasks:
            values = columns.get(task.name)
            if values is None or column_digest(values) != task.input:
                raise SourceChanged(source.path)
            dtype = task.stream.tensors[ROWS].dtype
            self.write(task, {ROWS: values.astype(dtype, copy=False)}, len(values))

    def commit(self) -> None:
        with ExitStack() as stack:  # One stream's failure must not cost the others their work.
            for writer in self._writers.values():
                stack.callback(writer.commit)
        self._committed = time.monotonic()

    def close(self) -> None:
        with ExitStack() as stack:
            for buffer in self._buffers.values():
                stack.enter_context(closing(buffer))
            self.commit()

    def _refuse_nonfinite(self, task: Task, frame: int) -> None:
        stream = task.stream
        types = {stream.tensors[tensor].dtype for tensor in stream.keys("").values()}
        row = {"texts": f"the text {text.quote(task.text)} in", "samples": "its row of"}
        where = row.get(stream.kind, f"frame {frame} of")
        cause = f"{where} {task.name} holds NaN or infinity as {text.listing(types)}"
        # Every episode needs the empty text, so none can be skipped in its place.
        if self._skip_bad and (task.text or stream.kind != "texts"):
            self.fail(task, Problem(None, cause))
        elif stream.encoder:
            # Stop at once: when one frame overflows, most of the dataset usually does.
            raise EncoderError(
                f"In {self._unit} {task.episode.number}, {cause}. If the values exceed float16's "
                "65504, use --dtype float32 or bfloat16. Otherwise correct the encoder, or leave "
                f"out such {self._unit}s with --skip-bad. Finished work is kept."
            )
        else:
            raise SourceError(
                f"In {self._unit} {task.episode.number}, {cause}. Make those latents again, or "
                f"leave out such {self._unit}s with --skip-bad."
            )
