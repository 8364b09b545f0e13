"""Stores the weights of a user's own encoder, and puts them into one that its code has rebuilt."""

import importlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from torch import Tensor, nn

from latentcache._util import text
from latentcache.bundle import module_state, serialization
from latentcache.encoders.base import DeviceModel
from latentcache.encoders.held import Holdings
from latentcache.errors import BundleError

_WEIGHTS, _HELD = "encoder.safetensors", "held.safetensors"


def store(model: DeviceModel, folder: Path, *, with_held: bool) -> None:
    """Write the weights of the model's module, and with `with_held` those that its code holds."""
    serialization.write(folder / _WEIGHTS, dict(model.module.state_dict()))
    if with_held:
        held = Holdings(model.call, model.module).weights
        states = {
            n: dict(v.state_dict()) if isinstance(v, nn.Module) else v for n, v in held.items()
        }
        kept = {n: state for n, state in states.items() if serialization.is_serializable(state)}
        serialization.write(folder / _HELD, kept)


def restore(model: DeviceModel, folder: Path, *, with_held: bool) -> None:
    """Undo `store`. Raises `BundleError` if the weights do not fit the model."""
    _restore_module(model.module, serialization.read(folder / _WEIGHTS))
    stored = serialization.read(folder / _HELD) if with_held else {}
    held = Holdings(model.call, model.module).weights if stored else {}
    for name, state in stored.items():
        value = held.get(name)
        if isinstance(value, nn.Module) and isinstance(state, dict):
            _restore_module(value, state)
        elif isinstance(value, Tensor) and isinstance(state, Tensor):
            value.data = state.to(value.device)
        elif isinstance(value, np.ndarray) and value.shape == np.shape(state):
            if value.flags.writeable:
                value[...] = state
        else:
            raise _misfit(f"It has no {name!r} of that kind, and holds: {text.listing(held)}.")


def without_timm_downloads() -> AbstractContextManager[object]:
    """Return a context in which timm builds a model with `pretrained=True`, and loads nothing."""
    importlib.import_module("timm")  # If it is missing, the error then names timm itself.
    return mock.patch("timm.models._builder.load_pretrained")


def _restore_module(module: nn.Module, state: dict[str, Any]) -> None:
    """Load a `state_dict`, and leave the module on its device."""
    tensors = (value for value in module.state_dict().values() if isinstance(value, Tensor))
    device = next((tensor.device for tensor in tensors), None)
    try:
        module_state.restore(module, state)
    except BundleError as error:
        raise _misfit(f"{' '.join(str(error.__cause__).split()):.600}") from error
    module.to(device)


def _misfit(cause: str) -> BundleError:
    return BundleError(
        f"The encoder's weights do not fit the model that its code builds. {cause} Give "
        "encoder_build= a function that builds the same architecture, with the same names."
    )
