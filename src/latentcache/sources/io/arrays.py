"""Read an array from disk a few rows at a time, and read frames out of such an array."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from latentcache._util import limits
from latentcache._util.hashing import Hasher, array_bytes, digest
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.base import PIECE_BYTES, FramesInfo, explain_read_errors
from latentcache.sources.common import is_image
from latentcache.sources.io.images import (
    decode_image,
    image_orientation,
    is_encoded_image,
    probe_images,
)
from latentcache.sources.orientation import Orientation

_SCALE_SAMPLES = 4
"""How many frames are read to decide whether floating-point pixels span 0..1 or 0..255."""
_PIXEL_WORDS = {"rgb", "rgba", "color", "colour", "gray", "grey", "grayscale", "greyscale", "mono"}
_OBJECT_BYTES = 1 << 14
"""The assumed size of a row that is a Python object, such as a text or an encoded image."""


@dataclass(kw_only=True)
class LazyArray:
    """An array that is read on demand. It may have the rows of many episodes, one after another.

    Each format supplies `fetch` and `files`. Everything else reads through the methods, which
    enforce the size limits.
    """

    rows: int
    """The number of rows."""
    shape: tuple[int, ...]
    """The shape of one row."""
    dtype: np.dtype[np.generic]
    fetch: Callable[[int, int], Array]
    """`fetch(start, stop)` reads the rows from `start` up to `stop`."""
    files: Callable[[int, int], tuple[Path, ...]]
    """`files(start, stop)` returns the files that hold those rows."""
    chunk_rows: int = 1
    """How many rows are compressed together."""
    episode_rows: int | None = None
    """The number of rows in every episode, if the array fixes that itself. It may be one fewer
    than the frames. If it is None, the source's episode boundaries apply."""
    fault: str = ""
    """If the array cannot be read at all, the reason."""
    _last: threading.local = field(default_factory=threading.local, repr=False)
    """The `rows` that each thread fetched last, and the index of the `first` of them."""

    @classmethod
    def in_memory(cls, values: Array, file: Path) -> "LazyArray":
        """Wrap `values`, which have already been read from `file`."""
        return cls(
            rows=len(values),
            shape=values.shape[1:],
            dtype=values.dtype,
            fetch=lambda start, stop: values[start:stop],
            files=lambda start, stop: (file,),
        )

    @classmethod
    def unreadable(cls, fault: str) -> "LazyArray":
        """Return an array without rows, which stands for one that is left out for this reason."""
        return replace(cls.in_memory(np.empty(0), Path()), fault=fault)

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def pieces(self, start: int, stop: int) -> Iterator[Array]:
        """Yield the rows from `start` up to `stop`, in pieces of about `PIECE_BYTES`.

        Whole chunks are fetched. The last fetch is kept, because the next episode usually starts
        in the same chunk, which would otherwise be decompressed twice.
        """
        row_bytes = _OBJECT_BYTES if self.dtype == object else self.row_bytes
        piece_rows = max(1, PIECE_BYTES // max(1, row_bytes))
        fetch_rows = self.chunk_rows * max(1, piece_rows // self.chunk_rows)
        if fetch_rows * self.row_bytes > limits.READ_BYTES:
            fetch_rows = piece_rows
        while start < stop:
            first = start - start % fetch_rows
            if getattr(self._last, "first", None) != first:
                self._last.first = self._last.rows = None  # Free them before fetching more.
                self._last.rows = self._fetch(first, min(first + fetch_rows, self.rows))
                self._last.first = first
            end = min(stop, first + fetch_rows, start + piece_rows)
            yield self._last.rows[start - first : end - first].copy()
            start = end

    def read(self, start: int, stop: int) -> Array:
        """Return the rows from `start` up to `stop` as one array."""
        limits.require_bytes((stop - start) * self.row_bytes, limits.READ_BYTES, "a column")
        pieces = list(self.pieces(start, stop))
        if any(piece.shape[1:] != self.shape for piece in pieces):
            # A chunk has rows of unequal length, but those may belong to another episode.
            return self._fetch(start, stop)
        return np.concatenate(pieces)

    def row(self, index: int) -> Array:
        """Return one row, as an array of shape `[1, ...]`."""
        return self._fetch(index, index + 1)

    def _fetch(self, start: int, stop: int) -> Array:
        limits.require_bytes(self.row_bytes, limits.READ_BYTES, "a row")
        return self.fetch(start, stop)


LazyArrays = dict[str, LazyArray]
"""Arrays by name."""


class RawFrames:
    """The frames in an array of pixels, which are read as uint8 `[n, height, width, 3]`.

    As with image files, an alpha channel is dropped, and a grey one is repeated. `bgr` says
    whether red and blue are swapped.
    """

    def __init__(self, array: LazyArray, *, bgr: bool = False) -> None:
        self.array, self._bgr = array, bgr
        shape = array.shape if len(array.shape) == 3 else (*array.shape, 1)
        channels = (3,) if self.fits(array) else (1, 4)
        self._channels_first = shape[2] not in channels
        self._size = shape[1:] if self._channels_first else shape[:2]

    @staticmethod
    def fits(array: LazyArray) -> bool:
        """Return whether each row is an RGB image, with its channels first or last."""
        shape = array.shape
        if len(shape) != 3 or 3 not in (shape[0], shape[2]):
            return False
        sides = shape[:2] if shape[2] == 3 else shape[1:]
        return array.dtype == np.uint8 or (array.dtype.kind in "fiu" and min(sides) >= 8)

    @staticmethod
    def fits_rgba_or_grey(name: str, array: LazyArray) -> bool:
        """Return whether each row is an RGBA or a grey image.

        Masks, depth maps, point clouds and latents have the same shapes, so the name must not be
        a mask's, and any type but uint8 needs a name that says what the pixels are.
        """
        shape = array.shape
        has_channels = len(shape) == 2 or (len(shape) == 3 and bool({1, 4} & {shape[0], shape[2]}))
        is_named = array.dtype.kind == "f" and bool(names.words(name) & _PIXEL_WORDS)
        is_pixels = (array.dtype == np.uint8 or is_named) and not names.is_mask(name)
        return has_channels and is_image(shape) and is_pixels

    @cached_property
    def pixel_format(self) -> int:
        """The value that stands for full intensity: 1 or 255.

        For floats, it is decided once for the whole array, because one dark frame could be either.
        """
        array = self.array
        limits.require_frame(*self._size)
        if array.dtype.kind != "f":
            return 255
        rows = np.linspace(0, array.rows - 1, _SCALE_SAMPLES).astype(int).tolist()
        peak = max(np.nan_to_num(array.row(row)).max() for row in rows)
        return 1 if peak < 1.5 else 255

    def probe(self, start: int, stop: int) -> FramesInfo:
        # A compressed chunk may span several episodes, so hash the pixels and not the chunks.
        hasher = Hasher()
        for piece in self.frames(start, stop):
            hasher.update(array_bytes(piece))
        return FramesInfo(digest("pixels", *self._size, hasher.hexdigest()), *self._size)

    def frames(self, start: int, stop: int) -> Iterator[Array]:
        full_scale = self.pixel_format
        for piece in self.array.pieces(start, stop):
            piece = piece[..., None] if piece.ndim == 3 else piece
            piece = piece.transpose(0, 2, 3, 1) if self._channels_first else piece
            piece = piece.repeat(3, -1) if piece.shape[-1] == 1 else piece[..., :3]
            piece = piece[..., ::-1] if self._bgr else piece
            yield np.ascontiguousarray(_to_uint8(piece, full_scale))


class EncodedFrames:
    """The frames in an array that has a JPEG or a PNG in each row, possibly padded with zeros."""

    def __init__(self, array: LazyArray, *, bgr: bool) -> None:
        self.array = array
        self.pixel_format = "bgr" if bgr else "rgb"
        """The order of the channels in the stored images."""

    @staticmethod
    def fits(array: LazyArray) -> bool:
        """Return whether the rows are images. Three are tried, because any one may be damaged."""
        is_padded = array.dtype == np.uint8 and len(array.shape) == 1
        if array.rows and (is_padded or (array.dtype.kind in "SO" and not array.shape)):
            for row in sorted({0, array.rows // 2, array.rows - 1}):
                with suppress(SourceError), explain_read_errors():
                    if is_encoded_image(_unpad(array.row(row)[0])):
                        return True
        return False

    def probe(self, start: int, stop: int) -> FramesInfo:
        info = probe_images(self._images(start, stop))
        return info._replace(digest=digest(info.digest, self.pixel_format))

    def frames(self, start: int, stop: int) -> Iterator[Array]:
        for frame in map(decode_image, self._images(start, stop)):
            yield frame if self.pixel_format == "rgb" else np.ascontiguousarray(frame[..., ::-1])

    def orientation(self, row: int) -> Orientation:
        return image_orientation(_unpad(self.array.row(row)[0]))

    def _images(self, start: int, stop: int) -> Iterator[bytes]:
        return (_unpad(row) for piece in self.array.pieces(start, stop) for row in piece)


def _unpad(row: object) -> bytes:
    """Return a row's bytes without trailing zeros. Neither a JPEG nor a PNG ends in a zero."""
    content = row.tobytes() if isinstance(row, np.ndarray) else row
    return bytes(content).rstrip(b"\0") if isinstance(content, bytes) else b""


def _to_uint8(piece: Array, full_scale: int) -> Array:
    """Round pixels that range from 0 to `full_scale` to uint8. Any other range is an error."""
    if piece.dtype == np.uint8:
        return piece
    low, high = float(piece.min()), float(piece.max())
    slack = full_scale / 510  # This is half of one uint8 step.
    # Fractions that never exceed 1, in an array of 0..255, are frames that were stored as 0..1.
    is_other_scale = full_scale == 255 and 0 < high <= 1 and bool((piece % 1).any())
    if is_other_scale or not -slack <= low <= high < full_scale + slack:
        raise SourceError(
            f"its pixels span {low:g} to {high:g}, in an array that holds 0 to {full_scale}; "
            "store frames as uint8, or all as floats in 0..1 or in 0..255"
        )
    scaled = piece.astype(np.float32, copy=False) * np.float32(255 / full_scale)
    np.rint(scaled, out=scaled).clip(0, 255, out=scaled)
    return scaled.astype(np.uint8)
