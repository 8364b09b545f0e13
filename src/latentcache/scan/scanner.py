"""What a source holds now: a digest of every input, or what is wrong with it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import ABSENT, DigestCache, Hasher, digest, raw, stat_signature
from latentcache._util.kinds import Reads
from latentcache._util.parallel import ParallelReader
from latentcache._util.progress import track
from latentcache._util.types import Array, Json
from latentcache.encoders.prompts import visible_labels
from latentcache.errors import SourceError
from latentcache.scan.clip_spans import ClipSpan, clip_spans
from latentcache.sources import Episode, EpisodeData, FramesInfo, Source
from latentcache.sources.base import Unverifiable, count_mismatch, explain_read_errors
from latentcache.store.manifest import Stream
from latentcache.store.shards import RowSpec
from latentcache.store.texts import SampleLabels, Segments, Tasks, read_sample

NUMBERING = {"index", "episode_index", "task_index", "ep_idx", "episode_idx"}
CLOCKS = {"timestamp", "frame_index", "step_idx"}


class SourceChanged(Exception):
    """A file was written to after its digest was taken."""


class Problem(NamedTuple):
    camera: str | None
    cause: str
    missing: str | None = None
    """The absent file."""
    inconclusive: bool = False
    """Whether the input may well be what it was, as when its file is absent or locked."""

    def __str__(self) -> str:
        where = f"camera {self.camera}: " if self.camera else ""
        return where + self.cause + (f" ({self.missing})" if self.missing else "")


class Column(NamedTuple):
    digest: str
    spec: RowSpec
    rows: int


@dataclass(slots=True)
class EpisodeScan:
    """One episode."""

    episode: Episode
    content: str | None = None
    """Digest of the length, the labels and the columns, less those that only number things."""
    distinctive: bool = False
    """Whether `content` covers a column that varies, other than a clock."""
    tasks: Tasks = ()
    segments: Segments = ()
    labels: str = ""
    """A sample's `Labelled.line`."""
    columns: dict[str, Column] = field(default_factory=dict)
    cameras: dict[str, FramesInfo] = field(default_factory=dict)
    problems: dict[str | None, Problem] = field(default_factory=dict)
    """By camera, with None for the rows."""
    inherited: dict[str, str] = field(default_factory=dict)
    """By parent stream, the input digest that its heads take over while the frames are away."""

    def input_digest(self, stream: Stream) -> str | None:
        """Of all that the episode's block in a stream is made from. None if that is unknown."""
        if not stream.encoder:
            return column.digest if (column := self.columns.get(stream.input)) else None
        if stream.parent and stream.parent["stream"] in self.inherited:
            return self.inherited[stream.parent["stream"]]
        if (frames_info := self.cameras.get(stream.camera or "")) is None:
            return None
        if stream.kind == "frames":
            return frames_info.digest
        rest = self._besides_pixels(stream)
        return None if isinstance(rest, Problem) else digest(frames_info.digest, rest)

    def gives(self, stream: Stream, input_digest: str | None) -> bool:
        """Return whether the episode is still the input that a stream's stored rows came from."""
        return input_digest is not None and self.input_digest(stream) == input_digest

    def problem(self, stream: Stream) -> Problem | None:
        if stream.parent and stream.parent["stream"] in self.inherited:
            return None
        if (found := self.problems.get(stream.camera)) or stream.kind in ("frames", "texts"):
            return found
        return rest if isinstance(rest := self._besides_pixels(stream), Problem) else None

    def cuts(self, stream: Stream) -> list[ClipSpan]:
        return clip_spans(self.episode.length, self.segments, stream.reads)

    def visible_labels(self, reads: Reads) -> Json:
        sample = read_sample(self.labels)
        return visible_labels(sample.labels, sample.metadata, reads)

    def _besides_pixels(self, stream: Stream) -> object:
        """A clip stream's cuts or a sample's visible labels, or else the `Problem` with them."""
        if None in self.problems:
            return self.problems[None]
        try:
            if stream.kind == "clips":
                return [(*cut[:3], len(cut.frames)) for cut in self.cuts(stream)]
            return self.visible_labels(stream.reads)
        except SourceError as error:
            return Problem(None, str(error))


