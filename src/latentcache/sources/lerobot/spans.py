"""Finding an episode's frames in a video that it shares with others."""

from typing import NamedTuple

import numpy as np

from latentcache.errors import SourceError
from latentcache.sources.base import count_mismatch
from latentcache.sources.io.video import Video


class TimeRange(NamedTuple):
    """An episode's place in its video, in seconds, by the metadata."""

    start: float
    end: float | None
    next_start: float | None
    file_end: float
    """Where the file's last episode ends."""
    is_stated: bool
    """False where the start was summed from the lengths of the episodes before."""


def first_frame(video: Video, span: TimeRange, length: int, fps: float) -> int:
    """The rank of an episode's first frame, if the video has as many for it as it has rows."""
    times, total = video.times, round(span.file_end * fps)
    if not (span.is_stated or len(times) == total):
        raise SourceError(
            f"meta/episodes has no `from_timestamp`, and {video.path.name} has {len(times)} frames "
            f"for {total} rows, so no episode can be placed in it"
        )
    # If all frames are there, it does not matter what the muxer calls the first.
    origin = times[0] if len(times) == total else 0

    def rank(seconds: float) -> int:
        # The metadata's times are sums of floats, so they are rounded to a frame.
        if not span.is_stated:
            return round(seconds * fps)
        return int(np.searchsorted(times, origin + seconds - 0.5 / fps))

    first = rank(span.start)
    stop = len(times) if span.next_start is None else rank(span.next_start)
    if stop - first > length:
        # The surplus may belong to an episode that was deleted from the metadata. Only then is
        # the end time consulted, as LeRobot itself ignores it.
        stop = min(stop, rank(span.end) if span.end and span.end > span.start else first + length)
    if stop - first != length:
        raise count_mismatch(stop - first, length)
    lost = round((origin + span.file_end - times[-1]) * fps) - 1
    if lost and span.is_stated and any(_is_displaced(video, cut, lost) for cut in (first, stop)):
        raise SourceError(
            f"{video.path.name} has {len(times)} frames for {len(times) + lost} rows, and its "
            "keyframes show that this episode's frames are shifted"
        )
    return first


def _is_displaced(video: Video, cut: int, lost: int) -> bool:
    """Episodes are encoded one by one and joined, so each starts at a keyframe.

    When frames were lost before a cut, that keyframe comes early by as many. Evenly spaced
    keyframes are those of a single encode, and tell nothing.
    """
    keyframes = np.flatnonzero(np.isin(video.shown, video.keyframes))
    is_joined = len(keyframes) == 2 or len(set(np.diff(keyframes))) > 1
    return is_joined and cut not in keyframes and cut - lost in keyframes
