"""Folders of videos, or of numbered images."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

import builders
import latentcache as lc
from builders import episodes
from support import encode, expected_stamps, stamps
from writers import with_actions, write_aloha, write_folder, write_swm_folder

BOTH = ("top", "wrist")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("template", "cameras", "names"),
    [
        ("clip {episode}.mp4", ("",), ["video"]),
        ("take{episode}.mkv", ("",), ["video"]),
        ("{camera}/{episode:03d}.mp4", BOTH, BOTH),
        ("videos/ep{episode}/{camera}.mov", ("cam0", "cam1"), ["cam0", "cam1"]),
        ("{episode}/{frame}.png", ("",), ["frames"]),
        ("run_{episode}/{camera}/frame_{frame:05d}.jpg", BOTH, BOTH),
        ("{camera}/traj{episode}/{frame}.png", BOTH, BOTH),
        ("demo{episode}/{frame}_{camera}.png", BOTH, BOTH),
        ("ep{episode}/{camera}_{frame}.png", ("cam0", "cam1"), ["cam0", "cam1"]),
        ("video_front_{episode}.mp4", ("",), ["video"]),
        ("day1/ep{episode}_cam0.mp4", ("",), ["video"]),
    ],
)
def test_episodes_and_cameras_are_told_from_the_paths(template, cameras, names, tmp_path, cache):
    made = episodes(11, *[1] * 10)

    result = encode(write_folder(tmp_path / "my data", made, template, cameras), cache)

    assert result.keys == [f"blocks/{name}" for name in names]
    assert all(stamps(cache, key) == expected_stamps(made) for key in result.keys)


def test_an_ambiguous_folder_is_refused_with_a_pattern_that_reads_it(tmp_path, cache):
    made = episodes(2, 3)
    source = write_folder(tmp_path / "data", made, "{camera}/{episode}.mp4", ("zed", "kinect"))

    with pytest.raises(lc.SourceError, match="kinect, zed may be cameras or groups") as error:
        encode(source, cache)
    pattern = re.search("'pattern=(.*)'", str(error.value))[1]

    encode(source, cache, source_args={"pattern": pattern})
    assert stamps(cache, "blocks/zed") == expected_stamps(made)
    encode(source, tmp_path / "flat", source_args={"pattern": "{episode}.mp4"})
    assert list(stamps(tmp_path / "flat", "blocks/video").values()) == [e.stamps for e in made] * 2


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("template", "cameras", "count"),
    [
        ("episode_{episode}_{camera}.mp4", BOTH, 2),
        ("{camera}_ep{episode}.mp4", ("cam_high", "cam_low"), 2),
        ("ep{episode}-{camera}.mp4", ("cam0", "cam1"), 2),
        ("ep{episode}_{camera}/{frame}.png", ("zed", "kinect"), 2),
        ("ep{episode}_{camera}_{frame}.png", BOTH, 2),
        ("{episode}/{camera}.mp4", ("0", "1"), 2),
        ("ep{episode}/{frame}_{camera}.png", ("cam0", "cam1"), 2),
        ("ep{episode}/{frame}_{camera}.png", ("0", "1"), 2),
        ("{camera}.mp4", BOTH, 1),
    ],
)
def test_cameras_never_pass_for_episodes_or_frames(template, cameras, count, tmp_path, cache):
    made = episodes(*[3] * count)
    source = write_folder(tmp_path / "data", made, template, cameras)

    with pytest.raises(lc.SourceError, match="may be cameras or") as error:
        encode(source, cache)
    pattern = re.search("'pattern=(.*)'", str(error.value))[1]
    result = encode(source, cache, source_args={"pattern": pattern})

    assert result.keys == [f"blocks/{camera}" for camera in sorted(cameras)]
    assert all(stamps(cache, key) == expected_stamps(made) for key in result.keys)


def test_a_depth_video_is_no_episode(tmp_path, cache):
    made = episodes(2, 2, 2)
    source = write_folder(tmp_path / "data", made, "ep{episode}_{camera}.mp4", ("rgb", "depth"))

    with pytest.warns(lc.LatentCacheWarning, match="3 files, such as ep0_depth.mp4"):
        encode(source, cache, source_args={"pattern": "{episode}.mp4"})
    with pytest.raises(lc.SourceError, match="named as a depth map"):
        encode(source / "ep0_depth.mp4", tmp_path / "other")

    assert stamps(cache, "blocks/video") == expected_stamps(made)


@pytest.mark.parametrize("name", ["ep_{episode}.mp4", "ep_{episode}_step_{frame}.jpeg"])
def test_a_stray_file_shifts_no_episode_of_a_stable_worldmodel_folder(name, tmp_path, cache):
    made = episodes(3, 3, 3)
    source = write_swm_folder(tmp_path / "data", made, f"obs/{name}")
    shutil.copytree(source / "obs", source / "goal")
    first = min((source / "obs").iterdir())
    shutil.copy(first, first.with_stem(f"{first.stem} copy"))

    with pytest.warns(lc.LatentCacheWarning, match="copy.*fit no episode"):
        encode(source, cache)

    assert stamps(cache, "blocks/obs") == stamps(cache, "blocks/goal") == expected_stamps(made)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("videos", "arrays", "column"),
    [
        ("cam1/{episode}.mp4", "cam1/{episode}.npz", "action"),
        ("cam1/{episode}.mp4", "{episode}.npz", "action"),
        ("ep{episode:03d}/top.mp4", "ep{episode:03d}/ep{episode:03d}.npz", "action"),
        ("ep{episode}/top.mp4", "ep{episode}/arm_100hz.npy", "arm_100hz"),
        ("ep{episode}.mp4", "ep{episode}.npy", "array"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*passes over")
def test_an_episode_gets_its_own_arrays_and_no_others(videos, arrays, column, tmp_path, cache):
    made = episodes(3, 3, 3)
    source = with_actions(write_folder(tmp_path / "data", made, videos), made, arrays)
    (source / "cam1").mkdir(exist_ok=True)
    np.savez(source / "cam1/calibration.npz", action=np.ones((3, 2)))

    encode(source, cache)

    for number, each in enumerate(made):
        np.testing.assert_array_equal(lc.open(cache).read(column, number), each.action)


@pytest.mark.filterwarnings("ignore:.*passes over")
def test_arrays_of_one_name_are_told_apart_and_those_of_single_frames_ignored(tmp_path, cache):
    source = write_folder(tmp_path / "data", episodes(3), "ep{episode}/top.mp4")
    for at, arm in enumerate(("left", "right")):
        np.savez(source / f"ep0/{arm}.npz", action=np.full(3, at))
    for frame in range(3):
        np.save(source / f"ep0/points_{frame}.npy", np.ones(3))

    encode(source, cache)

    assert lc.open(cache).keys() == ["blocks/top", "left.action", "right.action"]
    assert lc.open(cache).read("right.action", 0).tolist() == [1, 1, 1]


@pytest.mark.parametrize(("lag", "frames"), [(0, 2), (0, 6), (1, 4)])
def test_a_video_that_disagrees_with_its_arrays_is_a_bad_episode(lag, frames, tmp_path, cache):
    source = write_folder(tmp_path / "data", episodes(5, frames, 5), "{episode}.mp4")
    for number in range(3):
        np.savez(source / f"{number}.npz", action=np.arange(5 - lag))

    with pytest.raises(
        lc.SourceError, match=f"1 bad episode:\n  episode 1: it has {frames} frames"
    ):
        encode(source, cache)


def test_a_lost_first_image_is_noticed_unless_the_numbers_run_on(tmp_path, cache):
    source = write_folder(tmp_path / "data", episodes(3, 3), "ep{episode}/{frame}.png")
    (source / "ep1/0.png").unlink()
    with pytest.raises(lc.SourceError, match="episode 1: camera frames: frame 0 is missing"):
        encode(source, cache)

    for frame in (1, 2):
        (source / f"ep1/{frame}.png").rename(source / f"ep1/{frame + 2}.png")

    assert encode(source, cache).encoded == 2


def test_one_video_is_followed_as_files_appear_beside_it(tmp_path, cache):
    video = write_folder(tmp_path / "data", episodes(3), "clip{episode}.mp4") / "clip0.mp4"
    encode(video, cache)

    video.with_suffix(".txt").write_text("lift")

    assert not lc.status(cache).ok
    assert (encode(video, cache).published, lc.open(cache).task(0)) == (True, "lift")


def test_an_export_among_the_videos_does_not_become_the_source(tmp_path, cache):
    made = episodes(3, 3)
    source = write_folder(tmp_path / "data", made, "{episode}.mp4")
    encode(with_actions(source, made, "{episode}.npz"), cache)
    lc.export(cache, source / "latents.h5", format="swm-hdf5", progress=False)

    builders.write_video(source / "0.mp4", builders.stamped([7, 8, 9]))

    assert encode(source, cache).encoded == 1
    assert stamps(cache, "blocks/video")[0] == [7, 8, 9]


def test_texts_and_arrays_beside_the_videos_are_followed(tmp_path, cache):
    source = write_folder(tmp_path / "data", episodes(3, 4), "{episode}.mp4")
    (source / "1.txt").write_bytes("\ufeffwähle die Tasse\r\n".encode())
    for number, length in enumerate((3, 4)):
        np.savez(source / f"{number}.npz", action=np.arange(length - 1))
    encode(source, cache)
    opened = lc.open(cache)
    assert (opened.fps, opened.task(0), opened.task(1)) == (30, None, "wähle die Tasse")
    assert opened.read("action", 1).tolist() == [0, 1, 2]

    (source / "0.txt").write_text("wait")

    assert not lc.status(cache).ok
    assert (encode(source, cache).encoded, lc.open(cache).task(0)) == (0, "wait")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda e: (e / "top/2.png").unlink(), "camera top: frame 2 is missing before ep1/top/3"),
        (lambda e: (e / "top/0.png").unlink(), "camera top: frame 0 is missing"),
        (lambda e: (e / "wrist/4.png").unlink(), "camera wrist: it has 4 frames for 5 rows"),
        (lambda e: shutil.rmtree(e / "top"), "camera top: its images are missing"),
        (lambda e: shutil.copy(e / "top/1.png", e / "top/001.png"), "are the same frame"),
        (lambda e: (e / "top/1.png").write_bytes(b""), "frame 1 is not an image"),
    ],
)
def test_a_lost_or_doubled_image_never_shifts_the_rest(harm, message, tmp_path, cache):
    source = write_folder(
        tmp_path / "data", episodes(5, 5), "ep{episode}/{camera}/{frame}.png", BOTH
    )
    harm(source / "ep1")

    with pytest.raises(lc.SourceError, match=f"(?s)1 bad episode:\n  episode 1: .*{message}"):
        encode(source, cache)


def test_images_named_by_timestamps_are_taken_on_request(tmp_path, cache):
    [made] = episodes(3)
    (tmp_path / "data").mkdir()
    for time, frame in zip((998, 1031, 1066), made.frames, strict=True):
        Image.fromarray(frame).save(tmp_path / "data" / f"{time}.png")

    with pytest.raises(lc.SourceError, match="timestamps=true"):
        encode(tmp_path / "data", cache)
    encode(tmp_path / "data", cache, source_args={"timestamps": True})

    assert stamps(cache, "blocks/frames") == {0: made.stamps}


def test_short_and_broken_videos_are_bad_episodes(tmp_path, cache):
    source = write_folder(tmp_path / "data", episodes(4, 4, 4), "{camera}/{episode}.mp4", BOTH)
    builders.write_video(source / "top/0.mp4", builders.stamped(range(3)))
    for camera in BOTH:
        (source / camera / "1.mp4").write_bytes(b"half a download")

    with pytest.warns(
        lc.LatentCacheWarning, match="(?s)top: it has 3 frames for 4.*1: wrist/1.mp4"
    ):
        encode(source, cache, skip_bad=True)

    assert lc.open(cache).episodes == [2]


def test_depth_strays_and_caches_in_the_folder_are_no_frames(tmp_path):
    template = "ep{episode}/{camera}/{frame}.png"
    source = write_folder(tmp_path / "data", episodes(2, 2), template, ("rgb", "depth"))
    builders.write_video(source / "preview.mp4", builders.stamped(range(3)))
    (source / "ep0/loop").symlink_to(source)

    for encoded in (2, 0):
        with pytest.warns(lc.LatentCacheWarning) as warned:
            result = encode(source, source / "cache")
        assert (result.keys, result.encoded) == (["blocks/rgb"], encoded)
        assert [str(w.message)[:26] for w in warned] == [
            "depth is left out: it is n",
            "1 file, such as preview.mp",
        ]


def test_other_formats_videos_are_not_taken_for_a_plain_folder(dataset, cache):
    with pytest.raises(lc.SourceError, match="holds datasets, such as .*dataset"):
        encode(dataset.parent, cache)
    shutil.rmtree(dataset / "meta")
    with pytest.raises(lc.SourceError, match="LeRobot dataset, and has no meta/info.json"):
        encode(dataset, cache)
    task = write_aloha(dataset.parent / "aloha/task", episodes(2))
    write_folder(task, episodes(2), "episode_{episode}_video.mp4")
    with pytest.raises(lc.SourceError, match="holds datasets, such as .*task"):
        encode(task.parent, cache)
