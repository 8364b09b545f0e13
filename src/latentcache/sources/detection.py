"""Decide in which format to read a path, or explain why it is in none."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from latentcache._util import text
from latentcache._util.plugins import load_plugin
from latentcache.errors import SourceError
from latentcache.sources.base import Source, explain_read_errors
from latentcache.sources.common import first_columns
from latentcache.sources.io import lfs
from latentcache.sources.passed_over import passed_over_warnings
from latentcache.sources.walk import walk_without_exports

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_ANY_LAYOUT = ("hdf5", "npz")
_STORES = ("zarr", "swm-lance", "swm-hdf5", "robomimic", "aloha", *_ANY_LAYOUT)
"""The formats whose files may have only rows, while the frames are elsewhere in the folder."""
_MAX_FILES_CHECKED = 10_000


class Detected(NamedTuple):
    source: Source
    options: list[str]
    """The `--source-arg` keys that its format takes."""


def detect_format(path: Path, formats: Iterable["EntryPoint"], args: Mapping[str, Any]) -> Detected:
    """Open `path` in the first of `formats` that finds frames in it, with the options `args`."""
    try:
        with explain_read_errors(path):
            return _try_formats(path, formats, args)
    except SourceError as error:
        if pointer := _find_pointer(path):
            raise SourceError(f"Cannot read {pointer}: {lfs.POINTER_CAUSE}.") from error
        raise


def _try_formats(path: Path, formats: Iterable["EntryPoint"], args: Mapping[str, Any]) -> Detected:
    without_frames = None
    for entry_point in formats:
        if (detect := load_plugin(entry_point)) is None:
            continue
        options = list(inspect.signature(detect).parameters)[1:]
        # If a store has been found, its lack of frames explains more than another format's error.
        with suppress(*[SourceError] if without_frames else []):
            source: Source | None = detect(path, **{k: args[k] for k in options if k in args})
            if source is None:
                continue
            if not entry_point.module.startswith("latentcache."):
                return Detected(source, options)
            if source.cameras or source.format not in _STORES:
                return Detected(_name_unread_files(source, path), options)
            if path.is_dir():
                from latentcache.sources.videos_beside import join_videos  # This loads PyAV.

                if joined := join_videos(source, path, args.get("pattern")):
                    return Detected(_name_unread_files(joined, path), [*options, "pattern"])
            without_frames = without_frames or Detected(source, options)
    if not without_frames:
        raise SourceError(_describe_unknown_format(path))
    if without_frames.source.format in _ANY_LAYOUT:
        raise SourceError(_describe_missing_frames(without_frames.source))
    _name_unread_files(without_frames.source, path)
    return without_frames


def _name_unread_files(source: Source, path: Path) -> Source:
    if path.is_dir():
        source.doubts = [*source.doubts, *passed_over_warnings(source, path)]
    return source


def _find_pointer(path: Path) -> Path | None:
    """Return a Git LFS pointer among the first files of a dataset, if there is one."""
    with suppress(OSError):
        listed = walk_without_exports(path) if path.is_dir() else [("", [""])]
        files = (path / (prefix + name) for prefix, names in listed for name in sorted(names))
        return next(filter(lfs.is_pointer, islice(files, _MAX_FILES_CHECKED)), None)
    return None


def _describe_missing_frames(source: Source) -> str:
    found = {name: f"its shape is {list(a.shape)}" for name, a in first_columns(source).items()}
    lines = [f"{name}: {reason}" for name, reason in {**source.left_out, **found}.items()]
    arrays = f" Its arrays include:{text.bullets(lines[:10])}\n" if lines else " "
    return (
        f"{source.path} has no frames to encode.{arrays}Each episode must be a file or a group, "
        "with an array of shape [frames, height, width, channels] or of JPEGs or PNGs. If it has "
        "videos instead, name the folder that holds both. If it has only a simulator's states, "
        "replay them with camera observations."
    )


def _describe_unknown_format(path: Path) -> str:
    if any(next(path.glob(f"{folders}*.tfrecord*"), None) for folders in ("", "*/", "*/*/")):
        return (
            f"{path} holds TFRecord files. For an RLDS dataset, name the folder that also has its "
            "dataset_info.json and features.json, and fetch those two if they are missing."
        )
    return (
        f"{path} is in no format that latentcache reads. Name a LeRobot or RLDS dataset, a folder "
        "of HDF5 or .npz files, videos or numbered images, a .zarr, .zarr.zip, .lance or "
        "frames.npy, a .json or .jsonl file of labels, or hf://OWNER/NAME."
    )
