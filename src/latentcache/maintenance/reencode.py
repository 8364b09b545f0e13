"""`verify --reencode` encodes a few episodes again, and compares them with the cached rows."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.encoders.compare import RowError, rounding_error
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.errors import SourceError
from latentcache.pipeline.plan import Task
from latentcache.pipeline.worker.task_loop import run_tasks
from latentcache.scan.diff import SourceDiff
from latentcache.scan.freshness import diff_against_source
from latentcache.scan.scanner import Problem, SourceChanged
from latentcache.store.manifest import Stream
from latentcache.store.shards import variants_of
from latentcache.store.snapshot import Snapshot
from latentcache.store.tables import texts_of


def compare_episodes(
    snapshot: Snapshot, name: str, loaded: LoadedEncoder, path: Path, count: int, *, progress: bool
) -> tuple[list[Json], list[str]]:
    """Encode `count` episodes of the source at `path` again, for each stream of the encoder `name`.

    Return the entries for `Verification.reencoded`, and the problems.
    """
    manifest = snapshot.manifest
    tolerance = rounding_error(loaded.settings, exact=loaded.exact)
    comparer = _RowComparer(snapshot)
    with diff_against_source(snapshot.folder, manifest, path, progress=progress) as diff:
        for stream_name, stream in manifest.streams.items():
            if stream.encoder == name:
                comparer.add_tasks(diff, stream_name, stream, count)
        try:
            run_tasks(loaded, diff, list(comparer.errors), comparer, progress=progress)
        except SourceChanged as file:
            raise SourceError(f"{file} changed while it was read. Verify again.") from None
    comparisons = list(comparer.comparisons(tolerance))
    for entry in comparisons:
        if not entry["ok"]:
            comparer.problems.append(
                f"{entry['key']}, {manifest.unit} {entry['episode']} differs from the source "
                f"encoded now: absolute error {entry['absolute_error']:.2g}, relative "
                f"{entry['relative_error']:.2g} (rounding allows {tolerance:.2g}). If `status` "
                f"shows a changed source, encode again. Otherwise drop {name} first."
            )
    return comparisons, comparer.problems


def _latent_tensors(name: str, stream: Stream) -> dict[str, str]:
    """Return the tensors that hold a stream's latents and variants, by their names in messages."""
    plain = stream.keys(name)
    variants = {f"{key} (variants)": variants_of(tensor) for key, tensor in plain.items()}
    return plain | {key: tensor for key, tensor in variants.items() if tensor in stream.tensors}


class _RowComparer:
    """Takes an encoder's rows in place of a `RowWriter`, and compares them with the cached rows."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.errors: dict[Task, dict[str, RowError]] = {}
        """For each task to run, the error so far in each of its tensors."""
        self.problems: list[str] = []
        self._snapshot = snapshot
        self._positions = {uid: position for position, uid in enumerate(snapshot.uids.tolist())}

    def add_tasks(self, diff: SourceDiff, name: str, stream: Stream, count: int) -> None:
        """Choose `count` evenly spaced episodes of a stream, and add the tasks that encode them."""
        snapshot = self._snapshot
        keys = {tensor: snapshot.stored_key(key) for key, tensor in stream.keys(name).items()}
        stored = next(iter(keys.values()))  # Any key can read all tensors of its stream.
        episodes = [
            (diff.scanner.scans[number], self._positions[cached.uid])
            for number, cached in sorted(diff.matches.cached.items())
            if stored.present[self._positions[cached.uid]]
        ]
        if not episodes:
            self.problems.append(f"{name}: none of its episodes is in {diff.source.path}.")
        added_texts: set[str] = set()
        for at in np.linspace(0, len(episodes) - 1, min(count, len(episodes))).round().astype(int):
            scan, position = episodes[at]
            if stream.kind == "texts":
                texts = texts_of(snapshot.tasks(position), snapshot.segments(position))
                for words in (words for words in texts if words not in added_texts):
                    task = Task.for_text(name, stream, scan.episode, words)
                    self.errors[task] = {t: RowError(key.text(words)) for t, key in keys.items()}
                added_texts.update(texts)
            elif problem := diff.blocking_problem(scan, stream):
                self._cannot_encode(name, scan.episode.number, problem)
            elif scan.episode.length != snapshot.lengths[position]:
                self._cannot_encode(name, scan.episode.number, "its length has changed")
            else:
                task = Task.for_episode(name, stream, scan, str(scan.input_digest(stream)))
                tensors = _latent_tensors(name, stream).values()
                self.errors[task] = {t: RowError(stored.episode(position, t)) for t in tensors}

    def write(self, task: Task, tensors: dict[str, Array], items: int) -> None:
        """Compare the next rows that the encoder has produced for a task."""
        for tensor, error in self.errors.get(task, {}).items():
            error.add(tensors[tensor])

    def fail(self, task: Task, problem: Problem) -> None:
        """Give up a task whose episode cannot be read."""
        self.errors.pop(task)
        self._cannot_encode(task.name, task.episode.number, problem)

    def comparisons(self, tolerance: float) -> Iterator[Json]:
        """Yield the errors of each tensor of each task. A wrong number of rows is a problem."""
        for task, errors in self.errors.items():
            for key, tensor in _latent_tensors(task.name, task.stream).items():
                error = errors[tensor]
                if error.rows == len(error.expected):
                    ok = error.relative <= tolerance
                    yield {"key": key, "episode": task.episode.number, "ok": ok} | error.errors()
                else:
                    rows = f"{text.count(error.rows, 'row')}, not {len(error.expected):,}"
                    self._cannot_encode(key, task.episode.number, f"it now gives {rows}")

    def _cannot_encode(self, name: str, number: int, cause: Problem | str) -> None:
        unit = self._snapshot.manifest.unit
        self.problems.append(f"{name}, {unit} {number} cannot be encoded again: {cause}.")
