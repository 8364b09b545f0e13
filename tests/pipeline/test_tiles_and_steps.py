"""`--clip-step` caches overlapping clips, and `--tile` joins cameras before the encoder."""

import json
import shlex
from unittest import mock

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import builders
import latentcache as lc
import models
from builders import TOP, WRIST, episode, write_lerobot
from latentcache.sources.lerobot.dataset import LeRobotSource
from support import blocks, encode, encode_wan, export

STEPPED = {"kind": "clips", "clip_frames": 3, "stride": 2}


def pixels(frames):
    return frames * 255


def planes(frames):
    return frames.transpose(0, 3, 1, 2)


def write_cameras(file, left=(8, 12), right=(8, 6), lengths=(7, 9)):
    """Write two cameras of random frames, whose chunks differ in length. Return the frames."""
    random, frames = np.random.default_rng(0), {}
    with h5py.File(file, "w") as data:
        data["ep_len"], data["ep_offset"] = lengths, np.cumsum([0, *lengths[:-1]])
        data["action"] = np.arange(sum(lengths), dtype=np.float32)[:, None]
        for name, size, chunk in (("left", left, 2), ("right", right, 5)):
            frames[name] = random.integers(0, 256, (sum(lengths), *size, 3), np.uint8)
            data.create_dataset(name, data=frames[name], chunks=(chunk, *size, 3))
    return frames["left"], frames["right"]


@pytest.mark.parametrize(
    ("step", "starts", "trimmed"),
    [(1, [0, 1, 2, 3, 4, 7, 8], {}), (3, [0, 3, 7], {}), (7, [0, 7], {0: 2})],
)
def test_a_clip_starts_at_every_nth_frame_of_each_segment(tmp_path, cache, step, starts, trimmed):
    made = episode(1, 13, segments=[(0, 9, "lift"), (7, 13, "push")])
    source = write_lerobot(tmp_path / "data", [made])

    with mock.patch.object(
        LeRobotSource, "frames", autospec=True, side_effect=LeRobotSource.frames
    ) as decoded:
        result = encode(source, cache, **STEPPED, clip_step=step)

    opened = lc.open(cache)
    assert (decoded.call_count, result.trimmed) == (1, trimmed)
    clips = opened.clips("blocks/top", 0)
    assert [list(clip.frames) for clip in clips] == [[s, s + 2, s + 4] for s in starts]
    assert [clip.text for clip in clips] == ["lift" if s < 7 else "push" for s in starts]
    fields = {"z": lc.Clip("blocks/top"), "action": lc.Window("action", [0])}
    [batch] = opened.samples(fields).batches(len(starts), seed=0)
    assert sorted(batch["frame"].tolist()) == starts
    for latents, action in zip(batch["z"], batch["action"][:, 0, 0].tolist(), strict=True):
        assert builders.read_stamps(np.asarray(latents)) == [action, action + 2, action + 4]
    assert lc.verify(cache, reencode=1, encoder=blocks).ok


@pytest.mark.heavy
def test_overlapping_clips_of_a_tile_equal_wans_own_latents(tmp_path, cache, wan):
    made = episode(0, 7)
    made.frames = np.random.default_rng(0).integers(0, 256, made.frames.shape, np.uint8)
    source = write_lerobot(tmp_path / "data", [made], codec="png", cameras=(TOP, WRIST))
    options = {"clip_frames": 5, "clip_step": 1, "dtype": "float32"}

    encode_wan(source, cache, wan, size="32x96", tile="top,wrist", **options)

    opened, joined = lc.open(cache), np.concatenate([made.frames] * 2, axis=2)
    assert len(opened.clips("wan/tile", 0)) == 3
    for start in range(3):
        expected = models.wan_latents(wan, joined[start : start + 5])
        np.testing.assert_allclose(opened.read("wan/tile", 0, clip=start), expected, atol=1e-5)
    live = opened.encoder("wan", device="cpu")([made.frames[2:]] * 2)
    np.testing.assert_allclose(live, expected, atol=1e-5)
    with pytest.raises(lc.UsageError, match="wan/tile was encoded with --tile"):
        export(cache, tmp_path / "out", "lingbot-va")


