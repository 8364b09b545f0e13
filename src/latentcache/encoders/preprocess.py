"""Flips, rotates and resizes frames, then scales them to 0..1, for cached and live input alike."""

import numpy as np
import torch
import torch.nn.functional as F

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


def to_unit_range(prepared: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Convert pixels in 0..255 on the CPU to float32 in 0..1 on the device."""
    if device.type == "cpu":
        # torch would start its thread pool, which busy-waits on the cores that the decoders need.
        return torch.from_numpy(np.divide(prepared.numpy(), np.float32(255), dtype=np.float32))
    return prepared.to(device, non_blocking=prepared.is_pinned()).float().div(255)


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
        scaled = F.interpolate(pixels.float(), target, mode=mode).numpy()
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
