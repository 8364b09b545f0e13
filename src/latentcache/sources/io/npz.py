"""Read the arrays of an `.npz` file a few rows at a time, and never unpickle one."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from latentcache._util import limits, text
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.io.arrays import LazyArray, LazyArrays

_PICKLED = (
    "it holds pickled objects, which could run any code when read; save each of its values as an "
    "array of numbers or strings, whose dtype is not `object`"
)


@contextmanager
def open_npz(file: Path, *, scalars: bool = False) -> Iterator[LazyArrays]:
    """Open the arrays of an `.npz` file by name, for use in one thread.

    An array that was saved without a name is named after the file. With `scalars`, only the
    scalars are opened, each as an array of one row. Otherwise they are left out.
    """
    with zipfile.ZipFile(file) as archive, ExitStack() as members:
        arrays = {}
        for entry in archive.infolist():
            if not entry.filename.endswith(".npy"):
                continue
            name = file.stem if entry.filename == "arr_0.npy" else entry.filename[: -len(".npy")]
            member = members.enter_context(archive.open(entry))
            shape, is_fortran, dtype = read_header(member)
            if dtype.hasobject:
                arrays[name] = LazyArray.unreadable(_PICKLED)
            elif scalars != bool(shape):
                declared, stored = (
                    math.prod(shape) * dtype.itemsize,
                    entry.file_size - member.tell(),
                )
                if declared > stored or min(shape, default=0) < 0:
                    raise ValueError(
                        f"{name} has the shape {list(shape)}, and only {text.size(stored)} of data"
                    )
                arrays[name] = _lazy_array(file, member, shape or (1,), is_fortran, dtype)
        yield arrays


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    """Return the shape of a `.npy` array, whether it is in Fortran order, and its type."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _lazy_array(
    file: Path,
    member: IO[bytes],
    shape: tuple[int, ...],
    is_fortran: bool,
    dtype: np.dtype[np.generic],
) -> LazyArray:
    """Wrap the array whose header has just been read from `member`."""
    offset, row_bytes = member.tell(), math.prod(shape[1:]) * dtype.itemsize

    def read(start: int, stop: int) -> Array:
        limits.require_bytes((stop - start) * row_bytes, limits.READ_BYTES, "an array")
        member.seek(offset + start * row_bytes)
        content = member.read((stop - start) * row_bytes)
        if len(content) < (stop - start) * row_bytes:
            raise SourceError(f"{file.name} is truncated")
        order = "F" if is_fortran else "C"
        return np.ndarray((stop - start, *shape[1:]), dtype, content, order=order)  # type: ignore[arg-type]

    return LazyArray(
        rows=shape[0],
        shape=shape[1:],
        dtype=dtype,
        # In Fortran order, every row is spread over the whole array.
        fetch=(lambda start, stop: read(0, shape[0])[start:stop]) if is_fortran else read,
        files=lambda start, stop: (file,),
        chunk_rows=max(1, shape[0]) if is_fortran else 1,
    )
