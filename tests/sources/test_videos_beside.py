"""Rows in one store, with the videos beside it."""

import h5py
import numpy as np
import pytest
import zarr

import builders
import latentcache as lc
from builders import episodes
from support import encode, expected_stamps, stamps
from writers import write_folder

MADE = episodes(3, 5, 4)


def write_buffer(root, made=MADE):
    """Write a replay buffer without frames, whose rows are a tenth of a second apart."""
    group = zarr.open_group(root / "replay_buffer.zarr", mode="w", zarr_format=2)
    times = [1.7e9 + 60 * n + np.arange(len(e.action)) / 10 for n, e in enumerate(made)]
    group.create_array("data/action", data=np.concatenate([e.action for e in made]))
    group.create_array("data/timestamp", data=np.concatenate(times))
    group.create_array("meta/episode_ends", data=np.cumsum([len(e.action) for e in made]))
    return root


def test_diffusion_policys_rows_get_the_frames_at_their_times(tmp_path, cache):
    source = write_buffer(tmp_path / "data")
    filmed = episodes(11, 15, 14)  # The videos run at 30 fps, and stop after the rows do.
    write_folder(source, filmed, "videos/{episode}/{camera}.mp4", ("0",))

    encode(source, cache)

    expected = {n: filmed[n].stamps[::3][: len(e.action)] for n, e in enumerate(MADE)}
    assert (stamps(cache, "blocks/camera_0"), lc.open(cache).fps) == (expected, 10)
    np.testing.assert_array_equal(lc.open(cache).read("action", 1), MADE[1].action)

    builders.write_video(source / "videos/1/0.mp4", builders.stamped(range(9)))
    with pytest.raises(lc.SourceError, match="episode 1: .*no frame for row 3, at 0.30 s"):
        encode(source, cache)


@pytest.mark.parametrize("store", ["zarr", "one hdf5 file", "hdf5 files"])
def test_videos_are_matched_by_number_and_never_by_order(store, tmp_path, cache):
    source = write_folder(tmp_path / "data", MADE, "top/episode_{episode}.mp4")
    for n, e in enumerate(MADE):
        if store == "zarr":
            group = zarr.open_group(write_buffer(source) / "replay_buffer.zarr")
            del group["data/timestamp"]
        elif store == "one hdf5 file":
            with h5py.File(source / "rows.h5", "a") as root:
                root[f"traj_{n}/action"] = e.action[:-1]
        else:
            with h5py.File(source / f"episode_{n}.h5", "w") as root:
                root["action"] = e.action
    (source / "top/episode_1.mp4").unlink()

    with pytest.warns(lc.LatentCacheWarning, match="episode 1: camera top: its video is missing"):
        encode(source, cache, skip_bad=True)

    assert stamps(cache) == {n: s for n, s in expected_stamps(MADE).items() if n != 1}
    np.testing.assert_array_equal(lc.open(cache).read("action", 2)[:3], MADE[2].action[:3])


def test_videos_that_count_from_one_are_not_given_to_rows_that_count_from_zero(tmp_path):
    for number, e in enumerate(made := episodes(4, 4, 4), 1):
        builders.write_video(tmp_path / f"videos/{number}/0.mp4", e.frames)

    found = lc.inspect(write_buffer(tmp_path, made), progress=False)

    assert "no frames to encode" in found.problems[0]
    assert "passes over videos/1/0.mp4 and 2 more" in found.warnings[0]
