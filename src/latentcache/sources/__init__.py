"""Datasets, read in place as episodes of frames, columns and text."""

from pathlib import Path

from latentcache import text
from latentcache.errors import SourceError
from latentcache.plugins import plugins
from latentcache.sources.base import Episode, Footage, Location, Rows, Source, explain_read_errors

__all__ = ["Episode", "Footage", "Location", "Rows", "Source", "open_source"]

_BUILT_IN = {
    "lerobot": "latentcache.sources.lerobot:detect",
    "frames-npy": "latentcache.sources.npy:detect",
    "zarr": "latentcache.sources.replay_buffer:detect",
    "swm-hdf5": "latentcache.sources.hdf5:detect",
}


def open_source(path: Path) -> Source:
    """Open the dataset at `path`, in whichever format it has."""
    if not path.exists():
        raise SourceError(f"There is no dataset at {path}. Check the path.")
    formats = plugins("latentcache.sources", _BUILT_IN)
    with explain_read_errors(path):
        for point in formats.values():
            source: Source | None = point.load()(path)
            if source is not None:
                return source
    raise SourceError(
        f"{path} is in no format that latentcache reads ({text.listing(formats)}). Name the "
        "folder that holds meta/info.json or frames.npy, a .zarr folder, or an HDF5 file."
    )
