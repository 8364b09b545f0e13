"""Where something outside a cache was. Hints find things again, and identify nothing."""

import os
from collections.abc import Mapping
from pathlib import Path


def absolute(path: str | os.PathLike[str]) -> Path:
    """A path as the user gave it, made to hold from any working folder."""
    return Path(os.path.expanduser(path)).absolute()


def location_of(path: Path, cache: Path) -> dict[str, str]:
    return {"path": os.path.abspath(path), "relative": os.path.relpath(path, cache)}


def find_location(hint: Mapping[str, str], cache: Path) -> Path:
    """Prefer the place beside the cache, which is right when both were moved or copied."""
    beside = Path(os.path.normpath(cache / hint["relative"]))
    return beside if beside.exists() else Path(hint["path"])
