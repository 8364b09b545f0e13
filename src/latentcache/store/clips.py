"""Describes the clips of a clip stream, from the record that is stored beside each latent."""

from dataclasses import dataclass

import numpy as np

from latentcache._util.types import Array
from latentcache.store.shards import RowSpec
from latentcache.store.texts import Segments, Tasks, task_at

RECORD = "frames"
"""The name of the tensor that records which frames each latent was made from."""
RECORD_SPEC = RowSpec("int64", (5,))
"""A latent's record holds its clip's segment index, start and end, followed by the first and the
last frame that this latent adds to the latents before it."""


@dataclass(frozen=True, kw_only=True)
class ClipInfo:
    """One clip of an episode: frames that a video encoder encoded together.

    `Cache.clips` returns these. A latent depends on the frames before it in its clip, so use a
    clip's latents together, or only its first few. All frames are counted from the start of the
    episode.

    Example:
        cache = lc.open("video-cache")
        clip = cache.clips("wan/top", episode=0)[0]
        latents = cache.read("wan/top", episode=0)[clip.rows]
        print(clip.text, clip.frames, latents.shape)
    """

    start: int
    """The first frame of the range that the clip was taken from."""
    end: int
    """The end of that range, which is one more than its last frame."""
    text: str
    """The text of the clip's segment. If the episode has no segments, it is the task at `start`,
    or empty if there is no task."""
    frames: range
    """The frames that the encoder saw. The step of this range is the stride."""
    rows: slice
    """The clip's latents, as a slice of the array that `Cache.read` returns for the episode."""
    latent_frames: tuple[range, ...]
    """For each latent, the frames that it covers and the latents before it do not."""


def read_clips(record: Array, stride: int, tasks: Tasks, segments: Segments) -> list[ClipInfo]:
    """Return an episode's clips, given the `[latents, 5]` record of its latents."""
    # A new clip begins at each row whose segment or start differs from the previous row's.
    first_rows = np.flatnonzero(np.r_[True, (record[1:, :2] != record[:-1, :2]).any(1)]).tolist()
    clips = []
    for first, stop in zip(first_rows, [*first_rows[1:], len(record)], strict=True):
        segment, start, end = record[first, :3].tolist()
        added = tuple(range(low, high + 1, stride) for low, high in record[first:stop, 3:].tolist())
        clip = ClipInfo(
            start=start,
            end=end,
            text=segments[segment][2] if segments else task_at(tasks, start) or "",
            frames=range(start, added[-1].stop, stride),
            rows=slice(first, stop),
            latent_frames=added,
        )
        clips.append(clip)
    return clips
