"""The canary: an encoder's answer to two fixed frames.

A digest of the weights cannot see edited code, a changed helper or a library upgrade. The
canary does, because it runs them. Caches hold the answers, so the frames must never change.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from latentcache.encoders.frame import FrameEncoder
from latentcache.encoders.preprocess import Frames
from latentcache.encoders.settings import Size
from latentcache.errors import EncoderError

Answer = Mapping[str, NDArray[Any]]

TOLERANCE = 1e-4
"""Above float32's differences between devices, and below float16's rounding."""
_HALF_PRECISION_TOLERANCE = 0.1


def canary_frames(height: int, width: int) -> Frames:
    """Dim colour ramps under fine noise, then coarse blocks that reach black and white."""
    noise = np.frombuffer(hashlib.shake_128(b"canary").digest(height * width * 3), np.uint8)
    noise = noise.reshape(height, width, 3).astype(np.int64)
    y, x = np.mgrid[:height, :width]
    down, across = y * 128 // height, x * 128 // width
    ramps = np.stack([across, down, 127 - (across + down) // 2], axis=-1) + noise // 4 + 24
    blocks = noise[y * 7 // height, x * 5 // width] * 2 - 128 + noise // 8
    return np.stack([ramps, blocks]).clip(0, 255).astype(np.uint8)


def ask(encoder: FrameEncoder, frame_size: Size, frames: slice = slice(None)) -> Answer:
    """Run the canary for a camera whose frames have this size."""
    if size := encoder.settings.size:
        # Larger than the target and of another shape, so that every resize option shows.
        frame_size = size[0] * 4 // 3 + 3, size[1] * 5 // 3 + 7
    prepared = encoder.prepare(canary_frames(*frame_size)[frames])
    outputs = encoder.encode_exactly(torch.from_numpy(prepared))
    return {name: output.cpu().numpy() for name, output in outputs.items()}


def require_repeatable(encoder: FrameEncoder, frame_size: Size, answer: Answer) -> None:
    """A latent must depend on its frame alone: not on chance, its batch or earlier calls."""
    singles = [ask(encoder, frame_size, slice(at, at + 1)) for at in range(2)]
    error = max(
        relative_error(single, {name: rows[at : at + 1] for name, rows in answer.items()})
        for at, single in enumerate(singles)
    )
    if error > (10 * TOLERANCE if encoder.exact else _HALF_PRECISION_TOLERANCE):
        raise EncoderError(
            f"The encoder gives one frame different results alone and in a batch (relative error "
            f"{error:.2g}), so its latents cannot be cached. Remove sampling, dropout and "
            "statistics over the batch; for a VAE, return `mu` and `logvar`."
        )


def relative_error(found: Answer, expected: Answer) -> float:
    """The largest, over the outputs, of the difference's norm over the expected norm."""
    if {n: a.shape for n, a in found.items()} != {n: a.shape for n, a in expected.items()}:
        return np.inf
    errors = [0.0]
    for name in expected:
        ours, theirs = found[name].astype(np.float64), expected[name].astype(np.float64)
        finite = np.isfinite(theirs)
        if (np.isfinite(ours) != finite).any():
            return np.inf
        if difference := np.sqrt(np.square(ours[finite] - theirs[finite]).sum()):
            errors.append(float(difference / max(np.sqrt(np.square(theirs[finite]).sum()), 1e-30)))
    return max(errors)
