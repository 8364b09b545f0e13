"""Folders of videos, or of numbered images."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from latentcache._util import limits, text
from latentcache._util.hashing import CACHE_MARKER
from latentcache.errors import SourceError, require_flag
from latentcache.sources.base import Source, read_fps, read_task
from latentcache.sources.folders.patterns import arrange, arrange_swm
from latentcache.sources.names import IMAGES, VIDEOS


def detect(
    path: Path,
    *,
    pattern: str | None = None,
    fps: float | None = None,
    task: str | None = None,
    timestamps: bool = False,
) -> Source | None:
    root, found = (path, media_under(path)) if path.is_dir() else (path.parent, [path.name])
    if not (arranged := arrange(root, found, None if pattern is None else str(pattern))):
        return None
    from latentcache.sources.folders.source import FolderSource

    require_flag(timestamps=timestamps)
    return FolderSource(path, arranged, read_fps(fps), read_task(task), counted=not timestamps)


def detect_swm(path: Path, *, fps: float | None = None, task: str | None = None) -> Source | None:
    if not (path / "ep_len.npz").exists():
        return None
    from latentcache.sources.folders.swm import open_swm

    return open_swm(path, arrange_swm(media_under(path)), read_fps(fps), read_task(task))


_DEEPEST = 5
_OF_OTHER_FORMATS = ("meta/info.json", "meta/episode_ends", "_versions", "frames.npy", "ep_len.npz")
_OF_ALOHA = re.compile(r"episode_[0-9]+\.hdf5")


def walk(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder's path from `root`, ending in a slash, and the files in it."""
    waiting = [("", frozenset[str]())]
    while waiting:
        prefix, above = waiting.pop()
        if (real := os.path.realpath(root / prefix)) in above:  # A link back up.
            continue
        with os.scandir(root / prefix) as listed:
            entries = [entry for entry in listed if not entry.name.startswith((".", "__MACOSX"))]
        if all(entry.name != CACHE_MARKER for entry in entries):
            yield prefix, [entry.name for entry in entries if not entry.is_dir()]
            inner = (entry.name for entry in entries if entry.is_dir())
            if prefix.count("/") < _DEEPEST:
                waiting += [(f"{prefix}{name}/", above | {real}) for name in sorted(inner)[::-1]]


def media_under(root: Path) -> list[str]:
    """Refuses the videos of other formats, which would be read here without their rows."""
    media: list[str] = []
    for prefix, files in walk(root):
        if prefix and (_is_dataset(root / prefix) or any(map(_OF_ALOHA.fullmatch, files))):
            here = root / prefix
            others = {here.name, *(p.name for p in here.parent.iterdir() if _is_dataset(p))}
            raise SourceError(
                f"{root} holds datasets, such as {here} (of: {text.listing(others)}). "
                "Name one of them."
            )
        if prefix.startswith("data/chunk-") and any(name.endswith(".parquet") for name in files):
            raise SourceError(
                f"{root} looks like a LeRobot dataset, and has no meta/info.json. Fetch its meta "
                "folder."
            )
        media += [prefix + name for name in files if name.lower().endswith(VIDEOS + IMAGES)]
        limits.require_count(len(media), limits.FILES, "files or more")
    return media


def _is_dataset(folder: Path) -> bool:
    return any(os.path.exists(folder / mark) for mark in _OF_OTHER_FORMATS)
