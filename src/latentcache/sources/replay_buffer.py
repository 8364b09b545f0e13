"""Zarr replay buffers, as Diffusion Policy writes them: `data/*` and `meta/episode_ends`."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from latentcache import text
from latentcache.errors import SourceError
from latentcache.sources.arrays import ArraySource, Camera, Flat
from latentcache.sources.base import Source


def detect(path: Path) -> Source | None:
    if not path.is_dir():
        return None
    if not (path / "meta" / "episode_ends").is_dir():
        found = sorted(ends.parent.parent for ends in path.glob("*.zarr/meta/episode_ends"))
        if len(found) > 1:
            names = text.listing(folder.name for folder in found)
            raise SourceError(f"{path} holds several replay buffers ({names}). Name one of them.")
        return detect(found[0]) if found else None

    import zarr

    ends = np.asarray(zarr.open_array(path / "meta" / "episode_ends", mode="r")[:], int).tolist()
    starts = [0, *ends][:-1]
    members = zarr.open_group(path / "data", mode="r").members(max_depth=None)
    nodes = {name: node for name, node in members if isinstance(node, zarr.Array) and node.shape}
    arrays = {name: _flat(path / "data" / name, node) for name, node in nodes.items()}
    doubts = [
        f"{name} lacks {absent:,} of its {node.nchunks:,} chunks, which zarr reads as "
        f"{node.fill_value}. If the copy is incomplete, fetch it again."
        for name, node in sorted(nodes.items())
        if not Camera.fits(arrays[name]) and (absent := node.nchunks - node.nchunks_initialized)
    ]
    return ArraySource(
        format="zarr",
        path=path,
        arrays=arrays,
        doubts=doubts,
        starts=starts,
        lengths=[end - start for start, end in zip(starts, ends, strict=True)],
    )


def _flat(folder: Path, array: Any) -> Flat:
    stored = array.shards or array.chunks
    description = folder / (".zarray" if array.metadata.zarr_format == 2 else "zarr.json")
    sides = zip(array.shape[1:], stored[1:], strict=True)
    across = [range(math.ceil(side / chunk)) for side, chunk in sides]

    def chunk_files(start: int, stop: int) -> list[Path]:
        along = range(start // stored[0], math.ceil(stop / stored[0]))
        places = itertools.product(along, *across)
        return [folder / array.metadata.encode_chunk_key(place) for place in places]

    def files(start: int, stop: int) -> tuple[Path, ...]:
        chunks = chunk_files(start, stop)
        # Zarr leaves out a chunk that is all zeros, and reads an absent one as zeros. That is
        # normal for a column. For a camera it is far more likely a partial download.
        return description, *(chunks if is_camera else filter(Path.exists, chunks))

    flat = Flat(
        rows=array.shape[0],
        shape=array.shape[1:],
        dtype=array.dtype,
        fetch=lambda start, stop: array[start:stop],
        files=files,
        chunk=array.chunks[0],
    )
    is_camera = Camera.fits(flat)
    return flat
