"""Rows are reused exactly when their input is unchanged."""

import errno
import functools
import shutil

import numpy as np
import pytest
import zarr

import builders
import latentcache as lc
from builders import TOP, WRIST, episode, episodes
from latentcache.sources.lerobot.dataset import LeRobotSource
from support import Counting, blocks, contents, encode, expected_stamps, stamps, tree

WRITERS = {
    "v2.1": builders.write_lerobot,
    "v3.0": lambda path, made: builders.write_lerobot(path, made, "v3.0"),
    "png": lambda path, made: builders.write_lerobot(path, made, "v3.0", codec="png"),
    "hdf5": builders.write_hdf5,
    "zarr": builders.write_zarr,
    "npy": builders.write_frames_npy,
}
CANARY_FRAMES = 2


@pytest.fixture(params=WRITERS)
def rebuild(request, tmp_path, cache):
    """Write the source anew, encode it, check every stamp, and return the frames encoded."""

    def run(made, **options):
        model = Counting()
        result = encode(WRITERS[request.param](tmp_path / "data", made), cache, model, **options)
        assert stamps(cache, result.keys[0]) == expected_stamps(made)
        return result.encoded, result.reused, model.frames - CANARY_FRAMES

    return run


@pytest.mark.heavy
def test_only_a_new_or_edited_episode_is_encoded(rebuild):
    made = episodes(6, 6, 6)
    rebuild(made)

    assert rebuild(made) == (0, 3, 0)
    made.append(episode(3))
    assert rebuild(made) == (1, 3, 6)
    made[1].frames, made[1].stamps = episode(9).frames, episode(9).stamps
    assert rebuild(made) == (1, 3, 6)


@pytest.mark.heavy
def test_renumbering_encodes_nothing_and_keeps_the_split(rebuild, cache):
    made = episodes(*[6] * 8)

    def validation_stamps():
        _, val = lc.open(cache).split(0.5, seed=1)
        return sorted(stamps(val, next(k for k in val.keys() if "/" in k)).values())  # noqa: SIM118

    rebuild(made)
    before = validation_stamps()

    assert rebuild(made[::-1]) == (0, 8, 0)
    assert validation_stamps() == before


def test_edited_actions_and_texts_are_copied_without_encoding(tmp_path, cache):
    made = episodes(5, 5)
    encode(builders.write_lerobot(tmp_path / "data", made), cache)
    made[1].action, made[0].task = made[1].action * 2, "pull"

    result = encode(builders.write_lerobot(tmp_path / "data", made), cache)

    assert (result.encoded, result.copied, result.published) == (0, 1, True)
    assert lc.open(cache).read("action", 1)[0].tolist() == [200, -200]
    assert lc.open(cache).task(0) == "pull"


def test_an_unchanged_dataset_is_not_read_again(dataset, cache, monkeypatch):
    encode(dataset, cache)
    before = tree(cache)
    for method in ("rows", "probe", "frames"):
        monkeypatch.setattr(LeRobotSource, method, None)

    result = encode(dataset, cache, batch_size=3, threads=1)

    assert (result.reused, result.published) == (4, False)
    assert tree(cache) == before


def test_moving_dataset_cache_and_encoder_encodes_nothing(tmp_path, dataset, cache, factory):
    encode(dataset, cache, factory)
    moved = tmp_path / "elsewhere"
    for folder in ("dataset", "cache", "code"):
        shutil.copytree(tmp_path / folder, moved / folder)
        shutil.rmtree(tmp_path / folder)

    assert lc.status(moved / "cache").ok
    assert lc.verify(moved / "cache", reencode=1, trust_code=True).ok
    assert (
        encode(moved / "dataset", moved / "cache", f"{moved}/code/encoder.py:blocks").encoded == 0
    )


def test_a_cache_is_read_without_its_source(dataset, cache):
    encode(dataset, cache)
    shutil.rmtree(dataset)

    assert stamps(cache) == expected_stamps(episodes(5, 8, 6, 7))
    report = lc.status(cache)
    assert report.ok
    assert any("--source" in line for line in report.unchecked)


def test_a_second_stream_never_sits_beside_stale_rows(dataset, cache):
    encode(dataset, cache, name="first")
    builders.write_video(builders.video_file(dataset, 2), episode(9, 6).frames)

    with pytest.warns(lc.LatentCacheWarning, match=f"first/{TOP} for episode 2 were withdrawn"):
        encode(dataset, cache, name="second")

    opened = lc.open(cache)
    fields = {"a": lc.Window("first/top"), "b": lc.Window("second/top")}
    with pytest.raises(lc.NotFoundError, match="episode 2"):
        opened.read("first/top", 2)
    with pytest.raises(lc.NotFoundError, match='missing="drop"'):
        opened.samples(fields)
    samples = opened.samples(fields, missing="drop")
    assert (len(samples), samples.dropped["missing"], samples.unused_episodes) == (20, 6, [2])
    assert not lc.status(cache).ok
    assert encode(dataset, cache, name="first").encoded == 1
    assert lc.status(cache).ok


