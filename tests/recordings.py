"""Writes videos and images that state their times or their orientation, without latentcache."""

import struct
from fractions import Fraction

import av
from PIL import Image

import builders

FPS = 10


def write_timed_video(file, ticks, *, fps=FPS, stamps=None, options=None):
    """Write a video with a frame at each of `ticks`, which is stamped with its tick by default."""
    file.parent.mkdir(parents=True, exist_ok=True)
    frames = builders.stamped(list(ticks if stamps is None else stamps))
    with av.open(str(file), "w") as container:
        stream = container.add_stream(
            "libx264", fps, {"crf": "18", "threads": "1"} | (options or {})
        )
        stream.height, stream.width = frames.shape[1:3]
        for tick, pixels in zip(ticks, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_named_images(folder, names, stamps):
    """Write a stamped image under each of the file names."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in zip(names, builders.stamped(list(stamps)), strict=True):
        Image.fromarray(frame).save(folder / name)


def set_display_matrix(file, a, b, c, d):
    """Change the matrix in an mp4 file's track header, as a phone sets it."""
    content = bytearray(file.read_bytes())
    matrix = content.index(b"tkhd") + 44
    struct.pack_into(">5i", content, matrix, a << 16, b << 16, 0, c << 16, d << 16)
    file.write_bytes(content)


def save_with_exif(file, pixels, orientation):
    file.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(file, exif=exif, quality=95)
