"""Datasets, read in place as episodes of frames, columns and text."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from latentcache import text
from latentcache.errors import SourceError, UsageError
from latentcache.plugins import plugins
from latentcache.sources.base import Episode, Footage, Location, Rows, Source, explain_read_errors

__all__ = ["Episode", "Footage", "Location", "Rows", "Source", "open_source"]

_BUILT_IN = {
    "labels": "latentcache.sources.labels:detect",
    "lerobot": "latentcache.sources.lerobot:detect",
    "frames-npy": "latentcache.sources.npy:detect",
    "zarr": "latentcache.sources.replay_buffer:detect",
    "swm-hdf5": "latentcache.sources.hdf5:detect",
}


def open_source(path: Path, args: Mapping[str, Any] | None = None) -> Source:
    """Open the dataset at `path`, in whichever format it has. `args` are that format's options."""
    if not path.exists():
        raise SourceError(f"There is no dataset at {path}. Check the path.")
    formats, args = plugins("latentcache.sources", _BUILT_IN), args or {}
    with explain_read_errors(path):
        for point in formats.values():
            detect = point.load()
            options = list(inspect.signature(detect).parameters)[1:]
            source: Source | None = detect(path, **{k: args[k] for k in options if k in args})
            if source is None:
                continue
            if unknown := args.keys() - options:
                source.close()
                raise UsageError(
                    f"A {source.format} source has no option {text.listing(unknown)}. Its "
                    f"--source-arg keys are: {text.listing(options)}."
                )
            return source
    raise SourceError(
        f"{path} is in no format that latentcache reads ({text.listing(formats)}). Name the "
        "folder that holds meta/info.json or frames.npy, a .zarr folder, an HDF5 file, or a "
        ".json or .jsonl file of labels."
    )
