"""LeRobot datasets of the versions 2.0, 2.1 and 3.0.

`dataset` has the source. It uses `meta` to read the metadata, `locations` and `templates` to find
an episode's files, `parquet` to read its rows, and `language` to read its subtasks.
"""

from pathlib import Path

from latentcache.errors import SourceError, require_flag
from latentcache.sources.base import Source


def detect(path: Path, *, subtasks: bool = True) -> Source | None:
    """Open `path` if it is a folder with a `meta/info.json`.

    `subtasks` says whether the subtasks in `language_persistent` become segments.
    """
    if not (path / "meta" / "info.json").is_file():
        return None
    if next(path.glob("*.lance"), None) and not (path / "data").exists():
        raise SourceError(
            f"{path} is a LeRobot dataset that was converted to Lance. Name the one that it was "
            "made from, with its Parquet files."
        )
    # Imported here, so that pyarrow is not loaded for other formats.
    from latentcache.sources.lerobot.dataset import LeRobotSource

    require_flag(subtasks=subtasks)
    return LeRobotSource(path, subtasks=subtasks)
