"""Loads the model behind an `EncoderSpec`, and gives its recipe and its `Encoder`."""

import gc
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latentcache._util.hashing import DigestCache
from latentcache._util.kinds import Kind, Reads, StreamKind
from latentcache._util.types import Array, Json
from latentcache._util.user_code import explain_failure
from latentcache.encoders import compare, kinds
from latentcache.encoders.base import DeviceModel, Encoder, Outputs
from latentcache.encoders.devices import Device, pick_device, release_memory
from latentcache.encoders.factories import call_factory
from latentcache.encoders.held import Holdings, weights_digest
from latentcache.encoders.precision import lowest
from latentcache.encoders.recipes import HELD
from latentcache.encoders.settings import Precision, Settings
from latentcache.encoders.spec import EncoderSpec
from latentcache.errors import EncoderError

_ENCODERS: dict[Kind, type[Encoder]] = {
    "frames": kinds.FrameEncoder,
    "clips": kinds.ClipEncoder,
    "samples": kinds.SampleEncoder,
    "rows": kinds.HeadEncoder,
}
_VIDEO_ENTRIES = {"weights", "config", "size", "fit", "interpolation", "tile"}
_VIDEO_ENTRIES |= {"stride", "clip_frames", "clip_step"}
_TEXT_ENTRIES = {"text_encoder", "max_tokens", "text_padding"}
"""The entries of a recipe of clips that affect only the video model, or only its text model."""
_log = logging.getLogger(__name__)


