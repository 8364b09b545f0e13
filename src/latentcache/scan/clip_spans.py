"""Works out which frames of an episode make up each of its clips."""

from collections.abc import Sequence
from typing import NamedTuple

from latentcache._util.kinds import Reads
from latentcache.errors import SourceError
from latentcache.store.tables import Segments


class ClipSpan(NamedTuple):
    """Where one clip lies in its episode."""

    segment: int
    """The position of the clip's segment among the episode's segments, or -1 if it ignores them."""
    start: int
    end: int
    """The frame after the clip's last."""
    frames: range
    """The frames between `start` and `end` that the encoder is given."""
    padding: int = 0
    """The number of times that the episode's last frame is given after those."""

    @property
    def length(self) -> int:
        """The number of frames that the encoder is given, with the padding."""
        return len(self.frames) + self.padding


def clip_spans(length: int, segments: Segments, reads: Reads) -> list[ClipSpan]:
    """Divide an episode of `length` frames into clips, or raise `SourceError` if it cannot be.

    With a `window` in `reads`, each segment gives as many whole clips of that many frames as fit,
    one after another or at every `clip_step` frames. Otherwise it gives one clip, trimmed to one
    frame plus a multiple of `step`.
    """
    stride, window, step = reads["stride"], reads.get("window"), reads.get("step", 1)
    if window and reads.get("padded"):
        return [_padded_clip(start, length, window, stride) for start in range(length)]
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
        stop = end - (window - 1) * stride
        for first in range(start, stop, reads.get("clip_step", window * stride)):
            clip = range(first, first + window * stride, stride)
            clips.append(ClipSpan(segment, clip.start, min(clip.stop, end), clip))
    return clips


def count_trimmed(length: int, segments: Segments, clips: Sequence[ClipSpan]) -> int:
    """Count the frames that lie on the stride, but are left over at the ends of the segments."""
    bounds, last_clips = _bounds(length, segments), {clip.segment: clip.frames for clip in clips}
    return sum(len(range(f[-1], bounds[at][1], f.step)[1:]) for at, f in last_clips.items())


def _padded_clip(start: int, length: int, window: int, stride: int) -> ClipSpan:
    frames = range(start, length, stride)[:window]
    return ClipSpan(-1, start, min(frames.stop, length), frames, window - len(frames))


def _bounds(length: int, segments: Segments) -> list[tuple[int, int]]:
    """Return each segment's start and end. An episode without segments counts as one."""
    return [(start, end) for start, end, _ in segments] or [(0, length)]
