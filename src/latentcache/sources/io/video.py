"""Video files: which packets make an episode, their digest, and their decoding.

Frames are found by their rank in display order, and every decoded frame's timestamp is checked
against that order. So a dropped or repeated frame is an error, never a shift.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, islice
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from latentcache._util import limits
from latentcache._util.hashing import Hasher, digest, raw
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import PIECE_BYTES, FramesInfo

_NO_PTS = np.iinfo(np.int64).min
_BOUNDED = {"max_pixels": str(2 * limits.PIXELS)}
"""Keeps a decoder from allocating a frame before its size can be checked here."""

Content = Callable[[], IO[bytes]]
"""Opens a video that is no file of its own."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Video:
    """A file's packets, listed without decoding any."""

    path: Path
    content: Content | None
    setup: str
    """Digest of the codec, its configuration and the colour tags."""
    height: int
    width: int
    time_base: float
    pts: Array
    """Of each packet, in decoding order."""
    keyframes: Array
    """The positions of the packets at which decoding can start."""
    digests: Array
    """Of each packet."""
    shown: Array
    """The position of each frame's packet, in display order."""

    @classmethod
    def scan(cls, path: Path, content: Content | None = None) -> "Video":
        pts, keyframes, hidden, digests = [], [], [], bytearray()
        with open_video(path, content) as container:
            stream = container.streams.video[0]
            _require_colour(path, stream.codec_context)
            for position, packet in enumerate(p for p in container.demux(stream) if p.size):
                if packet.is_corrupt:
                    break  # The file is cut short, which the count of frames will show.
                pts.append(_NO_PTS if packet.pts is None else packet.pts)
                digests += Hasher(memoryview(packet)).digest()
                if packet.is_keyframe:
                    keyframes.append(position)
                if packet.is_discard:
                    hidden.append(position)
            codec = stream.codec_context
            tags = codec.color_range, codec.colorspace, codec.color_primaries, codec.color_trc
            setup = codec.codec.canonical_name, (codec.extradata or b"").hex(), codec.pix_fmt, tags
            height, width, time_base = codec.height, codec.width, float(stream.time_base or 1)
        if _NO_PTS in pts or len(set(pts)) < len(pts):
            raise SourceError(f"{path.name} has missing or repeated timestamps; re-encode it")
        order = np.argsort(pts)
        return cls(
            path=path,
            content=content,
            setup=digest(setup, height, width),
            height=height,
            width=width,
            time_base=time_base,
            pts=np.array(pts, np.int64),
            keyframes=np.array(keyframes or [0]),
            digests=np.frombuffer(digests, np.uint8).reshape(-1, 16),
            shown=order[~np.isin(order, hidden)],
        )

    @cached_property
    def times(self) -> Array:
        """Of each frame, in seconds."""
        return self.pts[self.shown] * self.time_base

    def pick(self, ranks: Iterable[int]) -> dict[int, Array]:
        """Decode scattered frames as RGB, seeking only where that saves decoding."""
        picked, place = {}, _DecodeCursor(self)
        with closing(place):
            for rank in sorted(set(ranks)):
                if place.next is None or self.entry(rank) > self.shown[place.next]:
                    place.close()
                    place.frames, place.next = self.decode(rank), rank
                assert place.frames
                picked[rank] = place.to_rgb(next(islice(place.frames, rank - place.next, None)))
                place.next = rank + 1
        return picked

    def entry(self, frame: int) -> int:
        """The position of the keyframe from which `frame` can be decoded."""
        packet = self.shown[frame]
        earlier = self.keyframes[: np.searchsorted(self.keyframes, packet, side="right")]
        # In an open group of pictures, frames shown before a keyframe lean on the previous one.
        return next((int(key) for key in earlier[::-1] if self.pts[key] <= self.pts[packet]), 0)

    def probe(self, first: int, count: int) -> FramesInfo:
        """Digest the packets that these frames need, wherever in the file they lie."""
        packets, entry = self.shown[first : first + count], self.entry(first)
        hasher = Hasher(raw(self.digests[entry : packets.max() + 1]))
        hasher.update(raw((packets - entry).astype("<i8")))
        return FramesInfo(digest(self.setup, hasher.hexdigest()), self.height, self.width)

    def decode(self, first: int) -> Generator[av.VideoFrame, None, None]:
        """Yield frames from rank `first` to the end of the file."""
        expected = self.pts[self.shown[first:]]
        position = 0
        for frame in self._decode_from(self.entry(first)):
            if position == 0 and frame.pts is not None and frame.pts < expected[0]:
                continue
            if frame.pts != expected[position] or frame.is_corrupt:
                break
            if (frame.height, frame.width) != (self.height, self.width):
                raise SourceError(f"the frame size changes within {self.path.name}; re-encode it")
            yield frame
            position += 1
        raise SourceError(f"frame {first + position} of {self.path.name} does not decode")

    def packets_from(self, container: av.container.InputContainer, entry: int) -> Iterator[Any]:
        """The packets of this file, open as `container`, from a keyframe's position."""
        stream = container.streams.video[0]
        if not entry:
            return container.demux(stream)
        container.seek(int(self.pts[entry]), stream=stream)
        return dropwhile(lambda packet: packet.pts != self.pts[entry], container.demux(stream))

    def _decode_from(self, entry: int) -> Iterator[av.VideoFrame]:
        with open_video(self.path, self.content) as container:
            stream = container.streams.video[0]
            # Whole episodes run in parallel, which wastes less than threads within a decoder.
            stream.codec_context.thread_count = 1
            # Fail on damage. The default is to paint over it.
            stream.codec_context.options = {"err_detect": "explode"} | _BOUNDED
            for packet in self.packets_from(container, entry):
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    # The damage may lie in the next episode, so hand over what is whole.
                    yield from stream.codec_context.decode(None)
                    return


