"""Writes one episode's frames as a separate mp4 file without loss, and describes that file."""

import itertools
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from latentcache._util.types import Array
from latentcache.sources import Episode
from latentcache.sources.io.video import VideoIndex, open_video
from latentcache.sources.lerobot.dataset import LeRobotSource

_FRAMES_FOR_STATISTICS = 8
_PIXELS_FOR_STATISTICS = 64


def write_video(source: LeRobotSource, episode: Episode, camera: str, target: Path) -> None:
    """Write one camera's frames of an episode to the mp4 file `target`.

    If the episode's compressed packets can be decoded on their own, they are copied. Otherwise the
    frames are encoded as lossless H.264.
    """
    rate = Fraction(source.meta.fps).limit_denominator(1001)
    # `bitexact` makes the same frames give the same bytes, so that a rerun changes no file.
    with av.open(str(target), "w", format="mp4", options={"fflags": "+bitexact"}) as output:
        found = source.find_frames(episode, camera) if source.is_video(camera) else None
        if found and _is_self_contained(*found, episode.length):
            _copy_packets(*found, episode.length, output, rate)
            return
        stream: Any = output.add_stream("libx264rgb", rate, {"qp": "0", "g": "16", "threads": "1"})
        stream.pix_fmt = "rgb24"
        frames = itertools.chain.from_iterable(source.frames(episode, camera))
        for number, pixels in enumerate(frames):
            if number == 0:
                stream.height, stream.width = pixels.shape[:2]
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        output.mux(stream.encode())


def _is_self_contained(video: VideoIndex, first: int, count: int) -> bool:
    """Return whether these frames' packets are consecutive, and start with a keyframe."""
    packets = video.frame_packets[first : first + count]
    return bool(
        packets[0] == video.keyframe_for(first) == packets.min() == packets.max() - count + 1
    )


def _copy_packets(video: VideoIndex, first: int, count: int, output: Any, rate: Fraction) -> None:
    """Copy the packets of `count` frames, and give frame i the timestamp i / fps."""
    # Packets are stored in decoding order, which may differ from the order of the frames.
    frames = np.argsort(video.frame_packets[first : first + count])
    # Decoding times are shifted back by this much, so that none is later than its display time.
    delay = int((np.arange(count) - frames).max())
    with open_video(video.path) as container:
        original = container.streams.video[0]
        stream = output.add_stream_from_template(original, opaque=True)
        stream.time_base = 1 / rate
        packets = (p for p in video.packets_from(container, video.keyframe_for(first)) if p.size)
        for position, (frame, packet) in enumerate(zip(frames.tolist(), packets, strict=False)):
            packet.stream, packet.time_base = stream, 1 / rate
            packet.pts, packet.dts, packet.duration = frame, position - delay, 1
            output.mux(packet)


def describe_video(file: Path, fps: float) -> dict[str, Any]:
    """Return a video's entry for the `features` in a LeRobot dataset's `info.json`."""
    with open_video(file) as container:
        codec = container.streams.video[0].codec_context
        info = {
            "height": codec.height,
            "width": codec.width,
            "codec": codec.codec.canonical_name,
            "pix_fmt": codec.pix_fmt,
            "is_depth_map": False,
            "fps": fps,
            "channels": 3,
        }
    return {
        "dtype": "video",
        "shape": [info["height"], info["width"], 3],
        "names": ["height", "width", "channels"],
        "info": {f"video.{name}": value for name, value in info.items()} | {"has_audio": False},
    }


def sample_frames(source: LeRobotSource, episode: Episode, camera: str) -> Array:
    """Return a few evenly spaced frames of an episode, downsampled, for computing statistics."""
    wanted = set(np.linspace(0, episode.length - 1, _FRAMES_FOR_STATISTICS).astype(int).tolist())
    if source.is_video(camera):
        video, first = source.find_frames(episode, camera)
        picked = list(video.decode_frames(first + frame for frame in wanted).values())
    else:
        frames = itertools.chain.from_iterable(source.frames(episode, camera))
        picked = [pixels for number, pixels in enumerate(frames) if number in wanted]
    step = max(1, min(picked[0].shape[:2]) // _PIXELS_FOR_STATISTICS)
    return np.stack([pixels[::step, ::step] for pixels in picked])
