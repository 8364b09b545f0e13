"""Datasets, read in place as episodes of frames, columns and text."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from latentcache._util import text
from latentcache._util.plugins import plugins
from latentcache.errors import SourceError, UsageError
from latentcache.sources.base import (
    Episode,
    EpisodeData,
    FramesInfo,
    Location,
    Source,
    explain_read_errors,
)
from latentcache.sources.hdf5 import hdf5_files, root_names

__all__ = [
    "Episode",
    "EpisodeData",
    "Footage",
    "FramesInfo",
    "Location",
    "Rows",
    "Source",
    "open_source",
]

Rows, Footage = EpisodeData, FramesInfo
"""The names that plugins written for latentcache 0.1 import."""

_BUILT_IN = {
    "labels": "latentcache.sources.labels:detect",
    "lerobot": "latentcache.sources.lerobot:detect",
    "frames-npy": "latentcache.sources.npy:detect",
    "zarr": "latentcache.sources.zarr_buffer:detect",
    "swm-lance": "latentcache.sources.lance:detect",
    "swm-hdf5": "latentcache.sources.hdf5:detect_swm",
    "robomimic": "latentcache.sources.hdf5:detect_robomimic",
    "aloha": "latentcache.sources.hdf5:detect_aloha",
    "swm-folder": "latentcache.sources.folders:detect_swm",
}
_LAST_RESORT = {
    "folder": "latentcache.sources.folders:detect",
    "export": "latentcache.sources.hdf5:detect_export",
}
"""These come after the plugins too. The first would take any other format's pictures, and the
second may lie beside the dataset that it was made from."""


def open_source(path: Path, args: Mapping[str, Any] | None = None) -> Source:
    """Open the dataset at `path`, in whichever format it has. `args` are that format's options."""
    if not path.exists():
        raise SourceError(f"There is no dataset at {path}. Check the path.")
    formats, args = plugins("latentcache.sources", _BUILT_IN), args or {}
    with explain_read_errors(path):
        for point in (*formats.values(), *plugins(None, _LAST_RESORT).values()):
            detect = point.load()
            options = list(inspect.signature(detect).parameters)[1:]
            source: Source | None = detect(path, **{k: args[k] for k in options if k in args})
            if source is None:
                continue
            if unknown := args.keys() - options:
                source.close()
                flags = text.listing(f"--{name}" for name in unknown & {"flip", "rotate"})
                raise UsageError(
                    f"A {source.format} source has no option {text.listing(unknown)}. Its "
                    f"--source-arg keys are: {text.listing(options)}."
                    + f" To turn frames, give encode {flags}."
                    * flags.startswith("--")
                )
            return source
        raise SourceError(_describe_unknown(path))


def _describe_unknown(path: Path) -> str:
    if found := hdf5_files(path):
        return (
            f"{found[0]} is in no layout that latentcache reads: it needs `ep_len` and `ep_offset` "
            "(stable-worldmodel), `data/` (robomimic) or `observations/` (ALOHA) at its root, and "
            f"has {text.listing(root_names(found)[:10])}. Convert it, or name another dataset."
        )
    if any(next(path.glob(f"{up}*.tfrecord*"), None) for up in ("", "*/", "*/*/")):
        return f"{path} is an RLDS dataset, which has no index to read by. Convert it to LeRobot."
    return (
        f"{path} is in no format that latentcache reads. Name a LeRobot dataset, a folder of HDF5 "
        "files, videos or numbered images, a .zarr, .zarr.zip, .lance or frames.npy, a .json or "
        ".jsonl file of labels, or hf://OWNER/NAME."
    )
