"""Find HDF5 files, and read their datasets as arrays.

In this module, a "dataset" is what HDF5 calls one: a single array in a file. h5py is imported
inside the functions, so that it is not loaded for a path without HDF5 files.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from latentcache._util import limits
from latentcache._util.export_records import exported_files
from latentcache.sources import names
from latentcache.sources.io.arrays import LazyArray, LazyArrays

_MAGIC_BYTES = b"\x89HDF\r\n\x1a\n"
_MAX_DEPTH = 4


def hdf5_files(path: Path, *, exported: bool = False) -> list[Path]:
    """Return `[path]` if it is an HDF5 file, or the HDF5 files in it if it is a folder.

    In a folder, `exported` chooses between the files that `export` wrote and all the others.
    """
    if path.is_file():
        with path.open("rb") as file:
            is_hdf5 = names.is_hdf5(path.name) or file.read(8) == _MAGIC_BYTES
        return [path] if is_hdf5 else []
    files = names.visible_files(file for file in path.glob("*") if names.is_hdf5(file.name))
    exports = exported_files(path)
    return [file for file in files if (file.name in exports) == exported]


def open_file(path: Path) -> Any:
    import h5py
    import hdf5plugin  # noqa: F401  (registers Blosc and other compression filters)

    return h5py.File(path, "r")


def is_group(node: object) -> bool:
    import h5py

    return isinstance(node, h5py.Group)


def root_names(files: list[Path]) -> list[str]:
    """Return the names at the root of the first file that opens. A group's name ends with `/`."""
    for file in files:
        with suppress(OSError), open_file(file) as root:
            return [f"{name}/" if is_group(root.get(name)) else name for name in root]
    return []


def arrays_in(group: Any, file: Path, skip: Collection[str] = (), prefix: str = "") -> LazyArrays:
    """Return the datasets in a group of `file` and in its subgroups, by `prefix` and their path.

    Scalars are left out, and so are the datasets and groups whose paths are in `skip`.
    """
    arrays = {}
    # h5py's own `visit` would leave out links to datasets.
    for name in group:
        node = None if prefix + name in skip else group.get(name)
        if getattr(node, "shape", None):
            arrays[prefix + name] = _lazy_array(node, file)
        elif is_group(node) and prefix.count("/") < _MAX_DEPTH:
            arrays |= arrays_in(node, file, skip, f"{prefix}{name}/")
    return arrays


def read_list(dataset: Any) -> list[Any]:
    """Read a whole dataset that has at most one entry for each episode."""
    limits.require_count(dataset.size, limits.EPISODES, "episodes")
    return list(_lazy_array(dataset, Path()).read(0, len(dataset)).ravel()) if dataset.size else []


def episode_length(group: Any, file: Path, actions: str) -> int:
    """Return the number of rows in the dataset named `actions`, or else in the longest dataset."""
    if shape := getattr(group.get(actions), "shape", None):
        length = int(shape[0])
    else:
        length = max((array.rows for array in arrays_in(group, file).values()), default=0)
    limits.require_count(length, limits.FRAMES, "frames in an episode")
    return length


def _lazy_array(dataset: Any, file: Path) -> LazyArray:
    # A linked, virtual or external dataset keeps its bytes in other files, which can change while
    # this one does not.
    parts = dataset.virtual_sources() if dataset.is_virtual else []
    others = [file.parent / part.file_name for part in parts if part.file_name != "."]
    others += [Path(name).absolute() for name, _, _ in dataset.external or ()]
    files = tuple(dict.fromkeys([file, Path(dataset.file.filename), *others]))
    chunk_shape = dataset.chunks or (1,)

    def fetch(start: int, stop: int) -> Any:
        chunk_bytes = math.prod(chunk_shape) * dataset.dtype.itemsize
        limits.require_bytes(chunk_bytes, limits.READ_BYTES, "a chunk")
        return dataset[start:stop]

    return LazyArray(
        rows=dataset.shape[0],
        shape=dataset.shape[1:],
        dtype=dataset.dtype,
        fetch=fetch,
        files=lambda start, stop: files,
        chunk_rows=chunk_shape[0],
    )
