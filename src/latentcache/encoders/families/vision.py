"""The families that encode single frames: vision backbones and image VAEs."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from latentcache._util.hashing import DigestCache
from latentcache._util.kinds import Kind
from latentcache._util.types import Json
from latentcache.encoders import Checkpoint, Family, Geometry, Settings, layers
from latentcache.encoders.settings import Size, parse_grid
from latentcache.errors import UsageError

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_CENTRED = [0.5] * 3, [0.5] * 3
_USUAL_NORMALIZATION = {"clip": _CLIP, "siglip": _CENTRED, "vit": _CENTRED}
_PILLOW_BILINEAR = 2


class PooledFamily(Family):
    """A model that gives a summary and a grid of patch features, which `--pool` chooses from."""

    kinds: tuple[Kind, ...] = ("frames",)

    def defaults(self, checkpoint: Checkpoint, settings: Settings) -> Settings:
        pool = "4x4" if settings.pool is None else settings.pool
        if pool not in ("cls", "mean", "patches") and not parse_grid(str(pool)):
            raise UsageError(
                f"pool cannot be {pool!r}. Use cls, mean, patches, or a grid like 4x4."
            )
        is_bilinear = checkpoint.processor.get("resample") == _PILLOW_BILINEAR
        interpolation = settings.interpolation or ("bilinear" if is_bilinear else "bicubic")
        size = settings.size or _trained_size(checkpoint)
        return replace(settings, size=size, interpolation=interpolation, pool=pool)

    def identity(self, checkpoint: Checkpoint, kind: Kind, digests: DigestCache) -> Json:
        mean, std = normalization(checkpoint)
        return checkpoint.identity(digests) | {"normalize": {"mean": mean, "std": std}}

    def count_layers(self, checkpoint: Checkpoint, kind: Kind) -> int:
        return layers.count_layers(checkpoint, "vision_config")


class FunctionFamily(PooledFamily):
    """A backbone that a plain function loads, which has no choice of layer."""

    def __init__(self, loader: str) -> None:
        """`loader` is `module:function`, for a function of `(folder, (height, width), pool)`."""
        self._loader = loader

    def load(self, checkpoint: Checkpoint, settings: Settings) -> Any:
        load = pkgutil.resolve_name(self._loader)
        return load(checkpoint.model_folder, settings.size, settings.pool)

    def count_layers(self, checkpoint: Checkpoint, kind: Kind) -> int:
        return 0


class BackboneFamily(PooledFamily):
    """A vision model of transformers, which a function in `encoders/backbones.py` loads."""

    def __init__(self, function: str) -> None:
        self._function = function

    def load(self, checkpoint: Checkpoint, settings: Settings) -> Any:
        from latentcache.encoders import backbones

        load = getattr(backbones, self._function)
        backbone = load(checkpoint.model_folder, settings.size, settings.pool)
        if settings.layer:
            backbone.stop_at(settings.layer)
        return backbone


DINO = BackboneFamily("dino")
DINO_CONVNEXT = BackboneFamily("dino_convnext")
VIT = BackboneFamily("vit")
CLIP = BackboneFamily("clip")
SIGLIP = BackboneFamily("siglip")
RESNET = BackboneFamily("resnet")


class ImageVaeFamily(Family):
    """diffusers' `AutoencoderKL`, whose posterior is cached as `mu` and `logvar`."""

    kinds = ("frames",)

    def load(self, checkpoint: Checkpoint, settings: Settings) -> Any:
        from latentcache.encoders import autoencoders

        return autoencoders.posterior(checkpoint.model_folder)

    def geometry(self, checkpoint: Checkpoint) -> Geometry:
        return Geometry(pixels=2 ** (len(checkpoint.config["block_out_channels"]) - 1))


def normalization(checkpoint: Checkpoint) -> tuple[Sequence[float], Sequence[float]]:
    """Return a backbone's mean and standard deviation for each channel, for pixels in 0..1."""
    processor = checkpoint.processor
    if not processor.get("do_normalize", True):
        return [0.0] * 3, [1.0] * 3
    mean, std = _USUAL_NORMALIZATION.get(checkpoint.model_type.partition("_")[0], _IMAGENET)
    return processor.get("image_mean") or mean, processor.get("image_std") or std


def require_whole_patches(size: Size, patch: int, trained_side: int | None = None) -> None:
    """Raise unless each side is a multiple of the patch size, or the side used in training."""
    for side in size:
        if side % patch and side != trained_side:
            below = side - side % patch
            raise UsageError(
                f"This model cuts frames into patches of {patch} pixels, so at a side of {side} it "
                f"would drop the border. Use a multiple, such as --size {below or patch}."
            )


def _trained_size(checkpoint: Checkpoint) -> Size:
    processor, config = checkpoint.processor, checkpoint.config
    size = processor.get("crop_size") if processor.get("do_center_crop") else None
    size = size or processor.get("size") or config.get("vision_config", config).get("image_size")
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if "height" in size else size["shortest_edge"]
    return (size[0], size[1]) if isinstance(size, tuple | list) else (size or 224, size or 224)
