"""The record that a clip stream keeps beside its latents."""

from dataclasses import dataclass

import numpy as np

from latentcache._util.types import Array
from latentcache.store.shards import RowSpec
from latentcache.store.texts import Segments, Tasks, task_at

RECORD = "frames"
RECORD_SPEC = RowSpec("int64", (5,))
"""Of a row: its clip's segment, start and end, and the first and last frame that the row adds."""


@dataclass(frozen=True, kw_only=True)
class ClipInfo:
    """Frames that were encoded together. Their latents hold only as a whole, or as a prefix."""

    start: int
    end: int
    """The span of the episode that the clip was taken from, less its end."""
    text: str
    frames: range
    """The frames that the encoder saw, counted from the episode's start."""
    rows: slice
    """Where its latents lie among the episode's."""
    latent_frames: tuple[range, ...]
    """For each latent, the frames that it adds to those before it."""


def read_clips(record: Array, stride: int, tasks: Tasks, segments: Segments) -> list[ClipInfo]:
    firsts = np.flatnonzero(np.r_[True, (record[1:, :2] != record[:-1, :2]).any(1)]).tolist()
    clips = []
    for first, stop in zip(firsts, [*firsts[1:], len(record)], strict=True):
        segment, start, end = record[first, :3].tolist()
        added = tuple(range(low, high + 1, stride) for low, high in record[first:stop, 3:].tolist())
        clips.append(
            ClipInfo(
                start=start,
                end=end,
                text=segments[segment][2] if segments else task_at(tasks, start) or "",
                frames=range(start, added[-1].stop, stride),
                rows=slice(first, stop),
                latent_frames=added,
            )
        )
    return clips
