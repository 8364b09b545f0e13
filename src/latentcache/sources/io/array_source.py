"""A source whose episodes follow one another in large arrays, as in HDF5, zarr, Lance and NumPy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from latentcache._util import limits, text
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources import Episode, EpisodeData, FramesInfo, Location, names
from latentcache.sources.base import Camera, FrameTimes, Unverifiable, count_mismatch
from latentcache.sources.common import is_image, task_changes
from latentcache.sources.io.arrays import EncodedFrames, LazyArray, LazyArrays, RawFrames
from latentcache.sources.orientation import Orientation

TASK_NAMES = ("task", "language_instruction", "instruction")
"""The names by which a column of text is recognised as the task text."""
EPISODE_TASK_NAMES = (*TASK_NAMES, "language_raw", "language", "prompt")
"""The names by which a single text of an episode is recognised as its task text."""
Swapped = tuple[Literal["encoded", "raw"], ...]
"""The kinds of frames in which red and blue are swapped: JPEGs and PNGs, or arrays of pixels."""
OTHER_TEXT = "it holds text or objects, and only numbers and the task text are copied"
"""The reason in `Source.left_out` for a column of text that is not the task text."""


class ArraySource:
    """A source made of named arrays, which it sorts into cameras, columns and the task text.

    Args:
        format: The name of the format.
        path: The dataset's folder or file.
        arrays: The arrays by name, each with the rows of all episodes.
        starts: The first row of each episode.
        lengths: The number of frames in each episode.
        numbers: The number of each episode. By default, they count from 0.
        fps: The frame rate, if it is known.
        images: Whether to look for cameras among the arrays. If it is false, every numeric array
            is a column, whatever its shape.
        bgr: The kinds of frames in which red and blue are swapped.
        other_cameras: The cameras that are not stored in `arrays`, by name.
        tasks: The task text of each episode by its number, for use if no array has the texts.
        unit: Either "episode" or "sample", as in `Source`.
        opened: The `stat_signature` of any files that are kept open or in memory, taken before
            they were opened. It identifies what is being read even if they are replaced later.
        left_out: What the caller has already left out, each with the reason.
        doubts: Warnings about the dataset, as in `Source`.
        close: The function that releases the caller's open files.
    """

    def __init__(
        self,
        *,
        format: str,
        path: Path,
        arrays: Mapping[str, LazyArray],
        starts: Sequence[int],
        lengths: Sequence[int],
        numbers: Sequence[int] | None = None,
        fps: float | None = None,
        images: bool = True,
        bgr: Swapped = (),
        other_cameras: Mapping[str, Camera] | None = None,
        tasks: Mapping[int, str] | None = None,
        unit: str = "episode",
        opened: str = "",
        left_out: Mapping[str, str] | None = None,
        doubts: Sequence[str] = (),
        close: Callable[[], None] = lambda: None,
    ) -> None:
        self.format, self.path, self.fps, self.unit, self.doubts = format, path, fps, unit, doubts
        self._signature, self.close = opened, close
        self._other_cameras, self._tasks = other_cameras or {}, tasks or {}
        numbers = range(len(lengths)) if numbers is None else numbers
        limits.require_count(max(lengths, default=0), limits.FRAMES, "frames in an episode")
        self.episodes: Sequence[Episode] = [
            Episode(number, f"episode_{number:06d}", length)
            for number, length in zip(numbers, lengths, strict=True)
        ]
        self._starts = dict(zip(numbers, starts, strict=True))
        ends = [start + length for start, length in zip(starts, lengths, strict=True)]
        _require_disjoint(path, starts, ends)
        self._total_rows = max(ends, default=0)
        self._cameras: dict[str, RawFrames | EncodedFrames] = {}
        self._columns: dict[str, LazyArray] = {}
        self._task_array: LazyArray | None = None
        reasons = dict(left_out or {})
        for name, array in sorted(arrays.items()):
            name = name.replace("/", ".")
            frames = _as_frames(name, array, bgr=bgr) if images else None
            if array.fault:
                reasons[name] = array.fault
            elif frames and names.is_depth(name):
                reasons[name] = names.NAMED_AS_DEPTH
            elif frames:
                self._cameras[name] = frames
            elif images and is_image(array.shape):
                reasons[name] = f"its rows, of shape {list(array.shape)}, are images but not RGB"
            elif reason := self._add_column(name, array):
                reasons[name] = reason
        self.cameras: Sequence[str] = sorted([*self._cameras, *self._other_cameras])
        self.encoded_cameras = [n for n, f in self._cameras.items() if isinstance(f, EncodedFrames)]
        self.left_out: Mapping[str, str] = reasons

    def locate(self, episode: Episode, camera: str | None) -> Location:
        if camera is None:
            arrays = [*self._columns.values(), *filter(None, [self._task_array])]
            content: object = [*self._columns, *filter(None, [self._tasks.get(episode.number)])]
        elif camera in self._other_cameras:
            return self._other_cameras[camera].locate(episode)
        else:
            arrays = [self._cameras[camera].array]
            content = (camera, self._cameras[camera].pixel_format)
        files = (file for array in arrays for file in array.files(*self._range(episode, array)))
        shapes = [(array.rows, array.shape, str(array.dtype)) for array in arrays]
        position = (self._starts[episode.number], episode.length, self._total_rows)
        return Location(tuple(dict.fromkeys(files)), (content, shapes, position, self._signature))

    def rows(self, episode: Episode) -> EpisodeData:
        columns = {name: a.read(*self._range(episode, a)) for name, a in self._columns.items()}
        if self._task_array is None:
            task = self._tasks.get(episode.number)
            return EpisodeData(columns, [(0, task)] if task else ())
        texts = self._task_array.read(*self._range(episode, self._task_array))
        first_of_each_row = texts.reshape(len(texts), -1)[:, 0]
        return EpisodeData(columns, task_changes(list(map(as_text, first_of_each_row))))

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        if camera in self._other_cameras:
            return self._other_cameras[camera].probe(episode)
        return self._cameras[camera].probe(*self._frame_range(episode, camera))

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        if camera in self._other_cameras:
            return self._other_cameras[camera].frames(episode)
        return self._cameras[camera].frames(*self._frame_range(episode, camera))

    def times(self, episode: Episode, camera: str) -> FrameTimes | None:
        method = getattr(self._other_cameras.get(camera), "times", None)
        return method(episode) if method else None

    def orientations(self, episode: Episode, camera: str) -> Sequence[Orientation]:
        if isinstance(frames := self._cameras.get(camera), EncodedFrames):
            # One recorder wrote all of an episode's images, so the first stands for the rest.
            return [frames.orientation(self._frame_range(episode, camera)[0])]
        method = getattr(self._other_cameras.get(camera), "orientations", None)
        return method(episode) if method else ()

    def _add_column(self, name: str, array: LazyArray) -> str | None:
        """Use an array as a column or as the task text, or return the reason to leave it out."""
        if array.episode_rows is None and array.rows != self._total_rows:
            return f"it has {array.rows:,} rows, and the episodes have {self._total_rows:,}"
        if array.dtype.kind in "SUOT":  # These are bytes, strings and Python objects.
            if self._task_array or name not in TASK_NAMES:
                return OTHER_TEXT
            self._task_array = array
            return None
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            return f"its type, {array.dtype}, is not a plain number"
        if 0 in array.shape:
            return "its rows are empty"
        self._columns[name] = array
        return None

    def _range(self, episode: Episode, array: LazyArray) -> tuple[int, int]:
        """Return the `start` and `stop` of an episode's rows in an array."""
        if array.episode_rows is not None:
            return episode.number * array.episode_rows, (episode.number + 1) * array.episode_rows
        start = self._starts[episode.number]
        return start, start + episode.length

    def _frame_range(self, episode: Episode, camera: str) -> tuple[int, int]:
        """Return the `start` and `stop` of an episode's frames, if the camera has all frames."""
        array, total = self._cameras[camera].array, self._total_rows
        if array.rows != total:
            if len(self.episodes) == 1:
                raise count_mismatch(array.rows, total)
            # Nothing shows where a frame was lost or added, so any episode may be shifted.
            raise Unverifiable(f"the whole dataset has {array.rows} frames for {total} rows")
        return self._range(episode, array)


