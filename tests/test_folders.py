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
from writers import write_folder

BOTH = ("top", "wrist")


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


def test_texts_and_arrays_beside_the_videos_are_followed(tmp_path, cache):
    source = write_folder(tmp_path / "data", episodes(3, 4), "{episode}.mp4")
    (source / "1.txt").write_bytes("\ufeffwähle die Tasse\r\n".encode())
    for number, length in enumerate((3, 4)):
        np.savez(source / f"{number}.npz", action=np.arange(length - 1), info={"pickled": 1})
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
