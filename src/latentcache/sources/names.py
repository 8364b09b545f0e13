"""Interpret the names of files, episodes and cameras."""

import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePath

from latentcache._util import text
from latentcache.errors import SourceError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "eval", "test", "testing"}
"""The names of the folders or groups that hold a dataset's splits."""
NAMED_AS_DEPTH = "it is named as a depth map; if it is RGB, put `rgb` in its name"
"""The reason in `Source.left_out` for a camera that `is_depth` rejects."""
_MASK_WORDS = {"mask", "masks", "seg", "segm", "segmentation", "segmentations", "semantic"}
_MASK_WORDS |= {"instance", "label", "labels", "id", "ids", "map", "occupancy", "confidence"}


def is_video(file: str) -> bool:
    return file.lower().endswith(VIDEO_SUFFIXES)


def is_video_or_image(file: str) -> bool:
    return file.lower().endswith(VIDEO_SUFFIXES + IMAGE_SUFFIXES)


def is_hdf5(file: str) -> bool:
    return file.lower().endswith((".h5", ".hdf5"))


def is_npz(file: str) -> bool:
    return file.lower().endswith(".npz")


def is_label_file(file: str) -> bool:
    return file.lower().endswith((".json", ".jsonl", ".ndjson"))


def words(name: str) -> set[str]:
    """Return the words of a name in lower case: `leftRGB_cam2` has "left", "rgb" and "cam"."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def is_depth(name: str) -> bool:
    """Return whether a name is that of a depth map.

    Depth is often stored in three channels, and then only its name distinguishes it from RGB.
    """
    found = words(name)
    says_depth = any(word.endswith(("depth", "depths", "depthmap", "disparity")) for word in found)
    return says_depth and not found & {"rgb", "color", "colour"}


def is_mask(name: str) -> bool:
    """Return whether a name is that of a mask or a map, whose values are classes and no colours."""
    return bool(words(name) & _MASK_WORDS)


def resolve_camera(name: str, cameras: Collection[str]) -> str:
    """Return the camera that a user means by `name`, which may be abbreviated or contain `/`."""
    return text.resolve(name.replace("/", "."), cameras, "camera")


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sort names with their numbers compared by value, so `demo_2` comes before `demo_10`."""

    def key(name: str) -> tuple[list[tuple[int, str]], str]:
        # The parts at odd indices are numbers. Comparing their length and then their digits
        # orders them by value, even if they are too long for `int` to parse.
        parts = enumerate(re.split(r"([0-9]+)", name))
        return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else (0, p) for i, p in parts], name

    return sorted(names, key=key)


def episode_numbers(names: Sequence[str]) -> list[int]:
    """Return a number for each episode name.

    If most names differ only by a number, as `demo_7` and `demo_9` do, those numbers are used. A
    few other names with the same beginning, such as `demo_7 copy`, are numbered after them, so
    that they renumber no other episode. In any other case, the names are numbered by position.
    """
    matches = (re.fullmatch(r"(.*?)([0-9]+)([^0-9]*)", name, re.DOTALL) for name in names)
    # Group the names by the text before and after their last number.
    groups: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for match in matches:
        if match and len(match[2]) <= 9:
            groups[match[1], match[3]][match[0]] = int(match[2])
    for (prefix, _), numbers in groups.items():
        is_majority = len(set(numbers.values())) == len(numbers) > len(names) / 2
        if is_majority and all(re.match(f"{re.escape(prefix)}[0-9]", name) for name in names):
            unused = itertools.count(max(numbers.values()) + 1)
            return [numbers[name] if name in numbers else next(unused) for name in names]
    return list(range(len(names)))


def visible_files(files: Iterable[Path]) -> list[Path]:
    """Sort files in natural order, and drop hidden ones such as the `._` files of macOS."""
    by_name = {file.name: file for file in files if not file.name.startswith(".")}
    return [by_name[name] for name in in_natural_order(by_name)]


def at_most_one(found: Collection[Path], folder: Path, what: str) -> Path | None:
    """Return the one dataset that was found in `folder`, or None. Several are an error."""
    if len(found) > 1:
        names = text.listing(sorted(file.name for file in found)[:5])
        raise SourceError(f"{folder} holds several {what} ({names}). Name one of them.")
    return next(iter(found), None)


def companion_patterns(name: str) -> list[str]:
    """Return glob patterns for the neighbouring files and folders that are read with `name`.

    They need not exist yet. A label file is not covered, because it may name any file.
    """
    stem = glob.escape(PurePath(name).stem)
    if name == "frames.npy":
        return ["*.npy", "latent_meta*.json"]
    if is_video(name):
        return [stem, f"{stem}.np[yz]", f"{stem}.txt"]
    return [f"{stem}_videos.lance", f"{stem}_episodes.lance"]
