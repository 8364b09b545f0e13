"""Scans a source: computes a digest of every input, or finds out what is wrong with it."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import (
    ABSENT,
    DigestCache,
    FileState,
    Hasher,
    array_bytes,
    digest,
    file_states,
    signature_of,
    stat_signature,
)
from latentcache._util.kinds import Reads
from latentcache._util.parallel import ParallelReader
from latentcache._util.progress import track
from latentcache._util.types import Array, Json
from latentcache.encoders.prompts import visible_labels
from latentcache.errors import SourceError
from latentcache.scan.clip_spans import clip_spans
from latentcache.scan.findings import Finding, check_orientation, check_times
from latentcache.sources import Episode, EpisodeData, FramesInfo, Source
from latentcache.sources.base import Unverifiable, count_mismatch, explain_read_errors
from latentcache.sources.clocks import time_columns
from latentcache.sources.io import lfs
from latentcache.store.manifest import Stream
from latentcache.store.shards import RowSpec
from latentcache.store.tables import SampleLabels, Segments, Tasks, parse_labels, redact_labels

NUMBERING = {"index", "episode_index", "task_index", "ep_idx", "episode_idx"}
"""The columns that only number things, and so change whenever a dataset is renumbered."""
CLOCKS = {"timestamp", "frame_index", "step_idx"}
"""The columns that only count time, and so may be the same in unrelated episodes."""


class SourceChanged(Exception):
    """A file was written to after its digest was computed. The message is the file's path."""


class Problem(NamedTuple):
    """A reason why one input of an episode cannot be read or encoded."""

    camera: str | None
    """The camera that has the problem, or None for the episode's columns, texts and labels."""
    cause: str
    missing: str | None = None
    """The file that is absent, if that is the cause."""
    inconclusive: bool = False
    """Whether the input may well be unchanged, as when its file is absent or locked."""

    def __str__(self) -> str:
        where = f"camera {self.camera}: " if self.camera else ""
        return where + self.cause + (f" ({self.missing})" if self.missing else "")


class Column(NamedTuple):
    """What a scan keeps of one column of one episode: the values' digest, type and shape."""

    digest: str
    spec: RowSpec
    rows: int


