"""An array on disk, read a few rows at a time, and the frames that one may hold."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from latentcache._util import limits
from latentcache._util.hashing import Hasher, digest, raw
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import PIECE_BYTES, FramesInfo, explain_read_errors
from latentcache.sources.io.images import decode_image, is_encoded_image, probe_images

_SCALE_SAMPLES = 4
_OBJECT_BYTES = 1 << 14
"""A guess at the size of a text or an encoded image."""


@dataclass(kw_only=True)
class LazyArray:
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

    @classmethod
    def of(cls, values: Array, file: Path) -> "LazyArray":
        """Of an array that was read whole."""
        return cls(
            rows=len(values),
            shape=values.shape[1:],
            dtype=values.dtype,
            fetch=lambda start, stop: values[start:stop],
            files=lambda start, stop: (file,),
        )

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def pieces(self, start: int, stop: int) -> Iterator[Array]:
        """Read whole chunks, keeping the last so that the next episode finds its start there."""
        few = max(
            1, PIECE_BYTES // max(1, _OBJECT_BYTES if self.dtype == object else self.row_bytes)
        )
        step = self.chunk * max(1, few // self.chunk)
        if step * self.row_bytes > limits.READ_BYTES:
            step = few
        while start < stop:
            first = start - start % step
            if getattr(self._last, "first", None) != first:
                self._last.first = self._last.rows = None
                self._last.rows = self._fetch(first, min(first + step, self.rows))
                self._last.first = first
            end = min(stop, first + step, start + few)
            yield self._last.rows[start - first : end - first].copy()
            start = end

    def read(self, start: int, stop: int) -> Array:
        limits.require_bytes((stop - start) * self.row_bytes, limits.READ_BYTES, "a column")
        pieces = list(self.pieces(start, stop))
        if any(piece.shape[1:] != self.shape for piece in pieces):
            return self._fetch(start, stop)  # The rows that are ragged may be another episode's.
        return np.concatenate(pieces)

    def row(self, row: int) -> Array:
        return self._fetch(row, row + 1)

    def _fetch(self, start: int, stop: int) -> Array:
        limits.require_bytes(self.row_bytes, limits.READ_BYTES, "a row")
        return self.fetch(start, stop)


class RawFrames:
    """An array of images, converted to uint8 `[n, H, W, 3]` as it is read."""

    def __init__(self, array: LazyArray) -> None:
        self.array = array
        self._channels_first = array.shape[-1] != 3
        self._size = array.shape[1:] if self._channels_first else array.shape[:2]

    @staticmethod
    def fits(array: LazyArray) -> bool:
        shape = array.shape
        if len(shape) != 3 or 3 not in (shape[0], shape[2]):
            return False
        sides = shape[:2] if shape[2] == 3 else shape[1:]
        return array.dtype == np.uint8 or (array.dtype.kind in "fiu" and min(sides) >= 8)

    @cached_property
    def reading(self) -> int:
        """White. Floats hold 0..1 or 0..255, which is a trait of the array, not of one frame."""
        array = self.array
        limits.require_frame(*self._size)
        if array.dtype.kind != "f":
            return 255
        rows = np.linspace(0, array.rows - 1, _SCALE_SAMPLES).astype(int).tolist()
        peak = max(np.nan_to_num(array.row(row)).max() for row in rows)
        return 1 if peak < 1.5 else 255

    def probe(self, start: int, stop: int) -> FramesInfo:
        # Compressed chunks straddle episodes, so only the pixels are the episode's own.
        hasher, (height, width) = Hasher(), self._size
        for piece in self.frames(start, stop):
            hasher.update(raw(piece))
        return FramesInfo(digest("pixels", height, width, hasher.hexdigest()), height, width)

    def frames(self, start: int, stop: int) -> Iterator[Array]:
        white = self.reading
        for piece in self.array.pieces(start, stop):
            piece = piece.transpose(0, 2, 3, 1) if self._channels_first else piece
            yield np.ascontiguousarray(
                piece if piece.dtype == np.uint8 else _quantize(piece, white)
            )


class EncodedFrames:
    """An array with a JPEG or PNG in each row, which may be padded with zeros."""

    def __init__(self, array: LazyArray, *, bgr: bool) -> None:
        self.array, self.reading = array, "bgr" if bgr else "rgb"

    @staticmethod
    def fits(array: LazyArray) -> bool:
        is_padded = array.dtype == np.uint8 and len(array.shape) == 1
        if array.rows and (is_padded or (array.dtype.kind in "SO" and not array.shape)):
            for row in sorted({0, array.rows // 2, array.rows - 1}):  # Any one may be damaged.
                with suppress(SourceError), explain_read_errors():
                    if is_encoded_image(_unpad(array.row(row)[0])):
                        return True
        return False

    def probe(self, start: int, stop: int) -> FramesInfo:
        frames_info = probe_images(self._images(start, stop))
        return frames_info._replace(digest=digest(frames_info.digest, self.reading))

    def frames(self, start: int, stop: int) -> Iterator[Array]:
        for frame in map(decode_image, self._images(start, stop)):
            yield frame if self.reading == "rgb" else np.ascontiguousarray(frame[..., ::-1])

    def _images(self, start: int, stop: int) -> Iterator[bytes]:
        return (_unpad(row) for piece in self.array.pieces(start, stop) for row in piece)


def _unpad(row: object) -> bytes:
    """Neither format ends in a zero."""
    content = row.tobytes() if isinstance(row, np.ndarray) else row
    return bytes(content).rstrip(b"\0") if isinstance(content, bytes) else b""


def _quantize(piece: Array, white: int) -> Array:
    low, high, slack = float(piece.min()), float(piece.max()), white / 510
    dim = white == 255 and 0 < high <= 1 and bool((piece % 1).any())
    if dim or not -slack <= low <= high < white + slack:
        raise SourceError(
            f"its pixels span {low:g} to {high:g}, in an array that holds 0 to {white}; "
            "store frames as uint8, or all as floats in 0..1 or in 0..255"
        )
    scaled = piece.astype(np.float32, copy=False) * np.float32(255 / white)
    np.rint(scaled, out=scaled).clip(0, 255, out=scaled)
    return scaled.astype(np.uint8)
