"""Name the data files in a dataset's folder that its source does not read."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from latentcache._util import text
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.base import Source, explain_read_errors
from latentcache.sources.walk import walk_without_exports

_STORES = (".zarr", ".lance")
"""The endings of the folders that are each one store."""
_DATA_SUFFIXES = (".npz", ".npy", ".parquet", ".zarr.zip", ".mcap", ".bag", ".db3", ".pkl")
_MEDIA = names.VIDEO_SUFFIXES + names.IMAGE_SUFFIXES
_ACCOUNTED_FOR = {
    "frames-npy": (".npy",),
    "zarr": (".zarr",),
    "swm-lance": (".lance",),
    "swm-folder": (*_MEDIA, ".npz"),
    "videos": _MEDIA,
    "images": _MEDIA,
}
"""For some formats, the endings of the files that the source reads, or itself names if not."""
_OWN_FOLDERS = {"lerobot": ("data/", "images/", "meta/", "videos/"), "zarr": ("data/", "meta/")}
_MAX_FOLDERS = 20_000
_MAX_KINDS = 4


def passed_over_warnings(source: Source, folder: Path) -> list[str]:
    """Return a warning that names the unread data files in `folder`, if there are any."""
    unread = {folder / name: name for name in _data_files(source, folder)}
    for episode in source.episodes:
        if not unread:
            break
        for camera in (None, *source.cameras):
            with suppress(SourceError), explain_read_errors():
                for file in source.locate(episode, camera).files:
                    unread.pop(file, None)
    if not unread:
        return []
    by_kind: dict[str, list[str]] = {}
    for name in names.in_natural_order(unread.values()):
        by_kind.setdefault(re.sub("[0-9]+", "", name), []).append(name)
    shown = [
        first + (f" and {len(others):,} more like it" if others else "")
        for first, *others in list(by_kind.values())[:_MAX_KINDS]
    ]
    if rest := sum(map(len, list(by_kind.values())[_MAX_KINDS:])):
        shown.append(text.count(rest, "other file"))
    return [
        f"{folder} is read in the format {source.format}, which passes over {', '.join(shown)}. "
        "To encode such data instead, name its file, or a folder that holds nothing else."
    ]


def _data_files(source: Source, folder: Path) -> Iterator[str]:
    """Yield the relative paths of the files and stores that may hold episodes."""
    own_folders = _OWN_FOLDERS.get(source.format, ()) if source.path == folder else ()
    accounted_for = _ACCOUNTED_FOR.get(source.format, ())

    def enter(prefix: str) -> bool:
        return prefix not in own_folders and not prefix[:-1].endswith(_STORES)

    for prefix, files in itertools.islice(walk_without_exports(folder, enter), _MAX_FOLDERS):
        found = [prefix + name for name in files if _is_data(name.lower(), source.format)]
        # One or two images are more likely to be figures than frames.
        images = [name for name in files if name.lower().endswith(names.IMAGE_SUFFIXES)]
        numbered = [prefix + name for name in images if re.search("[0-9]", name)]
        found += numbered if len(numbered) > 2 else []
        found += [prefix[:-1]] if prefix[:-1].endswith(_STORES) else []
        yield from (name for name in found if not name.lower().endswith(accounted_for))


def _is_data(name: str, format: str) -> bool:
    is_record = ".tfrecord" in name and format != "rlds"
    return is_record or names.is_video(name) or names.is_hdf5(name) or name.endswith(_DATA_SUFFIXES)
