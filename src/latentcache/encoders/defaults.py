"""Fills in the settings that the user left open, and refuses those that would have no effect."""

from dataclasses import replace
from typing import Any

from latentcache._util.kinds import Kind
from latentcache._util.user_code import explain_failure
from latentcache.encoders.hub import require_fetched
from latentcache.encoders.settings import Precision, Settings
from latentcache.encoders.spec import EncoderSpec
from latentcache.errors import UsageError

_RESIZING = {"size", "fit", "interpolation"}
_PIXELS = _RESIZING | {"flip", "rotate"}
_VARIANT_DEFAULTS: dict[str, Any] = {"variant_crop": 0.85, "variant_color": 0.2}
_OPTIONS: dict[Kind, set[str]] = {
    "frames": _PIXELS | _VARIANT_DEFAULTS.keys() | {"variants", "tile"},
    "clips": _PIXELS | {"stride", "clip_frames", "clip_step", "tile"},
    "texts": set(),
    "samples": _PIXELS,
    "rows": {"parent"},
}
"""The options that every encoder of a kind accepts. A family may accept more."""
_STORAGE: dict[Kind, Precision] = {"texts": "bfloat16", "samples": "float32", "rows": "float32"}


def fill_defaults(settings: Settings, spec: EncoderSpec, *, resized: bool) -> Settings:
    """Return complete settings for an encoder. `resized` says that a camera has its own size."""
    given = settings.non_default().keys() - {"kind", "precision", "dtype"}
    kind, allowed = settings.kind, set(_OPTIONS[settings.kind])
    if checkpoint := spec.checkpoint:
        if kind not in (family := spec.family).kinds:
            raise UsageError(
                f"{checkpoint.folder} is an encoder of {' or '.join(family.kinds)}, not of {kind}. "
                "Name another encoder, or leave out --kind and --parent."
            )
        # Without these optional files, a model would silently get other defaults.
        if kind == "frames" and "model_type" in checkpoint.config and not checkpoint.processor:
            require_fetched(checkpoint, "preprocessor_config.json")
        if kind == "clips" and spec.hub_name and checkpoint.model_folder != checkpoint.folder:
            require_fetched(checkpoint, "text_encoder/config.json")
        settings = family.defaults(checkpoint, settings)
        # A family also accepts every option that it fills in when the user gives none. This
        # second call finds those. It keeps the size, since a checkpoint may not state one.
        usual = family.defaults(checkpoint, Settings(kind=kind, size=settings.size))
        allowed |= usual.non_default().keys() - {"size"}
        if settings.layer and (layer := _find_layer(settings.layer, kind, spec)):
            settings = replace(settings, layer=layer)
            allowed.add("layer")
    for name in sorted(given - allowed):
        who = f"a {checkpoint.model_type} checkpoint" if checkpoint else "your own encoder"
        other = not checkpoint and name in _OPTIONS["clips"]
        raise UsageError(
            f"--{name.replace('_', '-')} does not apply to {who} of {kind}. Leave it out"
            f"{', or pass --kind clips' if other else ''}."
        )
    if settings.size or resized:
        settings = replace(settings, interpolation=settings.interpolation or "bilinear")
    elif given & _RESIZING:
        raise UsageError("--fit and --interpolation say how to resize. Give --size with them.")
    if settings.variants:
        unset = {name: value for name, value in _VARIANT_DEFAULTS.items() if name not in given}
        settings = replace(settings, **unset)
    elif given & _VARIANT_DEFAULTS.keys():
        raise UsageError("--variant-crop and --variant-color shape variants. Give --variants too.")
    if kind == "clips":
        settings = replace(settings, stride=settings.stride or 1)
    return replace(settings, dtype=settings.dtype or _STORAGE.get(kind))


def _find_layer(layer: int, kind: Kind, spec: EncoderSpec) -> int | None:
    """Return a layer's number, or None if the model has no layers to choose from.

    The number is counted from the first layer, so that `-1` and `12` can give the same recipe.
    """
    assert spec.checkpoint
    with explain_failure(f"Loading {spec.label}"):
        count = spec.family.count_layers(spec.checkpoint, kind)
    if not count:
        return None
    if abs(layer) > count:
        raise UsageError(
            f"{spec.label} has no layer {layer}. Give --layer from 1 to {count}, or from -1 to "
            f"-{count} to count from the last."
        )
    return layer if layer > 0 else count + 1 + layer
