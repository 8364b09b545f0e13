"""Reads and writes safetensors files.

The store must write a tensor piece by piece, and read it as a memory-mapped NumPy array. The
`safetensors` library can do neither, and the format is simple: the length of a JSON header, the
header, and then the tensors' bytes.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.hashing import array_bytes
from latentcache._util.types import Array
from latentcache.store.memory_map import map_file

TensorSpecs = Mapping[str, tuple[str, tuple[int, ...]]]
"""The dtype and shape of each tensor by name, in the order in which the file stores them."""

CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
"""The safetensors code for each dtype that can be stored."""
_DTYPES = {code: name for name, code in CODES.items()}


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype with this name, which may be "bfloat16"."""
    if name == "bfloat16":
        # This import registers the name with NumPy. It is slow, so it is done only when needed.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def nbytes(dtype: str, shape: tuple[int, ...]) -> int:
    """Return the size of a tensor, without the slow import that bfloat16 would need."""
    return (2 if dtype == "bfloat16" else np.dtype(dtype).itemsize) * math.prod(shape)


def nonfinite_rows(array: Array) -> Array:
    """Return the positions of the rows that hold NaN or infinity, each once and in order."""
    finite = np.isfinite(array)
    if finite.all():
        return np.empty(0, np.int64)
    rows: Array = np.flatnonzero(~finite) // math.prod(array.shape[1:])
    return rows[np.diff(rows, prepend=-1) > 0]


def header(layout: TensorSpecs, metadata: Mapping[str, str], *, multiple_of: int = 8) -> bytes:
    """Return the bytes before the first tensor, padded with spaces to a multiple of that size."""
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
    """Return the bytes of a whole file, without metadata."""
    return b"".join(pieces(tensors, {}))


def pieces(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> Iterator[memoryview]:
    """Yield a file's header and then each tensor's bytes, without copying contiguous arrays."""
    # Tensors with wider types come first, so that each starts at a multiple of its item size.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    yield memoryview(header({name: (a.dtype.name, a.shape) for name, a in ordered}, metadata))
    yield from (array_bytes(array) for _, array in ordered)


class MappedFile(NamedTuple):
    """A file's bytes in memory, and the state of the file at the time when it was mapped."""

    memory: Array
    stat: os.stat_result


class TensorFile:
    """A safetensors file whose header has been read.

    `layout` gives each tensor's dtype and shape, and `offsets` the position of its first byte in
    the file. The constructor raises `ValueError` if the header is damaged, or disagrees with the
    size of the file. Pass `whole=False` to skip the check of the size, and read a truncated file.
    """

    def __init__(self, path: Path, *, whole: bool = True) -> None:
        self.path = path
        size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            data_start = 8 + length
            if data_start > size:
                raise ValueError("its header is cut short")
            body = file.read(length)
        try:
            entries = json.loads(body)
            self.metadata: dict[str, str] = entries.pop("__metadata__", {})
            self.specs = {n: (_DTYPES[e["dtype"]], tuple(e["shape"])) for n, e in entries.items()}
            self.offsets = {n: data_start + int(e["data_offsets"][0]) for n, e in entries.items()}
            ends = (self.offsets[name] + nbytes(*self.specs[name]) for name in entries)
            needed = max(ends, default=data_start)
            if min(self.offsets.values(), default=data_start) < data_start:
                raise ValueError("a tensor begins inside the header")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError("its header is garbled") from error
        if whole and size != needed:
            raise ValueError(f"it has {size:,} bytes, and should have {needed:,}")

    def read(self, name: str) -> Array:
        """Read a whole tensor into memory."""
        dtype, shape = self.specs[name]
        count, offset = math.prod(shape), self.offsets[name]
        return np.fromfile(self.path, numpy_dtype(dtype), count, offset=offset).reshape(shape)

    def map(self, name: str) -> Array:
        """Return a read-only view of a tensor, whose pages are read from disk as they are used."""
        dtype, shape = self.specs[name]
        return np.ndarray(shape, numpy_dtype(dtype), self.mapping.memory, self.offsets[name])

    @cached_property
    def mapping(self) -> MappedFile:
        """The file's memory map, which all its tensors share. The first use maps the file."""
        with self.path.open("rb") as file:
            stat = os.fstat(file.fileno())
            return MappedFile(map_file(file.fileno(), stat.st_size), stat)
