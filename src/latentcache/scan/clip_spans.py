"""Works out which frames of an episode make up each of its clips."""

from collections.abc import Sequence
from typing import NamedTuple

from latentcache._util.kinds import Reads
from latentcache.errors import SourceError
from latentcache.store.tables import Segments


class ClipSpan(NamedTuple):
    """Where one clip lies in its episode."""

    segment: int
    """The position of the clip's segment among the episode's segments."""
    start: int
    end: int
    """The frame after the clip's last."""
    frames: range
    """The frames between `start` and `end` that the encoder is given."""


def clip_spans(length: int, segments: Segments, reads: Reads) -> list[ClipSpan]:
    """Divide an episode of `length` frames into clips, or raise `SourceError` if it cannot be.

    With a `window` in `reads`, each segment gives as many whole clips of that many frames as fit.
    Otherwise it gives one clip, trimmed to one frame plus a multiple of `step`.
    """
    stride, window, step = reads["stride"], reads.get("window"), reads.get("step", 1)
    clips = []
    for segment, (start, end) in enumerate(_bounds(length, segments)):
        if end > length:
            raise SourceError(f"its segment {start} to {end} runs past its {length} frames")
        if not (frames := range(start, end, stride)):
            raise SourceError(f"its segment {start} to {end} is empty")
        if window is None:
            usable = (len(frames) - 1) // step * step + 1
            clips.append(ClipSpan(segment, start, end, frames[:usable]))
            continue
        if len(frames) < window:
            raise SourceError(
                f"its segment {start} to {end} is too short for a clip of {window} frames at "
                f"stride {stride}"
            )
        for first in range(0, len(frames) - window + 1, window):
            clip = frames[first : first + window]
            clips.append(ClipSpan(segment, clip.start, min(clip.stop, end), clip))
    return clips


def count_trimmed(length: int, segments: Segments, clips: Sequence[ClipSpan]) -> int:
    """Count the frames that lie on the stride, but are left over at the ends of the segments."""
    stride = clips[0].frames.step
    offered = sum(len(range(start, end, stride)) for start, end in _bounds(length, segments))
    return offered - sum(len(clip.frames) for clip in clips)


def _bounds(length: int, segments: Segments) -> list[tuple[int, int]]:
    """Return each segment's start and end. An episode without segments counts as one."""
    return [(start, end) for start, end, _ in segments] or [(0, length)]
