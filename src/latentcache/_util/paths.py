"""Records where a file outside a cache is, so that a later run can find it again.

A location only helps to find a dataset or an encoder. Digests decide whether it is the same one.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from latentcache._util.private_text import WITHHELD


def absolute(path: str | os.PathLike[str]) -> Path:
    """Expand `~` and make the path absolute, without following symbolic links."""
    return Path(os.path.expanduser(path)).absolute()


def url_scheme(place: str | os.PathLike[str]) -> str | None:
    """Return "hf", "s3" or "file" for the URL of a cache, and None for a path."""
    found = re.match(r"(hf|s3|file):/", os.fspath(place))
    return found[1] if found else None


def user_cache_folder() -> Path:
    """Return the folder in which latentcache keeps this user's files that can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "latentcache")


def location_of(path: Path, cache: Path) -> dict[str, str]:
    """Return a location to store: the absolute path, and the path relative to the cache."""
    return {"path": os.path.abspath(path), "relative": os.path.relpath(path, cache)}


def withheld_location(name: str) -> dict[str, str]:
    """Return what a push stores in place of a location. It keeps the name, and leads nowhere."""
    return dict.fromkeys(("path", "relative"), f"{WITHHELD}/{name}")


def find_location(location: Mapping[str, str], cache: Path) -> Path:
    """Return the present path of a location that `location_of` gave.

    The relative path is tried first, since it is right if the cache and the file moved together.
    """
    relative = Path(os.path.normpath(cache / location["relative"]))
    return relative if relative.exists() else Path(location["path"])
