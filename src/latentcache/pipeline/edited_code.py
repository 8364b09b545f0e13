"""Decides whether stored rows may be reused after the user has edited the encoder's code.

The canary runs two fixed inputs, so it misses an edit that affects only others, such as dark
frames. Some of the episodes on disk are therefore encoded again, and compared with their rows.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TypeVar

import numpy as np

from latentcache._util import text
from latentcache._util.kinds import StreamKind
from latentcache._util.types import Array
from latentcache.encoders.code_files import has_other_code, has_unrecorded_code
from latentcache.encoders.recipes import HELD, has_withheld_args
from latentcache.errors import warn
from latentcache.pipeline.plan import Binding, Task
from latentcache.pipeline.worker.comparer import RowComparer
from latentcache.scan.diff import SourceDiff
from latentcache.store import parts
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import EncoderEntry, Stream
from latentcache.store.shards import ROWS, ChecksumError, row_bytes
from latentcache.store.tables import RECORD, texts_of

_log = logging.getLogger(__name__)
_ITEMS_COMPARED = 1_000
"""About this many frames, samples or texts of each stream are encoded again."""
_OUTLIERS = 3
_BLOCKS_SEARCHED, _BYTES_SEARCHED = 2_000, 1 << 30
_EPISODES_OUTSIDE_PARTITION = 8
_LEAST_TOLERANCE = 1e-3
"""Another device's rounding in the worst of many rows must not cost the user a whole cache."""
_NOTE = "code"
"""The note that lists, for each unpublished lineage, the encoders that have written its parts."""
T = TypeVar("T")


class CodeCheck:
    """Finds the lineages whose rows on disk one build's encoder does not reproduce."""

    def __init__(self, *, is_partition: bool) -> None:
        self.rejected: dict[str, list[str]] = {}
        """The lineages that must not be reused, each with the lines that say what differs."""
        self._is_partition = is_partition
        self._checked: set[object] = set()

    def passes(
        self, diff: SourceDiff, binding: Binding, compare: Callable[[list[Task]], list[str]]
    ) -> bool:
        """Compare the rows that other code has made. If any differ, add to `rejected`.

        `compare` encodes tasks again, and returns what `describe_differences` does.
        """
        if "object" not in binding.encoder.hint and "factory" not in binding.encoder.hint:
            return True
        own = {name: s for name, s in diff.streams.items() if s.encoder == binding.name}
        streams = binding.streams if binding.differences else own | binding.streams
        published = {n: s for n, s in streams.items() if n in own and own[n].lineage == s.lineage}
        recorded = [diff.base.encoders[binding.name]] if diff.base and published else []
        writers, unfinished = diff.folder.read_note(_NOTE), parts.read_owners(diff.folder)
        groups = [(published, recorded)]
        for name in sorted(streams.keys() - published.keys()):
            if (lineage := streams[name].lineage) in unfinished:
                entries = writers.get(lineage, [{"recipe": {}, "hint": {}}])
                groups.append(({name: streams[name]}, [EncoderEntry(**each) for each in entries]))
        for group, makers in groups:
            lineages = [stream.lineage for stream in group.values()]
            # The partition that finishes last goes on with all episodes, and so compares again.
            key = *lineages, len(diff.selected), repr(recorded)
            if key in self._checked or not any(_may_differ(m, binding.encoder) for m in makers):
                continue
            self._checked.add(key)
            if self._is_partition and group is published:
                names = {episode.name for episode in diff.cached}
                cached = [episode for episode in diff.source.episodes if episode.name in names]
                diff.scanner.scan(evenly_spaced(cached, _EPISODES_OUTSIDE_PARTITION))
            tasks = choose_tasks(diff, group)
            if not tasks and group is published and _keeps_rows(diff, group):
                warn_not_compared(binding.name)
            if tasks and (lines := compare(tasks)):
                _log.info("The rows on disk are not reused, because of %s.", lines[0])
                self.rejected |= dict.fromkeys(lineages, lines)
                return False
        return True


def _may_differ(recorded: EncoderEntry, present: EncoderEntry) -> bool:
    """Return whether the code has changed, or the record does not cover all that counts."""
    if has_withheld_args(recorded.recipe):
        return True
    old, new = recorded.hint, present.hint
    has_new_weights = present.recipe.get(HELD, {}).keys() - recorded.recipe.get(HELD, {}).keys()
    # An object outlives a job, and so gains whatever it has cached during that job.
    if has_new_weights and ("factory" in new or "code_files" not in old):
        return True
    return has_other_code(old, new) or has_unrecorded_code(old, new)


def _keeps_rows(diff: SourceDiff, streams: Mapping[str, Stream]) -> bool:
    """Return whether some cached episode stays without being encoded, as the source lacks it."""
    scans = [diff.scanner.scans[number] for number in diff.matches.cached]
    return bool(diff.departed()) or any(s.problem(one) for s in scans for one in streams.values())


