"""Encoded still images."""

import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from latentcache._util import limits
from latentcache._util.hashing import Hasher, digest
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import FramesInfo

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def is_encoded_image(content: object) -> bool:
    return isinstance(content, bytes) and content.startswith(_SIGNATURES)


def read_image(file: Path) -> bytes:
    return limits.read_bytes(file, limits.READ_BYTES)


def open_image(encoded: bytes, name: str = "a frame") -> Image.Image:
    """Reads only the header."""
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
    """As uint8 RGB `[1, H, W, 3]`."""
    return np.array(open_image(encoded).convert("RGB"))[None]


def probe_images(images: Iterable[bytes]) -> FramesInfo:
    hasher, sizes = Hasher(), set()
    for frame, encoded in enumerate(images):
        hasher.update(Hasher(encoded).digest())
        sizes.add(open_image(encoded, f"frame {frame}").size)
    if len(sizes) > 1:
        raise SourceError("its images differ in size")
    width, height = sizes.pop()
    return FramesInfo(digest("images", hasher.hexdigest()), height, width)
