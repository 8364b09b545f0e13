"""Find an episode's frames in a video file, hash them without decoding, and decode them.

A video stores one compressed packet for each frame. Packets are stored in decoding order, which
may differ from the order in which the frames are displayed. In this module, a "position" counts
packets in decoding order, and a "frame number" counts frames in display order.

The timestamp of every decoded frame is checked against the list of packets. So a dropped or
repeated frame is an error, and never shifts the frames after it.
"""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile, islice, pairwise
from pathlib import Path
from typing import IO, Any
from weakref import WeakValueDictionary

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from latentcache._util import limits
from latentcache._util.hashing import Hasher, array_bytes, digest
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import PIECE_BYTES, FramesInfo
from latentcache.sources.io.avi import decode_order
from latentcache.sources.orientation import Orientation
from latentcache.sources.runs import FrameRun

_AV_MAJOR = int(av.__version__.partition(".")[0])
_NO_PTS = np.iinfo(np.int64).min
"""The value that stands for a missing timestamp."""
_SIZE_LIMIT = {"max_pixels": str(2 * limits.PIXELS)}
"""The FFmpeg option that stops a decoder from allocating a huge frame before it is checked."""
_DECODED_BYTES = 4 * PIECE_BYTES
"""How much is decoded at a time. Each piece wakes other threads, which slows the decoders."""

VideoOpener = Callable[[], IO[bytes]]
"""A function that opens a video which is not a file of its own, such as one in a table."""


