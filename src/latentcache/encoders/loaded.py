"""Everything under one encoder's name: usually one model, and for Wan a text model beside it."""

import gc
import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from latentcache._util.hashing import DigestCache, Hasher, digest
from latentcache._util.kinds import Kind, StreamKind
from latentcache._util.types import Json
from latentcache.encoders import kinds
from latentcache.encoders.base import Encoder, Model
from latentcache.encoders.checkpoint import Checkpoint
from latentcache.encoders.devices import pick_device
from latentcache.encoders.factories import call_factory, explain_failure
from latentcache.encoders.families import loaders
from latentcache.encoders.settings import Settings
from latentcache.encoders.spec import EncoderSpec
from latentcache.errors import EncoderError

_OWN: dict[Kind, type[Encoder]] = {
    "frames": kinds.FrameEncoder,
    "clips": kinds.ClipEncoder,
    "samples": kinds.SampleEncoder,
    "rows": kinds.HeadEncoder,
}
_PRETRAINED = _OWN | {"clips": kinds.CausalClipEncoder, "samples": kinds.BeliefEncoder}
_OF_VIDEO = {"weights", "config", "size", "fit", "interpolation", "stride", "clip_frames"}
_OF_TEXT = {"text_encoder", "max_tokens", "text_padding"}


class LoadedEncoder:
    """Holds one model at a time, so a large text model never shares a device with a video model."""

    def __init__(
        self,
        origin: EncoderSpec,
        settings: Settings,
        device: str | torch.device,
        digest_cache: DigestCache,
    ) -> None:
        self.origin, self.settings, self.device = origin, settings, pick_device(device)
        self._identity = origin.identity(settings.kind, digest_cache)
        self._loaded: dict[Kind, Model] = {}
        if origin.checkpoint:
            # Language models are too large to keep in float32 unless that is what they run in.
            has_language = settings.max_tokens or settings.kind == "samples"
            self.exact = settings.precision == "float32" or not has_language
        else:
            model = self._model(settings.kind)
            self.exact = model.exact
            self._identity["weights"] = _weights_digest(model.module)
            if settings.kind == "samples" and hasattr(model.owner, "fields"):
                self._identity["fields"] = _field_names(model.owner.fields)

    def encoder(self, stream_kind: Kind) -> Encoder:
        """The one that fills streams of this kind."""
        if stream_kind == "texts":
            return self.text_encoder()
        kind, classes = self.settings.kind, _PRETRAINED if self.origin.checkpoint else _OWN
        return classes[kind](partial(self._model, kind), self.settings, self.device)

    def text_encoder(self) -> kinds.TextEncoder:
        return kinds.TextEncoder(partial(self._model, "texts"), self.settings, self.device)

    def recipe(self, stream_kind: StreamKind | None = None) -> Json:
        """All that shapes the output, or that of one kind of stream, besides input and code."""
        recipe = {**self._identity, **self.settings.recipe()}
        if self.settings.kind == "clips" and stream_kind:
            of_other = _OF_VIDEO if stream_kind == "texts" else _OF_TEXT
            recipe = {name: value for name, value in recipe.items() if name not in of_other}
        if not self.exact:
            recipe["runtime"] = {"torch": str(torch.__version__), "device": self.device.type}
        return dict(json.loads(json.dumps(recipe)))

    def choose_dtype(self, outputs: Mapping[str, object]) -> None:
        """Features keep in float16. A posterior's narrow spread would not survive it."""
        is_posterior = {"mu", "logvar"} <= outputs.keys()
        self.settings = replace(self.settings, dtype="float32" if is_posterior else "float16")

    def model(self) -> Model:
        """The one of its usual kind."""
        return self._model(self.settings.kind)

    def _model(self, kind: Kind) -> Model:
        if kind not in self._loaded:
            if self._loaded:
                self._loaded.clear()
                gc.collect()
                torch.cuda.empty_cache()
            self._loaded[kind] = Model(self._load(kind), self.device)
        return self._loaded[kind]

    def _load(self, kind: Kind) -> Callable[..., Any]:
        origin = self.origin
        if origin.model is not None:
            return origin.model
        if origin.checkpoint is None:
            assert origin.module and origin.factory
            return call_factory(origin.module, origin.factory, origin.args)
        part = origin.checkpoint if kind == self.settings.kind else origin.checkpoint.text_encoder
        if part is None or kind not in loaders(part):
            raise EncoderError(f"{origin.label} holds no encoder of {kind}. Name one that does.")
        with explain_failure(f"Loading {origin.label}"):
            return _load_pretrained(part, kind, self.settings)


def _load_pretrained(part: Checkpoint, kind: Kind, settings: Settings) -> nn.Module:
    load: Callable[..., nn.Module] = loaders(part)[kind].load()
    if kind == "frames":
        return load(part.model_folder, settings.size, settings.pool)
    return load(part, settings)


def _field_names(fields: Any) -> list[str]:
    if not isinstance(fields, list | tuple | set) or not all(isinstance(f, str) for f in fields):
        raise EncoderError(
            f"The model's `fields` is {fields!r}. List the names of the labels that it reads."
        )
    return sorted(set(fields))


def _weights_digest(module: nn.Module) -> str | None:
    tensors = {}
    # Buffers too, since `state_dict` leaves out those that are not persistent.
    for name, tensor in itertools.chain(module.named_buffers(), module.state_dict().items()):
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
            data = plain.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            tensors[name] = str(tensor.dtype), list(tensor.shape), Hasher(data).hexdigest()
    return digest(tensors) if tensors else None
