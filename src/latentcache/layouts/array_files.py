"""Writes `.npy` files one block at a time, and saves and safely loads torch files."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util.hashing import array_bytes
from latentcache._util.types import Array
from latentcache.errors import SourceError


def write_npy(path: Path, shape: tuple[int, ...], dtype: str, blocks: Iterable[Array]) -> None:
    """Write `blocks` one after another as one array, without holding them all in memory.

    The blocks are converted to `dtype`. Together they must have as many elements as `shape`.
    """
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        written = sum(file.write(array_bytes(block.astype(dtype, copy=False))) for block in blocks)
    assert written == math.prod(shape) * np.dtype(dtype).itemsize


def save_torch(path: Path, value: object) -> None:
    """Save a value with `torch.save`, so that the bytes do not depend on the file's name."""
    import torch

    # Given a path, torch would store the temporary name inside the file.
    with path.open("wb") as file:
        torch.save(value, file)


def load_torch(path: Path, *, mmap: bool = False) -> Any:
    """Load a torch file that holds only tensors, plain values and NumPy arrays of numbers.

    Raises `SourceError` for any other object, because unpickling it could run code.
    """
    import torch

    # These private NumPy functions unpickle arrays and scalars.
    rebuilders: Any = np.zeros(1).__reduce__()[0], np.float32().__reduce__()[0]
    allowed: list[Any] = [np.ndarray, np.dtype, *rebuilders]
    # Files written with NumPy 1 import the same functions from another module.
    allowed += [(each, f"numpy.core.multiarray.{each.__name__}") for each in rebuilders]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # Unpickling a damaged file can raise any type of exception.
        if named := re.search(r"GLOBAL (\S+)|got <class '([^']+)'", str(error)):
            raise SourceError(
                f"{path} holds a pickled {named[1] or named[2]}, and loading that could run code. "
                "Save it again with only tensors, NumPy arrays of numbers, and plain values."
            ) from None
        raise SourceError(
            f"{path} is not a whole file of `torch.save` ({type(error).__name__}). If it is empty "
            "or half written, or a Git LFS pointer, make or fetch it again."
        ) from error
