"""Reads and writes openpi's messages, which are msgpack maps that may hold NumPy arrays."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from latentcache._util import text
from latentcache._util.types import Json
from latentcache.errors import UsageError

_MOST_CONTAINERS, _LONGEST_LIST, _LARGEST_MAP = 1024, 4096, 256
"""An empty map takes one byte in a message and 64 in memory, so these are limited too."""
_EXPECTED = "Send a binary msgpack map from names to arrays, as openpi's client does."


def pack(message: Json) -> bytes:
    content: bytes = msgpack.packb(message, default=_pack_array)
    return content


def unpack(content: bytes | str) -> Json:
    """Parse a request. Raises `UsageError` for anything but a map of plain values and arrays."""
    if isinstance(content, str):
        raise UsageError(f"The message is text. {_EXPECTED}")
    containers = itertools.count(1)

    def convert(container: Any) -> Any:
        if next(containers) > _MOST_CONTAINERS:
            raise ValueError(f"it has more than {_MOST_CONTAINERS:,} lists and maps")
        return _unpack_array(container) if isinstance(container, dict) else container

    try:
        message = msgpack.unpackb(
            content,
            object_hook=convert,
            list_hook=convert,
            max_array_len=_LONGEST_LIST,
            max_map_len=_LARGEST_MAP,
        )
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        cause = (
            f"an array has no {error}" if isinstance(error, KeyError) else text.first_line(error)
        )
        raise UsageError(f"The message cannot be read: {cause}. {_EXPECTED}") from None
    if not isinstance(message, dict):
        raise UsageError(f"The message is of type {type(message).__name__}. {_EXPECTED}")
    return message


def flatten(observation: Mapping[Any, Any], prefix: str = "") -> Json:
    """Join the names of nested maps, so that `{"images": {"top": x}}` gives `images.top`."""
    flat: Json = {}
    for name, value in observation.items():
        path = f"{prefix}{name.decode(errors='replace') if isinstance(name, bytes) else name}"
        flat |= flatten(value, f"{path}.") if isinstance(value, dict) else {path: value}
    return flat


def _pack_array(array: np.ndarray) -> dict[bytes, Any]:
    layout = {b"dtype": array.dtype.str, b"shape": array.shape}
    return {b"__ndarray__": True, b"data": array.tobytes(), **layout}


def _unpack_array(entries: dict[Any, Any]) -> Any:
    """Return the array or NumPy scalar that a map stands for, or else the map."""
    if not entries.keys() & {b"__ndarray__", b"__npgeneric__"}:
        return entries
    name, data = entries[b"dtype"], entries[b"data"]
    if not isinstance(name, str) or (dtype := np.dtype(name)).kind not in "biufU":
        raise ValueError(f"an array has the type {name!r}, and must hold numbers or text")
    if b"__npgeneric__" in entries:
        return dtype.type(data)
    shape = tuple(entries[b"shape"])
    if len(data) != math.prod(map(int, shape)) * dtype.itemsize:
        raise ValueError(f"an array of {dtype} {list(shape)} has {len(data):,} bytes")
    return np.frombuffer(data, dtype).reshape(shape)
