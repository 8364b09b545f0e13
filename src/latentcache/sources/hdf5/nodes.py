"""An HDF5 file's datasets, as arrays."""

import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (registers Blosc and other filters)

from latentcache._util import limits
from latentcache._util.types import Array
from latentcache.sources.io.arrays import LazyArray

_DEEPEST = 4


def open_file(path: Path) -> Any:
    return h5py.File(path, "r")


def is_group(node: object) -> bool:
    return isinstance(node, h5py.Group)


def arrays_in(group: Any, path: Path, skip: Collection[str] = ()) -> dict[str, LazyArray]:
    def datasets(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        """Follows links to datasets, which h5py's own walk leaves out."""
        for name in group:
            node = None if prefix + name in skip else group.get(name)
            if isinstance(node, h5py.Dataset) and node.shape:
                yield prefix + name, node
            elif is_group(node) and prefix.count("/") < _DEEPEST:
                yield from datasets(node, f"{prefix}{name}/")

    return {name: _flat(path, node) for name, node in datasets(group, "")}


def read_listing(dataset: Any) -> list[Any]:
    """A dataset with an entry for each episode."""
    limits.require_count(dataset.size, limits.EPISODES, "episodes")
    return list(_flat(Path(), dataset).read(0, len(dataset)).ravel()) if dataset.size else []


def _flat(path: Path, dataset: Any) -> LazyArray:
    # The bytes may lie in other files, which can change while this one does not.
    pieces = dataset.virtual_sources() if dataset.is_virtual else []
    others = [path.parent / piece.file_name for piece in pieces if piece.file_name != "."]
    others += [Path(name).absolute() for name, _, _ in dataset.external or ()]
    files = tuple(dict.fromkeys([path, Path(dataset.file.filename), *others]))
    chunks = dataset.chunks or (1,)

    def fetch(start: int, stop: int) -> Array:
        nbytes = math.prod(chunks) * dataset.dtype.itemsize
        limits.require_bytes(nbytes, limits.READ_BYTES, "a chunk")
        rows: Array = dataset[start:stop]
        return rows

    return LazyArray(
        rows=dataset.shape[0],
        shape=dataset.shape[1:],
        dtype=dataset.dtype,
        fetch=fetch,
        files=lambda start, stop: files,
        chunk=chunks[0],
    )
