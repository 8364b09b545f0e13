"""The families that read text: text encoders, CLIP and SigLIP, and vision-language models."""

from dataclasses import dataclass, replace
from typing import Any

from latentcache._util.hashing import DigestCache
from latentcache._util.kinds import Kind
from latentcache._util.types import Json
from latentcache.encoders import Checkpoint, Family, Settings, layers, prompts
from latentcache.encoders.families import vision
from latentcache.encoders.families.vlm_tower import VlmTowerFamily
from latentcache.errors import UsageError, require_choice

_T5_TOKENS = 512


@dataclass
class TextFamily(Family):
    """A text encoder, alone or as one half of a model that also has a vision backbone."""

    model_class: str
    """The name of the text model's class in transformers."""
    positions: int | None = None
    """The most tokens that it takes unless its config says otherwise. None means no limit."""
    masked: bool = True
    """This is false for a model that was trained without an attention mask."""
    backbone: Family | None = None
    """The family of its vision half, if it has one."""

    def __post_init__(self) -> None:
        self.kinds = ("frames", "texts") if self.backbone else ("texts",)

    def load(self, checkpoint: Checkpoint, settings: Settings) -> Any:
        if self.backbone and settings.kind == "frames":
            return self.backbone.load(checkpoint, settings)
        from latentcache.encoders.families.language_models import TextModel

        return TextModel(checkpoint, self.model_class, settings, masked=self.masked)

    def defaults(self, checkpoint: Checkpoint, settings: Settings) -> Settings:
        if self.backbone and settings.kind == "frames":
            return self.backbone.defaults(checkpoint, settings)
        require_choice("pool", pool := settings.pool or "tokens", ("tokens", "cls", "mean"))
        if pool == "cls" and settings.layer:
            raise UsageError(
                "Only the final output has a summary token. Use --pool mean or tokens."
            )
        config = checkpoint.config.get("text_config", checkpoint.config)
        positions = self.positions and config.get("max_position_embeddings", self.positions)
        if positions and (settings.max_tokens or 0) > positions:
            raise UsageError(f"This model has {positions} positions. Give --max-tokens up to that.")
        tokens, padding = settings.max_tokens or positions or _T5_TOKENS, settings.text_padding
        return replace(settings, pool=pool, max_tokens=tokens, text_padding=padding or "zero")

    def identity(self, checkpoint: Checkpoint, kind: Kind, digests: DigestCache) -> Json:
        if self.backbone and kind == "frames":
            return self.backbone.identity(checkpoint, kind, digests)
        return identity_with_tokenizer(checkpoint, digests)

    def count_layers(self, checkpoint: Checkpoint, kind: Kind) -> int:
        return _count_layers(checkpoint, kind)


T5, UMT5 = TextFamily("T5EncoderModel"), TextFamily("UMT5EncoderModel")
CLIP_TEXT = TextFamily("CLIPTextModel", positions=77)
CLIP = TextFamily("CLIPTextModel", positions=77, backbone=vision.CLIP)
# SigLIP was trained at its full length and without a mask, so its tokens see the padding.
SIGLIP_TEXT = TextFamily("SiglipTextModel", positions=64, masked=False)
SIGLIP = TextFamily("SiglipTextModel", positions=64, masked=False, backbone=vision.SIGLIP)


class VlmFamily(Family):
    """A vision-language model, which gives one pooled hidden state for each labelled sample.

    For frames, it runs only its vision tower.
    """

    kinds = ("samples", "frames")
    _tower = VlmTowerFamily()

    def load(self, checkpoint: Checkpoint, settings: Settings) -> Any:
        if settings.kind == "frames":
            return self._tower.load(checkpoint, settings)
        from latentcache.encoders.families.language_models import VlmPooler

        return VlmPooler(checkpoint, settings)

    def defaults(self, checkpoint: Checkpoint, settings: Settings) -> Settings:
        if settings.kind == "frames":
            return self._tower.defaults(checkpoint, settings)
        require_choice("pool", pool := settings.pool or "last", ("last", "mean"))
        list(prompts.parse(settings.prompt or ""))  # This raises for a malformed template.
        return replace(settings, pool=pool, prompt=settings.prompt or "")

    def identity(self, checkpoint: Checkpoint, kind: Kind, digests: DigestCache) -> Json:
        if kind == "frames":
            return self._tower.identity(checkpoint, kind, digests)
        return identity_with_tokenizer(checkpoint, digests)

    def count_layers(self, checkpoint: Checkpoint, kind: Kind) -> int:
        return _count_layers(checkpoint, kind)


def _count_layers(checkpoint: Checkpoint, kind: Kind) -> int:
    return layers.count_layers(checkpoint, "vision_config" if kind == "frames" else "text_config")


def identity_with_tokenizer(checkpoint: Checkpoint, digests: DigestCache) -> Json:
    """Return the checkpoint's identity, with a digest of each of the tokenizer's files."""
    tokenizer = {file.name: digests.file(file) for file in checkpoint.tokenizer_files()}
    return checkpoint.identity(digests) | {"tokenizer": tokenizer}
