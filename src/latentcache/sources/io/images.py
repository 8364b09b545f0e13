"""Read, hash and decode still images that are stored as JPEG, PNG or the like."""

import io
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from latentcache._util import limits
from latentcache._util.hashing import Hasher, digest
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import PIECE_BYTES, FramesInfo
from latentcache.sources.orientation import Orientation

_MAGIC_BYTES = (b"\xff\xd8\xff", b"\x89PNG")
_EXIF_MARKS = (b"Exif\0\0", b"eXIf", b"EXIF")
"""What precedes the EXIF data in a JPEG, a PNG and a WebP. Pillow itself turns a TIFF upright."""


def is_encoded_image(content: object) -> bool:
    """Return whether `content` is the bytes of a JPEG or a PNG."""
    return isinstance(content, bytes) and content.startswith(_MAGIC_BYTES)


def read_image(file: Path) -> bytes:
    """Return the bytes of an image file, without decoding them."""
    return limits.read_bytes(file, limits.READ_BYTES)


def open_image(encoded: bytes, name: str = "a frame") -> Image.Image:
    """Parse and check an image's header, without decoding it. `name` is used in messages."""
    try:
        image = Image.open(io.BytesIO(encoded))
    except Image.DecompressionBombError:
        raise limits.TooLarge(f"{name} is past the limit of {limits.PIXELS:,} pixels") from None
    except OSError:
        raise SourceError(f"{name} is not an image") from None
    limits.require_frame(image.height, image.width)
    if image.mode.startswith(("I", "F")):
        raise SourceError(f"its images have mode {image.mode}, as depth maps do, and are not RGB")
    return image


def decode_image(encoded: bytes) -> Array:
    """Decode an image as uint8 RGB of shape `[1, height, width, 3]`."""
    return np.array(_as_rgb(encoded))[None]


def decode_images(images: Iterable[bytes]) -> Iterator[Array]:
    """Decode images of one size, and yield a few at a time as uint8 RGB `[n, height, width, 3]`."""
    frames = (np.asarray(_as_rgb(encoded)) for encoded in images)
    for first in frames:
        yield np.stack([first, *islice(frames, PIECE_BYTES // first.nbytes)])


def _as_rgb(encoded: bytes) -> Image.Image:
    image = open_image(encoded)
    return image if image.mode == "RGB" else image.convert("RGB")


def image_orientation(encoded: bytes) -> Orientation:
    """Return what an image's EXIF data states, without decoding the image."""
    # Only WebP puts that data after the pixels. The search is much faster than parsing a header.
    head = encoded if encoded.startswith(b"RIFF") else encoded[: 1 << 17]
    exif = Image.Exif()
    if any(mark in head for mark in _EXIF_MARKS):
        stated = open_image(encoded).info.get("exif", b"")
        with suppress(SyntaxError, struct.error):  # Damaged EXIF data does not harm the pixels.
            exif.load(stated)
    return Orientation.from_exif(exif.get(ExifTags.Base.Orientation))


def probe_images(images: Iterable[bytes]) -> FramesInfo:
    """Hash a sequence of images without decoding them, and check that they have one size."""
    hasher, sizes = Hasher(), set()
    for frame, encoded in enumerate(images):
        hasher.update(Hasher(encoded).digest())
        sizes.add(open_image(encoded, f"frame {frame}").size)
    if len(sizes) > 1:
        raise SourceError("its images differ in size")
    width, height = sizes.pop()
    return FramesInfo(digest("images", hasher.hexdigest()), height, width)
