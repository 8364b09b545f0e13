"""The interface that every dataset format implements, and the errors that reading one raises."""

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from errno import EACCES, EAGAIN, EIO, EMFILE, ENFILE, EPERM, ESTALE
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from latentcache._util.limits import TooLarge
from latentcache._util.types import Array
from latentcache.errors import LatentCacheError, SourceError

PIECE_BYTES = 1 << 20
"""About how many bytes of pixels a source yields at a time."""
UPSIDE_DOWN_WARNING = (
    "The frames are stored upside down. --flip vertical makes them upright, and some trainers "
    "take --rotate 180."
)
"""The warning for a source that has `SourceTraits.upside_down` set."""
NO_VIDEO_FILES = "it is declared in meta/info.json, but has no video files"
"""The reason in `Source.left_out` for a LeRobot camera that has no video at all."""

_ACCESS_ERRNOS = (EACCES, EAGAIN, EPERM, EIO, EMFILE, ENFILE, ESTALE)
"""The errors that come from permissions, locks or the system, and not from a file's content."""
_PROGRAMMING_ERRORS = (AssertionError, AttributeError, ImportError, NameError, TypeError)
"""The errors that come from wrong code or mismatched libraries, and not from a file's content."""


@dataclass(frozen=True, slots=True)
class Episode:
    """One entry of `Source.episodes`, which is passed back to the source's methods.

    Example:
        from latentcache.sources import Episode

        episode = Episode(number=7, name="demo_7", length=120, splits=("train",))
    """

    number: int
    """The number by which users select the episode, in the dataset and in its cache. Numbers
    must be unique and not negative, and may have gaps."""
    name: str
    """The dataset's own name for the episode, such as `demo_7`. It helps to recognise the
    episode after the dataset has been edited."""
    length: int
    """The number of frames. An episode of length 0 is reported as a bad episode."""
    splits: tuple[str, ...] = ()
    """The names of the dataset's own subsets that contain the episode, such as `("train",)`."""
    fault: str = ""
    """If even the length could not be read, the reason, such as "its file is truncated". Set
    `length` to 0 with it."""


class Location(NamedTuple):
    """Where one camera's frames or one episode's columns are stored, as `Source.locate` says.

    latentcache remembers what `Source.probe` and `Source.rows` found at a location. It checks
    that input again only if one of the files has been modified, or if the selector has changed.

    Example:
        from pathlib import Path

        from latentcache.sources import Location

        location = Location(files=(Path("demos.h5"),), selector=["demo_7", "top"])
    """

    files: tuple[Path, ...]
    """Every file that the values are read from. If one is missing, the episode is bad."""
    selector: object
    """Everything else that decides which values are read from the files, as a value that
    `json.dumps` accepts: for example the camera, a range of rows, or an option of the format.
    Two cameras or episodes that are stored in the same files must have different selectors."""


class FramesInfo(NamedTuple):
    """The digest and the size of one camera's frames in one episode, as `Source.probe` finds them.

    Example:
        import hashlib

        from latentcache.sources import FramesInfo

        frames = np.zeros((10, 48, 64, 3), np.uint8)
        digest = hashlib.blake2b(frames.tobytes(), digest_size=16).hexdigest()
        info = FramesInfo(digest, height=48, width=64)
    """

    digest: str
    """A hash of the frames. It must be 32 hexadecimal digits, as
    `hashlib.blake2b(data, digest_size=16).hexdigest()` gives.

    Hash everything that decides the pixels, so that changed frames are encoded again. Hash
    nothing else, such as a path or an episode number, so that unchanged frames are not. You may
    hash compressed bytes instead of pixels."""
    height: int
    """The height of a frame, in pixels."""
    width: int
    """The width of a frame, in pixels."""


