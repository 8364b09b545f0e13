"""stable-worldmodel's Lance tables."""

from pathlib import Path

from latentcache.sources import names
from latentcache.sources.base import Source


def detect(path: Path) -> Source | None:
    tables = filter(is_table, names.visible(path.glob("*.lance")))
    found = [table for table in tables if not table.stem.endswith(("_videos", "_episodes"))]
    if not (table := path if is_table(path) else names.only(found, path, "Lance tables")):
        return None
    from latentcache.sources.lance.table import open_lance

    return open_lance(table)


def is_table(path: Path) -> bool:
    return (path / "_versions").is_dir()
