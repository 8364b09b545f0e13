"""Seeded crops and colour shifts, which are encoded beside the plain frames.

Caches hold rows of these pixels, so they must never change.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.encoders.preprocess import prepare
from latentcache.encoders.settings import Settings

_LUMA = np.array([0.299, 0.587, 0.114])
_COLOUR_BITS = 8
"""Colours are mixed in integers, which every processor rounds alike."""


class Variant(NamedTuple):
    share: float
    """Of each side, that the crop keeps."""
    place: tuple[float, float]
    """How far down and across it lies, from 0 to 1."""
    colours: Array
    """What each channel takes of each, `[3, 3]`. Black stays black, and so does padding."""

    @classmethod
    def draw(cls, seed: str, number: int, settings: Settings) -> "Variant":
        stream = hashlib.shake_128(f"variant:{seed}:{number}".encode()).digest(32)
        chances = np.frombuffer(stream, "<u4") / 2**32
        shifts = (2 * chances[3:] - 1) * (settings.variant_color or 0)
        brightness, saturation, balance = 1 + shifts[0], 1 + shifts[1], 1 + shifts[2:] / 4
        mixed = (saturation * np.eye(3) + (1 - saturation) * _LUMA) * balance[:, None] * brightness
        colours = np.rint(mixed * 2**_COLOUR_BITS).astype(np.int32)
        return cls(
            1 - chances[0] * (1 - (settings.variant_crop or 1)), tuple(chances[1:3]), colours
        )

    def crop(self, frames: Array) -> Array:
        cuts = []
        for side, place in zip(frames.shape[1:3], self.place, strict=True):
            kept = max(1, round(side * self.share))
            start = int(place * (side - kept + 1))
            cuts.append(slice(start, start + kept))
        return frames[:, cuts[0], cuts[1]]

    def recolour(self, planes: Array) -> Array:
        whole = planes if planes.dtype == np.uint8 else np.rint(planes).astype(np.uint8)
        mixed = sum(self.colours[:, at, None, None] * whole[:, at, None] for at in range(3))
        return np.asarray(mixed + 2 ** (_COLOUR_BITS - 1) >> _COLOUR_BITS).clip(0, 255)


def prepare_variants(frames: Array, seed: str, settings: Settings) -> Array:
    """As `prepare`, with each frame followed by its variants. `seed` is the episode's."""
    plain = prepare(frames, settings.size, settings)
    every = np.empty((len(plain), 1 + (settings.variants or 0), *plain.shape[1:]), plain.dtype)
    every[:, 0], size = plain, (plain.shape[2], plain.shape[3])
    for number in range(1, every.shape[1]):
        variant = Variant.draw(seed, number, settings)
        every[:, number] = variant.recolour(prepare(variant.crop(frames), size, settings))
    return every.reshape(-1, *plain.shape[1:])
