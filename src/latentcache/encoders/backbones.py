"""Hugging Face vision backbones, as modules from pixels in 0..1 to pooled features.

The `encoder.pt` files that users have saved name this module's classes, attributes and functions,
including the private ones. Do not move or rename any of them.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from latentcache.encoders import layers
from latentcache.encoders.checkpoint import Checkpoint, load_weights
from latentcache.encoders.families.vision import normalization, require_whole_patches
from latentcache.encoders.settings import Size, parse_grid
from latentcache.errors import UsageError

SummaryAndPatches = tuple[Tensor | None, Tensor]
"""A summary `[N, D]`, or None if the model gives none, and patches `[N, rows, columns, D]`."""
Features = Callable[..., SummaryAndPatches]
"""A function of a model and normalised pixels."""


def dino(folder: Path, size: Size, pool: str) -> nn.Module:
    return Backbone(folder, transformers.AutoModel, _transformer_features, size, pool)


def dino_convnext(folder: Path, size: Size, pool: str) -> nn.Module:
    return Backbone(folder, transformers.DINOv3ConvNextModel, _convnext_features, size, pool)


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


class PooledFeatures(nn.Module):
    """Normalises frames by `moments`, a mean and a deviation, runs a model and pools its output."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, model: Any, features: Features, moments: Iterable[Sequence[float]], pool: str
    ) -> None:
        super().__init__()
        self.model, self._features, self._pool = model, features, pool
        for name, values in zip(("mean", "std"), moments, strict=True):
            self.register_buffer(name, torch.tensor(values).float().reshape(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `[N, 3, H, W]` to `[N, D]` for "cls" and "mean", and otherwise to `[N, cells, D]`."""
        summary, patches = self._features(self.model, (pixels - self.mean) / self.std)
        if self._pool == "cls":
            if summary is None:
                raise UsageError(
                    "These features have no class token or other summary for --pool cls. Use "
                    "--pool mean."
                )
            return summary
        if self._pool == "mean":
            return patches.float().mean((1, 2))
        if grid := parse_grid(self._pool):
            patches = _average_cells(patches.float(), grid)
        return patches.flatten(1, 2)


class Backbone(PooledFeatures):
    """A pretrained model of transformers, with its features pooled as `pool` says.

    `kind` is the model's class in transformers, and `options` go to its `from_pretrained`. `size`
    is the height and width of the frames that the module will get.
    """

    def __init__(
        self, folder: Path, kind: Any, features: Features, size: Size, pool: str, **options: Any
    ) -> None:
        model = load_weights(transformers, kind, folder, dtype=torch.float32, **options)
        if patch := getattr(model.config, "patch_size", None):
            require_whole_patches(size, patch, model.config.image_size)
        super().__init__(model, features, normalization(Checkpoint(folder)), pool)

    def stop_at(self, layer: int) -> None:
        """Pool the output of this layer, in place of the model's final output."""
        self._features = partial(self._features, layer=layer)
        layers.drop_later_layers(self.model, layer)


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


def _transformer_features(
    model: Any, pixels: Tensor, layer: int | None = None, **options: bool
) -> SummaryAndPatches:
    tokens = layers.hidden_states(model, layer, pixel_values=pixels, **options)
    patches = _patches(model, pixels, tokens)
    has_class_token = tokens.shape[1] > patches.shape[1] * patches.shape[2]
    return tokens[:, 0] if has_class_token else None, patches


def _vit_features(model: Any, pixels: Tensor, layer: int | None = None) -> SummaryAndPatches:
    return _transformer_features(model, pixels, layer, interpolate_pos_encoding=True)


def _tower_features(model: Any, pixels: Tensor, layer: int | None = None) -> SummaryAndPatches:
    """Return the features of CLIP's or SigLIP's vision half, which pools its own summary."""
    if layer:
        return _vit_features(model, pixels, layer)
    output = model(pixel_values=pixels, interpolate_pos_encoding=True)
    return output.pooler_output, _patches(model, pixels, output.last_hidden_state)


def _resnet_features(model: Any, pixels: Tensor, layer: int | None = None) -> SummaryAndPatches:
    if layer:
        return None, layers.hidden_states(model, layer, pixel_values=pixels).permute(0, 2, 3, 1)
    output = model(pixel_values=pixels)
    return output.pooler_output.flatten(1), output.last_hidden_state.permute(0, 2, 3, 1)


def _convnext_features(model: Any, pixels: Tensor, layer: int | None = None) -> SummaryAndPatches:
    """Return the features of DINOv3's ConvNeXt, which lists a pooled token and then its map."""
    if layer:
        return _resnet_features(model, pixels, layer)
    output = model(pixel_values=pixels, output_hidden_states=True)
    tokens, grid = output.last_hidden_state, output.hidden_states[-1].shape[-2:]
    return tokens[:, 0], tokens[:, 1:].unflatten(1, grid)
