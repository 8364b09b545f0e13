"""What the pipeline asks of a dataset."""

import errno
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from latentcache._util.limits import TooLarge
from latentcache._util.types import Array
from latentcache.errors import LatentCacheError, SourceError, UsageError

PIECE_BYTES = 1 << 20
"""About how many bytes of pixels a source yields at a time."""

UPSIDE_DOWN = (
    "The frames are stored upside down. --flip vertical makes them upright, and some trainers "
    "take --rotate 180."
)
NO_FILES = "it is declared in meta/info.json, but has no video files"

_MOST_LOOKS = 32
_NOT_THE_FILES_FAULT = (
    errno.EACCES,
    errno.EAGAIN,
    errno.EPERM,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ESTALE,
)


@dataclass(frozen=True, slots=True)
class Episode:
    number: int
    name: str
    length: int
    """In frames."""
    splits: tuple[str, ...] = ()
    """The names of the dataset's own subsets that hold it."""
    fault: str = ""
    """Why not even its length could be read."""


class Location(NamedTuple):
    """Where an input lies. While files and selector stay the same, it is not read again."""

    files: tuple[Path, ...]
    selector: object
    """JSON-like: all else that decides which values are read from the files."""


class FramesInfo(NamedTuple):
    """One camera in one episode."""

    digest: str
    """Of all that decides the pixels, and of nothing else."""
    height: int
    width: int


class EpisodeData(NamedTuple):
    """All of an episode but its frames."""

    columns: Mapping[str, Array]
    """Numeric arrays with a row for each frame, or one row fewer."""
    tasks: Sequence[tuple[int, str]] = ()
    """Each task text, with the frame at which it starts."""
    segments: Sequence[tuple[int, int, str]] = ()
    """The first frame, the end and the text of each marked part."""
    labels: Mapping[str, Any] | None = None
    """A labelled sample's fields, as JSON."""
    metadata: Sequence[str] = ()
    """The names of the labels that are meant for a model."""
    pictures: object = None
    """JSON-like: a sample's images, as its file names them."""


class Source(Protocol):
    """A dataset. Methods are called from several threads, and raise for a bad episode."""

    format: str
    path: Path
    fps: float | None
    unit: str
    """Either "episode", or "sample" where each has one row, and a camera holds its images."""
    episodes: Sequence[Episode]
    cameras: Sequence[str]
    """The RGB cameras that have data."""
    left_out: Mapping[str, str]
    """Cameras and columns that are declared but not offered, each with the reason."""
    doubts: Sequence[str]
    """What is allowed, but may not be what the user meant."""

    def locate(self, episode: Episode, camera: str | None) -> Location:
        """Say where a camera's frames lie, or with None, the episode's rows. Reads nothing."""

    def rows(self, episode: Episode) -> EpisodeData: ...

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        """Digest the frames and check their count, decoding as little as possible."""

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        """Yield all frames in order, a few at a time, as uint8 RGB `[n, H, W, 3]`."""

    def close(self) -> None: ...


class SourceTraits(NamedTuple):
    """What a source may also say of itself, in an attribute `traits`."""

    version: str = ""
    upside_down: bool = False
    notes: Sequence[str] = ()
    """What `inspect` mentions, and is not worth a warning."""


def traits_of(source: Source) -> SourceTraits:
    return getattr(source, "traits", SourceTraits())


class Camera(Protocol):
    """One camera whose frames lie apart from the rows. It answers as a `Source` does."""

    def locate(self, episode: Episode) -> Location: ...

    def probe(self, episode: Episode) -> FramesInfo: ...

    def frames(self, episode: Episode) -> Iterator[Array]: ...


class Unverifiable(SourceError):
    """An input cannot be judged now, which says nothing against rows already made from it."""


def count_mismatch(frames: int, rows: int) -> SourceError:
    return SourceError(f"it has {frames} frames for {rows} rows")


def read_fps(fps: object) -> float | None:
    if fps is not None and not (type(fps) in (int, float) and 0 < cast(float, fps) < math.inf):
        raise UsageError(f"fps cannot be {fps!r}. Give the frames in a second, such as 30.")
    return None if fps is None else float(cast(float, fps))


def read_task(task: object) -> str | None:
    if not (task is None or isinstance(task, str)):
        raise UsageError(f"task cannot be {task!r}. Give a text, as in 'task=\"{task}\"'.")
    return task


def some_of(episodes: Sequence[Episode]) -> Sequence[Episode]:
    """A few that are not empty, from which to learn what cameras and columns there are."""
    whole = [episode for episode in episodes if episode.length]
    return whole[:: 1 + len(whole) // _MOST_LOOKS]


def is_image(shape: Sequence[int]) -> bool:
    """Depth maps and masks are as bulky as frames, so they are not copied as columns."""
    return sum(side >= 32 for side in shape) >= 2


def changes(texts: Sequence[str]) -> list[tuple[int, str]]:
    """Reduce a text for every frame to the frames at which it changes."""
    return [(at, task) for at, task in enumerate(texts) if at == 0 or task != texts[at - 1]]


@contextmanager
def explain_read_errors(path: Path | None = None) -> Iterator[None]:
    """Decoders and file libraries raise every kind of error on a damaged file."""
    try:
        yield
    except (LatentCacheError, MemoryError):
        raise
    except TooLarge as error:
        whole = f"Cannot read {path}: {error}. If it is not damaged, store it in smaller parts."
        raise SourceError(whole if path else str(error)) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        reason, file = (getattr(error, name, None) for name in ("strerror", "filename"))
        if reason and file:
            cause = f"{str(file).removeprefix('file:')}: {reason}"
        if path is None:
            passing = isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT
            raise (Unverifiable if passing else SourceError)(
                f"it cannot be read ({cause})"
            ) from error
        raise SourceError(
            f"Cannot read {path} ({cause}). If it is damaged or half copied, fetch it again."
        ) from error


@contextmanager
def note_damage(file: Path) -> Iterator[list[str]]:
    """While episodes are listed, a damaged file spoils only its own, and its fault is noted."""
    faults: list[str] = []
    try:
        with explain_read_errors():
            yield faults
    except Unverifiable as error:  # As a bad episode, it would lose rows that are still right.
        raise SourceError(f"In {file}, {error}. Make it readable, or move it away.") from error
    except SourceError as error:
        faults.append(str(error))
