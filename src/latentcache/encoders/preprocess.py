"""Resizing in uint8, then scaling to 0..1. Cached and live frames both pass through here."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from latentcache.encoders.settings import Settings

Frames = NDArray[np.uint8]


def resize(frames: Frames, settings: Settings) -> Frames:
    """Bring RGB `[N, H, W, 3]` to the settings' size, antialiased as Pillow does it."""
    height, width = frames.shape[1:3]
    if settings.size is None or settings.size == (height, width):
        return frames
    rows, columns = target = settings.size
    if settings.fit != "stretch":
        scale = (max if settings.fit == "crop" else min)(rows / height, columns / width)
        target = max(1, round(height * scale)), max(1, round(width * scale))
    # torch's vectorised uint8 kernel wants exactly this layout: channels last in memory.
    pixels = torch.from_numpy(np.require(frames, requirements=["C", "W"])).permute(0, 3, 1, 2)
    mode = settings.interpolation or "bilinear"
    scaled: Frames = F.interpolate(pixels, target, mode=mode, antialias=True).numpy()
    scaled = scaled.transpose(0, 2, 3, 1)
    top, left = abs(target[0] - rows) // 2, abs(target[1] - columns) // 2
    if settings.fit == "pad":
        padded = np.zeros((len(frames), rows, columns, 3), np.uint8)
        padded[:, top : top + target[0], left : left + target[1]] = scaled
        return padded
    return scaled[:, top : top + rows, left : left + columns]


def to_unit_range(frames: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From uint8 `[N, H, W, 3]` on the CPU to contiguous float32 `[N, 3, H, W]` on the device."""
    if device.type == "cpu":
        # NumPy is quicker at this, and wakes no thread pool to spin on the decoders' cores.
        planes = np.ascontiguousarray(frames.numpy().transpose(0, 3, 1, 2))
        return torch.from_numpy(np.divide(planes, np.float32(255), dtype=np.float32))
    moved = frames.to(device, non_blocking=frames.is_pinned()).permute(0, 3, 1, 2)
    return moved.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