@dataclass(frozen=True, kw_only=True, eq=False)
class VideoIndex:
    """The list of a video's packets, which `scan` reads without decoding any of them."""

    path: Path
    opener: VideoOpener | None
    """If this is set, the video is read through it, and `path` is only a name."""
    codec_digest: str
    """The digest of the codec, its configuration, the colour tags and the frame size."""
    height: int
    width: int
    time_base: float
    """The seconds in one unit of `pts`."""
    pts: Array
    """The presentation timestamp of each packet, by position."""
    keyframes: Array
    """The positions of the packets at which decoding can start."""
    digests: Array
    """The digest of each packet, by position, as uint8 `[packets, 16]`."""
    frame_packets: Array
    """The position of each frame's packet, by frame number. Its length is the number of frames,
    because packets that the container marks as discarded are left out."""
    dts: Array | None = None
    """If `pts` had to be worked out because the file has none: each packet's decoding timestamp."""
    _orientation: list[Orientation] = field(default_factory=list)
    """What the first frame states, once it has been decoded."""

    @classmethod
    def scan(cls, path: Path, opener: VideoOpener | None = None) -> "VideoIndex":
        """Read and hash all packets of a video."""
        pts, dts, keyframes, discarded, digests = [], [], [], [], bytearray()
        with open_video(path, opener) as container:
            stream = container.streams.video[0]
            _require_usable_frames(path, stream.codec_context)
            for position, packet in enumerate(p for p in container.demux(stream) if p.size):
                if packet.is_corrupt:
                    break  # The file is truncated. The caller will notice that frames are missing.
                pts.append(_NO_PTS if packet.pts is None else packet.pts)
                dts.append(packet.dts)
                digests += Hasher(memoryview(packet)).digest()
                if packet.is_keyframe:
                    keyframes.append(position)
                if packet.is_discard:
                    discarded.append(position)
            codec = stream.codec_context
            tags = codec.color_range, codec.colorspace, codec.color_primaries, codec.color_trc
            config = codec.codec.canonical_name, (codec.extradata or b"").hex(), codec.pix_fmt, tags
            height, width, time_base = codec.height, codec.width, float(stream.time_base or 1)
            may_hide_order = container.format.name == "avi" and codec.has_b_frames
        # AVI has no presentation timestamps, and for H.264 FFmpeg only numbers the packets.
        if hides_order := may_hide_order and (_NO_PTS in pts or pts == sorted(pts)):
            with open_video(path, opener) as container:
                pts = np.array(dts)[decode_order(container, path, len(dts))].tolist()
        if _NO_PTS in pts or len(set(pts)) < len(pts):
            raise SourceError(f"{path.name} has missing or repeated timestamps; re-encode it")
        order = np.argsort(pts)
        return cls(
            path=path,
            opener=opener,
            codec_digest=digest(config, height, width),
            height=height,
            width=width,
            time_base=time_base,
            pts=np.array(pts, np.int64),
            keyframes=np.array(keyframes or [0]),
            digests=np.frombuffer(digests, np.uint8).reshape(-1, 16),
            frame_packets=order[~np.isin(order, discarded)],
            dts=np.array(dts) if hides_order else None,
        )

    @cached_property
    def times(self) -> Array:
        """The time of each frame in seconds, by frame number."""
        return self.pts[self.frame_packets] * self.time_base

    def orientation(self) -> Orientation:
        """Return what the video's display matrix states, which av shows only on decoded frames."""
        if not self._orientation and len(self.frame_packets):
            # A damaged frame is reported when its own episode is decoded.
            with suppress(SourceError), closing(self.decode(0)) as frames:
                next(frames)
        return self._orientation[0] if self._orientation else Orientation.UPRIGHT

    def decode_frames(self, frames: Iterable[int]) -> dict[int, Array]:
        """Decode the frames with these numbers. Return each as uint8 RGB `[height, width, 3]`."""
        picked = {}
        with closing(_DecodeCursor(self)) as cursor:
            for frame in sorted(set(frames)):
                # Seek only if there is a keyframe ahead, so that seeking saves some decoding.
                if (
                    cursor.next_frame is None
                    or self.keyframe_for(frame) > self.frame_packets[cursor.next_frame]
                ):
                    cursor.seek(frame)
                picked[frame] = cursor.read(frame)
        return picked

    def keyframe_for(self, frame: int) -> int:
        """Return the position of the keyframe at which decoding must start to reach `frame`."""
        packet = self.frame_packets[frame]
        earlier = self.keyframes[: np.searchsorted(self.keyframes, packet, side="right")]
        # In an open group of pictures, a frame may be stored after a keyframe but displayed before
        # it. Such a frame also depends on the previous keyframe.
        return next((int(key) for key in earlier[::-1] if self.pts[key] <= self.pts[packet]), 0)

    def probe(self, first: int, count: int) -> FramesInfo:
        """Hash the packets that are needed to decode `count` frames, from frame `first` on.

        The digest does not depend on where in the file those packets are.
        """
        packets, entry = self.frame_packets[first : first + count], self.keyframe_for(first)
        hasher = Hasher(array_bytes(self.digests[entry : packets.max() + 1]))
        hasher.update(array_bytes((packets - entry).astype("<i8")))
        return FramesInfo(digest(self.codec_digest, hasher.hexdigest()), self.height, self.width)

    def decode(self, first: int) -> Generator[av.VideoFrame, None, None]:
        """Yield the frames from number `first` on. Asking for one past the last is an error."""
        expected = self.pts[self.frame_packets[first:]]
        count = 0
        for frame in self._decode_from(self.keyframe_for(first)):
            if count == 0 and frame.pts is not None and frame.pts < expected[0]:
                continue
            if frame.pts != expected[count] or frame.is_corrupt:
                break
            if (frame.height, frame.width) != (self.height, self.width):
                raise SourceError(f"the frame size changes within {self.path.name}; re-encode it")
            if first == 0 and not self._orientation:
                self._orientation.append(_stated_orientation(frame))
            yield frame
            count += 1
        raise SourceError(f"frame {first + count} of {self.path.name} does not decode")

    def packets_from(self, container: av.container.InputContainer, entry: int) -> Iterator[Any]:
        """Return the packets from the keyframe at position `entry` on.

        `container` is this video, as `open_video` opens it.
        """
        stream = container.streams.video[0]
        if self.dts is not None:
            return self._packets_with_pts(container, entry, self.dts)
        if not entry:
            return container.demux(stream)
        container.seek(int(self.pts[entry]), stream=stream)
        return dropwhile(lambda packet: packet.pts != self.pts[entry], container.demux(stream))

    def _packets_with_pts(
        self, container: av.container.InputContainer, entry: int, dts: Array
    ) -> Iterator[Any]:
        """Do what `packets_from` does for a file without timestamps, and give its packets `pts`."""
        stream = container.streams.video[0]
        if entry:
            container.seek(int(dts[entry]), stream=stream)
        for packet in container.demux(stream):
            if not packet.size:
                yield packet
            elif entry <= (position := np.searchsorted(dts, packet.dts or 0)) < len(dts):
                packet.pts = int(self.pts[position])
                yield packet

    def _decode_from(self, entry: int) -> Iterator[av.VideoFrame]:
        with open_video(self.path, self.opener) as container:
            stream = container.streams.video[0]
            # Episodes are decoded in parallel, which is more efficient than threads in a decoder.
            stream.codec_context.thread_count = 1
            # Fail on damaged data, which FFmpeg would conceal by default.
            stream.codec_context.options = {"err_detect": "explode"} | _SIZE_LIMIT
            for packet in self.packets_from(container, entry):
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    # The damage may be in the next episode, so flush the frames that are intact.
                    yield from stream.codec_context.decode(None)
                    return


