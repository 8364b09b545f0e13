"""What encoders of every kind share: running a model exactly, and checking what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from latentcache._util.kinds import Reads
from latentcache._util.types import Array
from latentcache._util.user_code import explain_failure
from latentcache.encoders.devices import without_tf32
from latentcache.encoders.preprocess import prepare, to_unit_range
from latentcache.encoders.settings import Settings, Size
from latentcache.errors import EncoderError

Outputs = dict[str, Tensor]
"""By name. A model that returns a bare tensor has one output, named ""."""
Batch = Any
"""A tensor or a list, with one item for each input."""
COUNTS = "/counts"
"""The output that says how many rows each item gave, where that need not be one."""


class Model:
    """A loaded module or callable, on its device."""

    def __init__(self, call: Callable[..., Any], device: torch.device) -> None:
        self.call = call
        # A bound method, such as `vae.encode`, brings its module along.
        self.owner: Any = getattr(call, "__self__", call)
        self.module = self.owner if isinstance(self.owner, nn.Module) else nn.Module()
        kinds = {p.dtype for p in self.module.parameters() if p.is_floating_point()}
        self.exact = all(kind.itemsize >= 4 for kind in kinds)
        """Whether the weights allow float32 arithmetic, which is the same on every device."""
        self.input_dtype = kinds.pop() if len(kinds) == 1 else torch.float32
        with explain_failure(f"Moving the encoder to {device}"):
            self.module.to(device)


class Encoder(ABC):
    """Encodes each item on its own, so callers may batch items as they like."""

    item: ClassVar[str]
    """What messages call one input."""

    def __init__(
        self, model: Callable[[], Model], settings: Settings, device: torch.device
    ) -> None:
        """`model` gives the model, and loads it if it is not in memory."""
        self.model, self.settings, self.device = model, settings, device

    @abstractmethod
    def canary(self, frame_size: Size | None, reads: Reads) -> Batch:
        """Fixed inputs like those of a stream, through the real preprocessing."""

    @abstractmethod
    def _call(self, model: Model, batch: Batch) -> Outputs: ...

    def prepare(self, frames: Array, reads: Reads) -> Array:
        """The part of the work that runs on the CPU. Any thread may call it."""
        return prepare(frames, self.settings.size_for(reads), self.settings)

    def encode(self, batch: Batch, *, exactly: bool = False) -> Outputs:
        """Map prepared items to outputs in their storage type, on the device.

        `exactly` computes and returns float32, whatever the settings say.
        """
        return self._run(lambda model: self._call(model, batch), exactly=exactly)

    def _run(self, call: Callable[[Model], Outputs], *, exactly: bool) -> Outputs:
        precision = "float32" if exactly else self.settings.precision
        stored = getattr(torch, "float32" if exactly else self.settings.dtype or "float32")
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
            # Copied, since a model may hand out a buffer that its next call overwrites.
            return {
                name: output.detach().to(
                    stored if output.is_floating_point() else output.dtype, copy=True
                )
                for name, output in call(model).items()
            }

    def _pixels(self, model: Model, prepared: Tensor) -> Tensor:
        return to_unit_range(prepared, self.device).to(model.input_dtype)

    def _named(self, result: Any, count: int | None) -> Outputs:
        """Check a model's result. Without a `count`, its outputs need only agree on one."""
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


def join(parts: list[Outputs]) -> Outputs:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    """The caller may go on to train the module, so its mode is put back."""
    training = [part for part in module.modules() if part.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True
