"""Hugging Face vision backbones, as modules from pixels in 0..1 to pooled features.

The `encoder.pt` files that users have saved name this module's classes, attributes and functions,
including the private ones. Do not move or rename any of them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from latentcache.encoders.checkpoint import Checkpoint, load_weights
from latentcache.encoders.families.vision import normalization
from latentcache.encoders.settings import Size, parse_grid
from latentcache.errors import UsageError

Features = Callable[[Any, Tensor], tuple[Tensor, Tensor]]
"""Maps a model and normalised pixels to a summary `[N, D]` and patches `[N, rows, columns, D]`."""


def dino(folder: Path, size: Size, pool: str) -> nn.Module:
    return Backbone(folder, transformers.AutoModel, _transformer_features, size, pool)


def vit(folder: Path, size: Size, pool: str) -> nn.Module:
    return Backbone(
        folder, transformers.ViTModel, _vit_features, size, pool, add_pooling_layer=False
    )


def clip(folder: Path, size: Size, pool: str) -> nn.Module:
    return Backbone(folder, transformers.CLIPVisionModel, _tower_features, size, pool)


def siglip(folder: Path, size: Size, pool: str) -> nn.Module:
    return Backbone(folder, transformers.SiglipVisionModel, _tower_features, size, pool)


def resnet(folder: Path, size: Size, pool: str) -> nn.Module:
    return Backbone(folder, transformers.ResNetModel, _resnet_features, size, pool)


class Backbone(nn.Module):
    """Normalises frames, runs a pretrained model, and pools its features as `pool` says.

    `kind` is the model's class in transformers, and `options` go to its `from_pretrained`. `size`
    is the height and width of the frames that the module will get.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, folder: Path, kind: Any, features: Features, size: Size, pool: str, **options: Any
    ) -> None:
        super().__init__()
        self.model = load_weights(transformers, kind, folder, dtype=torch.float32, **options)
        _require_whole_patches(self.model.config, size)
        self._features, self._pool = features, pool
        for name, values in zip(("mean", "std"), normalization(Checkpoint(folder)), strict=True):
            self.register_buffer(name, torch.tensor(values).float().reshape(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `[N, 3, H, W]` to `[N, D]` for "cls" and "mean", and otherwise to `[N, cells, D]`."""
        summary, patches = self._features(self.model, (pixels - self.mean) / self.std)
        if self._pool == "cls":
            return summary
        if self._pool == "mean":
            return patches.float().mean((1, 2))
        if grid := parse_grid(self._pool):
            patches = _average_cells(patches.float(), grid)
        return patches.flatten(1, 2)


def _average_cells(patches: Tensor, grid: Size) -> Tensor:
    """Average patches `[N, rows, columns, D]` into a grid of `[N, *grid, D]`."""
    planes = patches.permute(0, 3, 1, 2)
    if planes.is_mps:  # MPS pools only where the grid divides the patches evenly.
        planes = planes.cpu()
    return F.adaptive_avg_pool2d(planes, grid).permute(0, 2, 3, 1).to(patches.device)


def _patches(model: Any, pixels: Tensor, tokens: Tensor) -> Tensor:
    """Return the patch tokens as a grid. They come last, after any class and register tokens."""
    rows, columns = (side // model.config.patch_size for side in pixels.shape[-2:])
    return tokens[:, -rows * columns :].reshape(len(tokens), rows, columns, -1)


def _transformer_features(model: Any, pixels: Tensor, **options: bool) -> tuple[Tensor, Tensor]:
    tokens = model(pixel_values=pixels, **options).last_hidden_state
    return tokens[:, 0], _patches(model, pixels, tokens)


def _vit_features(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    return _transformer_features(model, pixels, interpolate_pos_encoding=True)


def _tower_features(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features of CLIP's or SigLIP's vision half, which pools its own summary."""
    output = model(pixel_values=pixels, interpolate_pos_encoding=True)
    return output.pooler_output, _patches(model, pixels, output.last_hidden_state)


def _resnet_features(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    output = model(pixel_values=pixels)
    return output.pooler_output.flatten(1), output.last_hidden_state.permute(0, 2, 3, 1)


def _require_whole_patches(config: Any, size: Size) -> None:
    """Raise unless each side is a multiple of the patch size, or the size used in training."""
    patch = getattr(config, "patch_size", 1)
    for side in size:
        if side % patch and side != config.image_size:
            below = side - side % patch
            raise UsageError(
                f"This model cuts frames into patches of {patch} pixels, so at a side of {side} it "
                f"would drop the border. Use a multiple, such as --size {below or patch}."
            )
