"""Detect episodes in HDF5 or `.npz` files of any layout, and choose the files to read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from latentcache._util import limits, text
from latentcache.errors import SourceError, require_flag
from latentcache.sources import Source, names
from latentcache.sources.base import SourceTraits, explain_read_errors
from latentcache.sources.common import check_task, first_columns
from latentcache.sources.groups.listing import SKIPPED, FileListing, list_file
from latentcache.sources.groups.source import EpisodeGroup, GroupSource, open_group
from latentcache.sources.hdf5.formats import named_layout
from latentcache.sources.hdf5.reader import hdf5_files
from latentcache.sources.walk import is_dataset, walk_without_exports

_PREVIEW_WORDS = {"preview", "previews", "render", "renders", "vis", "viz", "visualization"}
_BOUNDARY_NAMES = {"episode_ends", "episode_starts", "episode_lengths", "traj_lengths", "ep_len"}
_BOUNDARY_NAMES |= {"episode_index", "episode_idx", "episode_id", "ep_idx", "terminals", "timeouts"}
"""The names of arrays that show where the episodes end, in a file that has several in a row."""
_COLOUR_NOTE = (
    "Its JPEGs or PNGs are used as they decode. If red and blue are swapped, as when a recorder "
    "passes RGB frames to OpenCV, give --source-arg bgr=true."
)


def detect(
    path: Path,
    *,
    task: str | None = None,
    fps: float | None = None,
    bgr: bool = False,
    pattern: str | None = None,
) -> Source | None:
    """Open `path` if it is an HDF5 or `.npz` file, or a folder with such files at any depth.

    Args:
        path: The folder, or one file.
        task: The task text of every episode, in place of any that the files state.
        fps: The frame rate, in place of any that the files state.
        bgr: Whether red and blue are swapped in the frames.
        pattern: The user's pattern of video or image files. With it, those files are the frames,
            so arrays that have frames of their own are not read.
    """
    candidates, media = _find_files(path)
    if not (listings := _choose_files(candidates, has_media=bool(media))):
        return None
    check_task(task)
    require_flag(bgr=bgr)
    _refuse_nested_datasets(path, listings)
    groups = [
        _place(group, path, task) for listing in listings.values() for group in listing.groups
    ]
    limits.require_count(len(groups), limits.EPISODES, "episodes")
    if not any(group.length for group in groups) and groups[0].fault:
        if media:
            return None
        raise SourceError(f"Cannot read {groups[0].files[0]}: {groups[0].fault}. Fetch it again.")
    rates = {listing.fps for listing in listings.values()} - {None}
    source = GroupSource(
        "npz" if names.is_npz(groups[0].files[0].name) else "hdf5",
        path,
        groups,
        fps or (rates.pop() if len(rates) == 1 else None),
        SourceTraits(),
        skip=SKIPPED,
        bgr=("encoded", "raw") if bgr else (),
        check_rows=True,
    )
    if media and source.cameras and (pattern is not None or _prefer_media(source, media)):
        return None
    if source.encoded_cameras and not bgr:
        source.traits = SourceTraits(notes=[_COLOUR_NOTE])
    source.doubts = _boundary_doubts(groups)
    return source


def _find_files(path: Path) -> tuple[list[Path], list[str]]:
    """Return the HDF5 and `.npz` files at `path`, and the relative paths of videos and images."""
    if path.is_file():
        return [path] if names.is_npz(path.name) else hdf5_files(path), []
    found: list[str] = []
    media: list[str] = []
    for prefix, files in walk_without_exports(path, lambda inner: not is_dataset(path / inner)):
        found += (prefix + name for name in files if names.is_hdf5(name) or names.is_npz(name))
        media += (prefix + name for name in files if names.is_video_or_image(name))
        limits.require_count(len(found) + len(media), limits.FILES, "files or more")
    return [path / name for name in names.in_natural_order(found)], media


def _choose_files(files: Sequence[Path], *, has_media: bool) -> dict[Path, FileListing]:
    """List the files that make up the dataset. They are all HDF5 files, or all `.npz` files.

    Files whose paths differ only in their numbers are a series, which is taken or left as a whole,
    so that an episode that lost its frames is reported as bad. If some series have frames, those
    are taken, with any that is too damaged to tell. Otherwise the longest is.
    """
    listed = cache(list_file)
    series: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        series[re.sub("[0-9]+", "", str(file))].append(file)
    # Trying a few files keeps this quick for a folder of videos with an `.npz` file beside each.
    samples = {name: each[:: 1 + len(each) // 8] for name, each in series.items()}
    taken = [name for name in series if any(listed(file).has_frames for file in samples[name])]
    if not taken:
        # An `.npz` file without frames belongs to the videos or images beside it.
        usable = [name for name in series if not (has_media and names.is_npz(name))]
        taken = sorted(usable, key=lambda name: -len(series[name]))[:1]
    if not taken:
        return {}
    taken += [name for name in series if all(listed(f).groups[0].fault for f in samples[name])]
    is_npz = names.is_npz(taken[0])
    chosen = {file for name in taken if names.is_npz(name) == is_npz for file in series[name]}
    return {file: listed(file) for file in files if file in chosen}


def _refuse_nested_datasets(path: Path, listings: dict[Path, FileListing]) -> None:
    """Refuse files of a format with rules of its own, such as ALOHA's colours, in a subfolder."""
    file = next((file for file, listing in listings.items() if listing.groups[0].length), None)
    if file and file != path and not names.is_npz(file.name) and named_layout(file):
        where = file if file.parent == path else file.parent
        raise SourceError(f"{path} holds datasets, such as {where}. Name one of them.")


def _place(group: EpisodeGroup, path: Path, task: str | None) -> EpisodeGroup:
    """Name an episode by where its file is in the dataset at `path`, and give it its splits."""
    file = group.files[0]
    parts = file.relative_to(path).with_suffix("").parts if file != path else ()
    name = "/".join(filter(None, [*parts, group.name])) or file.stem
    splits = tuple(sorted(names.SPLIT_NAMES.intersection(parts).union(group.splits)))
    return group._replace(name=name, splits=splits, task=group.task if task is None else task)


def _prefer_media(source: Source, media: Sequence[str]) -> bool:
    """Return whether the videos or images are the observations, although the arrays have frames.

    They are if they have actions or other columns of their own, unless they are named as previews.
    """
    from latentcache.sources.folders.source import detect as detect_folder

    if all(names.words(file) & _PREVIEW_WORDS for file in media):
        return False
    with suppress(SourceError), explain_read_errors():
        if folder := detect_folder(source.path):
            with closing(folder):
                is_larger = len(folder.episodes) > len(source.episodes)
                return bool(first_columns(folder)) or (is_larger and not first_columns(source))
    return False


def _boundary_doubts(groups: Sequence[EpisodeGroup]) -> list[str]:
    """Warn if the first episode seems to be several episodes in a row."""
    group = groups[0]
    with (
        suppress(SourceError),
        explain_read_errors(),
        open_group(group.files[0], group.key, SKIPPED) as arrays,
    ):
        for key, array in arrays.items():
            if key.rpartition("/")[2] in _BOUNDARY_NAMES and array.rows > 1:
                values = array.read(0, array.rows)
                # In an array with a row for each frame, the last row may mark the episode's end.
                inner = values[:-1] if array.rows >= group.length - 1 else values
                if array.rows < group.length - 1 or (inner != inner[0]).any():
                    return [
                        f"{text.quote(group.name)} is read as one episode, but its {key} suggests "
                        "several, so a window could span two. Save each in a file or a group."
                    ]
    return []
