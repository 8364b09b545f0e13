"""The family of Wan: a causal video VAE, and the text encoder in the same pipeline folder."""

import html
from dataclasses import replace
from typing import Any

from latentcache._util.hashing import DigestCache
from latentcache._util.kinds import Kind
from latentcache._util.plugins import import_extra
from latentcache._util.types import Json
from latentcache.encoders import Checkpoint, Family, Geometry, Settings, families
from latentcache.encoders.families.language import identity_with_tokenizer
from latentcache.errors import EncoderError, UsageError

_FRAMES_PER_LATENT = 4


class WanFamily(Family):
    """Its defaults reproduce the latents that world-action models such as LingBot-VA train on."""

    kinds = ("clips",)

    def load(self, checkpoint: Checkpoint, settings: Settings) -> Any:
        if settings.kind == "texts" and (text_encoder := self.text_encoder(checkpoint)):
            import_extra("ftfy", "diffusers", "This encoder", EncoderError)
            model: Any = families.family_of(text_encoder).load(text_encoder, settings)
            model.clean = _clean_prompt
            return model
        from latentcache.encoders.autoencoders import Wan

        return Wan(checkpoint)

    def defaults(self, checkpoint: Checkpoint, settings: Settings) -> Settings:
        if (frames := settings.clip_frames) and (extra := (frames - 1) % _FRAMES_PER_LATENT):
            raise UsageError(
                f"Wan takes clips of 4k+1 frames, not {frames}. Use --clip-frames {frames - extra}."
            )
        if text_encoder := self.text_encoder(checkpoint):
            family = families.family_of(text_encoder)
            texts = family.defaults(text_encoder, replace(settings, kind="texts", pool=None))
            settings = replace(texts, kind=settings.kind, pool=settings.pool)
        interpolation, dtype = settings.interpolation or "aliased", settings.dtype or "bfloat16"
        return replace(settings, interpolation=interpolation, dtype=dtype)

    def identity(self, checkpoint: Checkpoint, kind: Kind, digests: DigestCache) -> Json:
        video, texts = checkpoint.identity(digests), self.text_encoder(checkpoint)
        return video | {"text_encoder": texts and identity_with_tokenizer(texts, digests)}

    def geometry(self, checkpoint: Checkpoint) -> Geometry:
        patch, levels = checkpoint.config.get("patch_size") or 1, checkpoint.config["dim_mult"]
        return Geometry(pixels=int(patch) * 2 ** (len(levels) - 1), frames=_FRAMES_PER_LATENT)

    def text_encoder(self, checkpoint: Checkpoint) -> Checkpoint | None:
        folder = checkpoint.folder / "text_encoder"
        return Checkpoint(folder) if folder.is_dir() else None


def _clean_prompt(prompt: str) -> str:
    """Repair a prompt's encoding and spacing, as Wan's pipelines do before they tokenize it."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
