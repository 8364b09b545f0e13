"""Stores nested tensors, arrays and plain values in one safetensors file, without pickle.

The file's metadata entry `structure` describes the nesting in JSON. None, numbers, booleans and
text stand there as themselves. Every other value is an object with one key, which names its kind:
`{"tuple": [1, 2]}` is a tuple, and `{"array": "mean"}` is the file's array of that name.
"""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcache._util.arrays import to_array, to_tensor
from latentcache._util.types import Array
from latentcache.store import tensorfile
from latentcache.store.tensorfile import TensorFile

_JSON_TYPES = (type(None), bool, int, float, str)
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "size": torch.Size}


def is_serializable(value: Any) -> bool:
    """Return whether `write` can store a value, with everything in it."""
    if isinstance(value, Tensor):
        dtype = str(value.dtype.to_real()).removeprefix("torch.")
        is_lazy = torch.nn.parameter.is_lazy(value)
        return value.layout == torch.strided and dtype in tensorfile.CODES and not is_lazy
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name in tensorfile.CODES
    if type(value) in (dict, OrderedDict):
        return all(map(is_serializable, (*value, *value.values())))
    if type(value) in _CONTAINERS.values():
        return all(map(is_serializable, value))
    return type(value) in (*_JSON_TYPES, torch.dtype)


def write(file: Path, value: Any, device: torch.device | None = None) -> None:
    """Store a value. Raises `TypeError` if it is not serializable.

    Tensors that are on `device` are marked, and `read` moves them to its own `device`. All others
    are read to the CPU.
    """
    arrays: dict[str, Array] = {}

    def store(array: Array, name: str) -> str:
        """Add an array to the file, and return the unused name that it got."""
        while name in arrays or name in ("", "__metadata__"):
            name += "_"
        arrays[name] = array
        return name

    def pack(value: Any, name: str) -> Any:
        """Return a value's JSON. `name` is the dotted path to it, which names its arrays."""
        if isinstance(value, dict):
            paths = ((key, f"{name}.{key}" if name else str(key)) for key in value)
            return {"dict": [[pack(key, path), pack(value[key], path)] for key, path in paths]}
        for kind, container in _CONTAINERS.items():
            if type(value) is container:
                return {kind: [pack(item, f"{name}.{at}") for at, item in enumerate(value)]}
        if not is_serializable(value):
            raise TypeError(f"{name} is a {type(value).__name__}")
        if isinstance(value, Tensor):
            tensor = value.detach().cpu().resolve_conj()
            real = to_array(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
            return {"tensor": [store(real, name), tensor.is_complex(), value.device == device]}
        if isinstance(value, np.ndarray | np.generic):
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: store(np.asarray(value, value.dtype.name), name)}
        return {"dtype": str(value).removeprefix("torch.")} if type(value) is torch.dtype else value

    metadata = {"structure": json.dumps(pack(value, ""))}
    with file.open("wb") as opened:
        opened.writelines(tensorfile.pieces(arrays, metadata))


def read(file: Path, device: torch.device | None = None) -> Any:
    """Return the stored value. A damaged file raises `ValueError`, `KeyError` or `TypeError`."""
    stored = TensorFile(file)

    def unpack(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        [(kind, content)] = node.items()
        if kind == "dict":
            return {unpack(key): unpack(value) for key, value in content}
        if kind == "tensor":
            name, is_complex, was_on_device = content
            tensor = to_tensor(stored.read(name))
            tensor = torch.view_as_complex(tensor) if is_complex else tensor
            return tensor.to(device) if was_on_device and device else tensor
        if kind in ("array", "scalar"):
            return stored.read(content) if kind == "array" else stored.read(content)[()]
        return vars(torch)[content] if kind == "dtype" else _CONTAINERS[kind](map(unpack, content))

    return unpack(json.loads(stored.metadata["structure"]))
