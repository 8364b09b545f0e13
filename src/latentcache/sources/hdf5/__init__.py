"""HDF5 files, in stable-worldmodel's, robomimic's or ALOHA's layout."""

from pathlib import Path

from latentcache._util.export_records import exported_files
from latentcache.sources import names
from latentcache.sources.base import Source, read_task

_SUFFIXES = (".h5", ".hdf5")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def hdf5_files(path: Path, *, exports: bool = False) -> list[Path]:
    """The file itself, or in a folder, either the exports or the others."""
    if path.is_file():
        with path.open("rb") as file:
            is_hdf5 = path.suffix.lower() in _SUFFIXES or file.read(8) == _SIGNATURE
        return [path] * is_hdf5
    found = names.visible(file for file in path.glob("*") if file.suffix.lower() in _SUFFIXES)
    exported = exported_files(path)
    return [file for file in found if (file.name in exported) == exports]


def detect_swm(path: Path) -> Source | None:
    return _open_swm(path, hdf5_files(path))


def detect_export(path: Path) -> Source | None:
    return _open_swm(path, hdf5_files(path, exports=True))


def _open_swm(path: Path, found: list[Path]) -> Source | None:
    if not _first_has(found, "ep_len", "ep_offset"):
        return None
    from latentcache.sources.hdf5.formats import open_swm

    return open_swm(names.only(found, path, "HDF5 files") or path)


def detect_robomimic(
    path: Path, *, task: str | None = None, fps: float | None = None
) -> Source | None:
    if not _first_has(found := hdf5_files(path), "data/"):
        return None
    from latentcache.sources.hdf5.formats import open_robomimic

    return open_robomimic(path, found, read_task(task), fps)


def detect_aloha(
    path: Path, *, task: str | None = None, fps: float = 50, bgr: bool = True
) -> Source | None:
    if not _first_has(found := hdf5_files(path), "observations/"):
        return None
    from latentcache.sources.hdf5.formats import open_aloha

    return open_aloha(path, found, read_task(task), fps, bgr)


def root_names(files: list[Path]) -> list[str]:
    """Of the first file that opens. A group's ends with a slash."""
    from latentcache.sources.hdf5.reader import is_group, open_file

    for at, file in enumerate(files, start=1):
        try:
            with open_file(file) as root:
                return [name + "/" * is_group(root.get(name)) for name in root]
        except OSError:
            if at == len(files):
                raise
    return []


def _first_has(files: list[Path], *wanted: str) -> bool:
    return bool(files) and set(wanted) <= set(root_names(files))