@dataclass(slots=True)
class EpisodeScan:
    """What a scan found in one episode."""

    episode: Episode
    content: str | None = None
    """A digest of the length, the labels, and all columns except those in `NUMBERING`. It is None
    if the columns cannot be read."""
    distinctive: bool = False
    """Whether `content` can tell episodes apart: it covers a varying column that is no clock."""
    tasks: Tasks = ()
    segments: Segments = ()
    labels: str = ""
    """A labelled sample's labels, as `SampleLabels.line` writes them."""
    columns: dict[str, Column] = field(default_factory=dict)
    cameras: dict[str, FramesInfo] = field(default_factory=dict)
    problems: dict[str | None, Problem] = field(default_factory=dict)
    """The problems by camera. The key None is for the columns, texts and labels."""
    inherited: dict[str, str] = field(default_factory=dict)
    """The stored input digest of each parent stream whose frames cannot be read at present. The
    parent's heads use it in place of a digest of the frames."""
    findings: list[Finding] = field(default_factory=list)
    """What the scanner's `Checks` found."""

    def input_digest(self, stream: Stream) -> str | None:
        """Return a digest of all that the episode's block in `stream` is made from, if known."""
        if not stream.encoder:
            return column.digest if (column := self.columns.get(stream.input)) else None
        if stream.parent and stream.parent["stream"] in self.inherited:
            return self.inherited[stream.parent["stream"]]
        if not stream.cameras or not all(camera in self.cameras for camera in stream.cameras):
            return None
        each = [self.cameras[camera].digest for camera in stream.cameras]
        frames = each[0] if len(each) == 1 else digest(each)
        if stream.kind == "frames":
            return frames
        rest = self._input_besides_frames(stream)
        return None if isinstance(rest, Problem) else digest(frames, rest)

    def gives(self, stream: Stream, input_digest: str | None) -> bool:
        """Return whether the episode is still the input that a stream's stored rows came from."""
        return input_digest is not None and self.input_digest(stream) == input_digest

    def problem(self, stream: Stream) -> Problem | None:
        """Return the reason why the episode's input to `stream` is unusable, if there is one."""
        if stream.parent and stream.parent["stream"] in self.inherited:
            return None
        inputs: Sequence[str | None] = stream.cameras or [None]
        found = [self.problems[camera] for camera in inputs if camera in self.problems]
        if found or stream.kind in ("frames", "texts"):
            return next(iter(found), None)
        return rest if isinstance(rest := self._input_besides_frames(stream), Problem) else None

    def digests(self, cameras: Iterable[str]) -> dict[str, str | None]:
        """Return the digest of each camera, and under "" `content`. Unreadable ones are None."""
        found = {camera: frames_info.digest for camera, frames_info in self.cameras.items()}
        return {"": self.content} | {camera: found.get(camera) for camera in cameras}

    def labels_like(self, stored: str) -> str:
        """Return `labels` to compare with `stored`, from which a push may have withheld paths."""
        return self.labels if stored == self.labels else redact_labels(self.labels)

    def visible_labels(self, reads: Reads) -> Json:
        """Return those of a sample's labels that the encoder is given."""
        sample = parse_labels(self.labels)
        return visible_labels(sample.labels, sample.metadata, reads)

    def _input_besides_frames(self, stream: Stream) -> object:
        """Return the clips' boundaries or a sample's visible labels, or the `Problem` with them."""
        if None in self.problems:
            return self.problems[None]
        try:
            if stream.kind == "clips":
                clips = clip_spans(self.episode.length, self.segments, stream.reads)
                return [(clip.segment, clip.start, clip.end, len(clip.frames)) for clip in clips]
            return self.visible_labels(stream.reads)
        except SourceError as error:
            return Problem(None, str(error))


class Checks(NamedTuple):
    """What a scan looks for besides problems, while it has an episode's files open."""

    times: bool = False
    orientation: bool = False


