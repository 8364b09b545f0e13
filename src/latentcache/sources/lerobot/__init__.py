"""LeRobot datasets, v2.0, v2.1 and v3.0."""

from pathlib import Path

from latentcache.sources.base import Source


def detect(path: Path) -> Source | None:
    if not (path / "meta" / "info.json").is_file():
        return None
    from latentcache.sources.lerobot.dataset import LeRobotSource

    return LeRobotSource(path)