def warn_not_compared(name: str) -> None:
    """Warn that only the canary has tested an encoder whose code may have changed."""
    warn(
        f"The code of {name!r} may not be what made its latents. It gives the same output for "
        "the fixed test input, but none of the cached episodes could be read from the source to "
        "test it on real input. `latentcache verify --reencode 3 --source PATH` does that."
    )


def record_writer(folder: CacheDir, binding: Binding) -> None:
    """Note which code writes the parts of the binding's streams. Hold the cache's lock for this."""
    if "code_files" in binding.encoder.hint:
        unfinished, entry = parts.read_owners(folder), asdict(binding.encoder)
        writers = {
            key: value for key, value in folder.read_note(_NOTE).items() if key in unfinished
        }
        for stream in binding.streams.values():
            if entry not in writers.setdefault(stream.lineage, []):
                writers[stream.lineage].append(entry)
        folder.write_note(_NOTE, writers)


def choose_tasks(diff: SourceDiff, streams: Mapping[str, Stream]) -> list[Task]:
    """Choose blocks on disk whose input the source still has, and return the tasks that make them.

    A small stream is taken whole. Of a large one, the blocks with the most unusual rows are taken,
    since those are the least like the canary, and then others at even intervals.
    """
    chosen: list[Task] = []
    for name, stream in streams.items():
        catalog = parts.BlockCatalog(diff.folder, stream)
        tasks = list(
            {t.input: t for t in _tasks(diff, name, stream) if t.input in catalog}.values()
        )
        items = sum(task.items for task in tasks)
        count = math.ceil(len(tasks) * _ITEMS_COMPARED / max(items, 1))
        if count < len(tasks):
            searched = math.ceil(len(tasks) * _BYTES_SEARCHED / (items * row_bytes(stream.tensors)))
            candidates = evenly_spaced(tasks, min(searched, _BLOCKS_SEARCHED))
            tasks = list(
                dict.fromkeys(_outliers(catalog, candidates) + evenly_spaced(tasks, count))
            )
        chosen += tasks
    return chosen


def evenly_spaced(values: Sequence[T], count: int) -> list[T]:
    """Return up to `count` of the values, from the first to the last."""
    positions = np.linspace(0, len(values) - 1, min(count, len(values)))
    return [values[at] for at in positions.round().astype(int)]


def _tasks(diff: SourceDiff, name: str, stream: Stream) -> Iterator[Task]:
    for scan in diff.scanner.scans.values():
        if stream.kind == "texts":
            texts = texts_of(scan.tasks, scan.segments)
            yield from (Task.for_text(name, stream, scan.episode, words) for words in texts)
        elif (digest := scan.input_digest(stream)) and not diff.blocking_problem(scan, stream):
            yield Task.for_episode(name, stream, scan, digest)


def _outliers(catalog: parts.BlockCatalog, tasks: list[Task]) -> list[Task]:
    """Return the tasks whose blocks have the rows that are farthest from the mean row."""
    tensor = next(name for name in tasks[0].stream.tensors if name.startswith(ROWS))

    def rows(some: list[Task]) -> Iterator[tuple[Task, Array]]:
        for task, block in _intact_blocks(catalog, some):
            yield task, block[tensor].reshape(len(block[tensor]), -1).astype(np.float32)

    means = [block.mean(0) for _, block in rows(evenly_spaced(tasks, 16))]
    mean = sum(means) / max(len(means), 1)
    distances = {task: np.linalg.norm(block - mean, axis=1).max() for task, block in rows(tasks)}
    return sorted(distances, key=lambda task: -distances[task])[:_OUTLIERS]


def _intact_blocks(
    catalog: parts.BlockCatalog, tasks: Sequence[Task]
) -> Iterator[tuple[Task, dict[str, Array]]]:
    for task in tasks:
        # A damaged block says nothing about the code, and another job may have packed a part.
        with suppress(ChecksumError, FileNotFoundError):
            if task.input in catalog:
                yield task, catalog.read(task.input)


def expect_stored_rows(folder: CacheDir, tasks: Sequence[Task]) -> RowComparer:
    """Return a comparer that expects each task to give the block that is on disk."""
    comparer = RowComparer()
    for name, stream in {task.name: task.stream for task in tasks}.items():
        own = [task for task in tasks if task.name == name]
        for task, block in _intact_blocks(parts.BlockCatalog(folder, stream), own):
            comparer.expect(task, {key: rows for key, rows in block.items() if key != RECORD})
    return comparer


def describe_differences(
    comparer: RowComparer, rounding_error: Callable[[StreamKind], float], unit: str
) -> list[str]:
    """Return a line for each stream in which some task has not given its stored rows."""
    wrong: dict[str, dict[int, float]] = {}
    for task, errors in comparer.errors.items():
        error = max(e.relative if e.rows == len(e.expected) else math.inf for e in errors.values())
        if error > max(rounding_error(task.stream.kind), _LEAST_TOLERANCE):
            wrong.setdefault(task.name, {})[task.episode.number] = error
    return [
        f"the code: encoded again, {name} differs from its stored rows in "
        f"{text.some_episodes(errors, unit)}, by a relative error of up to "
        f"{max(errors.values()):.2g}"
        for name, errors in wrong.items()
    ]
