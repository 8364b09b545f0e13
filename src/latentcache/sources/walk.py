"""Walk a dataset's folder and its subfolders."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from latentcache._util.export_records import EXPORT_RECORD, exported_files
from latentcache._util.hashing import CACHE_MARKER

_MAX_DEPTH = 5
_DATASET_MARKERS = ("meta/info.json", "meta/episode_ends", "_versions", "frames.npy", "ep_len.npz")


def walk(
    root: Path, enter: Callable[[str], bool] = lambda prefix: True
) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder's path from `root`, ending in a slash, and the names of its files.

    Hidden entries and caches are skipped. A subfolder for whose path `enter` returns false is
    yielded without any files, and is not listed.
    """

    def visit(prefix: str, ancestors: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
        # A link back to one of the folders above is not followed.
        if (real_path := os.path.realpath(root / prefix)) in ancestors:
            return
        with os.scandir(root / prefix) as listed:
            entries = [entry for entry in listed if not entry.name.startswith((".", "__MACOSX"))]
        if any(entry.name == CACHE_MARKER for entry in entries):
            return
        yield prefix, [entry.name for entry in entries if not entry.is_dir()]
        if prefix.count("/") < _MAX_DEPTH:
            for inner in sorted(f"{prefix}{entry.name}/" for entry in entries if entry.is_dir()):
                yield from visit(inner, [*ancestors, real_path]) if enter(inner) else [(inner, [])]

    return visit("", [])


def walk_without_exports(
    root: Path, enter: Callable[[str], bool] = lambda prefix: True
) -> Iterator[tuple[str, list[str]]]:
    """Do as `walk` does, but skip unreadable subfolders and the files that `export` wrote."""
    exported: set[str] = set()
    for prefix, files in walk(root, lambda p: os.access(root / p, os.R_OK | os.X_OK) and enter(p)):
        if os.path.exists(root / prefix / EXPORT_RECORD):
            exported |= {prefix + name for name in exported_files(root / prefix)}
        yield prefix, [name for name in files if prefix + name not in exported]


def is_dataset(folder: Path) -> bool:
    """Return whether a folder is a dataset of a format that a fixed file or subfolder marks."""
    return any(os.path.exists(folder / marker) for marker in _DATASET_MARKERS)
