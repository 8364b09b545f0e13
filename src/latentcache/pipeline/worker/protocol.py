"""What passes between a build and whoever holds its encoder. All of it can be pickled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from latentcache._util.hashing import digest
from latentcache._util.types import Json
from latentcache.encoders.settings import Settings
from latentcache.encoders.spec import EncoderSpec
from latentcache.layouts import Imported
from latentcache.pipeline.tasks import Task
from latentcache.scan.diff import SourceDiff
from latentcache.scan.parent_rows import ParentRows
from latentcache.scan.scanner import Problem
from latentcache.sources import Source
from latentcache.store.directory import CacheDir

Failures = dict[tuple[str, str], Problem]
"""By stream and input digest."""


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """What a station is set up with."""

    folder: CacheDir
    name: str
    spec: EncoderSpec
    settings: Settings
    digests: Json
    """Of the encoder's files, so that they are not read twice."""
    open: Callable[[], Imported]
    device: str
    batch_size: int | None
    threads: int


@dataclass(frozen=True, kw_only=True)
class WorkRequest:
    """Some tasks, with all that is needed to do them elsewhere. Doing them twice does no harm."""

    tasks: Sequence[Task]
    recipe: Json
    skip_bad: bool
    parents: ParentRows
    scanner: str
    """Tells the rounds of a build apart. A file opened in another may have been replaced."""
    signatures: dict[Path, str]
    """Of the files behind the tasks, from when their digests were taken."""
    places: str
    """A digest of where the tasks' frames lay then."""

    @classmethod
    def of(
        cls, tasks: Sequence[Task], diff: SourceDiff, recipe: Json, skip_bad: bool
    ) -> "WorkRequest":
        places, files = locate(tasks, diff.source)
        return cls(
            tasks=tasks,
            recipe=recipe,
            skip_bad=skip_bad,
            parents=diff.parents,
            scanner=diff.scanner.name,
            signatures={file: diff.scanner.signatures[file] for file in files},
            places=places,
        )


@dataclass
class WorkResult:
    failures: Failures = field(default_factory=dict)
    changed: str | None = None
    """A file that was written to while it was read."""

    def add(self, other: "WorkResult") -> None:
        self.failures |= other.failures
        self.changed = self.changed or other.changed


def locate(tasks: Sequence[Task], source: Source) -> tuple[str, set[Path]]:
    filmed = (task for task in tasks if task.stream.camera and not task.stream.parent)
    found = [source.locate(task.episode, task.stream.input) for task in filmed]
    places = digest([(list(map(str, files)), selector) for files, selector in found])
    return places, {file for files, _ in found for file in files}
