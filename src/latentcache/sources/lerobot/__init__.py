"""LeRobot datasets of the versions 2.0, 2.1 and 3.0.

`dataset` has the source. It uses `meta` to read the metadata, `locations` and `templates` to find
an episode's files, and `parquet` to read its rows.
"""

from pathlib import Path

from latentcache.errors import SourceError
from latentcache.sources.base import Source


def detect(path: Path) -> Source | None:
    """Open `path` if it is a folder with a `meta/info.json`."""
    if not (path / "meta" / "info.json").is_file():
        return None
    if next(path.glob("*.lance"), None) and not (path / "data").exists():
        raise SourceError(
            f"{path} is a LeRobot dataset that was converted to Lance. Name the one that it was "
            "made from, with its Parquet files."
        )
    # Imported here, so that pyarrow is not loaded for other formats.
    from latentcache.sources.lerobot.dataset import LeRobotSource

    return LeRobotSource(path)
