"""A cache's encoder, for frames that are not in the cache."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from latentcache.encoders.frame import FrameEncoder
from latentcache.errors import UsageError


class LiveEncoder:
    """Gives a frame the latent that the cache would hold for it, rounding included."""

    def __init__(self, encoder: FrameEncoder) -> None:
        self._encoder = encoder

    def __call__(self, frames: ArrayLike | torch.Tensor) -> torch.Tensor | dict[str, torch.Tensor]:
        """Map uint8 RGB `[..., H, W, 3]` to float32 `[..., *row]` on the encoder's device.

        An encoder with named outputs gives a dict of those.
        """
        pixels = frames.cpu().numpy() if isinstance(frames, torch.Tensor) else np.asarray(frames)
        if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[-1] != 3 or not pixels.size:
            raise UsageError(
                f"These frames are {pixels.dtype} {list(pixels.shape)}. Give uint8 RGB in 0..255, "
                "of shape [H, W, 3] or [N, H, W, 3], as the camera delivers them."
            )
        prepared = self._encoder.prepare(pixels.reshape(-1, *pixels.shape[-3:]))
        batch = torch.from_numpy(prepared)
        outputs = {
            name: (rows.float() if rows.is_floating_point() else rows).reshape(
                (*pixels.shape[:-3], *rows.shape[1:])
            )
            for name, rows in self._encoder.encode(batch).items()
        }
        return outputs.get("", outputs)
