"""Which frames of an episode make each of its clips."""

from collections.abc import Sequence
from typing import NamedTuple

from latentcache._util.kinds import Reads
from latentcache.errors import SourceError
from latentcache.store.texts import Segments


class ClipSpan(NamedTuple):
    segment: int
    start: int
    end: int
    frames: range
    """Those between `start` and `end` that the encoder is given."""


def clip_spans(length: int, segments: Segments, reads: Reads) -> list[ClipSpan]:
    """`reads` has the `stride`, the frames of a `window`, and the frames per latent as `step`."""
    stride, window, step = reads["stride"], reads.get("window"), reads.get("step", 1)
    cuts = []
    for segment, (start, end) in enumerate(_spans(length, segments)):
        if end > length:
            raise SourceError(f"its segment {start} to {end} runs past its {length} frames")
        if not (frames := range(start, end, stride)):
            raise SourceError(f"its segment {start} to {end} is empty")
        if window is None:
            cuts.append(
                ClipSpan(segment, start, end, frames[: (len(frames) - 1) // step * step + 1])
            )
            continue
        if len(frames) < window:
            raise SourceError(
                f"its segment {start} to {end} is too short for a clip of {window} frames at "
                f"stride {stride}"
            )
        for first in range(0, len(frames) - window + 1, window):
            own = frames[first : first + window]
            cuts.append(ClipSpan(segment, own.start, min(own.stop, end), own))
    return cuts


def count_trimmed(length: int, segments: Segments, cuts: Sequence[ClipSpan]) -> int:
    """The frames on the stride that are left over at the segments' ends."""
    stride = cuts[0].frames.step
    offered = sum(len(range(start, end, stride)) for start, end in _spans(length, segments))
    return offered - sum(len(cut.frames) for cut in cuts)


def _spans(length: int, segments: Segments) -> list[tuple[int, int]]:
    return [(start, end) for start, end, _ in segments] or [(0, length)]