class EpisodeData(NamedTuple):
    """Everything in an episode except its frames, as `Source.rows` returns it.

    Example:
        from latentcache.sources import EpisodeData

        actions = np.zeros((120, 7), np.float32)
        data = EpisodeData({"action": actions}, tasks=[(0, "pick up the cube")])
    """

    columns: Mapping[str, Array]
    """The numeric arrays, by name, which are copied into the cache. Each has the shape
    `[rows, ...]`, with one row for each frame of the episode, or one row fewer. In a name, write
    `.` in place of `/`."""
    tasks: Sequence[tuple[int, str]] = ()
    """The task texts in order, each as `(frame, text)`. A text holds from its frame until the
    next text starts, so an episode with one task has `[(0, text)]`."""
    segments: Sequence[tuple[int, int, str]] = ()
    """The ranges of frames that have a text of their own, each as `(start, stop, text)`. The
    range excludes `stop`. By default, a video encoder encodes each segment as one clip."""
    labels: Mapping[str, Any] | None = None
    """The labels of a labelled sample, by name, as JSON values. It is `None` for an episode."""
    metadata: Sequence[str] = ()
    """The names of those `labels` that are meant as input for a model."""
    pictures: object = None
    """A JSON value that names a labelled sample's images, as its label file does. It helps to
    recognise the sample after its labels have been edited."""


class Source(Protocol):
    """An open dataset. Implement this interface to add a format.

    Your class may derive from `Source`, but does not have to. Its methods are called from several
    threads at once, and in no fixed order. Each worker process opens the dataset for itself.

    If an episode cannot be read, raise `latentcache.SourceError` from the method that finds out.
    Write the message as a clause, such as "it has 19 frames for 20 rows". The episode is then
    reported as bad, and the other episodes can still be encoded. An exception from a decoder or
    a file library is reported in the same way, so you do not need to catch it. An error of
    programming stops the job instead, even with `skip_bad`: a `TypeError`, `AttributeError`,
    `NameError`, `ImportError` or `AssertionError`.

    Example:
        import hashlib

        from latentcache.sources import Episode, EpisodeData, FramesInfo, Location

        class NpzSource:  # One .npz file for each episode, with the arrays "top" and "action".
            format, unit, fps = "npz", "episode", 30.0
            cameras, left_out, doubts = ("top",), {}, ()

            def __init__(self, path):
                self.path = path
                self.episodes = [
                    Episode(number, file.name, len(np.load(file)["action"]))
                    for number, file in enumerate(sorted(path.glob("*.npz")))
                ]

            def locate(self, episode, camera):
                return Location((self.path / episode.name,), camera)

            def rows(self, episode):
                return EpisodeData({"action": np.load(self.path / episode.name)["action"]})

            def probe(self, episode, camera):
                [frames] = self.frames(episode, camera)
                if len(frames) != episode.length:
                    raise lc.SourceError(f"it has {len(frames)} frames for {episode.length} rows")
                digest = hashlib.blake2b(frames.tobytes(), digest_size=16).hexdigest()
                return FramesInfo(digest, *frames.shape[1:3])

            def frames(self, episode, camera):
                yield np.load(self.path / episode.name)[camera]

            def close(self):
                pass

        def detect(path):
            return NpzSource(path) if any(path.glob("*.npz")) else None
    """

    format: str
    """The name of the format, such as `lerobot`. `inspect` shows it, and the cache records it."""
    path: Path
    """The dataset's folder or file."""
    fps: float | None
    """The frame rate in frames per second, or `None` if it is unknown."""
    unit: str
    """Either `"episode"`, or `"sample"` for a dataset of labelled samples. A labelled sample is
    an `Episode` of length 1, and its camera gives all of its images, however many there are."""
    episodes: Sequence[Episode]
    """All episodes of the dataset, including those that cannot be read."""
    cameras: Sequence[str]
    """The names of the RGB cameras that have data. In a name, write `.` in place of `/`."""
    left_out: Mapping[str, str]
    """The cameras and columns that the dataset has or declares but the source does not offer.
    Each name maps to the reason that users are shown, such as "it is a depth map"."""
    doubts: Sequence[str]
    """Warnings, in whole sentences, about things that are allowed but may not be what the user
    meant. `encode` and `inspect` show them."""

    def locate(self, episode: Episode, camera: str | None) -> Location:
        """Return where an input is stored, without reading it.

        This is called for every episode whenever a cache is checked against its dataset, so it
        should be fast.

        Args:
            episode: One of `episodes`.
            camera: One of `cameras` to locate its frames, or `None` to locate what `rows` reads.

        Returns:
            The files that hold the input, and what selects it within them.

        Raises:
            SourceError: The input cannot be located, which makes the episode bad.
        """

    def rows(self, episode: Episode) -> EpisodeData:
        """Read everything in an episode except its frames.

        Args:
            episode: One of `episodes`.

        Returns:
            The episode's columns, task texts and segments, or a labelled sample's labels.

        Raises:
            SourceError: The data cannot be read, or has the wrong number of rows.
        """

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        """Compute the digest of a camera's frames, and check that their number is right.

        This is called before the encoder is loaded, for every input whose location is new or
        modified. Decode as little as possible.

        Args:
            episode: One of `episodes`.
            camera: One of `cameras`.

        Returns:
            The digest of the frames, and their height and width.

        Raises:
            SourceError: The frames cannot be read, or there are not `episode.length` of them.
        """

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        """Decode all of a camera's frames in an episode, in order, a few at a time.

        Args:
            episode: One of `episodes`.
            camera: One of `cameras`.

        Returns:
            An iterator of uint8 RGB arrays of shape `[n, height, width, 3]`. `n` may differ from
            one array to the next. About a megabyte for each array keeps memory use low.

        Raises:
            SourceError: A frame cannot be decoded. Never skip such a frame, or replace it.
        """

    def close(self) -> None:
        """Release any open files and decoders."""


