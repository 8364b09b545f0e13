"""Images that are named by decimal times, folders that are splits, and H.264 in AVI."""

import numpy as np
import pytest

import latentcache as lc
from builders import block_means, episodes, read_stamps
from latentcache.sources.io.video import VideoIndex
from recordings import write_named_images, write_timed_video
from support import encode, stamps
from writers import with_actions, write_folder

TICKS = list(range(24))
DATE = 1_700_000_000


@pytest.mark.parametrize(
    ("name", "args"),
    [
        (lambda t: f"{DATE + t / 10 + 0.013:.6f}.png", {}),
        (lambda t: f"{DATE + t / 10 + 0.013:.6f}.png", {"pattern": "rgb/{frame}.png"}),
        (lambda t: f"{DATE + t / 10}.png", {}),
        (lambda t: f"frame_{8.05 + t / 10:.3f}.png", {}),
        (lambda t: f"{DATE + t // 10}.{t % 10 * 100_000 + 13_000}.png", {}),
        (lambda t: f"{DATE + t // 10}_{t % 10 * 10**8:09d}.png", {}),
    ],
)
def test_images_named_by_decimal_times_are_one_recording(name, args, tmp_path, cache):
    write_named_images(tmp_path / "data/rgb", map(name, TICKS), TICKS)

    [key] = encode(tmp_path / "data", cache, source_args=args).keys

    assert (stamps(cache, key), lc.open(cache).fps) == ({0: TICKS}, 10)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        (lambda e, t: f"{e}.{t}.png", {}),
        (lambda e, t: f"ep{e}.{5 * t:04d}.png", {}),
        (lambda e, t: f"{DATE + 60 * e}.{t:03d}.png", {}),
        (lambda e, t: f"{e}.{t * 80:03d}.png", {"pattern": "{episode}.{frame}.png"}),
    ],
)
def test_a_point_may_still_part_an_episode_from_a_frame(name, args, tmp_path, cache):
    write_named_images(tmp_path / "data", (name(*divmod(t, 12)) for t in TICKS), TICKS)

    encode(tmp_path / "data", cache, source_args=args)

    assert stamps(cache, "blocks/frames") == {0: TICKS[:12], 1: TICKS[12:]}


@pytest.mark.parametrize(
    ("template", "splits", "pattern"),
    [
        ("SPLIT/{episode}.mp4", ("train", "val"), None),
        ("SPLIT/ep{episode}/top/{frame}.png", ("test", "train", "val_unseen"), None),
        ("top/SPLIT/{episode}/{frame}.png", ("Training", "Validation"), None),
        ("SPLIT/{episode}/{frame}.png", ("easy", "hard"), "{split}/{episode}/{frame}.png"),
    ],
)
def test_folders_named_as_splits_are_splits(template, splits, pattern, tmp_path, cache):
    source, made = tmp_path / "data", episodes(*[2] * 2 * len(splits))
    for at, split in enumerate(splits):
        write_folder(source, made[2 * at : 2 * at + 2], template.replace("SPLIT", split))
        arrays = template.replace("SPLIT", split).partition("}")[0] + "}.npz"
        with_actions(source, made[2 * at : 2 * at + 2], arrays)

    result = encode(source, cache, source_args={"pattern": pattern})

    opened, key = lc.open(cache), next(key for key in result.keys if "/" in key)
    for at, split in enumerate(splits):
        expected = {number: made[number].stamps for number in (2 * at, 2 * at + 1)}
        assert stamps(opened.select(split), key) == expected
        assert opened.read("action", 2 * at)[:, 0].tolist() == made[2 * at].stamps


@pytest.mark.parametrize(
    "settings", ["bframes=3:b-adapt=0", "bframes=1:b-adapt=0:keyint=6", "bframes=0"]
)
def test_h264_in_avi_is_read_in_display_order(settings, tmp_path, cache):
    file = tmp_path / "data/ep0.avi"
    write_timed_video(file, TICKS, options={"x264-params": settings})

    encode(file.parent, cache)

    assert stamps(cache, "blocks/video") == {0: TICKS}
    picked = VideoIndex.scan(file).decode_frames([7, 20])
    assert read_stamps(block_means(np.stack(list(picked.values())))) == [7, 20]