class LoadedEncoder:
    """The models behind one encoder name: usually one, but for Wan also a text model.

    Only one model is in memory at a time, so a large text model never shares the device with a
    video model. A pretrained model is loaded on first use. A user's own is loaded at once, because
    its recipe needs the digest of its weights.
    """

    def __init__(
        self, spec: EncoderSpec, settings: Settings, device: Device, digests: DigestCache
    ) -> None:
        self.spec, self.settings, self.device = spec, settings, pick_device(device)
        self.digests = digests
        self.observed: dict[str, Precision] = {}
        """The half-precision type that the model itself computes in, by kind of stream, as far as
        that has been seen here or recorded elsewhere. `--precision` does not count."""
        self.code_files: set[Path] = set()
        """The user's files that define the functions and classes of the model."""
        self._has_run = False
        self._identity = spec.identity(settings.kind, digests)
        self._models: dict[Kind, DeviceModel] = {}
        if spec.checkpoint:
            # Language models are too large to keep in float32 unless that is what they run in.
            has_language = settings.max_tokens or settings.kind == "samples"
            self._has_half_weights = settings.precision != "float32" and bool(has_language)
        else:
            model = self.model()
            self._has_half_weights = model.precision != "float32"
            self._identity["weights"] = weights_digest(model.module)
            holdings = Holdings(model.call, model.module)
            self._identity[HELD], self.code_files = holdings.digests(), holdings.files
            if settings.kind == "samples" and hasattr(model.owner, "fields"):
                self._identity["fields"] = _field_names(model.owner.fields)

    def encoder(self, stream_kind: Kind) -> Encoder:
        """Return the `Encoder` that fills streams of this kind."""
        if stream_kind == "texts":
            return self.text_encoder()
        kind = self.settings.kind
        common = partial(self.model, kind), self.settings, self.device
        if kind == "clips" and (step := self.spec.geometry.frames):
            return kinds.CausalClipEncoder(*common, step)
        is_vlm = kind == "samples" and self.spec.checkpoint
        return (kinds.VlmEncoder if is_vlm else _ENCODERS[kind])(*common)

    def encode_frames(self, inputs: Sequence[tuple[Array, Reads]]) -> list[Outputs]:
        """Encode live frames, given as uint8 RGB `[N, H, W, 3]` with their camera's `reads`.

        Returns the outputs for each input. Inputs of one prepared size share a batch.
        """
        encoder, results = self.encoder("frames"), [Outputs() for _ in inputs]
        prepared = [encoder.prepare(frames, reads) for frames, reads in inputs]
        for shape in dict.fromkeys(pixels.shape[1:] for pixels in prepared):
            members = [at for at, pixels in enumerate(prepared) if pixels.shape[1:] == shape]
            lengths = [len(prepared[at]) for at in members]
            batch = torch.from_numpy(np.concatenate([prepared[at] for at in members]))
            for name, rows in encoder.encode(batch).items():
                for at, own in zip(members, rows.split(lengths), strict=True):
                    results[at][name] = own
        return results

    def text_encoder(self) -> kinds.TextEncoder:
        """Return the `Encoder` of texts, which for Wan runs the text model."""
        return kinds.TextEncoder(partial(self.model, "texts"), self.settings, self.device)

    def recipe(self, stream_kind: StreamKind | None = None) -> Json:
        """Return the recipe: everything that affects the output, apart from input and code.

        With `stream_kind`, an encoder of clips leaves out the entries that cannot affect that kind
        of stream. So changing `max_tokens`, for example, does not make the video's latents stale.
        """
        recipe = {**self._identity, **self.settings.recipe()}
        if self.settings.kind == "clips" and stream_kind:
            unrelated = _VIDEO_ENTRIES if stream_kind == "texts" else _TEXT_ENTRIES
            recipe = {name: value for name, value in recipe.items() if name not in unrelated}
        return {k: v for k, v in json.loads(json.dumps(recipe)).items() if v or k != HELD}

    def released_recipe(self, stream_kind: StreamKind, runtime: Json | None) -> Json:
        """Return `recipe` as latentcache 0.1 spelled it, which the lineages of its streams cover.

        `runtime` is the one that it recorded for a half-precision model. The default is this one.
        """
        recipe = {name: value for name, value in self.recipe(stream_kind).items() if name != HELD}
        if "args" in recipe:
            recipe["args"] = self.spec.args_identity(self.digests, with_clutter=True)
        here = {"torch": str(torch.__version__), "device": self.device.type}
        return recipe | {"runtime": runtime or here} if self._has_half_weights else recipe

    def observe(self, precisions: Mapping[str, Precision]) -> None:
        """Add to `observed`, which keeps the lowest type for each kind of stream."""
        for kind, precision in precisions.items():
            if precision != "float32":
                self.observed[kind] = lowest(self.observed.get(kind), precision)

    def rounding_error(self, stream_kind: StreamKind) -> float:
        """Return the relative error that rounding explains in a row. Run the canary first."""
        precision = lowest(self.settings.precision, self.observed.get(stream_kind))
        return compare.row_tolerance(precision, self.settings.dtype or "float32")

    def forget_state(self) -> None:
        """Drop from the held weights what the first call has changed, such as an output buffer."""
        if (held := self._identity.get(HELD)) and not self._has_run:
            after = Holdings(self.model().call, self.model().module).digests()
            self._identity[HELD] = dict(sorted(held.items() & after.items()))
        self._has_run = True

    def choose_dtype(self, outputs: Mapping[str, object]) -> None:
        """Choose the storage type from the names of the model's outputs.

        float16 is enough for features, but has too few digits for a narrow posterior.
        """
        is_posterior = {"mu", "logvar"} <= outputs.keys()
        self.settings = replace(self.settings, dtype="float32" if is_posterior else "float16")

    def model(self, kind: Kind | None = None) -> DeviceModel:
        """Return the model for `kind`, or for `settings.kind`. Load it if it is not in memory."""
        kind = kind or self.settings.kind
        if kind not in self._models:
            if self._models:
                self._models.clear()
                gc.collect()
                release_memory(self.device)
            _log.info("Loading %s on %s, to encode %s", self.spec.label, self.device, kind)
            self._models[kind] = DeviceModel(self._load(kind), self.device)
        return self._models[kind]

    def _load(self, kind: Kind) -> Callable[..., Any]:
        spec = self.spec
        if spec.model is not None:
            return spec.model
        if spec.checkpoint is None:
            assert spec.module and spec.factory
            return call_factory(spec.module, spec.factory, spec.args)
        if kind not in spec.family.kinds and not (kind == "texts" and spec.text_encoder):
            raise EncoderError(f"{spec.label} holds no encoder of {kind}. Name one that does.")
        with explain_failure(f"Loading {spec.label}"):
            return spec.family.load(spec.checkpoint, replace(self.settings, kind=kind))


def _field_names(fields: Any) -> list[str]:
    """Check and sort `model.fields`, the names of the labels that a user's model reads."""
    if not isinstance(fields, list | tuple | set) or not all(isinstance(f, str) for f in fields):
        raise EncoderError(
            f"The model's `fields` is {fields!r}. List the names of the labels that it reads."
        )
    return sorted(set(fields))
