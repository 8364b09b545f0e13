"""Finds out how a dataset's video was compressed, and compresses a live frame in the same way."""

import bisect
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from latentcache._util.types import Array
from latentcache.sources.io.video import frame_to_rgb, open_video

_ENCODERS = {
    # These are the encoders that LeRobot uses, and for AV1 also its preset.
    "av1": ("libsvtav1", {"preset": "12"}),
    "h264": ("libx264", {}),
    "hevc": ("libx265", {"x265-params": "log-level=error:info=0"}),
}
_QUALITIES = range(1, 52)
"""The constant rate factors that all of those encoders take. A higher one loses more."""
_BT709 = 1


@dataclass(frozen=True, kw_only=True)
class Coding:
    """How a camera's frames were compressed. A bundle stores these attributes under their names."""

    codec: str
    """FFmpeg's name for the codec, such as "av1", or else "jpeg"."""
    crf: int | None = None
    """The constant rate factor that loses as much, or None if the coding cannot be repeated."""
    pix_fmt: str = ""
    full_range: bool = False
    bt709: bool = False
    """Whether the colour matrix is BT.709, and not BT.601."""

    def apply(self, frame: Array) -> Array:
        """Compress a uint8 RGB frame `[H, W, 3]` as a video of its own, and decode it again."""
        height, width = frame.shape[:2]
        # Chroma subsampling needs even sides.
        even = np.pad(frame, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        colours = {
            "dst_colorspace": Colorspace.ITU709 if self.bt709 else Colorspace.ITU601,
            "dst_color_range": ColorRange.JPEG if self.full_range else ColorRange.MPEG,
        }
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(even), format="rgb24")
        packets = self._compress(picture.reformat(format=self.pix_fmt, **colours))
        decoder: Any = av.CodecContext.create(
            "libdav1d" if self.codec == "av1" else self.codec, "r"
        )
        decoder.thread_count = 1
        [decoded] = [each for packet in (*packets, None) for each in decoder.decode(packet)]
        return frame_to_rgb(decoded, VideoReformatter())[:height, :width]

    def _compress(self, picture: av.VideoFrame) -> list[Any]:
        os.environ.setdefault("SVT_LOG", "1")  # Otherwise it prints twenty lines for each frame.
        name, options = _ENCODERS[self.codec]
        encoder: Any = av.CodecContext.create(name, "w")
        encoder.height, encoder.width, encoder.pix_fmt = picture.height, picture.width, self.pix_fmt
        encoder.color_range = ColorRange.JPEG if self.full_range else ColorRange.MPEG
        if self.bt709:
            encoder.colorspace = _BT709
        encoder.time_base = picture.time_base = Fraction(1, 30)
        encoder.options = options | {"crf": str(self.crf), "g": "2"}
        picture.pts = 0
        return [*encoder.encode(picture), *encoder.encode(None)]


def read_coding(file: Path) -> Coding | None:
    """Return how a video file was compressed, or None if its codec loses nothing.

    Most files do not state their quality. So this finds the one at which the first frame,
    compressed again, has the size that it has in the file.
    """
    with open_video(file) as container:
        context = container.streams.video[0].codec_context
        if not context.codec.lossy and context.codec.lossless:
            return None
        size = next(container.demux(video=0)).size
        coding = Coding(
            codec=context.codec.canonical_name,
            pix_fmt=str(context.pix_fmt),
            full_range=context.color_range == ColorRange.JPEG,
            bt709=context.colorspace == _BT709,
        )
    if coding.codec not in _ENCODERS:
        return coding
    with open_video(file) as container:
        first = next(container.decode(video=0))

    def is_small_enough(crf: int) -> bool:
        return sum(packet.size for packet in replace(coding, crf=crf)._compress(first)) <= size

    # The encoder may be missing from this build of FFmpeg, or refuse this size or pixel format.
    with suppress(av.FFmpegError, ValueError):
        at = bisect.bisect_left(_QUALITIES, True, hi=len(_QUALITIES) - 1, key=is_small_enough)
        return replace(coding, crf=_QUALITIES[at])
    return coding