class SourceScanner:
    """Scans the episodes of an open source, each at most once, and keeps the results.

    A digest is taken from `digest_cache` if the files behind it are still in the same state.
    """

    def __init__(
        self,
        source: Source,
        cameras: Iterable[str],
        digest_cache: DigestCache,
        *,
        threads: int,
        progress: bool,
        checks: Checks | None = None,
    ) -> None:
        self.source, self.threads = source, threads
        self.cameras = sorted(set(cameras))
        self.id = os.urandom(8).hex()
        self.scans: dict[int, EpisodeScan] = {}
        """The episodes that have been scanned, in the order of their numbers."""
        self.states: dict[Path, FileState] = {}
        """Each file's state from before its first read, so that any later write shows."""
        self.signatures: dict[Path, str] = {}
        """The stat signature of each of those states, for workers and partitions to compare."""
        self._digest_cache, self._progress, self._checks = digest_cache, progress, checks

    def scan(self, episodes: Iterable[Episode], *, seconds: float = math.inf) -> None:
        """Scan those of `episodes` that are not in `scans` yet, or as many as fit in `seconds`."""
        deadline = time.monotonic() + seconds
        new = [episode for episode in episodes if episode.number not in self.scans]
        reader = ParallelReader(new, self._scan, frames=lambda e: e.length, threads=self.threads)
        with (
            track("Checking the source", len(new), "episodes", progress=self._progress) as advance,
            closing(reader.pieces()) as scans,
        ):
            for scan in scans:
                self.scans[scan.episode.number] = scan
                advance(1)
                if time.monotonic() > deadline:
                    break
        self.scans = dict(sorted(self.scans.items()))

    def frames_info(self, episode: Episode, camera: str) -> FramesInfo | Problem:
        """Return the digest and size of one camera's frames, or the reason why they are unknown."""
        if camera not in self.source.cameras:
            cause = "the source no longer has it"
            return Problem(camera, cause, "all its files", inconclusive=True)
        facts = self._cached(episode, camera, lambda: tuple(self.source.probe(episode, camera)))
        return facts if isinstance(facts, Problem) else FramesInfo(*facts)

    def require_unchanged(self, episode: Episode, camera: str | None) -> None:
        """Raise `SourceChanged` if a file of this input has been written to since the scan."""
        for file in self.source.locate(episode, camera).files:
            if stat_signature([file]) != self.signatures.get(file):
                raise SourceChanged(file)

    def _scan(self, episode: Episode) -> Iterator[EpisodeScan]:
        """Scan one episode. This yields its one result, because `ParallelReader` iterates."""
        scan = EpisodeScan(episode)
        if not episode.length:
            problem = Problem(None, episode.fault or "it is empty")
            scan.problems = dict.fromkeys([None, *self.cameras], problem)
            yield scan
            return
        facts = self._cached(episode, None, lambda: _summarise(self.source.rows(episode)))
        if isinstance(facts, Problem):
            scan.problems[None] = facts
        else:
            # The digest cache is stored as JSON, which turns tuples into lists.
            tasks, segments, scan.labels, columns, scan.distinctive = facts
            scan.tasks = tuple((frame, task) for frame, task in tasks)
            scan.segments = tuple((start, end, words) for start, end, words in segments)
            for name, (values_digest, dtype, shape) in columns.items():
                spec = RowSpec(dtype, tuple(shape[1:]))
                scan.columns[name] = Column(values_digest, spec, rows=shape[0])
            content = {name: scan.columns[name].digest for name in columns.keys() - NUMBERING}
            labels = filter(None, [parse_labels(scan.labels).labels])
            scan.content = digest(episode.length, content, *labels)
        for camera in self.cameras:
            frames_info = self.frames_info(episode, camera)
            if isinstance(frames_info, Problem):
                scan.problems[camera] = frames_info
            else:
                scan.cameras[camera] = frames_info
        if self._checks:
            scan.findings = self._check(scan, self._checks)
        yield scan

    def _check(self, scan: EpisodeScan, checks: Checks) -> list[Finding]:
        """Check an episode's readable inputs, unless the digest cache has the result."""
        source, episode, cameras = self.source, scan.episode, list(scan.cameras)
        has_times = hasattr(source, "times") or bool(time_columns(scan.columns, source.cameras))
        times = checks.times and has_times and source.unit == "episode"
        orientation = checks.orientation and hasattr(source, "orientations")
        if not (times or orientation):
            return []

        def find() -> list[Finding]:
            found = list(check_times(source, episode, cameras, scan.columns)) if times else []
            return found + (check_orientation(source, episode, cameras) if orientation else [])

        # An input that has become unreadable since it was scanned is reported when it is decoded.
        with suppress(SourceError), explain_read_errors():
            places = [source.locate(episode, camera) for camera in cameras]
            # A frame's time is in no digest of frames, so the files' states have to stand for it.
            states = [
                (list(map(self.signatures.get, files)), selector) for files, selector in places
            ]
            what = "findings", scan.content, cameras, states, source.fps, times, orientation
            return [Finding(*each) for each in self._digest_cache.get_or_compute([], what, find)]
        return []

    def _cached(self, episode: Episode, camera: str | None, compute: Callable[[], Any]) -> Any:
        """Return `compute()` for one input, from the digest cache if possible, or a `Problem`."""
        files: tuple[Path, ...] = ()
        try:
            with explain_read_errors():
                files, selector = self.source.locate(episode, camera)
                for file in files:
                    if file not in self.signatures:
                        # If two threads get here at once, the earlier state must stay.
                        state = self.states.setdefault(file, file_states([file])[0])
                        self.signatures[file] = signature_of([state])
                    if self.states[file] == ABSENT:
                        path = self.source.path
                        where = os.path.relpath(file, path.parent if path.is_file() else path)
                        kind = "a file" if camera else "a data file"
                        return Problem(camera, f"{kind} is missing", where, inconclusive=True)
                states, what = [self.states[file] for file in files], (camera is None, selector)
                return self._digest_cache.get_or_compute(states, what, compute)
        except SourceError as error:
            cause = lfs.explain_pointers(error, files)
            return Problem(camera, str(cause), inconclusive=isinstance(cause, Unverifiable))