class SourceTraits(NamedTuple):
    """Optional facts about a dataset, which a source may keep in an attribute named `traits`."""

    version: str = ""
    """The version of the format, such as `v2.1`."""
    upside_down: bool = False
    """Whether the frames are known to be stored upside down."""
    notes: Sequence[str] = ()
    """Remarks that `inspect` shows, and that are not worth a warning."""
    dimensions: Mapping[str, Sequence[str]] = {}
    """For each column whose dimensions have names, those names in order, such as its joints'."""


def traits_of(source: Source) -> SourceTraits:
    """Return a source's `traits`, or the defaults if it has none."""
    return getattr(source, "traits", SourceTraits())


class FrameTimes(NamedTuple):
    """The time of each of a camera's frames, as a source's optional method `times` returns it."""

    values: Array
    """The times of all frames that the camera has, even if that is not the episode's length."""
    second: float | None = None
    """One second in the unit of `values`, or None if the unit has to be guessed."""
    is_video: bool = False
    """Whether the times are a video's, which usually count from its first frame."""


class Camera(Protocol):
    """One camera whose frames are stored apart from the dataset's columns.

    Each method does for this camera what the method of the same name in `Source` does. A camera
    may also have the optional methods `times` and `orientations`, for which see `clocks.py` and
    `orientation.py`.
    """

    def locate(self, episode: Episode) -> Location: ...

    def probe(self, episode: Episode) -> FramesInfo: ...

    def frames(self, episode: Episode) -> Iterator[Array]: ...


class Unverifiable(SourceError):
    """An input cannot be checked at present, for example because its file is missing or locked.

    Unlike other source errors, this does not imply that the latents cached from it are stale.
    """


def count_mismatch(frames: int, rows: int) -> SourceError:
    """Return the error for a camera whose number of frames is not the episode's length."""
    return SourceError(f"it has {frames} frames for {rows} rows")


@contextmanager
def explain_read_errors(path: Path | None = None) -> Iterator[None]:
    """Turn whatever a decoder or a file library raises for a damaged file into a `SourceError`.

    With `path`, the message is made of whole sentences that name the path and a remedy. Without
    it, the message is a clause about one episode, for the list of bad episodes. An error of
    programming makes no episode bad, so it then becomes a plain `LatentCacheError`.
    """
    try:
        yield
    except (LatentCacheError, MemoryError):
        raise
    except TooLarge as error:
        message = f"Cannot read {path}: {error}. If it is not damaged, store it in smaller parts."
        raise SourceError(message if path else str(error)) from error
    except _PROGRAMMING_ERRORS as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise (SourceError if path else LatentCacheError)(
            f"Reading {path or 'an episode'} failed at {where.filename}:{where.lineno} with "
            f"{type(error).__name__}: {error}\nThat points to a fault in the reader or in a "
            "library that it uses, and not in the data. Check their versions, or report it."
        ) from error
    except Exception as error:
        reason, file = getattr(error, "strerror", None), getattr(error, "filename", None)
        cause = f"{type(error).__name__}: {error}"
        if reason and file:
            cause = f"{str(file).removeprefix('file:')}: {reason}"
        if path is None:
            is_inaccessible = isinstance(error, OSError) and error.errno in _ACCESS_ERRNOS
            error_type = Unverifiable if is_inaccessible else SourceError
            raise error_type(f"it cannot be read ({cause})") from error
        raise SourceError(
            f"Cannot read {path} ({cause}). If it is damaged or half copied, fetch it again."
        ) from error
