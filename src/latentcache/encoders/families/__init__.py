"""The Hugging Face models that latentcache runs, and the settings that each kind starts from."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from latentcache._util import text
from latentcache._util.kinds import Kind
from latentcache._util.plugins import plugins
from latentcache.encoders import prompts
from latentcache.encoders.checkpoint import IMAGE_VAE, VIDEO_VAE, VLM, Checkpoint
from latentcache.encoders.settings import Precision, Settings, parse_grid
from latentcache.errors import EncoderError, UsageError, require_choice

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_LOADERS: dict[Kind, dict[str, str]] = {
    "frames": {
        "dinov2": "backbones:dino",
        "dinov2_with_registers": "backbones:dino",
        "dinov3_vit": "backbones:dino",
        "vit": "backbones:vit",
        "clip": "backbones:clip",
        "clip_vision_model": "backbones:clip",
        "siglip": "backbones:siglip",
        "siglip_vision_model": "backbones:siglip",
        "resnet": "backbones:resnet",
        IMAGE_VAE: "autoencoders:posterior",
    },
    "clips": {VIDEO_VAE: "autoencoders:Wan"},
    "texts": {
        "t5": "text_models:t5",
        "umt5": "text_models:umt5",
        "clip": "text_models:clip",
        "clip_text_model": "text_models:clip",
        "siglip": "text_models:siglip",
        "siglip_text_model": "text_models:siglip",
    },
    "samples": {VLM: "vlm:VlmPooler"},
}
_RESIZING = {"size", "fit", "interpolation"}
_PIXELS = _RESIZING | {"flip", "rotate"}
_TOKENS = {"max_tokens", "text_padding"}
_VARIANTS: dict[str, Any] = {"variant_crop": 0.85, "variant_color": 0.2}
_OPTIONS: dict[Kind, set[str]] = {
    "frames": _PIXELS | _VARIANTS.keys() | {"variants"},
    "clips": _PIXELS | {"stride", "clip_frames"},
    "texts": set(),
    "samples": _PIXELS,
    "rows": {"parent"},
}
_STORAGE: dict[Kind, Precision] = {"texts": "bfloat16", "samples": "float32", "rows": "float32"}
_T5_TOKENS = 512


def loaders(checkpoint: Checkpoint) -> dict[Kind, "EntryPoint"]:
    """By the kind of input that a model can take, its usual kind first."""
    model_type, found, known = checkpoint.model_type, {}, set[str]()
    for kind, targets in _LOADERS.items():
        built_in = {name: f"latentcache.encoders.{target}" for name, target in targets.items()}
        families = plugins("latentcache.encoders" if kind == "frames" else None, built_in)
        known.update(families)
        if model_type in families:
            found[kind] = families[model_type]
    if not found:
        raise EncoderError(
            f"{checkpoint.folder} holds a model of type {model_type!r}. latentcache runs "
            f"{text.listing(known)}. Wrap any other in a factory: --encoder file.py:factory."
        )
    return found


def complete(settings: Settings, checkpoint: Checkpoint | None, *, resized: bool) -> Settings:
    """Fill the open choices, and refuse those that this encoder would ignore.

    `resized` says whether a camera has a size of its own.
    """
    given = settings.chosen().keys() - {"kind", "precision", "dtype"}
    allowed = set(_OPTIONS[settings.kind])
    if checkpoint:
        settings, own = _complete_for(checkpoint, settings)
        allowed |= own
    for name in sorted(given - allowed):
        who = f"a {checkpoint.model_type} checkpoint" if checkpoint else "your own encoder"
        other = not checkpoint and name in _OPTIONS["clips"]
        raise UsageError(
            f"--{name.replace('_', '-')} does not apply to {who} of {settings.kind}. Leave it out"
            f"{', or pass --kind clips' if other else ''}."
        )
    if settings.size or resized:
        settings = replace(settings, interpolation=settings.interpolation or "bilinear")
    elif given & _RESIZING:
        raise UsageError("--fit and --interpolation say how to resize. Give --size with them.")
    if settings.variants:
        settings = replace(settings, **{n: v for n, v in _VARIANTS.items() if n not in given})
    elif given & _VARIANTS.keys():
        raise UsageError("--variant-crop and --variant-color shape variants. Give --variants too.")
    if settings.kind == "clips":
        settings = replace(settings, stride=settings.stride or 1)
    return replace(settings, dtype=settings.dtype or _STORAGE.get(settings.kind))


def _complete_for(checkpoint: Checkpoint, s: Settings) -> tuple[Settings, set[str]]:
    """Returns the settings, and the options that this model has beyond those of its kind."""
    model_type = checkpoint.model_type
    if s.kind not in (kinds := loaders(checkpoint)):
        raise UsageError(
            f"{checkpoint.folder} is an encoder of {' or '.join(kinds)}, not of {s.kind}. Name "
            "another encoder, or leave out --kind and --parent."
        )
    if model_type == IMAGE_VAE:
        return s, set()
    if model_type == VIDEO_VAE:
        if s.clip_frames and s.clip_frames % 4 != 1:
            raise UsageError(
                f"Wan takes clips of 4k+1 frames, not {s.clip_frames}. Use --clip-frames "
                f"{s.clip_frames - (s.clip_frames - 1) % 4}."
            )
        s = replace(s, interpolation=s.interpolation or "aliased", dtype=s.dtype or "bfloat16")
        tower = checkpoint.text_encoder
        return (_complete_text(tower, s), _TOKENS) if tower else (s, set())
    if s.kind == "texts":
        require_choice("pool", s.pool or "tokens", ("tokens", "cls", "mean"))
        return _complete_text(checkpoint, replace(s, pool=s.pool or "tokens")), _TOKENS | {"pool"}
    if s.kind == "samples":
        require_choice("pool", s.pool or "last", ("last", "mean"))
        list(prompts.parse(s.prompt or ""))
        return replace(s, pool=s.pool or "last", prompt=s.prompt or ""), {"pool", "prompt"}
    if s.pool not in (None, "cls", "mean", "patches") and not parse_grid(str(s.pool)):
        raise UsageError(f"pool cannot be {s.pool!r}. Use cls, mean, patches, or a grid like 4x4.")
    size = s.size or checkpoint.trained_size()
    interpolation = s.interpolation or checkpoint.trained_interpolation()
    return replace(s, size=size, interpolation=interpolation, pool=s.pool or "4x4"), {"pool"}


def _complete_text(checkpoint: Checkpoint, s: Settings) -> Settings:
    config = checkpoint.config.get("text_config", checkpoint.config)
    usual = {"clip": 77, "siglip": 64}.get(checkpoint.model_type.partition("_")[0])
    positions = usual and config.get("max_position_embeddings", usual)
    if positions and (s.max_tokens or 0) > positions:
        raise UsageError(f"This model has {positions} positions. Give --max-tokens up to that.")
    return replace(
        s, max_tokens=s.max_tokens or positions or _T5_TOKENS, text_padding=s.text_padding or "zero"
    )
