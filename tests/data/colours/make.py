"""Wrote the videos in this folder and `expected.json`. Never regenerate them.

It ran with av 18.1.1 on x86-64, and with latentcache as it was before it supported av 15. The
pixels are those of av's own conversion to RGB, and the source digests are those that caches hold.
"""

import hashlib
import json
from pathlib import Path

import av
import numpy as np

from latentcache.sources.io.video import VideoIndex

CODECS = {"h264": "libx264", "av1": "libsvtav1"}
BT709 = {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 1}
TAGS = {
    "untagged": {},
    "bt601": {"colorspace": 6, "color_primaries": 6, "color_trc": 6, "color_range": 1},
    "bt709": BT709,
    "bt2020": {"colorspace": 9, "color_primaries": 9, "color_trc": 14, "color_range": 1},
    "full": {"color_range": 2},
    "bt709-full": BT709 | {"color_range": 2},
}


def write(file, codec, tags):
    """Write three frames of randomly coloured squares."""
    squares = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3), np.uint8)
    with av.open(str(file), "w") as container:
        stream = container.add_stream(codec, 30)
        stream.height, stream.width, stream.pix_fmt = 64, 64, "yuv420p"
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for pixels in squares.repeat(16, axis=1).repeat(16, axis=2):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p")))
        container.mux(stream.encode())


def describe(file):
    with av.open(str(file)) as container:
        pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    return {
        "pixels": hashlib.sha256(pixels.tobytes()).hexdigest(),
        "source": VideoIndex.scan(file).probe(0, 3).digest,
    }


if __name__ == "__main__":
    folder, expected = Path(__file__).parent, {}
    for short_name, codec in CODECS.items():
        for colours, tags in TAGS.items():
            file = folder / f"{short_name}-{colours}.mp4"
            write(file, codec, tags)
            expected[file.stem] = describe(file)
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
