"""The base class of all kinds of encoders, which runs a model and checks what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from latentcache._util.kinds import Reads
from latentcache._util.types import Array
from latentcache._util.user_code import explain_failure
from latentcache.encoders.devices import without_tf32
from latentcache.encoders.precision import lowest, precision_of
from latentcache.encoders.preprocess import prepare, to_unit_range
from latentcache.encoders.settings import Settings, Size
from latentcache.errors import EncoderError

Outputs = dict[str, Tensor]
"""A model's output tensors by name. If it returns a single tensor, that has the empty name."""
EncoderBatch = Any
"""The prepared items of one call to a model: a tensor with a row for each, or a list."""
COUNTS = "/counts"
"""The name of an extra output that holds each item's number of rows, if that can vary."""


class Uint8Model(nn.Module):
    """A model that scales its own pixels. It is given uint8 in place of floats in 0..1."""


class DeviceModel:
    """A loaded module or other callable. Creating this moves the module to the device."""

    def __init__(self, call: Callable[..., Any], device: torch.device) -> None:
        self.call = call
        self.owner: Any = getattr(call, "__self__", call)
        """The callable itself, or for a bound method such as `vae.encode`, its object."""
        self.module = self.owner if isinstance(self.owner, nn.Module) else nn.Module()
        """The module that holds the weights. It is empty for a plain function."""
        dtypes = {p.dtype for p in self.module.parameters() if p.is_floating_point()}
        self.precision = lowest(*map(precision_of, dtypes))
        """The lowest type among the weights."""
        self.input_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        with explain_failure(f"Moving the encoder to {device}"):
            self.module.to(device)


@dataclass(eq=False)
class Encoder(ABC):
    """Runs a model on one kind of item, such as frames or texts.

    An item's output does not depend on the rest of its batch, so callers may batch as they like.
    """

    item: ClassVar[str]
    """The word for one input in messages, such as "frame"."""
    model: Callable[[], DeviceModel]
    """A function that returns the model, and loads it first if it is not in memory."""
    settings: Settings
    device: torch.device

    @abstractmethod
    def canary(self, frame_size: Size | None, reads: Reads) -> EncoderBatch:
        """Return the canary's fixed input for a stream, preprocessed as its real input is."""

    @abstractmethod
    def _call(self, model: DeviceModel, batch: EncoderBatch) -> Outputs:
        """Call the model in the way that this kind of item needs."""

    def prepare(self, frames: Array, reads: Reads) -> Array:
        """Flip, rotate and resize uint8 frames `[N, H, W, 3]` on the CPU, in any thread."""
        return prepare(frames, self.settings.size_for(reads), self.settings)

    def encode(self, batch: EncoderBatch, *, float32: bool = False) -> Outputs:
        """Encode prepared items, and return the outputs on the device in their storage type.

        With `float32`, use no autocast and return float32, whatever the settings say.
        """
        return self._run(lambda model: self._call(model, batch), float32=float32)

    def _run(self, call: Callable[[DeviceModel], Outputs], *, float32: bool) -> Outputs:
        """Run `call` in eval mode and the compute type, and convert its outputs for storage."""
        precision = "float32" if float32 else self.settings.precision
        stored = getattr(torch, "float32" if float32 else self.settings.dtype or "float32")
        model = self.model()
        with (
            torch.no_grad(),
            without_tf32(self.device),
            torch.autocast(self.device.type, enabled=False)
            if precision == "float32"
            else torch.autocast(self.device.type, getattr(torch, precision)),
            eval_mode(model.module),
            explain_failure("Encoding"),
        ):
            # The outputs are copied, since a model's next call may overwrite what it returned.
            return {
                name: out.detach().to(stored if out.is_floating_point() else out.dtype, copy=True)
                for name, out in call(model).items()
            }

    def _pixels(self, model: DeviceModel, prepared: Tensor) -> Tensor:
        if isinstance(model.owner, Uint8Model):
            return prepared.to(self.device, non_blocking=prepared.is_pinned())
        return to_unit_range(prepared, self.device).to(model.input_dtype)

    def _to_outputs(self, result: Any, count: int | None) -> Outputs:
        """Convert what a model returned to named tensors, or raise `EncoderError`.

        Every output must have `count` rows. If `count` is None, they must all have equally many.
        """
        # diffusers' VAEs return their posterior under `latent_dist`.
        posterior = getattr(result, "latent_dist", result)
        if hasattr(posterior, "logvar") and isinstance(getattr(posterior, "mean", None), Tensor):
            result = {"mu": posterior.mean, "logvar": posterior.logvar}
        elif hasattr(result, "_asdict"):
            result = result._asdict()
        is_named = isinstance(result, Mapping) and len(result) > 0
        outputs: Outputs = {}
        for name, value in (result if is_named else {"": result}).items():
            if is_named and (not isinstance(name, str) or not name or "/" in name):
                raise EncoderError(
                    f"The encoder has an output {name!r}. Name it with text, without /."
                )
            what = f"output {name!r}" if is_named else "output"
            output = torch.tensor(value) if isinstance(value, np.ndarray) else value
            is_dense = isinstance(output, Tensor) and output.layout == torch.strided
            if not is_dense or output.is_complex():
                raise EncoderError(
                    f"The encoder's {what} is a {type(value).__name__}. Return a dense, real "
                    "tensor, or a dict of them, such as `mu` and `logvar`."
                )
            rows = (count,) if count else next(iter(outputs.values()), output).shape[:1]
            if not output.ndim or output.shape[:1] != rows or not output.numel():
                needed = f"one row for each of the {count} {self.item}s" if count else "its rows"
                raise EncoderError(
                    f"The encoder's {what} has shape {list(output.shape)}. Return {needed} along "
                    "the first axis of every output."
                )
            outputs[name] = output
        return outputs


def concatenate(parts: list[Outputs]) -> Outputs:
    """Concatenate the rows of several calls, for each output."""
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode within the block only, since the user may go on training it."""
    training = [part for part in module.modules() if part.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True
