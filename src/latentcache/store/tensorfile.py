"""The safetensors container.

Its own library can neither write a tensor piece by piece nor give NumPy a mapped view, and
the store depends on both. The container is simple: a length, a JSON header, then the bytes.
"""

import json
import math
import mmap
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util.hashing import raw
from latentcache._util.types import Array

Layout = Mapping[str, tuple[str, tuple[int, ...]]]
"""Tensors in file order, each with its dtype's name and its shape."""

CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in CODES.items()}


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (slow to import; it teaches NumPy the name)
    return np.dtype(name)


def nbytes(dtype: str, shape: tuple[int, ...]) -> int:
    return (2 if dtype == "bfloat16" else np.dtype(dtype).itemsize) * math.prod(shape)


def nonfinite_rows(array: Array) -> Array:
    """The positions of the rows that hold NaN or infinity."""
    finite = np.isfinite(array)
    if finite.all():
        return np.empty(0, np.int64)
    rows: Array = np.flatnonzero(~finite) // math.prod(array.shape[1:])
    return rows[np.diff(rows, prepend=-1) > 0]


def header(layout: Layout, metadata: Mapping[str, str], *, multiple_of: int = 8) -> bytes:
    """Everything before the first tensor, padded with spaces to a multiple of some size."""
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, (dtype, shape) in layout.items():
        end = offset + nbytes(dtype, shape)
        entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": (offset, end)}
        offset = end
    body = json.dumps(entries, separators=(",", ":")).encode()
    body += b" " * (-(len(body) + 8) % multiple_of)
    return len(body).to_bytes(8, "little") + body


def serialize(tensors: Mapping[str, Array]) -> bytes:
    return b"".join(pieces(tensors, {}))


def pieces(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> Iterator[memoryview]:
    # Wide types first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    yield memoryview(header({name: (a.dtype.name, a.shape) for name, a in ordered}, metadata))
    yield from (raw(array) for _, array in ordered)


class TensorFile:
    """A file's header, read and checked against its size. Raises `ValueError` if damaged."""

    def __init__(self, path: Path, *, whole: bool = True) -> None:
        self.path = path
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if 8 + length > size:
                raise ValueError("its header is cut short")
            body = file.read(length)
        try:
            entries = json.loads(body)
            self.metadata: dict[str, str] = entries.pop("__metadata__", {})
            self.layout = {n: (_NAMES[e["dtype"]], tuple(e["shape"])) for n, e in entries.items()}
            self.offsets = {n: 8 + length + int(e["data_offsets"][0]) for n, e in entries.items()}
            ends = (self.offsets[n] + nbytes(*self.layout[n]) for n in entries)
            needed = max(ends, default=8 + length)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError("its header is garbled") from error
        if whole and size != needed:
            raise ValueError(f"it has {size:,} bytes, and should have {needed:,}")

    def read(self, name: str) -> Array:
        dtype, shape = self.layout[name]
        offset = self.offsets[name]
        return np.fromfile(self.path, numpy_dtype(dtype), math.prod(shape), offset=offset).reshape(
            shape
        )

    def map(self, name: str) -> Array:
        """A read-only view of a tensor, paged in on use."""
        dtype, shape = self.layout[name]
        return np.ndarray(shape, numpy_dtype(dtype), self._memory, self.offsets[name])

    @cached_property
    def _memory(self) -> mmap.mmap:
        """One for all tensors, since each map holds the file open."""
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
