"""A loaded encoder: uint8 frames in, named tensors out."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentcache.encoders.checkpoint import Json
from latentcache.encoders.devices import pick_device, without_tf32
from latentcache.encoders.factories import call_factory, explain_failure
from latentcache.encoders.origin import Origin
from latentcache.encoders.preprocess import Frames, prepare, to_unit_range
from latentcache.encoders.settings import Settings
from latentcache.errors import EncoderError, UsageError
from latentcache.hashing import Hasher, Memo, digest

Outputs = dict[str, Tensor]
"""By name. A model that returns a bare tensor has one output, named ""."""


class FrameEncoder:
    """Encodes each frame on its own, so callers may batch frames as they like."""

    def __init__(
        self, origin: Origin, settings: Settings, device: str | torch.device, memo: Memo
    ) -> None:
        self.device = pick_device(device)
        self._identity = origin.identity(memo)
        self.settings, self._model = _load(origin, settings)
        # A bound method, such as `vae.encode`, brings its module along.
        owner = getattr(self._model, "__self__", self._model)
        self._module = owner if isinstance(owner, nn.Module) else nn.Module()
        if "weights" not in self._identity:
            self._identity["weights"] = _weights_digest(self._module)
        kinds = {p.dtype for p in self._module.parameters() if p.is_floating_point()}
        self._input_dtype = kinds.pop() if len(kinds) == 1 else torch.float32
        self.exact = all(kind.itemsize >= 4 for kind in (self._input_dtype, *kinds))
        """Whether the weights allow float32 arithmetic, which is the same on every device."""
        with explain_failure(f"Moving the encoder to {self.device}"):
            self._module.to(self.device)

    def recipe(self) -> Json:
        """All that shapes the output, besides the input and the code."""
        recipe = {**self._identity, **asdict(self.settings)}
        if not self.exact:
            recipe["runtime"] = {"torch": str(torch.__version__), "device": self.device.type}
        return dict(json.loads(json.dumps(recipe)))

    def choose_dtype(self, outputs: Mapping[str, object]) -> None:
        """Features keep in float16. A posterior's narrow spread would not survive it."""
        is_posterior = {"mu", "logvar"} <= outputs.keys()
        if self.settings.dtype is None:
            self.settings = replace(self.settings, dtype="float32" if is_posterior else "float16")

    def prepare(self, frames: Frames) -> Frames:
        """The part of the work that runs on the CPU. Any thread may call it."""
        return prepare(frames, self.settings)

    def encode(self, prepared: Tensor) -> Outputs:
        """Map prepared frames to outputs in their storage type, on the device."""
        stored = getattr(torch, self.settings.dtype or "float32")
        return self._run(prepared, getattr(torch, self.settings.precision), stored)

    def encode_exactly(self, prepared: Tensor) -> Outputs:
        """The same, computed and returned in float32 whatever the settings say."""
        return self._run(prepared, torch.float32, torch.float32)

    def _run(self, prepared: Tensor, precision: torch.dtype, stored: torch.dtype) -> Outputs:
        with (
            torch.no_grad(),
            without_tf32(self.device),
            torch.autocast(self.device.type, enabled=False)
            if precision == torch.float32
            else torch.autocast(self.device.type, precision),
            _eval_mode(self._module),
            explain_failure(f"Encoding a batch of shape {list(prepared.shape)}"),
        ):
            pixels = to_unit_range(prepared, self.device).to(self._input_dtype)
            outputs = _named(self._model(pixels), len(prepared))
            # Copied, since a model may hand out a buffer that its next call overwrites.
            return {
                name: output.detach().to(
                    stored if output.is_floating_point() else output.dtype, copy=True
                )
                for name, output in outputs.items()
            }


def _load(origin: Origin, settings: Settings) -> tuple[Settings, Callable[..., Any]]:
    if checkpoint := origin.checkpoint:
        settings, family = checkpoint.complete(settings), checkpoint.family()
        with explain_failure(f"Loading {origin.label}"):
            return settings, family.load()(checkpoint.folder, settings.size, settings.pool)
    if settings.pool is not None:
        raise UsageError(
            "--pool applies to Hugging Face backbones. Leave it out, and pool in your encoder."
        )
    if settings.size is not None:
        settings = replace(settings, interpolation=settings.interpolation or "bilinear")
    elif settings.fit != "stretch" or settings.interpolation:
        raise UsageError("--fit and --interpolation say how to resize. Give --size with them.")
    if origin.model is not None:
        return settings, origin.model
    assert origin.module and origin.factory
    return settings, call_factory(origin.module, origin.factory, origin.args)


def _named(result: Any, count: int) -> Outputs:
    if hasattr(result, "_asdict"):
        result = result._asdict()
    is_named = isinstance(result, Mapping) and len(result) > 0
    outputs = {}
    for name, value in (result if is_named else {"": result}).items():
        if is_named and (not isinstance(name, str) or not name or "/" in name):
            raise EncoderError(f"The encoder has an output {name!r}. Name it with text, without /.")
        what = f"output {name!r}" if is_named else "output"
        output = torch.tensor(value) if isinstance(value, np.ndarray) else value
        if not isinstance(output, Tensor) or output.is_complex() or output.layout != torch.strided:
            raise EncoderError(
                f"The encoder's {what} is a {type(value).__name__}. Return a dense, real "
                "tensor, or a dict of them."
            )
        if output.shape[:1] != (count,) or not output.numel():
            raise EncoderError(
                f"For {count} frames, the encoder's {what} has shape {list(output.shape)}. "
                "Return one row for each frame, along the first axis."
            )
        outputs[name] = output
    return outputs


def _weights_digest(module: nn.Module) -> str | None:
    tensors = {}
    # Buffers too, since `state_dict` leaves out those that are not persistent.
    for name, tensor in itertools.chain(module.named_buffers(), module.state_dict().items()):
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
            data = plain.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            tensors[name] = str(tensor.dtype), list(tensor.shape), Hasher(data).hexdigest()
    return digest(tensors) if tensors else None


@contextmanager
def _eval_mode(module: nn.Module) -> Iterator[None]:
    """The caller may go on to train the module, so its mode is put back."""
    training = [part for part in module.modules() if part.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True
