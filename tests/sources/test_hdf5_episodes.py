"""robomimic, LIBERO and ALOHA: HDF5 files with a group, or a file, for each episode."""

import shutil
import warnings

import h5py
import numpy as np
import pytest

import builders
import latentcache as lc
from builders import episodes
from support import blocks, encode, expected_stamps, stamps
from writers import write_aloha, write_robomimic


def test_demos_keep_their_numbers_past_nine(tmp_path, cache):
    made = episodes(*[2] * 12)
    source = write_robomimic(tmp_path / "lift.hdf5", made)
    with h5py.File(source, "a") as file:
        del file["data/demo_4"]

    encode(source, cache)

    opened = lc.open(cache)
    assert opened.keys() == ["actions", "blocks/obs.agentview_rgb", "obs.eef_pos"]
    assert stamps(cache, "blocks/agentview_rgb") == {
        number: e.stamps for number, e in enumerate(made) if number != 4
    }
    assert (opened.fps, opened.task(0)) == (20, None)


def test_masks_are_splits(tmp_path, cache):
    masks = {"train": [0, 1, 3], "valid": [2, 4], "20_percent": [1, 2]}
    source = write_robomimic(tmp_path / "lift.hdf5", episodes(2, 2, 2, 2, 2), masks=masks)

    assert encode(source, cache, episodes="valid,0").encoded == 3
    encode(source, cache)

    opened = lc.open(cache)
    assert opened.splits == masks
    assert [side.episodes for side in opened.split(val="valid")] == [[0, 1, 3], [2, 4]]
    assert [side.episodes for side in opened.select("20_percent").split("valid")] == [[1], [2]]
    with pytest.raises(lc.UsageError, match="splits: 20_percent, train, valid"):
        opened.select("test")
    with pytest.raises(lc.UsageError, match="splits: 20_percent, train, valid"):
        encode(source, cache, episodes="val")

    write_robomimic(source, episodes(2, 2, 2, 2, 2), masks={"valid": [0]})
    assert "the splits changed" in lc.status(cache).problems[0]
    assert (encode(source, cache).encoded, lc.open(cache).splits) == (0, {"valid": [0]})


def test_a_libero_folder_has_a_text_for_each_file_and_is_flipped_on_request(tmp_path, cache):
    made = episodes(*[2] * 14)
    write_robomimic(tmp_path / "suite/task_2.hdf5", made[:11], libero="open the drawer")
    write_robomimic(tmp_path / "suite/task_10.hdf5", made[11:], libero="棚を閉める")
    (tmp_path / "suite/._task_2.hdf5").write_bytes(b"resource fork")

    with pytest.warns(lc.LatentCacheWarning, match="upside down. --flip vertical"):
        encode(tmp_path / "suite", cache, name="stored")
    encode(tmp_path / "suite", cache, flip="vertical")

    opened = lc.open(cache)
    assert stamps(cache, "blocks/agentview_rgb") == expected_stamps(made)
    assert [opened.task(n) for n in (10, 11)] == ["open the drawer", "棚を閉める"]
    with pytest.raises(lc.MismatchError, match="flip"):
        encode(tmp_path / "suite", cache, rotate=180)


@pytest.mark.parametrize(
    ("options", "turn"),
    [
        ({"flip": "horizontal"}, lambda f: f[:, :, ::-1]),
        ({"rotate": 180}, lambda f: f[:, ::-1, ::-1]),
        ({"rotate": 90}, lambda f: f.transpose(0, 2, 1, 3)[:, ::-1]),
        ({"flip": "vertical", "rotate": 270, "size": (48, 32)}, lambda f: f.transpose(0, 2, 1, 3)),
    ],
)
def test_live_frames_are_turned_as_the_cached_ones_were(options, turn, tmp_path, cache):
    [made] = episodes(3)
    made.frames = np.random.default_rng(0).integers(0, 256, made.frames.shape, np.uint8)

    encode(write_robomimic(tmp_path / "a.hdf5", [made]), cache, dtype="float32", **options)

    opened, expected = lc.open(cache), builders.block_means(turn(made.frames))
    np.testing.assert_allclose(opened.read("blocks/agentview_rgb", 0), expected, atol=1e-3)
    live = opened.encoder("blocks", encoder=blocks)(made.frames)
    np.testing.assert_allclose(live, expected, atol=1e-3)


def test_isaac_labs_groups_and_empty_files(tmp_path, cache):
    source = write_robomimic(tmp_path / "isaac.hdf5", episodes(3, 4))
    with h5py.File(source, "a") as file:
        for demo in file["data"].values():
            demo["states/articulation/robot/joint_position"] = demo["actions"][:] + 1
            demo["initial_state/articulation/robot/joint_position"] = np.zeros((1, 2))
            demo["obs/table_depth"] = demo["obs/agentview_rgb"][:]

    with pytest.warns(lc.LatentCacheWarning, match="obs.table_depth is left out: .*depth"):
        encode(source, cache)

    assert lc.open(cache).read("joint_position", 1)[0].tolist() == [101, -99]
    with pytest.raises(lc.SourceError, match="lists no episodes"):
        encode(write_robomimic(tmp_path / "empty.hdf5", []), tmp_path / "other")