def column_digest(values: Array) -> str:
    """Return a digest of a column's type, shape and values."""
    return digest(values.dtype.str, values.shape, Hasher(array_bytes(values)).hexdigest())


def _summarise(data: EpisodeData) -> tuple[object, ...]:
    """Reduce all of an episode but its frames to values that the digest cache can store."""
    columns = {
        name: (column_digest(values), values.dtype.name, values.shape)
        for name, values in data.columns.items()
    }
    measured = (data.columns[name] for name in data.columns.keys() - NUMBERING - CLOCKS)
    varies = any(array_bytes(values[1:]) != array_bytes(values[:-1]) for values in measured)
    labels = ""
    if data.labels is not None:
        labels = SampleLabels(dict(data.labels), data.metadata, data.pictures).line()
    return list(data.tasks), list(data.segments), labels, columns, varies


def describe_input(stream: Stream) -> str:
    """Name what a stream's rows are made from, for a message that says that it has changed."""
    also = {"clips": " or its segments", "samples": " or the labels that the model sees"}
    return " or ".join(stream.cameras or [stream.input]) + also.get(stream.kind, "")


def describe_problems(problems: Mapping[int, Sequence[Problem]], unit: str) -> list[str]:
    """Return one line for each distinct problem, which names the episodes that have it."""
    return [f"{text.episode_list(numbers, unit)}: {p}" for numbers, p in group_problems(problems)]


def group_problems(problems: Mapping[int, Sequence[Problem]]) -> list[tuple[list[int], Problem]]:
    """Return each distinct problem with the numbers of the episodes that have it.

    Problems that differ only in which file is missing count as one.
    """
    groups: dict[Problem, list[tuple[int, Problem]]] = {}
    for number, episode_problems in sorted(problems.items()):
        for problem in episode_problems:
            groups.setdefault(problem._replace(missing=None), []).append((number, problem))
    grouped = []
    for members in groups.values():
        first, last = members[0][1], members[-1][1]
        if first.missing and first != last:
            first = first._replace(missing=f"{first.missing} and others")
        grouped.append(([number for number, _ in members], first))
    return grouped


def decode(source: Source, episode: Episode, camera: str) -> Iterator[Array]:
    """Yield a camera's frames. What the source raises, and nothing else, is blamed on the data."""
    with explain_read_errors():
        yield from source.frames(episode, camera)


def read_frames(
    scanner: SourceScanner,
    episode: Episode,
    camera: str,
    prepare: Callable[[Array], Array],
    wanted: Array,
) -> Iterator[Array]:
    """Decode an episode once, and yield its `wanted` frames in chunks, passed through `prepare`.

    `wanted` holds frame numbers in ascending order. The last chunk is held back until the frame
    count has proved right and the files unchanged, so that a bad episode never completes a block.
    """
    held_back, count = [], 0
    for frames in decode(scanner.source, episode, camera):
        first, stop = np.searchsorted(wanted, (count, count + len(frames)))
        kept = frames if stop - first == len(frames) else frames[wanted[first:stop] - count]
        count += len(frames)
        if first < stop < len(wanted):
            yield prepare(kept)
        elif first < stop:
            held_back.append(prepare(kept))
    if count != episode.length:
        raise count_mismatch(count, episode.length)
    scanner.require_unchanged(episode, camera)
    yield from held_back
