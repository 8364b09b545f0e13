"""Encoding episodes again, to compare them with the rows in a cache."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.encoders.compare import RowError, rounding_error
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.errors import SourceError
from latentcache.pipeline.tasks import Task
from latentcache.pipeline.worker.task_loop import run_tasks
from latentcache.scan.diff import SourceDiff
from latentcache.scan.freshness import diff_against_source
from latentcache.scan.scanner import EpisodeScan, Problem, SourceChanged
from latentcache.store.manifest import Stream
from latentcache.store.shards import variants_of
from latentcache.store.snapshot import Snapshot
from latentcache.store.texts import texts_of


def compare(
    snapshot: Snapshot, name: str, loaded: LoadedEncoder, path: Path, count: int, *, progress: bool
) -> tuple[list[Json], list[str]]:
    """Compare `count` evenly spread episodes. Returns the comparisons, and the problems."""
    folder, manifest = snapshot.folder, snapshot.manifest
    tolerance, tally = rounding_error(loaded.settings, exact=loaded.exact), _RowComparer(snapshot)
    with diff_against_source(folder, manifest, path, progress=progress) as diff:
        for stream_name, stream in manifest.streams.items():
            if stream.encoder == name:
                tally.choose(diff, stream_name, stream, count)
        try:
            run_tasks(loaded, diff, list(tally.gaps), tally, progress=progress)
        except SourceChanged as changed:
            raise SourceError(f"{changed} changed while it was read. Verify again.") from None
    compared = list(tally.results(tolerance))
    for entry in compared:
        if not entry["ok"]:
            tally.problems.append(
                f"{entry['key']}, {manifest.unit} {entry['episode']} differs from the source "
                f"encoded now: absolute error {entry['absolute_error']:.2g}, relative "
                f"{entry['relative_error']:.2g} (rounding allows {tolerance:.2g}). If `status` "
                f"shows a changed source, encode again. Otherwise drop {name} first."
            )
    return compared, tally.problems


def _compared(name: str, stream: Stream) -> dict[str, str]:
    """A stream's tensors of latents, by what a message calls them."""
    plain = stream.keys(name)
    varied = {f"{key} (variants)": variants_of(tensor) for key, tensor in plain.items()}
    return plain | {key: tensor for key, tensor in varied.items() if tensor in stream.tensors}


class _RowComparer:
    """Stands where a build has its sink."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.gaps: dict[Task, dict[str, RowError]] = {}
        self.problems: list[str] = []
        self._snapshot = snapshot
        self._positions = {uid: position for position, uid in enumerate(snapshot.uids.tolist())}

    def choose(self, diff: SourceDiff, name: str, stream: Stream, count: int) -> None:
        keys = {tensor: self._snapshot.rows(key) for key, tensor in stream.keys(name).items()}
        first = next(iter(keys.values()))
        held = [
            (diff.scanner.found[number], position)
            for number, cached in sorted(diff.matches.cached.items())
            if first.present[position := self._positions[cached.uid]]
        ]
        if not held:
            self.problems.append(f"{name}: none of its episodes is in {diff.source.path}.")
        texts: set[str] = set()
        for at in np.linspace(0, len(held) - 1, min(count, len(held))).round().astype(int):
            found, position = held[at]
            if stream.kind == "texts":
                own = texts_of(self._snapshot.tasks(position), self._snapshot.segments(position))
                for words in (words for words in own if words not in texts):
                    task = Task.for_text(name, stream, found.episode, words)
                    self.gaps[task] = {t: RowError(rows.text(words)) for t, rows in keys.items()}
                texts.update(own)
            elif problem := self._obstacle(diff, stream, found, position):
                self._refuse(name, found.episode.number, problem)
            else:
                task = Task.for_episode(name, stream, found, str(found.input_digest(stream)))
                self.gaps[task] = {
                    t: RowError(first.episode(position, t))
                    for t in _compared(name, stream).values()
                }

    def write(self, task: Task, tensors: dict[str, Array], items: int) -> None:
        for tensor, gap in self.gaps.get(task, {}).items():
            gap.add(tensors[tensor])

    def fail(self, task: Task, problem: Problem) -> None:
        self.gaps.pop(task)
        self._refuse(task.name, task.episode.number, problem)

    def results(self, tolerance: float) -> Iterator[Json]:
        for task, gaps in self.gaps.items():
            for key, tensor in _compared(task.name, task.stream).items():
                if (gap := gaps[tensor]).rows != len(gap.expected):
                    cause = f"it now gives {text.count(gap.rows, 'row')}, not {len(gap.expected):,}"
                    self._refuse(key, task.episode.number, cause)
                    continue
                ok = gap.relative <= tolerance
                yield {"key": key, "episode": task.episode.number, "ok": ok} | gap.errors()

    def _obstacle(
        self, diff: SourceDiff, stream: Stream, found: EpisodeScan, position: int
    ) -> object:
        resized = found.episode.length != self._snapshot.lengths[position]
        return diff.blocking_problem(found, stream) or (resized and "its length has changed")

    def _refuse(self, name: str, number: int, cause: object) -> None:
        unit = self._snapshot.manifest.unit
        self.problems.append(f"{name}, {unit} {number} cannot be encoded again: {cause}.")
