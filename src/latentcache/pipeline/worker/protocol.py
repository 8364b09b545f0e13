"""What a build can ask of a worker, and the messages between them, all of which can be pickled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from latentcache._util.hashing import digest
from latentcache._util.types import Json
from latentcache.encoders.settings import Settings
from latentcache.encoders.spec import EncoderSpec
from latentcache.pipeline.options import EncodeOptions
from latentcache.pipeline.plan import Binding, Plan, Task
from latentcache.scan.diff import SourceDiff
from latentcache.scan.location import SourceLocation
from latentcache.scan.parent_rows import ParentRows
from latentcache.scan.scanner import Problem
from latentcache.sources import Source
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import EncoderEntry, Manifest, Stream


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """All that a worker needs in order to start."""

    folder: CacheDir
    source: SourceLocation
    name: str
    """The encoder's name in the cache."""
    spec: EncoderSpec
    encoder_location: Json
    """Where the encoder's files are, as the manifest records it."""
    digests: Json
    """The digests of the encoder's files, so that the worker need not hash them again."""
    settings: Settings
    options: EncodeOptions
    device: str
    """This worker's device. Like `threads`, the executor may choose another than `options` has."""
    threads: int


@dataclass(frozen=True)
class WorkRequest:
    """Some tasks, with all that another process needs to run them. Running them twice is safe."""

    tasks: Sequence[Task]
    encoder: EncoderEntry
    """The encoder that the build has bound, which the worker's must equal."""
    parents: ParentRows
    scanner_id: str
    """Identifies the build's round. A file that an earlier round opened may have been replaced."""
    signatures: dict[Path, str]
    """The stat signatures that the tasks' files had when they were scanned."""
    locations: str
    """A digest of where in those files the tasks' frames were at that time."""

    @classmethod
    def of(cls, plan: Plan, tasks: Sequence[Task]) -> "WorkRequest":
        """Make the request for some of a plan's tasks."""
        assert plan.binding
        return cls.for_tasks(plan.diff, plan.binding, tasks)

    @classmethod
    def for_tasks(cls, diff: SourceDiff, binding: Binding, tasks: Sequence[Task]) -> "WorkRequest":
        """Make the request for tasks whose episodes `diff` has scanned."""
        locations, files = _locate_frames(tasks, diff.source)
        signatures = {file: diff.scanner.signatures[file] for file in files}
        return cls(tasks, binding.encoder, diff.parents, diff.scanner.id, signatures, locations)

    def fits(self, source: Source) -> bool:
        """Return whether the tasks' frames are where they were when the request was made."""
        return _locate_frames(self.tasks, source)[0] == self.locations


@dataclass
class WorkResult:
    """What went wrong in some tasks. The rows themselves are on disk."""

    failures: dict[tuple[str, str], Problem] = field(default_factory=dict)
    """The problem of each task that failed, by its stream's name and its input digest."""
    changed: str | None = None
    """A file of the source that was written to while it was read, which ended the work early."""

    def add(self, other: "WorkResult") -> None:
        self.failures |= other.failures
        self.changed = self.changed or other.changed


class WorkerApi(Protocol):
    """What a worker does. `Worker` does it in this process, and a `WorkerHandle` in another."""

    def describe(self) -> tuple[str, Json]:
        """Return the device that the encoder is on, and its recipe."""

    def bind(
        self,
        base: Manifest | None,
        streams: Mapping[str, Stream],
        rejected: Mapping[str, list[str]],
    ) -> Binding:
        """Check the encoder against the version `base`, and complete the requested streams.

        No stream gets one of the lineages in `rejected`, whose rows `compare` has found to differ.
        """

    def compare(self, request: WorkRequest) -> list[str]:
        """Run tasks whose blocks are on disk, and return a line for each stream that differs."""

    def count_rows(self, tasks: Sequence[Task]) -> list[int]:
        """Return the number of rows that each task will give."""

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the number of tokens in each text, before it is truncated."""

    def estimate(self, request: WorkRequest) -> float:
        """Estimate how many seconds `work` would take, and write nothing."""

    def work(self, request: WorkRequest) -> Iterator[int | WorkResult]:
        """Run the tasks, and write their rows as parts.

        This yields the number of newly finished items a few times a second, and last the result.
        However it ends, the finished blocks are committed.
        """


def _locate_frames(tasks: Sequence[Task], source: Source) -> tuple[str, set[Path]]:
    """Return a digest of where the tasks' frames are in the source, and the files they are in."""
    with_frames = (task for task in tasks if not task.stream.parent)
    found = [source.locate(t.episode, camera) for t in with_frames for camera in t.stream.cameras]
    locations = digest([(list(map(str, files)), selector) for files, selector in found])
    return locations, {file for files, _ in found for file in files}
