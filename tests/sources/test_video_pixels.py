"""Stored videos give the same digests and pixels with every supported version of av."""

import hashlib
import json
import platform

import numpy as np
import pytest

from latentcache.sources.io.video import VideoIndex, measure_video
from support import DATA

VIDEOS = DATA / "colours"
EXPECTED = json.loads((VIDEOS / "expected.json").read_text())


def decode(name):
    frames = VideoIndex.scan(VIDEOS / f"{name}.mp4").decode_frames(range(3))
    return np.stack(list(frames.values()))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_video_keeps_its_digest_and_length(name):
    file = VIDEOS / f"{name}.mp4"

    assert VideoIndex.scan(file).probe(0, 3).digest == EXPECTED[name]["source"]
    assert measure_video(file) == (3, 30)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="FFmpeg's rounding depends on the CPU")
@pytest.mark.parametrize("name", EXPECTED)
def test_a_video_keeps_its_pixels(name):
    assert hashlib.sha256(decode(name).tobytes()).hexdigest() == EXPECTED[name]["pixels"]


@pytest.mark.lerobot
@pytest.mark.parametrize("name", EXPECTED)
def test_lerobots_pyav_decoder_differs_only_where_it_ignores_the_colour_tags(name):
    from lerobot.datasets.video_utils import decode_video_frames_pyav

    # H.264's decoder also states a full range in the pixel format, which av 15 does follow.
    is_same = name.endswith(("untagged", "bt601")) or name == "h264-full"

    theirs = decode_video_frames_pyav(
        VIDEOS / f"{name}.mp4", [0, 1 / 30, 2 / 30], tolerance_s=1e-4, return_uint8=True
    )

    assert np.array_equal(decode(name), theirs.permute(0, 2, 3, 1)) == is_same
