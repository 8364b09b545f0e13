"""Folders of videos, or of numbered images."""

from pathlib import Path

from latentcache.errors import require_flag
from latentcache.sources.base import Source, read_fps, read_task
from latentcache.sources.folders.patterns import arrange, arrange_swm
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
    from latentcache.sources.folders.source import FolderSource

    require_flag(timestamps=timestamps)
    return FolderSource(path, arranged, read_fps(fps), read_task(task), counted=not timestamps)


def detect_swm(path: Path, *, fps: float | None = None, task: str | None = None) -> Source | None:
    if not (path / "ep_len.npz").exists():
        return None
    from latentcache.sources.folders.swm import open_swm

    return open_swm(path, arrange_swm(media_under(path)), read_fps(fps), read_task(task))