def test_linked_demos_are_watched_and_linked_arrays_refused(tmp_path, cache):
    source = write_robomimic(tmp_path / "merged.hdf5", episodes(3))
    write_robomimic(tmp_path / "part.hdf5", [builders.episode(1, 3)])
    with h5py.File(source, "a") as file:
        file["data/demo_1"] = h5py.ExternalLink("part.hdf5", "data/demo_0")
    encode(source, cache)

    write_robomimic(tmp_path / "part.hdf5", [builders.episode(7, 3)])
    assert encode(source, cache).reasons == {1: "obs.agentview_rgb changed"}

    with h5py.File(source, "a") as file:
        del file[(camera := "data/demo_0/obs/agentview_rgb")]
        file[camera] = h5py.ExternalLink("part.hdf5", camera)
    with pytest.raises(lc.SourceError, match="episode 0: .*links to an array in part.hdf5"):
        encode(source, cache)


def test_aloha_takes_a_text_a_rate_and_the_other_channel_order(tmp_path, cache):
    source = write_aloha(tmp_path / "aloha", episodes(3, 3), compress=True, first=9)
    options = {"task": "fold the towel", "fps": 30, "bgr": False}

    with pytest.warns(lc.LatentCacheWarning, match="swapped back.*--source-arg bgr=false"):
        encode(source, cache)
    assert (lc.open(cache).fps, lc.open(cache).episodes) == (50, [9, 10])
    assert encode(source, cache, source_args={"bgr": True}).encoded == 0
    assert encode(source, cache, source_args=options).encoded == 2

    opened = lc.open(cache)
    assert (opened.fps, opened.task(10)) == (30, "fold the towel")
    assert opened.keys() == ["action", "blocks/observations.images.cam_high", "observations.qpos"]
    np.testing.assert_allclose(opened.read("blocks/cam_high", 9)[0, 7, 4], [30, 90, 200], atol=3)
    for key, value in (("bgr", "no"), ("fps", 0), ("task", 1.5)):
        with pytest.raises(lc.UsageError, match=f"{key} cannot be"):
            encode(source, cache, source_args={key: value})


def test_each_source_arg_is_remembered_until_it_is_forgotten(tmp_path, cache, dataset):
    source = write_aloha(tmp_path / "pick_v1.0", episodes(3, 3), compress=True)
    encode(source, cache, source_args={"bgr": False})

    assert encode(source, cache, source_args={"task": "lift"}).encoded == 0
    moved = source.rename(tmp_path / "pick_v1.1")
    assert encode(moved, cache).encoded == 0
    assert lc.open(cache).task(0) == "lift"
    assert encode(moved, cache, source_args={"task": None}).encoded == 0
    assert lc.open(cache).task(0) is None
    with pytest.warns(lc.LatentCacheWarning, match="read with the bgr that the cache remembers"):
        encode(moved.rename(source), cache, replace=True)
    with warnings.catch_warnings(action="ignore"):
        encode(dataset, cache, replace=True)
    assert lc.status(cache).source["format"] == "lerobot"


def test_a_stray_copy_renumbers_no_episode(tmp_path, cache):
    source = write_aloha(tmp_path / "aloha", episodes(2, 2, 2), first=10)
    shutil.copy(source / "episode_10.hdf5", source / "episode_10_old.hdf5")

    assert encode(source, cache, episodes="10:13").encoded == 3
    assert stamps(cache, "blocks/cam_high")[11] == builders.episode(1, 2).stamps


def test_a_damaged_first_jpeg_and_a_stray_file_are_named_as_such(tmp_path, cache):
    aloha = write_aloha(tmp_path / "aloha", episodes(3, 3), compress=True)
    with h5py.File(aloha / "episode_1.hdf5", "r+") as file:
        file["observations/images/cam_high"][0] = 0
    demos = write_robomimic(tmp_path / "demos/a.hdf5", episodes(2)).parent
    h5py.File(demos / "stats.hdf5", "w").close()

    with pytest.raises(lc.SourceError, match="episode 1: .*frame 0 is not an image"):
        encode(aloha, cache, source_args={"bgr": True})
    with pytest.raises(lc.SourceError, match="stats.hdf5 has no `data` group"):
        encode(demos, cache)


def test_a_broken_aloha_file_spoils_only_its_episode(tmp_path, cache):
    made = episodes(4, 4, 4, 4)
    made[2].frames = made[2].frames[:3]
    source = write_aloha(tmp_path / "aloha", made, compress=True)
    (first := source / "episode_0.hdf5").write_bytes(first.read_bytes()[:2000])

    with pytest.warns(lc.LatentCacheWarning, match="(?s)0: .*truncated.*2: .*3 frames for 4 rows"):
        encode(source, cache, skip_bad=True, source_args={"bgr": True})

    assert stamps(cache, "blocks/cam_high") == {n: made[n].stamps for n in (1, 3)}
