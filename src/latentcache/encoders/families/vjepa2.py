"""The family of V-JEPA 2, a video transformer that gives one grid of features for two frames."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from latentcache.encoders import Checkpoint, Geometry, Settings, layers
from latentcache.encoders.checkpoint import load_weights
from latentcache.encoders.families.vision import PooledFamily, normalization
from latentcache.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor

    from latentcache.encoders.backbones import SummaryAndPatches


class Vjepa2Family(PooledFamily):
    """Encodes each frame alone, which the model repeats to fill a tubelet, or a whole clip."""

    kinds = ("frames", "clips")

    def load(self, checkpoint: Checkpoint, settings: Settings) -> Any:
        import torch
        import transformers

        from latentcache.encoders.backbones import PooledFeatures

        assert settings.size and settings.pool
        # The model computes each token's row and column from `crop_size`, not from its input.
        options = {"crop_size": settings.size[0], "dtype": torch.float32}
        model = load_weights(transformers, transformers.VJEPA2Model, checkpoint.folder, **options)
        model.predictor = None
        layers.drop_later_layers(model, settings.layer)
        features = partial(_features, layer=settings.layer, is_clip=settings.kind == "clips")
        return PooledFeatures(model, features, normalization(checkpoint), settings.pool)

    def defaults(self, checkpoint: Checkpoint, settings: Settings) -> Settings:
        config = checkpoint.config
        height, width = size = settings.size or (config["crop_size"], config["crop_size"])
        if height != width:
            raise UsageError(
                f"V-JEPA 2 takes square frames, not {height}x{width}. Give --size one side."
            )
        if settings.kind == "clips":
            frames, tubelet = (
                settings.clip_frames or config["frames_per_clip"],
                config["tubelet_size"],
            )
            if extra := frames % tubelet:
                raise UsageError(
                    f"V-JEPA 2 takes clips of a multiple of {tubelet} frames, not {frames}. Use "
                    f"--clip-frames {frames - extra or tubelet}."
                )
            settings = replace(settings, clip_frames=frames)
        interpolation = settings.interpolation or "bilinear"
        return super().defaults(
            checkpoint, replace(settings, size=size, interpolation=interpolation)
        )

    def geometry(self, checkpoint: Checkpoint) -> Geometry:
        return Geometry(pixels=checkpoint.config["patch_size"])


def _features(
    model: Any, pixels: "Tensor", *, layer: int | None, is_clip: bool
) -> "SummaryAndPatches":
    """Return one grid for each frame, or for each tubelet of a clip. There is no class token."""
    config = model.config
    # A live clip may have any length, and a camera of a clip may have a size of its own.
    is_whole = not is_clip or len(pixels) % config.tubelet_size == 0
    if not is_whole or pixels.shape[-2:] != (config.crop_size, config.crop_size):
        raise UsageError(
            f"V-JEPA 2 cannot take {len(pixels)} frames of {pixels.shape[2]}x{pixels.shape[3]}. "
            f"Give a multiple of {config.tubelet_size} frames, and one --size for all cameras."
        )
    videos = pixels[None] if is_clip else pixels[:, None]
    tokens = layers.hidden_states(model, layer, videos, skip_predictor=True)
    side = config.crop_size // config.patch_size
    return None, tokens.reshape(-1, side, side, tokens.shape[-1])
