"""Read a folder that stable-worldmodel wrote.

Each column is an `.npz` file with the rows of all episodes. `ep_offset.npz` has the first row of
each episode, and `ep_len.npz` has its length. Each camera is a folder of videos or images.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from latentcache._util import limits
from latentcache._util.hashing import stat_signature
from latentcache.errors import SourceError
from latentcache.sources import Source, names
from latentcache.sources.common import check_fps, check_task
from latentcache.sources.folders.listing import list_media
from latentcache.sources.folders.media import MediaIndex
from latentcache.sources.folders.patterns import FolderLayout, MediaFile
from latentcache.sources.io.array_source import ArraySource
from latentcache.sources.npy import read_npz

_MEDIA_PATH = re.compile(r"([^/]+)/ep_([0-9]{1,9})(?:_step_([0-9]+))?\.\w+")
"""Matches `CAMERA/ep_N.mp4` and `CAMERA/ep_N_step_N.jpeg`, with any suffix."""


def detect(path: Path, *, fps: float | None = None, task: str | None = None) -> Source | None:
    """Open `path` if it has an `ep_len.npz`. `fps` and `task` give its frame rate and task text."""
    if not (path / "ep_len.npz").exists():
        return None
    layout = _find_layout(list_media(path))
    fps, task = check_fps(fps), check_task(task)
    media = MediaIndex(path, layout, timestamps=False, first_frame=0)
    files = names.visible_files(path.glob("*.npz"))
    signature = stat_signature(files)
    arrays = {name: array for file in files for name, array in read_npz(file).items()}
    if "ep_offset" not in arrays:
        raise SourceError(f"{path} has ep_len.npz without ep_offset.npz. Fetch that too.")
    ep_offset, ep_len = arrays.pop("ep_offset"), arrays.pop("ep_len")
    limits.require_count(ep_len.rows, limits.EPISODES, "episodes")
    return ArraySource(
        format="swm-folder",
        path=path,
        arrays=arrays,
        starts=ep_offset.read(0, ep_offset.rows).astype(int).tolist(),
        lengths=ep_len.read(0, ep_len.rows).astype(int).tolist(),
        fps=fps,
        other_cameras=media.cameras,
        tasks=dict.fromkeys(range(ep_len.rows), task) if task else None,
        opened=signature,
        left_out=media.left_out,
        doubts=media.doubts("Name them COLUMN/ep_N.mp4, or COLUMN/ep_N_step_N.jpeg."),
        close=media.reader.close,
    )


def _find_layout(paths: Sequence[str]) -> FolderLayout:
    """Assign files to episodes by stable-worldmodel's own names, and never by guessing.

    The number in a name is an index into `ep_len`, so no other name may pass for an episode.
    """
    matches = filter(None, map(_MEDIA_PATH.fullmatch, paths))
    # An image must have a step, and a video must not.
    valid = (match for match in matches if names.is_video(match[0]) == (match[3] is None))
    files = [MediaFile(str(int(m[2])), m[1], int(m[3] or 0), m[0], "") for m in valid]
    return FolderLayout(files, paths)