class VideoReader:
    """Reads episodes from video files. Each thread keeps its place in each camera's file."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, str], _DecodeCursor] = {}

    def video(self, camera: str, path: Path, content: Content | None = None) -> Video:
        key = threading.get_ident(), camera
        place = self._places.get(key)
        if place is None or place.video.path != path:
            if place:
                place.close()
            place = self._places[key] = _DecodeCursor(Video.scan(path, content))
        return place.video

    def frames(self, camera: str, video: Video, first: int, count: int) -> Iterator[Array]:
        """`video` is the last that this thread asked for, of this camera."""
        place = self._places[threading.get_ident(), camera]
        # Reading on is cheaper than seeking when the last episode ended where this one starts.
        if place.frames is None or place.next != first:
            place.close()
            place.frames = video.decode(first)
        place.next = None
        few = max(1, PIECE_BYTES // (video.height * video.width * 3))
        for left in range(count, 0, -few):
            piece = [place.to_rgb(next(place.frames)) for _ in range(min(left, few))]
            yield np.stack(piece) if len(piece) > 1 else piece[0][None]
        place.next = first + count

    def close(self) -> None:
        while self._places:
            self._places.popitem()[1].close()


class _DecodeCursor:
    def __init__(self, video: Video) -> None:
        self.video = video
        self._converter = VideoReformatter()
        self.frames: Generator[av.VideoFrame, None, None] | None = None
        self.next: int | None = None

    def to_rgb(self, frame: av.VideoFrame) -> Array:
        """Convert by the frame's own colour range and matrix."""
        return self._converter.reformat(frame, format="rgb24", threads=1).to_ndarray()

    def close(self) -> None:
        if self.frames is not None:
            self.frames.close()
        self.frames = None


def open_video(path: Path, content: Content | None = None) -> av.container.InputContainer:
    # Only this file: a playlist under a video's name must not reach for others.
    options = {"protocol_whitelist": "file"} | _BOUNDED
    container = av.open(content() if content else f"file:{path}", "r", options=options)
    if not container.streams.video:
        container.close()
        raise SourceError(f"{path.name} holds no video")
    return container


def measure_video(path: Path) -> tuple[int, float | None]:
    """The count of frames and their rate, from the header where that lists every frame."""
    with open_video(path) as container:
        stream = container.streams.video[0]
        rate = stream.guessed_rate or stream.average_rate
        if "mp4" in container.format.name and len(stream.index_entries) == stream.frames > 0:
            count = sum(not entry.is_discard for entry in stream.index_entries)
        else:
            count = sum(bool(p.size) and not p.is_discard for p in container.demux(stream))
    limits.require_count(count, limits.FRAMES, "frames")
    return count, float(rate) if rate else None


def _require_colour(path: Path, codec: Any) -> None:
    limits.require_frame(codec.height, codec.width)
    if codec.format is None or not codec.height:
        raise SourceError(f"{path.name} is damaged, or its frames are past the size limit")
    if len(parts := codec.format.components) == 1 and parts[0].bits > 8:
        raise SourceError(f"its video is {codec.pix_fmt}, as depth maps are, and is not RGB")
