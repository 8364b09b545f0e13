"""Episodes in HDF5 and `.npz` files that are in no format with rules of its own."""

import io
import zipfile
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import builders
import latentcache as lc
from builders import episodes
from latentcache.sources import open_source
from support import encode, expected_stamps, stamps
from writers import jpeg, write_aloha, write_folder, write_robomimic

MADE = episodes(3, 5, 4)


def save(file, arrays, group="/", **attributes):
    """Add arrays to an HDF5 file, or write them as an `.npz` file. Lists hold encoded images."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".npz":
        np.savez_compressed(file, **arrays, **attributes)
        return file
    with h5py.File(file, "a") as root:
        node = root.require_group(group)
        node.attrs.update(attributes)
        for name, values in arrays.items():
            if isinstance(values, list):
                dataset = node.create_dataset(name, len(values), h5py.vlen_dtype(np.uint8))
                for row, image in enumerate(values):
                    dataset[row] = np.frombuffer(image, np.uint8)
            else:
                node[name] = values
    return file


def opened(path, **args):
    return closing(open_source(path, args))


def pixels(source, number=0):
    return np.concatenate(list(source.frames(source.episodes[number], source.cameras[0])))


def write_maniskill(file, made=MADE, frames=True):
    for number, e in enumerate(made):
        arrays = {"actions": e.action[:-1], "env_states/actors/cube": e.action / 2}
        arrays |= {"obs/sensor_data/base_camera/rgb": e.frames} if frames else {}
        save(file, arrays, f"traj_{number}")
    return file


@pytest.mark.parametrize(
    ("file", "group"),
    [
        ("episode_{:03d}/trajectory.npz", "/"),
        ("run{}.npz", "/"),
        ("task/ok/{}/data/trajectory.hdf5", "/"),
        ("all.h5", "traj_{}"),
        ("all.h5", "episodes/{}"),
        ("all.h5", "pick_cube_{}"),
        ("part{}.h5", "demo_0"),
    ],
)
def test_an_episode_is_a_file_or_a_group(file, group, tmp_path):
    for n, e in enumerate(MADE):
        arrays = {"obs/rgb": e.frames, "actions": e.action[:-1], "obs/state": e.action / 2}
        save(tmp_path / file.format(n), arrays, group.format(n), task=f"task {n}", fps=15)

    with opened(tmp_path) as source:
        assert (source.cameras, source.fps) == (["obs.rgb"], 15)
        assert not source.left_out and not source.doubts
        assert [episode.number for episode in source.episodes] == [0, 1, 2]
        for n, e in enumerate(MADE):
            data = source.rows(source.episodes[n])
            assert data.tasks == [(0, f"task {n}")]
            np.testing.assert_array_equal(pixels(source, n), e.frames)
            np.testing.assert_array_equal(data.columns["actions"], e.action[:-1])
            np.testing.assert_array_equal(data.columns["obs.state"], e.action / 2)


def test_npz_episodes_are_encoded_and_followed(tmp_path, cache):
    def write(number, e):
        arrays = {"top": np.asfortranarray(e.frames) if number else e.frames, "action": e.action}
        save(tmp_path / f"data/episode_{number}.npz", arrays)

    for number, e in enumerate(MADE):
        write(number, e)
    encode(tmp_path / "data", cache)
    assert stamps(cache) == expected_stamps(MADE)

    write(1, other := builders.episode(7, 5))

    assert list(encode(tmp_path / "data", cache).reasons) == [1]
    assert stamps(cache)[1] == other.stamps


@pytest.mark.parametrize("suffix", ["h5", "npz"])
@pytest.mark.parametrize(
    ("mode", "arrange"),
    [
        ("RGBA", lambda f: f),
        ("RGBA", lambda f: f.transpose(0, 3, 1, 2)),
        ("L", lambda f: f),
        ("L", lambda f: f[..., None]),
        ("L", lambda f: f[:, None]),
    ],
)
def test_rgba_and_grey_arrays_are_read_as_images_are(mode, arrange, suffix, tmp_path):
    shape = (3, 32, 48, 4) if mode == "RGBA" else (3, 32, 48)
    frames = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    others = {"segmentation": arrange(frames), "range": arrange(frames).astype(np.float32)}

    with opened(save(tmp_path / f"a.{suffix}", {"cam": arrange(frames), **others})) as source:
        assert (source.cameras, set(source.left_out)) == (["cam"], set(others))
        expected = [Image.fromarray(frame).convert("RGB") for frame in frames]
        np.testing.assert_array_equal(pixels(source), expected)


@pytest.mark.parametrize("group", ["observations/rgb_images", "observations/images", "cameras"])
def test_ordinary_jpegs_keep_their_colours_and_get_no_rate(group, tmp_path):
    for split, name, e in zip(("train", "train", "val"), "abc", MADE, strict=True):
        arrays = {f"{group}/top": list(map(jpeg, e.frames)), "puppet/joint_position": e.action}
        arrays["language_raw"] = np.array([b"open it"])
        save(tmp_path / f"{split}/{name}/data/trajectory.hdf5", arrays)

    for path in (tmp_path, tmp_path / "val/c/data"):
        with opened(path) as source, opened(path, bgr=True) as swapped:
            assert (source.format, source.fps, source.left_out) == ("hdf5", None, {})
            assert source.rows(source.episodes[0]).tasks == [(0, "open it")]
            np.testing.assert_allclose(pixels(source)[0, -1, 0], [200, 90, 30], atol=3)
            np.testing.assert_allclose(pixels(swapped)[0, -1, 0], [30, 90, 200], atol=3)
    with opened(tmp_path) as source:
        assert [e.splits for e in source.episodes] == [("train",), ("train",), ("val",)]


def test_raw_frames_under_observations_keep_the_format_that_their_caches_record(tmp_path):
    save(tmp_path / "ep5.h5", {"observations/rgb": MADE[0].frames, "actions": MADE[0].action})

    with opened(tmp_path) as source:
        assert (source.format, source.episodes[0].number, source.doubts) == ("aloha", 5, [])


def test_aloha_in_a_subfolder_is_not_read_with_the_wrong_colours(tmp_path):
    write_aloha(tmp_path / "task", MADE, compress=True)

    with pytest.raises(lc.SourceError, match="holds datasets, such as .*task"):
        open_source(tmp_path)


def test_a_lost_frame_a_lost_camera_and_a_cut_file_are_bad_episodes(tmp_path, cache):
    e = builders.episode(0, 5)
    for number in range(7):
        frames = {"top": e.frames[: 4 if number == 1 else 5]} if number != 2 else {}
        file = save(tmp_path / f"data/{number}.npz", {**frames, "action": e.action[:-1]})
    file.write_bytes(file.read_bytes()[:-40])

    with pytest.raises(lc.SourceError, match="(?s)3 bad.*1: it has 4 frames.*2: .*6: .*BadZip"):
        encode(tmp_path / "data", cache)


class Bomb:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_pickled_objects_are_named_and_never_loaded(tmp_path):
    objects = np.array([Bomb(tmp_path / "ran")] * 3)
    beside = save(tmp_path / "a.npz", {"top": MADE[0].frames, "infos": objects})
    alone = save(tmp_path / "b.npz", {"obs": objects, "action": MADE[0].action})

    with opened(beside) as source:
        assert "pickled objects" in source.left_out["infos"]
        assert source.rows(source.episodes[0]).columns == {}
    with pytest.raises(lc.SourceError, match="obs: it holds pickled objects.*save each"):
        open_source(alone)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("shape", [(10**6, 480, 640, 3), (10**12, 0), (-1, 32, 32, 3)])
def test_a_shape_that_an_npz_only_declares_takes_no_memory(shape, tmp_path):
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("top.npy", header.getvalue())

    with pytest.raises(lc.SourceError, match="only 0 B of data|the limit is"):
        open_source(tmp_path / "a.npz")


@pytest.mark.parametrize("shape", [(10**9, 32, 32, 3), (2, 20_000, 20_000, 4)])
def test_a_shape_that_an_hdf5_file_only_declares_takes_no_memory(shape, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root.create_dataset("traj_0/top", shape, np.uint8, chunks=(1, 32, 32, 3))

    with pytest.raises(lc.SourceError, match="the limit is"):
        encode(tmp_path / "a.h5", tmp_path / "cache")


def test_several_episodes_in_one_array_are_not_joined_in_silence(tmp_path):
    frames = np.concatenate([e.frames for e in MADE])
    file = save(tmp_path / "all.npz", {"top": frames, "episode_ends": np.array([3, 8, 12])})

    with opened(file) as source:
        assert "episode_ends suggests several" in source.doubts[0]


def test_observations_are_preferred_and_the_rest_is_named(tmp_path, cache):
    source = write_folder(tmp_path / "data", episodes(6, 6, 6), "{episode}.mp4")
    write_maniskill(source / "trajectory.h5", frames=False)
    write_maniskill(source / "trajectory.rgb.h5")

    with pytest.warns(lc.LatentCacheWarning, match="over 0.mp4 and 2 more like it, trajectory.h5"):
        encode(source, cache)

    assert stamps(cache, "blocks/rgb") == expected_stamps(MADE)
    np.testing.assert_array_equal(lc.open(cache).read("actions", 1), MADE[1].action[:-1])
    with opened(source, pattern="{episode}.mp4") as videos:
        assert videos.cameras == ["video"] and "trajectory.rgb.h5" in videos.doubts[0]


@pytest.mark.parametrize(("video", "camera"), [("preview", "touch"), ("top", "top")])
def test_videos_with_columns_stay_the_cameras_unless_they_are_previews(video, camera, tmp_path):
    write_folder(tmp_path, MADE, f"ep{{episode}}/{video}.mp4")
    for number, e in enumerate(MADE):
        save(tmp_path / f"ep{number}/steps.npz", {"touch": e.frames, "action": e.action})

    with opened(tmp_path) as source:
        assert source.cameras == [camera]
        assert ("touch" in source.left_out) if video == "top" else "preview" in source.doubts[0]


def test_robomimics_file_without_images_is_named(tmp_path):
    write_robomimic(tmp_path / "image.hdf5", MADE)
    save(tmp_path / "demo.hdf5", {"actions": MADE[0].action}, "data/demo_0")

    with opened(tmp_path) as source:
        assert (source.format, len(source.episodes)) == ("robomimic", 3)
        assert "passes over demo.hdf5." in source.doubts[0]


@pytest.mark.parametrize(
    ("write", "stray"),
    [
        (builders.write_lerobot, "raw/episode_0.hdf5"),
        (write_aloha, "more/episode_9.hdf5"),
        (lambda path, made: builders.write_zarr(path / "a.zarr", made), "rollout.mp4"),
        (lambda path, made: write_folder(path, made, "{episode}.mp4"), "actions.parquet"),
        (lambda path, made: write_folder(path, made, "{episode}.mp4"), "actions.npz"),
    ],
)
def test_every_format_names_the_data_files_that_it_passes_over(write, stray, tmp_path):
    write(tmp_path, MADE)
    (tmp_path / stray).parent.mkdir(exist_ok=True)
    for name in (stray, "README.md", "figure1.png"):
        (tmp_path / name).write_bytes(b"other")

    with opened(tmp_path) as source:
        assert f"passes over {stray}. " in source.doubts[-1]
