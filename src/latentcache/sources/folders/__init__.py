"""Folders of videos, or of numbered images."""

from pathlib import Path

from latentcache.errors import require_flag
from latentcache.sources.base import Source, read_fps
from latentcache.sources.folders.naming import arrange
from latentcache.sources.folders.walk import media_under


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
    from latentcache.sources.folders.source import FolderSource, open_swm

    require_flag(timestamps=timestamps)
    if path.is_dir() and (path / "ep_len.npz").exists():
        return open_swm(path, arranged, read_fps(fps), task)
    return FolderSource(path, arranged, read_fps(fps), task, counted=not timestamps)