def episode_source(path: Path, arrays: LazyArrays, length: int, bgr: Swapped = ()) -> ArraySource:
    """Return a source for the arrays of one episode. A column may have `length - 1` rows."""
    for array in arrays.values():
        if array.rows == length - 1 > 0:
            array.episode_rows = array.rows
    return ArraySource(format="", path=path, arrays=arrays, starts=[0], lengths=[length], bgr=bgr)


def camera_arrays(arrays: LazyArrays) -> LazyArrays:
    """Return those of the arrays that a source would offer as cameras."""
    return {n: a for n, a in arrays.items() if not names.is_depth(n) and _as_frames(n, a, bgr=())}


class NotUtf8(SourceError, ValueError):
    """A stored text is not UTF-8. Replacing its bytes could make two tasks the same."""


def as_text(value: object) -> str:
    """Convert a stored text, which may be bytes or None, to a string."""
    if not isinstance(value, bytes):
        # h5py gives an attribute's invalid bytes as surrogates, which this turns back into bytes.
        value = ("" if value is None else str(value)).encode(errors="surrogateescape")
    try:
        return value.decode()
    except UnicodeDecodeError:
        shown = text.shorten(repr(bytes(value))[1:])
        raise NotUtf8(f"its text {shown} is not UTF-8, and must be saved as that") from None


def _as_frames(name: str, array: LazyArray, *, bgr: Swapped) -> RawFrames | EncodedFrames | None:
    """Return the reader for an array's frames, or None if the array does not hold frames."""
    if RawFrames.fits(array) or RawFrames.fits_rgba_or_grey(name, array):
        return RawFrames(array, bgr="raw" in bgr)
    is_encoded = name not in TASK_NAMES and EncodedFrames.fits(array)
    return EncodedFrames(array, bgr="encoded" in bgr) if is_encoded else None


def _require_disjoint(path: Path, starts: Sequence[int], ends: Sequence[int]) -> None:
    previous_end = 0
    for start, end, number in sorted(zip(starts, ends, range(len(starts)), strict=True)):
        if start < previous_end or end < start:
            raise SourceError(
                f"In {path}, episode {number} spans rows {start} to {end}, which is backwards or "
                "overlaps another episode. Correct the episode boundaries."
            )
        previous_end = end