class VideoReader:
    """Reads episodes from video files, for several threads at once.

    For each thread and camera, it keeps the last video and its decoder. If the next episode
    follows in the same file, decoding simply continues. Threads that read one file share its
    index, so the file is scanned once.
    """

    def __init__(self) -> None:
        self._cursors: dict[tuple[int, str], _DecodeCursor] = {}
        self._indexes: WeakValueDictionary[Path, VideoIndex] = WeakValueDictionary()
        self._scan_locks: dict[Path, threading.Lock] = {}

    def video(self, camera: str, path: Path, opener: VideoOpener | None = None) -> VideoIndex:
        """Make the video at `path` this thread's current one for `camera`, and return it."""
        key = threading.get_ident(), camera
        cursor = self._cursors.get(key)
        if cursor is None or cursor.video.path != path:
            if cursor:
                cursor.close()
            cursor = self._cursors[key] = _DecodeCursor(self._index(path, opener))
        return cursor.video

    def frames(self, camera: str, video: VideoIndex, first: int, count: int) -> Iterator[Array]:
        """Yield `count` frames from number `first` on, as uint8 RGB `[n, height, width, 3]`.

        `video` must be this thread's current video for `camera`.
        """
        cursor = self._cursors[threading.get_ident(), camera]
        if cursor.next_frame != first:
            cursor.seek(first)
        piece_frames = max(1, _DECODED_BYTES // (video.height * video.width * 3))
        stop = first + count
        for start in range(first, stop, piece_frames):
            piece = [cursor.read(frame) for frame in range(start, min(start + piece_frames, stop))]
            yield np.stack(piece) if len(piece) > 1 else piece[0][None]

    def runs(
        self, camera: str, video: VideoIndex, first: int, count: int, length: int
    ) -> list[FrameRun]:
        """Divide what `frames` yields into runs of about `length`, which start at keyframes."""

        def decode(start: int, stop: int) -> Iterator[Array]:
            self.video(camera, video.path, video.opener)
            yield from self.frames(camera, video, first + start, stop - start)

        keys = np.flatnonzero(np.isin(video.frame_packets[first : first + count], video.keyframes))
        earliest = keys[np.diff(keys // length, prepend=0) > 0]
        bounds = pairwise([0, *earliest.tolist(), count])
        return [FrameRun(start, decode(start, stop)) for start, stop in bounds]

    def close(self) -> None:
        while self._cursors:
            self._cursors.popitem()[1].close()
        self._indexes.clear()

    def _index(self, path: Path, opener: VideoOpener | None) -> VideoIndex:
        """Return the index that another thread has, or is making. Otherwise scan the file."""
        with self._scan_locks.setdefault(path, threading.Lock()):
            if (index := self._indexes.get(path)) is None:
                index = self._indexes[path] = VideoIndex.scan(path, opener)
            return index


class _DecodeCursor:
    """A decoder that moves forward through one video."""

    def __init__(self, video: VideoIndex) -> None:
        self.video = video
        self.next_frame: int | None = None
        """The number of the frame that is decoded next, or None if `seek` must be called first."""
        self._frames: Generator[av.VideoFrame, None, None] | None = None
        self._converter = VideoReformatter()

    def seek(self, frame: int) -> None:
        self.close()
        self._frames, self.next_frame = self.video.decode(frame), frame

    def read(self, frame: int) -> Array:
        """Decode up to a frame, and return it as RGB."""
        assert self._frames and self.next_frame is not None
        skipped = frame - self.next_frame
        self.next_frame = None  # If decoding fails, the decoder cannot be used again.
        decoded = next(islice(self._frames, skipped, None))
        self.next_frame = frame + 1
        return frame_to_rgb(decoded, self._converter)

    def close(self) -> None:
        if self._frames is not None:
            self._frames.close()
        self._frames = self.next_frame = None


def _stated_orientation(frame: av.VideoFrame) -> Orientation:
    try:
        matrix = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # The frame also has a kind of side data that av does not know.
        cos, sin = np.cos(np.radians(frame.rotation)), np.sin(np.radians(frame.rotation))
        return Orientation.from_matrix([cos, -sin, 0, sin, cos])
    if matrix is None:
        return Orientation.UPRIGHT
    return Orientation.from_matrix(np.frombuffer(bytes(matrix), np.int32).tolist())


def frame_to_rgb(frame: av.VideoFrame, converter: VideoReformatter) -> Array:
    """Convert a frame to uint8 RGB by its own colour range and matrix."""
    if _AV_MAJOR >= 17:
        # Episodes are converted in parallel, so more threads for each would only add work.
        return converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    # Before version 17, av assumes a limited range unless it is told otherwise. It also ignores the
    # source's matrix unless the destination has another one, although RGB itself needs none.
    return converter.reformat(
        frame,
        format="rgb24",
        src_color_range=frame.color_range,
        dst_colorspace=Colorspace.ITU601 if frame.colorspace == Colorspace.FCC else Colorspace.FCC,
        dst_color_range=ColorRange.JPEG,
    ).to_ndarray()


def open_video(path: Path, opener: VideoOpener | None = None) -> av.container.InputContainer:
    """Open a video with PyAV, from `path` or through `opener`."""
    # A playlist that is named like a video must not make FFmpeg read from anywhere else.
    options = {"protocol_whitelist": "file"} | _SIZE_LIMIT
    container = av.open(opener() if opener else f"file:{path}", "r", options=options)
    if not container.streams.video:
        container.close()
        raise SourceError(f"{path.name} holds no video")
    return container


def measure_video(path: Path) -> tuple[int, float | None]:
    """Return a video's number of frames, and its frame rate if it states one.

    The packets are read only if the header does not list every frame, or if av is older than
    version 17 and so cannot show that list.
    """
    with open_video(path) as container:
        stream = container.streams.video[0]
        rate = stream.guessed_rate or stream.average_rate
        entries = stream.index_entries if _AV_MAJOR >= 17 else ()
        if "mp4" in container.format.name and len(entries) == stream.frames > 0:
            count = sum(not entry.is_discard for entry in entries)
        else:
            count = sum(bool(p.size) and not p.is_discard for p in container.demux(stream))
    limits.require_count(count, limits.FRAMES, "frames")
    return count, float(rate) if rate else None


def _require_usable_frames(path: Path, codec: Any) -> None:
    """Refuse a video whose frames are too large, unreadable, or depth maps."""
    limits.require_frame(codec.height, codec.width)
    if codec.format is None or not codec.height:
        raise SourceError(f"{path.name} is damaged, or its frames are past the size limit")
    if len(channels := codec.format.components) == 1 and channels[0].bits > 8:
        raise SourceError(f"its video is {codec.pix_fmt}, as depth maps are, and is not RGB")
