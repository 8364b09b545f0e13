"""Sources whose episodes lie back to back in big arrays: HDF5, zarr and `.npy` files."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from latentcache.errors import SourceError
from latentcache.hashing import Hasher, digest, raw
from latentcache.sources.base import (
    PIECE_BYTES,
    Array,
    Episode,
    Footage,
    Location,
    Rows,
    Unverifiable,
    changes,
    is_image,
)

_TASK_NAMES = ("task", "language_instruction", "instruction")
_SCALE_SAMPLES = 4


@dataclass(kw_only=True)
class Flat:
    """An array with the rows of all episodes."""

    rows: int
    shape: tuple[int, ...]
    """Of one row."""
    dtype: np.dtype[np.generic]
    fetch: Callable[[int, int], Array]
    """Read rows `start` to `stop`."""
    files: Callable[[int, int], tuple[Path, ...]]
    """The files that hold rows `start` to `stop`."""
    chunk: int = 1
    """How many rows are compressed together."""
    period: int | None = None
    """Rows per episode, where all have as many and the array has its own count."""
    _last: threading.local = field(default_factory=threading.local, repr=False)

    def pieces(self, start: int, stop: int) -> Iterator[Array]:
        """Read whole chunks, keeping the last so that the next episode finds its start there."""
        few = max(1, PIECE_BYTES // max(1, self.dtype.itemsize * math.prod(self.shape)))
        step = self.chunk * max(1, few // self.chunk)
        while start < stop:
            first = start - start % step
            if getattr(self._last, "first", None) != first:
                self._last.first = self._last.rows = None
                self._last.rows = self.fetch(first, min(first + step, self.rows))
                self._last.first = first
            end = min(stop, first + step, start + few)
            yield self._last.rows[start - first : end - first].copy()
            start = end

    def read(self, start: int, stop: int) -> Array:
        return np.concatenate(list(self.pieces(start, stop)))


class Camera:
    """An array of images, converted to uint8 `[n, H, W, 3]` as it is read."""

    def __init__(self, array: Flat) -> None:
        self.array = array
        self._channels_first = array.shape[-1] != 3
        self.size = array.shape[1:] if self._channels_first else array.shape[:2]

    @staticmethod
    def fits(array: Flat) -> bool:
        shape = array.shape
        if len(shape) != 3 or 3 not in (shape[0], shape[2]):
            return False
        sides = shape[:2] if shape[2] == 3 else shape[1:]
        return array.dtype == np.uint8 or (array.dtype.kind in "fiu" and min(sides) >= 8)

    @cached_property
    def white(self) -> int:
        """Floats hold 0..1 or 0..255. That is a trait of the array, not of one dark frame."""
        array = self.array
        if array.dtype.kind != "f":
            return 255
        rows = np.linspace(0, array.rows - 1, _SCALE_SAMPLES).astype(int).tolist()
        peak = max(np.nan_to_num(array.fetch(row, row + 1)).max() for row in rows)
        return 1 if peak < 1.5 else 255

    def frames(self, start: int, stop: int) -> Iterator[Array]:
        for piece in self.array.pieces(start, stop):
            piece = piece.transpose(0, 2, 3, 1) if self._channels_first else piece
            yield np.ascontiguousarray(piece if piece.dtype == np.uint8 else self._quantize(piece))

    def _quantize(self, piece: Array) -> Array:
        low, high, slack = float(piece.min()), float(piece.max()), self.white / 510
        dim = self.white == 255 and 0 < high <= 1 and bool((piece % 1).any())
        if dim or not -slack <= low <= high < self.white + slack:
            raise SourceError(
                f"its pixels span {low:g} to {high:g}, in an array that holds 0 to {self.white}; "
                "store frames as uint8, or all as floats in 0..1 or in 0..255"
            )
        scaled = piece.astype(np.float32, copy=False) * np.float32(255 / self.white)
        np.rint(scaled, out=scaled).clip(0, 255, out=scaled)
        return scaled.astype(np.uint8)


class ArraySource:
    """Sorts named arrays into cameras, columns and task text.

    Without `images`, every numeric array is a column, whatever its shape. A source that keeps a
    file open gives its stamp from before it was `opened`, as the path may since lead elsewhere.
    """

    def __init__(
        self,
        *,
        format: str,
        path: Path,
        arrays: Mapping[str, Flat],
        starts: Sequence[int],
        lengths: Sequence[int],
        images: bool = True,
        unit: str = "episode",
        opened: str = "",
        left_out: Mapping[str, str] | None = None,
        doubts: Sequence[str] = (),
        close: Callable[[], None] = lambda: None,
    ) -> None:
        self.format, self.path, self.doubts, self._close = format, path, doubts, close
        self.fps: float | None = None
        self.unit = unit
        self.episodes: Sequence[Episode] = [
            Episode(number, f"episode_{number:06d}", length)
            for number, length in enumerate(lengths)
        ]
        self._starts, self._opened = starts, opened
        self._cameras: dict[str, Camera] = {}
        self._columns: dict[str, Flat] = {}
        self._task: Flat | None = None
        reasons = dict(left_out or {})
        ends = [start + length for start, length in zip(starts, lengths, strict=True)]
        _require_disjoint(path, starts, ends)
        self._total = max(ends, default=0)
        for name, array in sorted(arrays.items()):
            name = name.replace("/", ".")
            if images and Camera.fits(array):
                self._cameras[name] = Camera(array)
            elif images and is_image(array.shape):
                reasons[name] = f"its rows, of shape {list(array.shape)}, are images but not RGB"
            elif reason := self._add_column(name, array):
                reasons[name] = reason
        self.cameras: Sequence[str] = list(self._cameras)
        self.left_out: Mapping[str, str] = reasons

    def _add_column(self, name: str, array: Flat) -> str | None:
        """Take an array as a column or as the task text, or say why not."""
        if array.period is None and array.rows != self._total:
            return f"it has {array.rows:,} rows, and the episodes have {self._total:,}"
        if array.dtype.kind in "SUOT":
            if self._task is None and name in _TASK_NAMES:
                self._task = array
            return None
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            return f"its type, {array.dtype}, is not a plain number"
        if 0 in array.shape:
            return "its rows are empty"
        self._columns[name] = array
        return None

    def _span(self, episode: Episode, array: Flat) -> tuple[int, int]:
        if array.period is not None:
            return episode.number * array.period, (episode.number + 1) * array.period
        start = self._starts[episode.number]
        return start, start + episode.length

    def locate(self, episode: Episode, camera: str | None) -> Location:
        if camera is None:
            arrays = [*self._columns.values(), *filter(None, [self._task])]
            what: object = list(self._columns)
        else:
            arrays, what = [self._cameras[camera].array], (camera, self._cameras[camera].white)
        files = (file for array in arrays for file in array.files(*self._span(episode, array)))
        layout = [(array.rows, array.shape, str(array.dtype)) for array in arrays]
        span = self._starts[episode.number], episode.length, self._total
        selector = (what, layout, span, self._opened)
        return Location(tuple(dict.fromkeys(files)), selector)

    def rows(self, episode: Episode) -> Rows:
        columns = {
            name: array.read(*self._span(episode, array)) for name, array in self._columns.items()
        }
        if self._task is None:
            return Rows(columns)
        texts = self._task.read(*self._span(episode, self._task)).reshape(episode.length, -1)[:, 0]
        decoded = [t.decode(errors="replace") if isinstance(t, bytes) else str(t) for t in texts]
        return Rows(columns, changes(decoded))

    def probe(self, episode: Episode, camera: str) -> Footage:
        # Compressed chunks straddle episodes, so only the pixels are the episode's own.
        hasher = Hasher()
        for piece in self.frames(episode, camera):
            hasher.update(raw(piece))
        height, width = self._cameras[camera].size
        return Footage(digest("pixels", height, width, hasher.hexdigest()), height, width)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        array = self._cameras[camera].array
        # No one can tell where a frame was lost or added, so every episode may be shifted.
        if array.rows != self._total:
            raise Unverifiable(f"the whole dataset has {array.rows} frames for {self._total} rows")
        return self._cameras[camera].frames(*self._span(episode, array))

    def close(self) -> None:
        self._close()


def _require_disjoint(path: Path, starts: Sequence[int], ends: Sequence[int]) -> None:
    reached = 0
    for start, end, number in sorted(zip(starts, ends, range(len(starts)), strict=True)):
        if start < reached or end < start:
            raise SourceError(
                f"In {path}, episode {number} spans rows {start} to {end}, which is backwards or "
                "overlaps another episode. Correct the episode boundaries."
            )
        reached = end
