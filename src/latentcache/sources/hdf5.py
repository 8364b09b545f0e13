"""stable-worldmodel's HDF5: flat root datasets, with `ep_len` and `ep_offset`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from latentcache import text
from latentcache.errors import SourceError
from latentcache.hashing import stamp
from latentcache.receipts import exported_files
from latentcache.sources.arrays import ArraySource, Flat
from latentcache.sources.base import Source

_SUFFIXES = (".h5", ".hdf5")
_BOUNDS = ("ep_offset", "ep_len")
_DEEPEST = 4


def detect(path: Path) -> Source | None:
    if path.is_dir():
        found = sorted(file for file in path.iterdir() if file.suffix in _SUFFIXES)
        exported = exported_files(path)
        found = [file for file in found if file.name not in exported] or found
        if len(found) > 1:
            names = text.listing(file.name for file in found[:5])
            raise SourceError(f"{path} holds several HDF5 files ({names}). Name one of them.")
        return detect(found[0]) if found else None

    import h5py
    import hdf5plugin  # noqa: F401  (registers Blosc and other filters)

    if path.suffix not in _SUFFIXES and not h5py.is_hdf5(path):
        return None
    opened = stamp([path])
    file = h5py.File(path, "r")
    if not all(name in file for name in _BOUNDS):
        names = text.listing(list(file)[:10])
        file.close()
        raise SourceError(
            f"{path} is not in stable-worldmodel's layout: it needs `ep_len` and `ep_offset` at "
            f"its root, and has {names}. Convert it, or name another dataset."
        )

    def datasets(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        """Follows links to datasets, which h5py's own walk leaves out."""
        for name, node in group.items():
            if isinstance(node, h5py.Dataset) and node.shape:
                yield prefix + name, node
            elif isinstance(node, h5py.Group) and prefix.count("/") < _DEEPEST:
                yield from datasets(node, f"{prefix}{name}/")

    return ArraySource(
        format="swm-hdf5",
        path=path,
        arrays={
            name: _flat(path, node) for name, node in datasets(file, "") if name not in _BOUNDS
        },
        starts=file["ep_offset"][:].astype(int).tolist(),
        lengths=file["ep_len"][:].astype(int).tolist(),
        opened=opened,
        close=file.close,
    )


def _flat(path: Path, dataset: Any) -> Flat:
    # The bytes may lie in other files, which can change while this one does not.
    pieces = dataset.virtual_sources() if dataset.is_virtual else []
    others = [path.parent / piece.file_name for piece in pieces if piece.file_name != "."]
    others += [Path(name).absolute() for name, _, _ in dataset.external or ()]
    files = tuple(dict.fromkeys([path, Path(dataset.file.filename), *others]))
    return Flat(
        rows=len(dataset),
        shape=dataset.shape[1:],
        dtype=dataset.dtype,
        fetch=lambda start, stop: dataset[start:stop],
        files=lambda start, stop: files,
        chunk=dataset.chunks[0] if dataset.chunks else 1,
    )
