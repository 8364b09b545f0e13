"""The registry of pretrained model families, by the `model_type` in a checkpoint's config."""

from typing import TYPE_CHECKING, cast

from latentcache._util import text
from latentcache._util.plugins import plugins
from latentcache._util.user_code import explain_failure
from latentcache.encoders.checkpoint import TIMM, VLM, Checkpoint
from latentcache.encoders.families.base import Family
from latentcache.errors import EncoderError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_BUILT_IN = {
    "dinov2": "latentcache.encoders.families.vision:DINO",
    "dinov2_with_registers": "latentcache.encoders.families.vision:DINO",
    "dinov3_vit": "latentcache.encoders.families.vision:DINO",
    "dinov3_convnext": "latentcache.encoders.families.vision:DINO_CONVNEXT",
    "vit": "latentcache.encoders.families.vision:VIT",
    "resnet": "latentcache.encoders.families.vision:RESNET",
    TIMM: "latentcache.encoders.families.timm:TimmFamily",
    "vjepa2": "latentcache.encoders.families.vjepa2:Vjepa2Family",
    "clip": "latentcache.encoders.families.language:CLIP",
    "clip_vision_model": "latentcache.encoders.families.vision:CLIP",
    "clip_text_model": "latentcache.encoders.families.language:CLIP_TEXT",
    "siglip": "latentcache.encoders.families.language:SIGLIP",
    "siglip_vision_model": "latentcache.encoders.families.vision:SIGLIP",
    "siglip_text_model": "latentcache.encoders.families.language:SIGLIP_TEXT",
    "t5": "latentcache.encoders.families.language:T5",
    "umt5": "latentcache.encoders.families.language:UMT5",
    VLM: "latentcache.encoders.families.language:VlmFamily",
    "AutoencoderKL": "latentcache.encoders.families.vision:ImageVaeFamily",
    "AutoencoderKLWan": "latentcache.encoders.families.wan:WanFamily",
}
"""Each value names a `Family` or a subclass of it, as an entry point does."""


def registered() -> dict[str, "EntryPoint"]:
    """Return the built-in families and those of installed plugins, by model type."""
    return plugins("latentcache.encoders", _BUILT_IN)


def family_of(checkpoint: Checkpoint) -> Family:
    """Return the family that can run a checkpoint. Raises `EncoderError` if there is none."""
    points = registered()
    if (point := points.get(checkpoint.model_type)) is None:
        raise EncoderError(
            f"{checkpoint.folder} holds a model of type {checkpoint.model_type!r}. latentcache "
            f"runs {text.listing(points)}. Wrap any other in a factory: --encoder file.py:factory."
        )
    with explain_failure(f"Loading {checkpoint.folder}"):
        found = point.load()
        if hasattr(found, "kinds"):
            return cast(Family, found() if isinstance(found, type) else found)
    # The entry point is a plain function from `(folder, size, pool)` to a backbone.
    from latentcache.encoders.families.vision import FunctionFamily

    return FunctionFamily(f"{point.module}:{point.attr}")
