"""Flips, rotates and resizes frames, then scales them to 0..1, for cached and live input alike.

It also makes variants: randomly cropped and recoloured copies of frames, to encode beside them.
Existing caches hold the latents of those pixels, so the pixels for a given seed must never change.
"""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from latentcache._util.parallel import call_in_shared_thread
from latentcache._util.types import Array
from latentcache.encoders.settings import Settings, Size


def prepare(frames: Array, size: Size | None, settings: Settings) -> Array:
    """Flip, rotate and resize uint8 RGB `[N, H, W, 3]` to a contiguous `[N, 3, *size]`.

    The values stay in 0..255. They are float32 after an "aliased" or "area" resize, and otherwise
    uint8. If `size` is None, the frames are not resized.
    """
    if settings.flip:
        frames = np.flip(frames, 1 if settings.flip == "vertical" else 2)
    if settings.rotate:
        frames = np.rot90(frames, settings.rotate // 90, (1, 2))
    planes = frames.transpose(0, 3, 1, 2)
    if size and size != frames.shape[1:3]:
        planes = _resize(frames, size, settings)
    return np.require(planes, requirements=["C", "W"])


def prepare_cameras(cameras: Sequence[Array], size: Size | None, settings: Settings) -> Array:
    """Prepare each camera's frames, and join them side by side to a tile of `size`.

    The cameras share the width equally. Without a size, a lower camera gets black rows below it.
    """
    own_size = size and (size[0], size[1] // len(cameras))
    parts = [prepare(frames, own_size, settings) for frames in cameras]
    if len(parts) == 1:
        return parts[0]
    edges = np.cumsum([0, *(part.shape[3] for part in parts)])
    shape = len(parts[0]), 3, max(part.shape[2] for part in parts), edges[-1]
    tile = np.zeros(shape, np.result_type(*parts))
    for part, left, right in zip(parts, edges, edges[1:], strict=False):
        tile[:, :, : part.shape[2], left:right] = part
    return tile


def to_unit_range(prepared: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Convert pixels in 0..255 on the CPU to float32 in 0..1 on the device."""
    if device.type == "cpu":
        # torch would start its thread pool, which busy-waits on the cores that the decoders need.
        return torch.from_numpy(np.divide(prepared.numpy(), np.float32(255), dtype=np.float32))
    # Given a plain number, CUDA would multiply by its reciprocal, which rounds differently.
    white = torch.full((), 255.0, device=device)
    return prepared.to(device, non_blocking=prepared.is_pinned()).float().div(white)


def _resize(frames: Array, size: Size, settings: Settings) -> Array:
    """Resize `[N, H, W, 3]` to `[N, 3, *size]`, cropping or padding as `settings.fit` says."""
    height, width = frames.shape[1:3]
    rows, columns = target = size
    if settings.fit != "stretch":
        scale = (max if settings.fit == "crop" else min)(rows / height, columns / width)
        target = max(1, round(height * scale)), max(1, round(width * scale))
    # torch's vectorised uint8 kernel needs exactly these strides, with channels last in memory.
    flat = torch.from_numpy(np.require(frames, requirements=["C", "W"]).ravel())
    pixels = flat.view(frames.shape).permute(0, 3, 1, 2)
    scaled: Array
    if settings.interpolation in ("aliased", "area"):
        # World-model servers resize like this: in floats, without rounding the result.
        mode = "area" if settings.interpolation == "area" else "bilinear"
        floats = torch.from_numpy(pixels.numpy().astype(np.float32))
        resize = partial(F.interpolate, floats, target, mode=mode)
        # This kernel starts a pool of threads for each thread that calls it. Limiting torch to one
        # thread is no remedy, since it would then choose a kernel that rounds differently.
        scaled = (
            call_in_shared_thread(resize) if torch.get_num_threads() > 1 else resize()
        ).numpy()
    else:
        # This matches Pillow to within 1 out of 255, and is several times faster.
        mode = settings.interpolation or "bilinear"
        scaled = F.interpolate(pixels, target, mode=mode, antialias=True).numpy()
    top, left = abs(target[0] - rows) // 2, abs(target[1] - columns) // 2
    if settings.fit == "pad":
        padded = np.zeros((len(frames), 3, rows, columns), scaled.dtype)
        padded[..., top : top + target[0], left : left + target[1]] = scaled
        return padded
    return scaled[..., top : top + rows, left : left + columns]


_LUMA = np.array([0.299, 0.587, 0.114])
"""The weights of red, green and blue in a grey of the same brightness."""
_COLOUR_BITS = 8
"""The fractional bits of a colour matrix. Integer arithmetic is the same on every processor."""


class Variant(NamedTuple):
    """One crop and one colour change, applied to all frames of an episode from one camera."""

    crop_fraction: float
    """The fraction of the height and of the width that the crop keeps."""
    position: tuple[float, float]
    """How far down and to the right the crop lies, each from 0 to 1."""
    colours: Array
    """A `[3, 3]` matrix from old RGB values to new ones. It keeps black, and so padding, black."""

    @classmethod
    def draw(cls, seed: str, number: int, settings: Settings) -> "Variant":
        """Draw variant `number` for a seed."""
        # A hash gives the same draws in every version of NumPy, which its generators need not.
        random_bytes = hashlib.shake_128(f"variant:{seed}:{number}".encode()).digest(32)
        draws = np.frombuffer(random_bytes, "<u4") / 2**32
        shifts = (2 * draws[3:] - 1) * (settings.variant_color or 0)
        brightness, saturation, balance = 1 + shifts[0], 1 + shifts[1], 1 + shifts[2:] / 4
        mixed = (saturation * np.eye(3) + (1 - saturation) * _LUMA) * balance[:, None] * brightness
        colours = np.rint(mixed * 2**_COLOUR_BITS).astype(np.int32)
        crop_fraction = 1 - draws[0] * (1 - (settings.variant_crop or 1))
        return cls(crop_fraction, tuple(draws[1:3]), colours)

    def crop(self, frames: Array) -> Array:
        """Return the cropped view of frames `[N, H, W, 3]`."""
        slices = []
        for side, position in zip(frames.shape[1:3], self.position, strict=True):
            kept = max(1, round(side * self.crop_fraction))
            start = int(position * (side - kept + 1))
            slices.append(slice(start, start + kept))
        return frames[:, slices[0], slices[1]]

    def recolour(self, planes: Array) -> Array:
        """Apply the colour matrix to `[N, 3, H, W]`, and round to whole numbers in 0..255."""
        pixels = planes if planes.dtype == np.uint8 else np.rint(planes).astype(np.uint8)
        mixed = sum(self.colours[:, at, None, None] * pixels[:, at, None] for at in range(3))
        return np.asarray((mixed + 2 ** (_COLOUR_BITS - 1)) >> _COLOUR_BITS).clip(0, 255)


def prepare_variants(frames: Array, seed: str, settings: Settings) -> Array:
    """Prepare frames as `prepare` does, and put each frame's variants directly after it.

    The result is `[N * (1 + variants), 3, H, W]`. `seed` is the digest of the episode's input.
    """
    plain = prepare(frames, settings.size, settings)
    result = np.empty((len(plain), 1 + (settings.variants or 0), *plain.shape[1:]), plain.dtype)
    result[:, 0] = plain
    size = plain.shape[2], plain.shape[3]
    for number in range(1, result.shape[1]):
        variant = Variant.draw(seed, number, settings)
        result[:, number] = variant.recolour(prepare(variant.crop(frames), size, settings))
    return result.reshape(-1, *plain.shape[1:])
