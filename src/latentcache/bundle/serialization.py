"""Tensors, arrays and plain values, nested, as one safetensors file and without pickle.

The file's `structure` is JSON. Whatever JSON lacks is an object there, whose one key is its kind.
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

_PLAIN = (type(None), bool, int, float, str)
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "size": torch.Size}


class Unpackable(TypeError):
    """Its message is the type that cannot be stored."""


def is_packable(value: Any) -> bool:
    if isinstance(value, Tensor):
        dtype = str(value.dtype.to_real()).removeprefix("torch.")
        is_lazy = torch.nn.parameter.is_lazy(value)
        return value.layout == torch.strided and dtype in tensorfile.CODES and not is_lazy
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name in tensorfile.CODES
    if type(value) in (dict, OrderedDict):
        return all(map(is_packable, (*value, *value.values())))
    if type(value) in _CONTAINERS.values():
        return all(map(is_packable, value))
    return type(value) in (*_PLAIN, torch.dtype)


def write(file: Path, value: Any, home: torch.device | None = None) -> None:
    """Tensors on the device `home` will be read to the reader's device, and others to the CPU."""
    arrays: dict[str, Array] = {}

    def store(array: Array, name: str) -> str:
        while name in arrays or name in ("", "__metadata__"):
            name += "_"
        arrays[name] = array
        return name

    def pack(value: Any, name: str) -> Any:
        if isinstance(value, dict):
            pairs = ((key, f"{name}.{key}" if name else str(key)) for key in value)
            return {"dict": [[pack(key, own), pack(value[key], own)] for key, own in pairs]}
        for kind, container in _CONTAINERS.items():
            if type(value) is container:
                return {kind: [pack(item, f"{name}.{at}") for at, item in enumerate(value)]}
        if not is_packable(value):
            raise Unpackable(f"{name} is a {type(value).__name__}")
        if isinstance(value, Tensor):
            plain = value.detach().cpu().resolve_conj()
            parts = torch.view_as_real(plain) if plain.is_complex() else plain
            stored = store(to_array(parts), name)
            return {"tensor": [stored, plain.is_complex(), value.device == home]}
        if isinstance(value, np.ndarray | np.generic):
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: store(np.asarray(value, value.dtype.name), name)}
        return {"dtype": str(value).removeprefix("torch.")} if type(value) is torch.dtype else value

    metadata = {"structure": json.dumps(pack(value, ""))}
    with file.open("wb") as opened:
        opened.writelines(tensorfile.pieces(arrays, metadata))


def read(file: Path, device: torch.device | None = None) -> Any:
    """Raises `ValueError`, `KeyError` or `TypeError` if the file is damaged."""
    stored = TensorFile(file)

    def unpack(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        [(kind, content)] = node.items()
        if kind == "dict":
            return {unpack(key): unpack(value) for key, value in content}
        if kind == "tensor":
            name, is_complex, follows = content
            tensor = to_tensor(stored.read(name))
            tensor = torch.view_as_complex(tensor) if is_complex else tensor
            return tensor.to(device) if follows and device else tensor
        if kind in ("array", "scalar"):
            return stored.read(content) if kind == "array" else stored.read(content)[()]
        return vars(torch)[content] if kind == "dtype" else _CONTAINERS[kind](map(unpack, content))

    return unpack(json.loads(stored.metadata["structure"]))
