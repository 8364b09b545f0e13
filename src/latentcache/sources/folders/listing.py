"""List the videos and images in a folder and its subfolders."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from latentcache._util import limits, text
from latentcache._util.hashing import CACHE_MARKER
from latentcache.errors import SourceError
from latentcache.sources.names import is_video_or_image

_MAX_DEPTH = 5
_DATASET_MARKERS = ("meta/info.json", "meta/episode_ends", "_versions", "frames.npy", "ep_len.npz")
"""A folder that contains one of these is a dataset in one of the other formats."""
_ALOHA_FILE = re.compile(r"episode_[0-9]+\.hdf5")


def list_media(root: Path) -> list[str]:
    """Return the paths of the videos and images under `root`, relative to it.

    It is an error if they belong to a dataset in another format, because they would be read here
    without that dataset's columns.
    """
    media: list[str] = []
    for prefix, files in _walk(root, prefix="", ancestors=[]):
        folder = root / prefix
        if prefix and (_is_dataset(folder) or any(map(_ALOHA_FILE.fullmatch, files))):
            datasets = {folder.name, *(p.name for p in folder.parent.iterdir() if _is_dataset(p))}
            raise SourceError(
                f"{root} holds datasets, such as {folder} (of: {text.listing(datasets)}). "
                "Name one of them."
            )
        if prefix.startswith("data/chunk-") and any(name.endswith(".parquet") for name in files):
            raise SourceError(
                f"{root} looks like a LeRobot dataset, and has no meta/info.json. Fetch its meta "
                "folder."
            )
        media += [prefix + name for name in files if is_video_or_image(name)]
        limits.require_count(len(media), limits.FILES, "files or more")
    return media


def _walk(root: Path, prefix: str, ancestors: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder's path from `root`, ending in a slash, and the names of its files.

    Hidden entries and caches are skipped. `ancestors` has the real paths of the folders above
    `prefix`, so that a link back to one of them is not followed.
    """
    if (real_path := os.path.realpath(root / prefix)) in ancestors:
        return
    with os.scandir(root / prefix) as listed:
        entries = [entry for entry in listed if not entry.name.startswith((".", "__MACOSX"))]
    if all(entry.name != CACHE_MARKER for entry in entries):
        yield prefix, [entry.name for entry in entries if not entry.is_dir()]
        if prefix.count("/") < _MAX_DEPTH:
            for name in sorted(entry.name for entry in entries if entry.is_dir()):
                yield from _walk(root, f"{prefix}{name}/", [*ancestors, real_path])


def _is_dataset(folder: Path) -> bool:
    return any(os.path.exists(folder / marker) for marker in _DATASET_MARKERS)
