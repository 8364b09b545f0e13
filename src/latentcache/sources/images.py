"""Encoded still images."""

import io

import numpy as np
from PIL import Image

from latentcache.errors import SourceError
from latentcache.sources.base import Array


def open_image(encoded: bytes) -> Image.Image:
    """Reads only the header."""
    image = Image.open(io.BytesIO(encoded))
    if image.mode.startswith(("I", "F")):
        raise SourceError(f"its images have mode {image.mode}, as depth maps do, and are not RGB")
    return image


def decode_image(encoded: bytes) -> Array:
    """As uint8 RGB `[1, H, W, 3]`."""
    return np.array(open_image(encoded).convert("RGB"))[None]
