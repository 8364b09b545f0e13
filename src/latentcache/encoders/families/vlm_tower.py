"""The vision tower of a vision-language model, as an encoder of frames.

The model's own processor is not used, since it would resize, crop or split each frame again.
"""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcache.encoders import Checkpoint, Settings, layers
from latentcache.encoders.checkpoint import load_weights
from latentcache.encoders.families.vision import PooledFamily, normalization, require_whole_patches
from latentcache.errors import EncoderError, UsageError

if TYPE_CHECKING:
    from torch import Tensor

    from latentcache.encoders.backbones import SummaryAndPatches

_ONE_IMAGE = "gemma3", "internvl", "llava", "paligemma"
_IMAGE_LIST = "idefics3", "smolvlm"
_PATCH_LIST = "qwen2_vl", "qwen2_5_vl", "qwen3_vl"
"""The model types, by what they take for a frame. Only a list of patches may have any size."""
_PATCH_LIST_SIDE = 224


class VlmTowerFamily(PooledFamily):
    """Gives the image tokens that the language model would get, or a layer of the tower."""

    def load(self, checkpoint: Checkpoint, settings: Settings) -> Any:
        import torch
        import transformers

        from latentcache.encoders.backbones import PooledFeatures

        assert settings.pool
        config = layers.full_config(checkpoint)
        config.text_config.num_hidden_layers = 1  # The language model need not fit in memory.
        model_class, options = transformers.AutoModelForImageTextToText, {"dtype": torch.float32}
        whole = load_weights(transformers, model_class, checkpoint.folder, config=config, **options)
        model = whole.base_model
        model.language_model = model.text_model = None  # Each model type uses one of these names.
        features = _patch_list_features if config.model_type in _PATCH_LIST else _image_features
        features = partial(features, layer=settings.layer)
        return PooledFeatures(model, features, normalization(checkpoint), settings.pool)

    def defaults(self, checkpoint: Checkpoint, settings: Settings) -> Settings:
        model_type, known = checkpoint.config["model_type"], _ONE_IMAGE + _IMAGE_LIST + _PATCH_LIST
        if model_type not in known:
            raise EncoderError(
                f"latentcache runs the vision towers of {', '.join(known)}, but not of "
                f"{model_type}. Wrap it in a factory: --encoder file.py:factory."
            )
        if not checkpoint.processor.get("image_mean"):
            raise EncoderError(
                f"{checkpoint.folder} does not say how to normalise pixels. Save the model's "
                "processor there."
            )
        tower = layers.full_config(checkpoint).vision_config
        if model_type in _PATCH_LIST:
            size = settings.size or (_PATCH_LIST_SIDE, _PATCH_LIST_SIDE)
            require_whole_patches(size, tower.patch_size * tower.spatial_merge_size)
        else:
            height, width = size = tuple(np.broadcast_to(tower.image_size, 2).tolist())
            if settings.size not in (None, size):
                raise UsageError(
                    f"This vision tower takes only frames of {height}x{width}. Leave out --size."
                )
        return super().defaults(checkpoint, replace(settings, size=size))


def _image_features(model: Any, pixels: "Tensor", layer: int | None) -> "SummaryAndPatches":
    """Return the tokens of a tower with square input, without any class token before them."""
    images = pixels[:, None] if model.config.model_type in _IMAGE_LIST else pixels
    tokens = _tokens(model, layer, len(pixels), pixel_values=images)
    side = math.isqrt(tokens.shape[1])
    return None, tokens[:, -side * side :].unflatten(1, (side, side))


def _patch_list_features(model: Any, pixels: "Tensor", layer: int | None) -> "SummaryAndPatches":
    """Return the tokens of Qwen's tower, which merges each square of patches into one token."""
    import torch

    tower, count = model.config.vision_config, len(pixels)
    patch, merge = tower.patch_size, tower.spatial_merge_size
    rows, columns = (side // patch for side in pixels.shape[-2:])
    split = pixels.reshape(count, 3, 1, rows // merge, merge, patch, columns // merge, merge, patch)
    patches = split.repeat_interleave(tower.temporal_patch_size, 2).permute(
        0, 3, 6, 4, 7, 1, 2, 5, 8
    )
    grids = torch.tensor([[1, rows, columns]] * count, device=pixels.device)
    listed = patches.reshape(count * rows * columns, -1)
    tokens = _tokens(model, layer, count, pixel_values=listed, image_grid_thw=grids)
    if not layer:
        return None, tokens.unflatten(1, (rows // merge, columns // merge))
    # Inside the tower, patches are ordered by attention window, if it has any, and then by square.
    y, x = np.divmod(np.arange(rows * columns), columns)
    window = getattr(tower, "window_size", 0) // (patch * merge) * merge or max(rows, columns)
    order = np.lexsort((x, y, x // merge, y // merge, x // window, y // window))
    return None, tokens[:, order.argsort().tolist()].unflatten(1, (rows, columns))


def _tokens(model: Any, layer: int | None, count: int, **inputs: "Tensor") -> "Tensor":
    """Run the tower on `count` frames, and return `[count, tokens, D]`."""
    import torch

    output = model.get_image_features(**inputs, output_hidden_states=bool(layer))
    tokens = output.hidden_states[layer] if layer else torch.cat(list(output.pooler_output))
    return tokens.reshape(count, -1, tokens.shape[-1])
