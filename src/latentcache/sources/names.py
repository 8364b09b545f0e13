"""What the names of files, episodes and cameras tell."""

import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePath

from latentcache._util import text
from latentcache.errors import SourceError

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
NAMED_AS_DEPTH = "it is named as a depth map; if it is RGB, put `rgb` in its name"


def is_video(file: str) -> bool:
    return file.lower().endswith(VIDEOS)


def words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def is_depth(name: str) -> bool:
    """Depth is often stored in three channels, and then only its name gives it away."""
    found = words(name)
    is_named = any(word.endswith(("depth", "depths", "depthmap", "disparity")) for word in found)
    return is_named and not found & {"rgb", "color", "colour"}


def resolve_camera(name: str, cameras: Collection[str]) -> str:
    return text.resolve(name.replace("/", "."), cameras, "camera")


def in_natural_order(names: Iterable[str]) -> list[str]:
    """With `demo_2` before `demo_10`."""

    def key(name: str) -> tuple[list[tuple[int, str]], str]:
        pieces = enumerate(re.split(r"([0-9]+)", name))
        return [(len(p.lstrip("0")), p.lstrip("0")) if at % 2 else (0, p) for at, p in pieces], name

    return sorted(names, key=key)


def numbers(names: Sequence[str]) -> list[int]:
    """The numbers in names that differ only by one, as `demo_7` and `demo_9` do. Else places.

    A few strays that start alike, such as `demo_7 copy`, come last and renumber no other.
    """
    matches = (re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", name, re.DOTALL) for name in names)
    series: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for match in matches:
        if match and len(match[2]) <= 9:
            series[match[1], match[3]][match[0]] = int(match[2])
    for (prefix, _), own in series.items():
        is_main = len(set(own.values())) == len(own) > len(names) / 2
        if is_main and all(re.match(f"{re.escape(prefix)}[0-9]", name) for name in names):
            spare = itertools.count(max(own.values()) + 1)
            return [own[name] if name in own else next(spare) for name in names]
    return list(range(len(names)))


def visible(files: Iterable[Path]) -> list[Path]:
    """Less hidden files, such as the `._` twins that macOS leaves on other disks."""
    named = {file.name: file for file in files if not file.name.startswith(".")}
    return [named[name] for name in in_natural_order(named)]


def only(found: Collection[Path], folder: Path, what: str) -> Path | None:
    if len(found) > 1:
        names = text.listing(sorted(file.name for file in found)[:5])
        raise SourceError(f"{folder} holds several {what} ({names}). Name one of them.")
    return next(iter(found), None)


def companions(name: str) -> list[str]:
    """Glob patterns for the files and folders beside `name`, whether or not they exist yet."""
    stem = glob.escape(PurePath(name).stem)
    if name == "frames.npy":
        return ["*.npy", "latent_meta*.json"]
    if is_video(name):
        return [stem, f"{stem}.np[yz]", f"{stem}.txt"]
    return [f"{stem}_videos.lance", f"{stem}_episodes.lance"]


def is_label_file(name: str) -> bool:
    """Its companions are whatever it names."""
    return name.lower().endswith((".json", ".jsonl", ".ndjson"))
