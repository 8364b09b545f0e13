"""`verify --reencode` encodes a few episodes again, and compares them with the cached rows."""

from collections.abc import Iterator
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.types import Json
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.errors import SourceError
from latentcache.pipeline.edited_code import evenly_spaced
from latentcache.pipeline.plan import Task
from latentcache.pipeline.worker.comparer import RowComparer
from latentcache.pipeline.worker.task_loop import run_tasks
from latentcache.scan.diff import SourceDiff
from latentcache.scan.freshness import diff_against_source
from latentcache.scan.scanner import Problem, SourceChanged, SourceScanner, describe_input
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
    with diff_against_source(snapshot.folder, snapshot.manifest, path, progress=progress) as diff:
        check = _Reencoding(snapshot, diff)
        for stream_name, stream in snapshot.manifest.streams.items():
            if stream.encoder == name:
                check.add_tasks(stream_name, stream, count)
        try:
            run_tasks(loaded, diff, list(check.comparer.errors), check.comparer, progress=progress)
        except SourceChanged as file:
            raise SourceError(f"{file} changed while it was read. Verify again.") from None
        return list(check.comparisons(loaded)), check.problems


def _latent_tensors(name: str, stream: Stream) -> dict[str, str]:
    """Return the tensors that hold a stream's latents and variants, by their names in messages."""
    plain = stream.keys(name)
    variants = {f"{key} (variants)": variants_of(tensor) for key, tensor in plain.items()}
    return plain | {key: tensor for key, tensor in variants.items() if tensor in stream.tensors}


class _Reencoding:
    """Chooses the episodes to encode again, and explains where they differ from the cache."""

    def __init__(self, snapshot: Snapshot, diff: SourceDiff) -> None:
        self.comparer, self.problems = RowComparer(), list[str]()
        self._snapshot, self._diff, self._unit = snapshot, diff, snapshot.manifest.unit
        self._positions = {uid: position for position, uid in enumerate(snapshot.uids.tolist())}

    def add_tasks(self, name: str, stream: Stream, count: int) -> None:
        """Choose `count` evenly spaced episodes of a stream, and add the tasks that encode them."""
        snapshot, diff = self._snapshot, self._diff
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
        for scan, position in evenly_spaced(episodes, count):
            if stream.kind == "texts":
                texts = texts_of(snapshot.tasks(position), snapshot.segments(position))
                for words in (words for words in texts if words not in added_texts):
                    task = Task.for_text(name, stream, scan.episode, words)
                    self.comparer.expect(task, {t: key.text(words) for t, key in keys.items()})
                added_texts.update(texts)
            elif problem := diff.blocking_problem(scan, stream):
                self._cannot_encode(name, scan.episode.number, problem)
            elif scan.episode.length != snapshot.lengths[position]:
                self._report_stale(name, scan.episode.number, "its length")
            else:
                task = Task.for_episode(name, stream, scan, str(scan.input_digest(stream)))
                tensors = _latent_tensors(name, stream).values()
                self.comparer.expect(task, {t: stored.episode(position, t) for t in tensors})

    def comparisons(self, loaded: LoadedEncoder) -> Iterator[Json]:
        """Yield the errors of each tensor of each task, and add a problem for each too large."""
        for task, problem in self.comparer.failures.items():
            self._cannot_encode(task.name, task.episode.number, problem)
        for task, errors in self.comparer.errors.items():
            number, tolerance = task.episode.number, loaded.rounding_error(task.stream.kind)
            for key, tensor in _latent_tensors(task.name, task.stream).items():
                error = errors[tensor]
                is_whole = error.rows == len(error.expected)
                ok = is_whole and error.relative <= tolerance
                if is_whole:
                    yield {"key": key, "episode": number, "ok": ok} | error.errors()
                if ok:
                    continue
                if self._has_other_input(task):
                    self._report_stale(key, number, describe_input(task.stream))
                elif not is_whole:
                    rows = f"{text.count(error.rows, 'row')}, not {len(error.expected):,}"
                    self._cannot_encode(key, number, f"it now gives {rows}")
                else:
                    self.problems.append(
                        f"{key}, {self._unit} {number} differs from the source encoded now: "
                        f"absolute error {error.absolute:.2g}, relative {error.relative:.2g} "
                        f"(rounding allows {tolerance:.2g}). Its input is unchanged, so the "
                        f"encoder is not the one that made it. Restore that, or drop "
                        f"{task.stream.encoder} and encode again."
                    )

    def _has_other_input(self, task: Task) -> bool:
        """Return whether the source no longer holds what the task's cached rows were made from."""
        if task.stream.kind == "texts":
            return False
        diff, number = self._diff, task.episode.number
        # A write may leave a file's timestamps as they were, so no saved digest is trusted here.
        cameras = task.stream.cameras
        scanner = SourceScanner(diff.source, cameras, DigestCache(), threads=1, progress=False)
        scanner.scan([task.episode])
        cached_input = diff.inputs[task.name][diff.matches.cached[number].uid]
        return not scanner.scans[number].gives(task.stream, cached_input)

    def _report_stale(self, name: str, number: int, what: str) -> None:
        self.problems.append(
            f"{name}, {self._unit} {number} is stale, as {what} changed in the source. Run "
            "`encode` again to update it."
        )

    def _cannot_encode(self, name: str, number: int, cause: Problem | str) -> None:
        self.problems.append(f"{name}, {self._unit} {number} cannot be encoded again: {cause}.")
