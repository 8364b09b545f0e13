"""The image and video VAEs of diffusers, as modules that take pixels in 0..1.

The `encoder.pt` files that users have saved name this module's classes and attributes. Do not move
or rename any of them.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from latentcache._util.plugins import import_extra
from latentcache.encoders.checkpoint import Checkpoint, load_weights
from latentcache.encoders.devices import fast_conv3d
from latentcache.errors import EncoderError


def posterior(folder: Path) -> nn.Module:
    return Posterior(_load_encoding_half("AutoencoderKL", folder))


class Posterior(nn.Module):
    """Returns an image VAE's posterior, without applying the `scaling_factor` in its config."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, pixels: Tensor) -> Any:
        return self.vae.encode(pixels * 2 - 1)


class Wan(nn.Module):
    """Encodes a clip to its normalised posterior mean, one chunk of frames at a time.

    diffusers keeps the causal state on the model, and only during one call. Here the caller holds
    the state, so a clip need not be in memory as a whole, and overlapping clips can advance
    together.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.vae = vae = _load_encoding_half("AutoencoderKLWan", checkpoint.model_folder)
        self._slots = sum(isinstance(layer, nn.Conv3d) for layer in vae.encoder.modules())
        """The length of the state, in which each 3D convolution keeps its last input frames."""
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(vae.config[f"latents_{name}"])[:, None, None])

    def forward(self, pixels: Tensor, state: list[Any]) -> Tensor:
        """Map the next frames `[T, 3, H, W]` to latents `[L, C, h, w]`, and update `state`.

        The first call takes one frame and an empty list. Later calls take a multiple of four.
        """
        from diffusers.models.autoencoders.autoencoder_kl_wan import patchify

        if not state:
            state += [None] * self._slots
        video = (pixels * 2 - 1).transpose(0, 1)[None]
        video = patchify(video, self.vae.config.patch_size or 1)  # type: ignore[no-untyped-call]
        with fast_conv3d(pixels.device):
            moments = self.vae.quant_conv(self.vae.encoder(video, feat_cache=state, feat_idx=[0]))
        mu: Tensor = moments[0, : len(self.mean)].transpose(0, 1)
        return (mu.float() - self.mean) / self.std


def _load_encoding_half(class_name: str, folder: Path) -> Any:
    diffusers = import_extra("diffusers", "diffusers", "This encoder", EncoderError)
    vae = load_weights(diffusers, getattr(diffusers, class_name), folder)
    vae.decoder = None  # It is never used, and it holds four fifths of Wan's weights.
    return vae
