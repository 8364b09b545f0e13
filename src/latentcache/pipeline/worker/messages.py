"""What passes between a build and whoever holds its encoder. All of it can be pickled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from latentcache._util.hashing import digest
from latentcache._util.types import Json
from latentcache.encoders.settings import Settings
from latentcache.encoders.spec import Origin
from latentcache.layouts import Imported
from latentcache.pipeline.tasks import Task
from latentcache.scan.diff import Census
from latentcache.scan.parent_rows import Parents
from latentcache.scan.scanner import Problem
from latentcache.sources import Source
from latentcache.store.directory import Folder

Failures = dict[tuple[str, str], Problem]
"""By stream and input digest."""


@dataclass(frozen=True, kw_only=True)
class Brief:
    """What a station is set up with."""

    folder: Folder
    name: str
    origin: Origin
    settings: Settings
    digests: Json
    """Of the encoder's files, so that they are not read twice."""
    open: Callable[[], Imported]
    device: str
    batch_size: int | None
    threads: int


@dataclass(frozen=True, kw_only=True)
class Order:
    """Some tasks, with all that is needed to do them elsewhere. Doing them twice does no harm."""

    tasks: Sequence[Task]
    recipe: Json
    skip_bad: bool
    parents: Parents
    survey: str
    """Tells the rounds of a build apart. A file opened in another may have been replaced."""
    stamps: dict[Path, str]
    """Of the files behind the tasks, from when their digests were taken."""
    places: str
    """A digest of where the tasks' frames lay then."""

    @classmethod
    def of(cls, tasks: Sequence[Task], census: Census, recipe: Json, skip_bad: bool) -> "Order":
        places, files = locate(tasks, census.source)
        return cls(
            tasks=tasks,
            recipe=recipe,
            skip_bad=skip_bad,
            parents=census.parents,
            survey=census.survey.name,
            stamps={file: census.survey.stamps[file] for file in files},
            places=places,
        )


@dataclass
class Outcome:
    failures: Failures = field(default_factory=dict)
    changed: str | None = None
    """A file that was written to while it was read."""

    def add(self, other: "Outcome") -> None:
        self.failures |= other.failures
        self.changed = self.changed or other.changed


def locate(tasks: Sequence[Task], source: Source) -> tuple[str, set[Path]]:
    filmed = (task for task in tasks if task.stream.camera and not task.stream.parent)
    found = [source.locate(task.episode, task.stream.input) for task in filmed]
    places = digest([(list(map(str, files)), selector) for files, selector in found])
    return places, {file for files, _ in found for file in files}
