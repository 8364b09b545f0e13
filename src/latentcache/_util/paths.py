"""Records where a file outside a cache is, so that a later run can find it again.

A location only helps to find a dataset or an encoder. Digests decide whether it is the same one.
"""

import os
from collections.abc import Mapping
from pathlib import Path


def absolute(path: str | os.PathLike[str]) -> Path:
    """Expand `~` and make the path absolute, without following symbolic links."""
    return Path(os.path.expanduser(path)).absolute()


def location_of(path: Path, cache: Path) -> dict[str, str]:
    """Return a location to store: the absolute path, and the path relative to the cache."""
    return {"path": os.path.abspath(path), "relative": os.path.relpath(path, cache)}


def find_location(location: Mapping[str, str], cache: Path) -> Path:
    """Return the present path of a location that `location_of` gave.

    The relative path is tried first, since it is right if the cache and the file moved together.
    """
    relative = Path(os.path.normpath(cache / location["relative"]))
    return relative if relative.exists() else Path(location["path"])