def test_a_tile_joins_the_same_frames_in_the_given_order(tmp_path, cache):
    left, right = write_cameras(tmp_path / "data.h5")

    encode(tmp_path / "data.h5", cache, pixels, tile=["right", "left"], flip="horizontal")

    opened = lc.open(cache)
    expected = planes(np.concatenate([right[7:, :, ::-1], left[7:, :, ::-1]], axis=2))
    np.testing.assert_array_equal(opened.read("blocks/tile", 1), expected)
    live = opened.encoder("blocks", encoder=pixels, device="cpu")
    np.testing.assert_array_equal(live({"left": left[7], "right": right[7]}), expected[0])
    with pytest.raises(lc.UsageError, match="--tile right,left"):
        live(left[7])
    with pytest.raises(lc.MismatchError, match='tile: "right,left" -> "left,right"'):
        encode(tmp_path / "data.h5", cache, pixels, tile="left,right", flip="horizontal")


def test_the_cameras_share_the_size_of_a_tile(tmp_path, cache):
    cameras = write_cameras(source := tmp_path / "data.h5", right=(4, 6))
    with pytest.raises(lc.SourceError, match=r"(?s)differ in height.*right is 4x6.*--size"):
        encode(source, cache, pixels, tile="left,right")

    options = {"size": "6x10", "interpolation": "aliased", "dtype": "float32"}
    encode(source, cache, pixels, tile="left,right", **options)

    floats = (torch.tensor(planes(frames[:7])).float() for frames in cameras)
    expected = torch.cat([F.interpolate(each, (6, 5), mode="bilinear") for each in floats], -1)
    np.testing.assert_allclose(lc.open(cache).read("blocks/tile", 0), expected, atol=1e-3)


@pytest.mark.parametrize("camera", [TOP, WRIST])
def test_a_change_in_either_camera_makes_a_tile_stale(tmp_path, cache, factory, cli, camera):
    source = write_lerobot(tmp_path / "data", builders.episodes(6, 7), cameras=(TOP, WRIST))
    encode(source, cache, factory, tile="wrist,top", **STEPPED, clip_step=1)
    assert lc.verify(cache, reencode=2, trust_code=True).ok

    builders.write_video(builders.video_file(source, 1, camera), episode(5, 7).frames)

    status = cli("status", cache)
    assert status.code == 1
    [command] = (line for line in status.out.splitlines() if "latentcache encode" in line)
    words = shlex.split(command[command.index("latentcache encode") :].strip("`."))
    assert cli(*words[1:], "--json").json()["encoded"] == 1
    assert lc.status(cache).ok


def test_a_bad_camera_of_a_tile_is_named(tmp_path, cache):
    source = write_lerobot(tmp_path / "data", builders.episodes(6, 7), cameras=(TOP, WRIST))
    builders.write_video(builders.video_file(source, 1, WRIST), episode(1, 5).frames)

    with pytest.warns(lc.LatentCacheWarning, match=f"episode 1: camera {WRIST}"):
        encode(source, cache, tile="top,wrist", skip_bad=True)

    assert lc.open(cache).episodes == [0]


def test_the_manifest_gives_kinds_that_an_earlier_release_refuses(tmp_path, cache):
    write_cameras(source := tmp_path / "data.h5")
    encode(source, cache, name="a", tile="left,right")
    encode(source, cache, name="b", cameras="left", **STEPPED, clip_step=1)
    encode(source, cache, name="c", cameras="left", **STEPPED)

    streams = json.loads(max((cache / "versions").iterdir()).read_text())["streams"]

    kinds = [streams[name]["kind"] for name in ("a/tile", "b/left", "c/left")]
    assert kinds == ["tiled frames", "stepped clips", "clips"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "clips", "clip_step": 1}, "Give --clip-frames"),
        (STEPPED | {"clip_step": 0}, "clip_step"),
        ({"clip_frames": 3, "clip_step": 1}, "--kind clips"),
        ({"tile": "left"}, "two or more different cameras"),
        ({"tile": "left,left"}, "two or more different cameras"),
        ({"tile": "left,rihgt"}, "no camera 'rihgt'"),
        ({"tile": "left,right", "cameras": "left"}, "Leave out --cameras"),
        ({"tile": "left,right", "size": "8x9"}, "--size 8x10"),
        ({"tile": "left,right", "size": "8,left=4", "kind": "clips"}, "Give it one size"),
        ({"tile": "left,right", "variants": 2}, "--variants or --tile"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, cache, options, message):
    write_cameras(tmp_path / "data.h5")

    with pytest.raises(lc.LatentCacheError, match=message):
        encode(tmp_path / "data.h5", cache, **options)