def test_a_change_outside_the_chosen_episodes_and_cameras_is_withdrawn(tmp_path, cache):
    source = builders.write_lerobot(tmp_path / "data", episodes(5, 5, 5), cameras=(TOP, WRIST))
    encode(source, cache)
    builders.write_video(builders.video_file(source, 2, WRIST), episode(9, 5).frames)

    with pytest.warns(lc.LatentCacheWarning, match=f"{WRIST} for episode 2"):
        encode(source, cache, episodes="0:1", cameras=["top"])

    assert stamps(cache) == expected_stamps(episodes(5, 5, 5))
    with pytest.raises(lc.NotFoundError):
        lc.open(cache).read("blocks/wrist", 2)


def test_choosing_or_skipping_episodes_removes_no_valid_rows(dataset, cache):
    encode(dataset, cache, episodes="0:2")
    assert encode(dataset, cache, episodes="2:").encoded == 2
    builders.video_file(dataset, 1).unlink()

    with pytest.warns(lc.LatentCacheWarning, match="Skipping"):
        encode(dataset, cache, skip_bad=True)

    assert stamps(cache) == expected_stamps(episodes(5, 8, 6, 7))


def test_an_episode_that_turned_bad_is_not_served(dataset, cache):
    encode(dataset, cache)
    builders.write_video(builders.video_file(dataset, 1), episode(9, 3).frames)

    with pytest.warns(lc.LatentCacheWarning):
        encode(dataset, cache, skip_bad=True)

    assert lc.open(cache).episodes == [0, 2, 3]


def test_a_departed_episode_stays_until_pruned(tmp_path, cache):
    made, source = episodes(5, 6, 7), tmp_path / "data.h5"
    encode(builders.write_hdf5(source, made), cache)
    builders.write_hdf5(source, made[1:])

    with pytest.warns(lc.LatentCacheWarning, match="as episode -1, until --prune"):
        assert encode(source, cache, episodes=[0]).encoded == 0

    assert stamps(cache, "blocks/pixels") == {-1: made[0].stamps} | expected_stamps(made[1:])
    assert lc.open(cache).read("action", -1)[1, 0] == 1
    encode(source, cache, prune=True)
    assert stamps(cache, "blocks/pixels") == expected_stamps(made[1:])


def test_identical_episodes_are_both_kept(tmp_path, cache):
    made = [episode(0), episode(1), episode(0)]

    encode(builders.write_hdf5(tmp_path / "data.h5", made), cache)

    assert stamps(cache, "blocks/pixels") == expected_stamps(made)


@pytest.mark.parametrize("same_actions", [False, True])
def test_the_split_is_the_same_whichever_camera_is_cached(same_actions, tmp_path):
    made = episodes(*[4] * 12)
    made = without_actions(made) if same_actions else made
    source = builders.write_hdf5(tmp_path / "data.h5", made, cameras=("front", "side"))
    splits = []
    for camera in ("front", "side"):
        encode(source, tmp_path / camera, cameras=camera)
        splits.append(lc.open(tmp_path / camera).split(0.5)[1].episodes)

    assert splits[0] == splits[1]


def test_another_dataset_does_not_overwrite_a_cache(dataset, cache, tmp_path):
    encode(dataset, cache)
    made = [episode(7), episode(8)]
    other = builders.write_lerobot(tmp_path / "other", made)

    with pytest.raises(lc.MismatchError, match="shares no episode"):
        encode(other, cache)
    encode(other, cache, replace=True)

    assert stamps(cache) == expected_stamps(made)


def test_a_source_edited_during_the_work_is_not_published_stale(dataset, cache):
    calls = []

    def editing(pixels):
        calls.append(len(pixels))
        if len(calls) == 5:
            builders.write_video(builders.video_file(dataset, 0), episode(9, 5).frames)
        return blocks(pixels)

    encode(dataset, cache, editing, batch_size=5, threads=1)

    assert stamps(cache)[0] == episode(9, 5).stamps


