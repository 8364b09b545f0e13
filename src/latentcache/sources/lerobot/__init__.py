"""LeRobot datasets, v2.0, v2.1 and v3.0."""

from pathlib import Path

from latentcache.errors import SourceError
from latentcache.sources.base import Source


def detect(path: Path) -> Source | None:
    if not (path / "meta" / "info.json").is_file():
        return None
    if next(path.glob("*.lance"), None) and not (path / "data").exists():
        raise SourceError(
            f"{path} is a LeRobot dataset that was converted to Lance. Name the one that it was "
            "made from, with its Parquet files."
        )
    from latentcache.sources.lerobot.dataset import LeRobotSource

    return LeRobotSource(path)
