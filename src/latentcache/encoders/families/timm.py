"""The family of timm's models, whose config has an `architecture` in place of a `model_type`."""

import inspect
import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcache._util.hashing import DigestCache
from latentcache._util.kinds import Kind
from latentcache._util.plugins import import_extra
from latentcache._util.types import Json
from latentcache.encoders import Checkpoint, Settings
from latentcache.encoders.families.vision import PooledFamily, require_whole_patches
from latentcache.errors import EncoderError, UsageError

if TYPE_CHECKING:
    from torch import Tensor

    from latentcache.encoders.backbones import SummaryAndPatches

_MOST_CLASS_TOKENS = 2
"""Some models, such as PiT, return only a class token, or that and a distillation token."""


class TimmFamily(PooledFamily):
    """Its size, filter and normalisation are those in the config's `pretrained_cfg`."""

    def load(self, checkpoint: Checkpoint, settings: Settings) -> Any:
        from latentcache.encoders.backbones import PooledFeatures

        assert settings.size and settings.pool
        trained = checkpoint.config["pretrained_cfg"]
        # Given another size, timm resamples the position embeddings as it loads them.
        options = {"img_size": settings.size} if trained.get("fixed_input_size") else {}
        model = _create_model(checkpoint, pretrained=True, **options)
        patch = getattr(getattr(model, "patch_embed", None), "patch_size", None)
        if patch and hasattr(model, "num_prefix_tokens"):  # Only vision transformers have both.
            require_whole_patches(settings.size, int(np.max(patch)), trained["input_size"][-1])
        features = partial(_features, needs_patches=settings.pool != "cls")
        if settings.layer:
            features = partial(_layer_features, layer=settings.layer)
        return PooledFeatures(model, features, (trained["mean"], trained["std"]), settings.pool)

    def defaults(self, checkpoint: Checkpoint, settings: Settings) -> Settings:
        trained = checkpoint.config["pretrained_cfg"]
        _, height, width = trained["input_size"]
        if not settings.interpolation and trained.get("interpolation") == "bilinear":
            settings = replace(settings, interpolation="bilinear")
        return super().defaults(
            checkpoint, replace(settings, size=settings.size or (height, width))
        )

    def identity(self, checkpoint: Checkpoint, kind: Kind, digests: DigestCache) -> Json:
        identity = checkpoint.identity(digests)
        config = {k: v for k, v in identity["config"].items() if not k.startswith("label_")}
        return identity | {"config": config}

    def count_layers(self, checkpoint: Checkpoint, kind: Kind) -> int:
        import torch

        with torch.device("meta"):
            model = _create_model(checkpoint, pretrained=False)
        return len(model.feature_info) if hasattr(model, "forward_intermediates") else 0


def _create_model(checkpoint: Checkpoint, **options: Any) -> Any:
    timm = import_extra("timm", "timm", "This encoder", EncoderError)
    return timm.create_model(f"local-dir:{checkpoint.folder}", **options)


def _features(model: Any, pixels: "Tensor", needs_patches: bool) -> "SummaryAndPatches":
    """Return what the classifier would get, and the final map or tokens as a grid."""
    features = model.forward_features(pixels)
    summary = model.forward_head(features, pre_logits=True)
    if features.ndim == 4:
        is_channels_last = getattr(model, "output_fmt", None) == "NHWC"
        return summary, features if is_channels_last else features.permute(0, 2, 3, 1)
    count = features.shape[1] - getattr(model, "num_prefix_tokens", 0)
    if count <= _MOST_CLASS_TOKENS and needs_patches:
        raise UsageError("This model's final output has no patches. Use --pool cls, or --layer -1.")
    height, width = pixels.shape[-2:]
    rows = max(1, round(math.sqrt(count * height / width)))
    columns = count // rows
    return summary, features[:, -rows * columns :].unflatten(1, (rows, columns))


def _layer_features(model: Any, pixels: "Tensor", layer: int) -> "SummaryAndPatches":
    """Return a layer's class token, if the model has one, and its features as a grid."""
    options = {"indices": [layer - 1], "stop_early": True, "intermediates_only": True}
    gives_prefix = (
        "return_prefix_tokens" in inspect.signature(model.forward_intermediates).parameters
    )
    if not gives_prefix or getattr(model, "cls_token", None) is None:
        return None, model.forward_intermediates(pixels, **options)[0].permute(0, 2, 3, 1)
    [(planes, prefix)] = model.forward_intermediates(pixels, return_prefix_tokens=True, **options)
    return prefix[:, 0], planes.permute(0, 2, 3, 1)