class SourceScanner:
    def __init__(
        self,
        source: Source,
        cameras: Iterable[str],
        digest_cache: DigestCache,
        *,
        threads: int,
        progress: bool,
    ) -> None:
        self.source, self.threads = source, threads
        self.name, self.cameras = os.urandom(8).hex(), sorted(set(cameras))
        self.found: dict[int, EpisodeScan] = {}
        self.signatures: dict[Path, str] = {}
        """Taken at first sight, so that no digest is ever older than its stamp."""
        self._digest_cache, self._progress = digest_cache, progress

    def scan(self, episodes: Iterable[Episode]) -> None:
        new = [episode for episode in episodes if episode.number not in self.found]
        feed = ParallelReader(new, self._examine, frames=lambda e: e.length, threads=self.threads)
        with (
            track("Checking the source", len(new), "episodes", progress=self._progress) as advance,
            closing(feed.pieces()) as pieces,
        ):
            for findings in pieces:
                self.found[findings.episode.number] = findings
                advance(1)
        self.found = dict(sorted(self.found.items()))

    def frames_info(self, episode: Episode, camera: str) -> FramesInfo | Problem:
        if camera not in self.source.cameras:
            return Problem(
                camera, "the source no longer has it", "all its files", inconclusive=True
            )
        facts = self._recall(episode, camera, lambda: tuple(self.source.probe(episode, camera)))
        return facts if isinstance(facts, Problem) else FramesInfo(*facts)

    def require_unchanged(self, episode: Episode, camera: str | None) -> None:
        for file in self.source.locate(episode, camera).files:
            if stat_signature([file]) != self.signatures.get(file):
                raise SourceChanged(file)

    def _examine(self, episode: Episode) -> Iterator[EpisodeScan]:
        findings = EpisodeScan(episode)
        if not episode.length:
            problem = Problem(None, episode.fault or "it is empty")
            findings.problems = dict.fromkeys([None, *self.cameras], problem)
            yield findings
            return
        facts = self._recall(episode, None, lambda: _describe(self.source.rows(episode)))
        if isinstance(facts, Problem):
            findings.problems[None] = facts
        else:
            tasks, segments, findings.labels, columns, findings.distinctive = facts
            findings.tasks = tuple((frame, task) for frame, task in tasks)
            findings.segments = tuple((start, end, words) for start, end, words in segments)
            findings.columns = {
                name: Column(values, RowSpec(dtype, tuple(shape[1:])), shape[0])
                for name, (values, dtype, shape) in columns.items()
            }
            content = {name: columns[name][0] for name in columns.keys() - NUMBERING}
            labels = filter(None, [read_sample(findings.labels).labels])
            findings.content = digest(episode.length, content, *labels)
        for camera in self.cameras:
            frames_info = self.frames_info(episode, camera)
            if isinstance(frames_info, Problem):
                findings.problems[camera] = frames_info
            else:
                findings.cameras[camera] = frames_info
        yield findings

    def _recall(self, episode: Episode, camera: str | None, compute: Callable[[], Any]) -> Any:
        try:
            with explain_read_errors():
                files, selector = self.source.locate(episode, camera)
                for file in files:
                    if file not in self.signatures:
                        self.signatures.setdefault(file, stat_signature([file]))
                    if self.signatures[file] == ABSENT:
                        path = self.source.path
                        where = os.path.relpath(file, path.parent if path.is_file() else path)
                        kind = "a file" if camera else "a data file"
                        return Problem(camera, f"{kind} is missing", where, inconclusive=True)
                signatures = "".join(self.signatures[file] for file in files)
                return self._digest_cache.recall(signatures, (camera is None, selector), compute)
        except SourceError as error:
            return Problem(camera, str(error), inconclusive=isinstance(error, Unverifiable))


def column_digest(values: Array) -> str:
    return digest(values.dtype.str, values.shape, Hasher(raw(values)).hexdigest())


def _describe(rows: EpisodeData) -> tuple[object, ...]:
    columns = {
        name: (column_digest(values), values.dtype.name, values.shape)
        for name, values in rows.columns.items()
    }
    own = (rows.columns[name] for name in rows.columns.keys() - NUMBERING - CLOCKS)
    varies = any(raw(values[1:]) != raw(values[:-1]) for values in own)
    labels = (
        ""
        if rows.labels is None
        else SampleLabels(dict(rows.labels), rows.metadata, rows.pictures).line()
    )
    return list(rows.tasks), list(rows.segments), labels, columns, varies


def describe_input(stream: Stream) -> str:
    also = {"clips": " or its segments", "samples": " or the labels that the model sees"}
    return stream.input + also.get(stream.kind, "")


def describe_problems(problems: Mapping[int, Sequence[Problem]], unit: str) -> list[str]:
    return [f"{text.episode_list(numbers, unit)}: {p}" for numbers, p in group_problems(problems)]


def group_problems(problems: Mapping[int, Sequence[Problem]]) -> list[tuple[list[int], Problem]]:
    """Each distinct fault, with all the episodes that have it."""
    groups: dict[Problem, list[tuple[int, Problem]]] = {}
    for number, found in sorted(problems.items()):
        for problem in found:
            groups.setdefault(problem._replace(missing=None), []).append((number, problem))
    grouped = []
    for members in groups.values():
        first = members[0][1]
        if first.missing and first != members[-1][1]:
            first = first._replace(missing=f"{first.missing} and others")
        grouped.append(([number for number, _ in members], first))
    return grouped


def read_frames(
    scanner: SourceScanner,
    episode: Episode,
    camera: str,
    prepare: Callable[[Array], Array],
    wanted: Array,
) -> Iterator[Array]:
    """Decode an episode once. Its last wanted frames come only once count and files prove right."""
    held, count = [], 0
    with explain_read_errors():
        for frames in scanner.source.frames(episode, camera):
            first, stop = np.searchsorted(wanted, (count, count + len(frames)))
            kept = frames if stop - first == len(frames) else frames[wanted[first:stop] - count]
            count += len(frames)
            if first < stop < len(wanted):
                yield prepare(kept)
            elif first < stop:
                held.append(prepare(kept))
    if count != episode.length:
        raise count_mismatch(count, episode.length)
    scanner.require_unchanged(episode, camera)
    yield from held