def test_a_dry_run_says_why_and_writes_nothing(dataset, cache):
    first = encode(dataset, cache, dry_run=True)
    assert not cache.exists()
    encode(dataset, cache, episodes="0:3")
    builders.write_video(builders.video_file(dataset, 1), episode(9, 8).frames)
    before = tree(cache)

    result = encode(dataset, cache, dry_run=True)

    assert first.new_bytes == 26 * (8 * 8 * 3 * 2 + 2 * 4 + 4 + 4 * 8)
    assert result.reasons == {1: f"{TOP} changed", 3: "new"}
    assert (result.frames, result.reused, result.published) == (15, 2, False)
    assert result.seconds > 0
    assert tree(cache) == before


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [("1:3", [1, 2]), ("0,2:", [0, 2, 3]), (":99", [0, 1, 2, 3]), (range(0, 4, 2), [0, 2])],
)
def test_episodes_are_chosen_by_number(chosen, expected, dataset, cache):
    encode(dataset, cache, episodes=chosen)

    assert lc.open(cache).episodes == expected
    assert lc.status(cache).ok


@pytest.mark.parametrize("chosen", ["7", "9:", "a:b", [], "1-3", 1.5])
def test_a_selection_of_nothing_is_refused(chosen, dataset, cache):
    with pytest.raises(lc.LatentCacheError, match="episode"):
        encode(dataset, cache, episodes=chosen)


def without_actions(made):
    for each in made:
        each.action = np.zeros_like(each.action)
    return made


def test_constant_columns_do_not_pass_for_the_same_dataset(tmp_path, cache):
    encode(builders.write_hdf5(tmp_path / "a.h5", without_actions(episodes(6, 6))), cache)
    other = builders.write_hdf5(tmp_path / "b.h5", without_actions([episode(7), episode(8)]))

    with pytest.raises(lc.MismatchError, match="shares no episode"):
        encode(other, cache)


def test_a_name_alone_does_not_keep_the_rows_of_a_missing_camera(tmp_path, cache):
    made, source = without_actions(episodes(5, 5, 5)), tmp_path / "data"
    encode(builders.write_lerobot(source, made, cameras=(TOP, WRIST)), cache, cameras="wrist")
    shutil.rmtree(source)
    builders.write_lerobot(source, made[1:])

    with pytest.warns(lc.LatentCacheWarning, match="withdrawn"):
        encode(source, cache, prune=True)

    with pytest.raises(lc.NotFoundError):
        lc.open(cache).read("blocks/wrist", 0)


def test_a_file_that_cannot_be_opened_now_costs_no_rows(dataset, cache, monkeypatch):
    encode(dataset, cache)
    before, original = contents(cache), LeRobotSource.probe
    builders.video_file(dataset, 2).touch()

    def locked(source, chosen, camera):
        if chosen.number == 2:
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(source, chosen, camera)

    monkeypatch.setattr(LeRobotSource, "probe", locked)
    encode(dataset, cache, episodes=0)

    assert contents(cache) == before
    assert "Permission denied" in lc.status(cache).problems[0]


def test_a_half_appended_column_costs_no_rows(tmp_path, cache):
    source = builders.write_zarr(tmp_path / "data.zarr", episodes(5, 5))
    encode(source, cache)
    before = contents(cache)
    zarr.open_array(source / "data/action").append(np.ones((2, 2)))

    with pytest.warns(lc.LatentCacheWarning, match="action is left out: it has 12 rows"):
        encode(source, cache)

    assert contents(cache) == before


def test_a_rerun_with_nothing_to_do_scans_nothing_and_still_asks_the_canary(dataset, cache):
    encode(dataset, cache)
    shutil.rmtree(cache / "notes")
    scanned = encode(dataset, cache)

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("latentcache.pipeline.build.diff_source")
        recalled = encode(dataset, cache)
        other = functools.wraps(blocks)(lambda pixels: blocks(pixels) / 2)
        with pytest.raises(lc.MismatchError, match="canary"):
            encode(dataset, cache, other)

    assert vars(recalled) | {"free_bytes": 0} == vars(scanned) | {"free_bytes": 0}


@pytest.mark.parametrize("layout", ["v3.0", "png"])
def test_a_file_that_is_replaced_mid_run_is_never_read_through_its_old_handle(
    layout, tmp_path, cache
):
    source, made = tmp_path / "data", episodes(6, 6)
    encode(WRITERS[layout](source, made), cache)
    WRITERS[layout](source, [episode(10), made[1]])
    swaps = [WRITERS[layout](tmp_path / "next", final := [episode(10), episode(11)])]

    def swapping(pixels):
        if len(pixels) > 2 and swaps:
            shutil.rmtree(source)
            swaps.pop().rename(source)
        return blocks(pixels)

    encode(source, cache, swapping, threads=1)

    assert stamps(cache) == expected_stamps(final)
