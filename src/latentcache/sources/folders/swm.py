"""stable-worldmodel's folders: an `.npz` for each column, with the rows of all episodes."""

from pathlib import Path

from latentcache._util import limits
from latentcache._util.hashing import stat_signature
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.folders.media import MediaIndex
from latentcache.sources.folders.patterns import FolderLayout
from latentcache.sources.io.array_source import ArraySource
from latentcache.sources.npy import read_npz


def open_swm(
    path: Path, arranged: FolderLayout, fps: float | None, task: str | None
) -> ArraySource:
    files, shelf = (
        names.visible(path.glob("*.npz")),
        MediaIndex(path, arranged, counted=True, start=0),
    )
    opened = stat_signature(files)
    arrays = {name: array for file in files for name, array in read_npz(file).items()}
    if "ep_offset" not in arrays:
        raise SourceError(f"{path} has ep_len.npz without ep_offset.npz. Fetch that too.")
    bounds = [arrays.pop(name) for name in ("ep_offset", "ep_len")]
    limits.require_count(bounds[1].rows, limits.EPISODES, "episodes")
    starts, lengths = (array.read(0, array.rows).astype(int).tolist() for array in bounds)
    source = ArraySource(
        format="swm-folder",
        path=path,
        arrays=arrays,
        starts=starts,
        lengths=lengths,
        reels=shelf.reels,
        tasks=dict.fromkeys(range(len(lengths)), task) if task else None,
        opened=opened,
        left_out=shelf.left_out,
        doubts=shelf.doubts("Name them COLUMN/ep_N.mp4, or COLUMN/ep_N_step_N.jpeg."),
        close=shelf.reader.close,
    )
    source.fps = fps
    return source
