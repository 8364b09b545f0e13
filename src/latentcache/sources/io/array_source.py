"""Sources whose episodes lie back to back in big arrays: HDF5, zarr, Lance and `.npy` files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from latentcache._util import limits
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.base import (
    Camera,
    Episode,
    EpisodeData,
    FramesInfo,
    Location,
    Unverifiable,
    changes,
    count_mismatch,
    is_image,
)
from latentcache.sources.io.arrays import EncodedFrames, LazyArray, RawFrames

TASK_NAMES = ("task", "language_instruction", "instruction")


class ArraySource:
    """Sorts named arrays into cameras, columns and task text.

    Without `images`, every numeric array is a column, whatever its shape. `reels` are cameras that
    lie elsewhere. A source that keeps a file open gives its stamp from before it was `opened`, as
    the path may since lead elsewhere.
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
        images: bool = True,
        bgr: bool = False,
        reels: Mapping[str, Camera] | None = None,
        tasks: Mapping[int, str] | None = None,
        unit: str = "episode",
        opened: str = "",
        left_out: Mapping[str, str] | None = None,
        doubts: Sequence[str] = (),
        close: Callable[[], None] = lambda: None,
    ) -> None:
        self.format, self.path, self.doubts, self._close = format, path, doubts, close
        self.fps: float | None = None
        self.unit = unit
        numbers = range(len(lengths)) if numbers is None else numbers
        limits.require_count(max(lengths, default=0), limits.FRAMES, "frames in an episode")
        self.episodes: Sequence[Episode] = [
            Episode(number, f"episode_{number:06d}", length)
            for number, length in zip(numbers, lengths, strict=True)
        ]
        self._starts, self._opened = dict(zip(numbers, starts, strict=True)), opened
        self._reels, self._tasks = reels or {}, tasks or {}
        self._cameras: dict[str, RawFrames | EncodedFrames] = {}
        self._columns: dict[str, LazyArray] = {}
        self._task: LazyArray | None = None
        reasons = dict(left_out or {})
        ends = [start + length for start, length in zip(starts, lengths, strict=True)]
        _require_disjoint(path, starts, ends)
        self._total = max(ends, default=0)
        for name, array in sorted(arrays.items()):
            name = name.replace("/", ".")
            is_raw = images and RawFrames.fits(array)
            if is_raw or (images and name not in TASK_NAMES and EncodedFrames.fits(array)):
                if names.is_depth(name):
                    reasons[name] = names.NAMED_AS_DEPTH
                else:
                    self._cameras[name] = (
                        RawFrames(array) if is_raw else EncodedFrames(array, bgr=bgr)
                    )
            elif images and is_image(array.shape):
                reasons[name] = f"its rows, of shape {list(array.shape)}, are images but not RGB"
            elif reason := self._add_column(name, array):
                reasons[name] = reason
        self.cameras: Sequence[str] = sorted([*self._cameras, *self._reels])
        self.left_out: Mapping[str, str] = reasons

    def _add_column(self, name: str, array: LazyArray) -> str | None:
        """Take an array as a column or as the task text, or say why not."""
        if array.period is None and array.rows != self._total:
            return f"it has {array.rows:,} rows, and the episodes have {self._total:,}"
        if array.dtype.kind in "SUOT":
            if self._task is None and name in TASK_NAMES:
                self._task = array
            return None
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            return f"its type, {array.dtype}, is not a plain number"
        if 0 in array.shape:
            return "its rows are empty"
        self._columns[name] = array
        return None

    def _span(self, episode: Episode, array: LazyArray) -> tuple[int, int]:
        if array.period is not None:
            return episode.number * array.period, (episode.number + 1) * array.period
        start = self._starts[episode.number]
        return start, start + episode.length

    def locate(self, episode: Episode, camera: str | None) -> Location:
        if camera is None:
            arrays = [*self._columns.values(), *filter(None, [self._task])]
            what: object = [*self._columns, *filter(None, [self._tasks.get(episode.number)])]
        elif camera in self._reels:
            return self._reels[camera].locate(episode)
        else:
            arrays, what = [self._cameras[camera].array], (camera, self._cameras[camera].reading)
        files = (file for array in arrays for file in array.files(*self._span(episode, array)))
        layout = [(array.rows, array.shape, str(array.dtype)) for array in arrays]
        span = self._starts[episode.number], episode.length, self._total
        selector = (what, layout, span, self._opened)
        return Location(tuple(dict.fromkeys(files)), selector)

    def rows(self, episode: Episode) -> EpisodeData:
        columns = {
            name: array.read(*self._span(episode, array)) for name, array in self._columns.items()
        }
        if self._task is None:
            task = self._tasks.get(episode.number)
            return EpisodeData(columns, [(0, task)] if task else ())
        texts = self._task.read(*self._span(episode, self._task))
        first = texts.reshape(len(texts), -1)[:, 0]
        return EpisodeData(columns, changes(list(map(as_text, first))))

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        if camera in self._reels:
            return self._reels[camera].probe(episode)
        return self._cameras[camera].probe(*self._frame_span(episode, camera))

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        if camera in self._reels:
            return self._reels[camera].frames(episode)
        return self._cameras[camera].frames(*self._frame_span(episode, camera))

    def close(self) -> None:
        self._close()

    def _frame_span(self, episode: Episode, camera: str) -> tuple[int, int]:
        array = self._cameras[camera].array
        if array.rows != self._total:
            if len(self.episodes) == 1:
                raise count_mismatch(array.rows, self._total)
            # No one can tell where a frame was lost or added, so every episode may be shifted.
            raise Unverifiable(f"the whole dataset has {array.rows} frames for {self._total} rows")
        return self._span(episode, array)


def one_episode(
    path: Path, arrays: Mapping[str, LazyArray], length: int, *, bgr: bool
) -> ArraySource:
    """Sort one episode's own arrays. A column may be a row short."""
    for array in arrays.values():
        if array.rows == length - 1 > 0:
            array.period = array.rows
    return ArraySource(format="", path=path, arrays=arrays, starts=[0], lengths=[length], bgr=bgr)


def as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def _require_disjoint(path: Path, starts: Sequence[int], ends: Sequence[int]) -> None:
    reached = 0
    for start, end, number in sorted(zip(starts, ends, range(len(starts)), strict=True)):
        if start < reached or end < start:
            raise SourceError(
                f"In {path}, episode {number} spans rows {start} to {end}, which is backwards or "
                "overlaps another episode. Correct the episode boundaries."
            )
        reached = end
