"""Checks finished rows, gathers them into blocks, and writes those as parts."""

import itertools
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, closing

from latentcache._util import text
from latentcache._util.progress import track
from latentcache._util.types import Array
from latentcache.errors import EncoderError, SourceError
from latentcache.pipeline.plan import Task
from latentcache.scan.scanner import Problem, SourceChanged, column_digest
from latentcache.sources import Source
from latentcache.sources.base import explain_read_errors
from latentcache.store import parts
from latentcache.store.directory import CacheDir
from latentcache.store.shards import ROWS, BlockBuffer
from latentcache.store.tables import RECORD
from latentcache.store.tensorfile import nonfinite_rows

PART_SECONDS = 3.0
"""The time between commits. A killed job loses this much work, and its episodes in progress."""


class RowWriter:
    """Writes the rows of some tasks. Closing it commits every finished block.

    Only one thread at a time may use it. Latents must hold no NaN or infinity, and neither must the
    columns that `finite` names. With `skip_bad`, such a value fails its episode, and otherwise it
    raises.
    """

    def __init__(
        self,
        folder: CacheDir,
        source: Source,
        tasks: Iterable[Task],
        *,
        finite: Collection[str],
        skip_bad: bool,
    ) -> None:
        self.failures: dict[tuple[str, str], Problem] = {}
        """The problem of each task that failed, by its stream's name and its input digest."""
        self._failed_episodes: set[int] = set()
        self._source, self._finite, self._skip_bad = source, finite, skip_bad
        self._unit = source.unit
        self._last_commit = time.monotonic()
        self._buffers: dict[Task, BlockBuffer] = {}
        self._items_done: Counter[Task] = Counter()
        self._writers: dict[str, parts.PartWriter] = {}
        for name, stream in {task.name: task.stream for task in tasks}.items():
            parts.write_owner(folder, stream)
            self._writers[name] = parts.PartWriter(folder, stream)

    def write(self, task: Task, tensors: Mapping[str, Array], items: int) -> None:
        """Add the rows that the next `items` of a task gave."""
        if task.episode.number in self._failed_episodes:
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
        bad_rows = {row for rows in tensors.values() for row in nonfinite_rows(rows).tolist()}
        if bad_rows and (stream.encoder or task.name in self._finite):
            row = min(bad_rows)
            frame = tensors[RECORD][row, -1] if task.clips else buffer.rows + row
            self._refuse_nonfinite(task, frame)
            return
        buffer.append(tensors, len(bad_rows))
        self._items_done[task] += items
        if self._items_done[task] == task.items:
            self._writers[task.name].add(self._buffers.pop(task))
            if time.monotonic() - self._last_commit > PART_SECONDS:
                self.commit()

    def fail(self, task: Task, problem: Problem) -> None:
        """Record a task's problem, and drop all unfinished blocks of its episode."""
        self.failures[task.name, task.input] = problem
        self._failed_episodes.add(task.episode.number)
        for other in [t for t in self._buffers if t.episode == task.episode]:
            self._buffers.pop(other).close()

    def copy_columns(self, tasks: Iterable[Task], *, progress: bool) -> None:
        """Run the tasks of columns, which need no encoder. Each episode is read only once."""
        ordered = sorted(tasks, key=lambda task: task.episode.number)
        episodes = [list(group) for _, group in itertools.groupby(ordered, lambda t: t.episode)]
        with track("Copying", len(episodes), "episodes", progress=progress) as advance:
            for episode_tasks in episodes:
                self._copy_episode(episode_tasks)
                advance(1)

    def _copy_episode(self, tasks: list[Task]) -> None:
        episode, source = tasks[0].episode, self._source
        try:
            with explain_read_errors():
                columns = source.rows(episode).columns
        except SourceError as error:  # The scan could still read these columns.
            raise SourceChanged(source.path) from error
        for task in tasks:
            values = columns.get(task.name)
            if values is None or column_digest(values) != task.input:
                raise SourceChanged(source.path)
            dtype = task.stream.tensors[ROWS].dtype
            self.write(task, {ROWS: values.astype(dtype, copy=False)}, len(values))

    def commit(self) -> None:
        """Write the finished blocks to disk as parts, where they survive a kill."""
        with ExitStack() as stack:  # One stream's failure must not cost the others their work.
            for writer in self._writers.values():
                stack.callback(writer.commit)
        self._last_commit = time.monotonic()

    def close(self) -> None:
        with ExitStack() as stack:
            for buffer in self._buffers.values():
                stack.enter_context(closing(buffer))
            self.commit()

    def _refuse_nonfinite(self, task: Task, frame: int) -> None:
        """Fail the episode that holds NaN or infinity if it may be skipped, and otherwise raise."""
        stream = task.stream
        types = {stream.tensors[tensor].dtype for tensor in stream.keys("").values()}
        by_kind = {"texts": f"the text {text.quote(task.text)} in", "samples": "its row of"}
        where = by_kind.get(stream.kind, f"frame {frame} of")
        cause = f"{where} {task.name} holds NaN or infinity as {text.listing(types)}"
        # Every episode needs the empty text, so skipping one episode would not get around it.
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
