import shutil

import h5py
import hdf5plugin
import numpy as np
import pyarrow as pa
import pytest

import builders
import latentcache as lc
import writers
from builders import TOP, WRIST, episodes
from latentcache.sources.io.video import VideoIndex
from support import DATA, edit_json, edit_parquet, encode, expected_stamps, stamps, tree

WRITERS = {
    "v2.0 h264": lambda path, made: builders.write_lerobot(path, made, "v2.0"),
    "v2.1 av1": lambda path, made: builders.write_lerobot(path, made, codec="libsvtav1"),
    "v2.1 mpeg4": lambda path, made: builders.write_lerobot(path, made, codec="mpeg4"),
    "v2.1 png": lambda path, made: builders.write_lerobot(path, made, codec="png"),
    "v3.0 h264": lambda path, made: builders.write_lerobot(path, made, "v3.0"),
    "v3.0 one encode": lambda path, made: builders.write_lerobot(path, made, "v3.0", joined=False),
    "v3.0 png": lambda path, made: builders.write_lerobot(path, made, "v3.0", codec="png"),
    "hdf5": lambda path, made: builders.write_hdf5(path, made),
    "hdf5 blosc": lambda path, made: builders.write_hdf5(
        path, made, chunks=(7, 64, 64, 3), **hdf5plugin.Blosc("lz4", 5)
    ),
    "zarr 2": builders.write_zarr,
    "zarr 3": lambda path, made: builders.write_zarr(path, made, zarr_format=3),
    "zarr 0..255": lambda path, made: builders.write_zarr(path, made, convert=np.float32),
    "zarr 0..1": lambda path, made: builders.write_zarr(path, made, convert=lambda f: f / 255),
    "zarr channels first": lambda path, made: builders.write_zarr(
        path, made, convert=lambda frames: frames.transpose(0, 3, 1, 2)
    ),
    "zarr zip": lambda path, made: writers.write_zipped_zarr(path.with_suffix(".zarr.zip"), made),
    "zarr 3 folder in a zip": lambda path, made: writers.write_zipped_zarr(
        path.with_suffix(".zip"), made, with_folder=True, zarr_format=3
    ),
    "robomimic": writers.write_robomimic,
    "aloha": writers.write_aloha,
    "aloha jpeg": lambda path, made: writers.write_aloha(path, made, compress=True),
    "lance": writers.write_lance,
    "lance videos": lambda path, made: writers.write_lance(path, made, videos=True),
    "swm images": lambda path, made: writers.write_swm_folder(
        path, made, "pixels/ep_{episode}_step_{frame}.jpeg"
    ),
    "swm videos": lambda path, made: writers.write_swm_folder(
        path, made, "pixels/ep_{episode}.mp4"
    ),
    "videos": lambda path, made: writers.with_actions(
        writers.write_folder(path, made, "{episode}.mp4"), made, "{episode}.npz"
    ),
    "images": lambda path, made: writers.with_actions(
        writers.write_folder(path, made, "ep{episode}/{frame}.png"), made, "ep{episode}/action.npy"
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["lerobot_v3_video", "lerobot_v3_image", "swm_hdf5", "swm_lance"])
def test_matches_the_upstream_reader(name, cache):
    expected = np.load(DATA / "upstream" / f"{name}.expected.npz")
    before = tree(DATA / "upstream" / name)

    encode(DATA / "upstream" / name, cache, dtype="float32")

    opened = lc.open(cache)

    def whole(key):
        return np.concatenate([opened.read(key, episode=e) for e in opened.episodes])

    for camera in expected["camera_keys"]:
        np.testing.assert_allclose(
            whole(f"blocks/{camera}"), expected[f"blocks.{camera}"], atol=1e-3
        )
    drawn = builders.read_stamps(whole(f"blocks/{expected['camera_keys'][1]}"))
    assert drawn == [index << 4 | 0b1010 for index in range(299)]
    np.testing.assert_array_equal(whole("action"), expected["action"])
    np.testing.assert_array_equal(whole("state"), expected["state"])
    assert [opened.task(e) for e in opened.episodes] == expected["tasks"].tolist()
    assert [opened.length(e) for e in opened.episodes] == expected["episode_lengths"].tolist()
    assert tree(DATA / "upstream" / name) == before


@pytest.mark.heavy
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.filterwarnings("ignore:These files look like ALOHA")
def test_every_row_gets_its_own_frame(writer, tmp_path, cache):
    made = episodes(5, 1, 12, 9, size=(64, 64))

    (key,) = encode(WRITERS[writer](tmp_path / "my data", made), cache, batch_size=4).keys

    assert stamps(cache, key) == expected_stamps(made)
    opened = lc.open(cache)
    np.testing.assert_allclose(opened.read(key, 2)[:, 6, 4], [[200, 90, 30]] * 12, atol=6)
    action = "actions" if writer == "robomimic" else "action"
    np.testing.assert_array_equal(opened.read(action, 2), made[2].action)


def test_frames_npy_has_columns_that_are_a_row_short(tmp_path, cache):
    made = episodes(4, 4, 4)
    source = builders.write_frames_npy(tmp_path / "data", made)
    np.save(source / "states.npy", np.asfortranarray(np.arange(24).reshape(3, 4, 2)))
    np.save(source / "mu_vae.npy", np.zeros((3, 4, 2)))
    (source / "latent_meta_vae.json").write_text("{}")

    encode(source / "frames.npy", cache)

    opened = lc.open(cache)
    assert opened.keys() == ["actions", "blocks/frames", "states"]
    assert stamps(cache, "blocks/frames") == expected_stamps(made)
    assert opened.read("actions", 1)[:, 0].tolist() == [100, 101, 102]
    assert opened.read("states", 1).tolist() == [[8, 9], [10, 11], [12, 13], [14, 15]]
    assert len(opened.samples({"action": lc.Window("actions", [0, 1])})) == 3 * 2


def test_late_episodes_in_one_video_survive_summed_timestamps(tmp_path, cache):
    made = episodes(*[7, 11, 13, 3, 10] * 10)

    encode(builders.write_lerobot(tmp_path / "data", made, "v3.0", joined=False), cache)

    assert stamps(cache) == expected_stamps(made)


def test_an_episode_in_the_middle_of_a_video_is_found_by_itself(tmp_path, cache):
    made = episodes(9, 9, 9, 9)
    source = builders.write_lerobot(tmp_path / "data", made, "v3.0", joined=False)

    encode(source, cache, episodes=[1, 3])

    assert stamps(cache) == {1: made[1].stamps, 3: made[3].stamps}


@pytest.mark.parametrize("joined", [True, False])
def test_each_frame_is_decoded_once(joined, tmp_path, cache, monkeypatch):
    source = builders.write_lerobot(tmp_path / "data", episodes(*[10] * 8), "v3.0", joined=joined)
    decoded, original = [], VideoIndex._decode_from

    def counting(video, entry):
        for frame in original(video, entry):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(VideoIndex, "_decode_from", counting)
    encode(source, cache, threads=1)

    # The file's first frame is also decoded beforehand, because it states the orientation.
    assert len(decoded[1:]) == len(set(decoded[1:])) == 80


def test_all_bad_episodes_are_named_before_the_model_loads(dataset, cache, tmp_path):
    builders.video_file(dataset, 0).unlink()
    builders.write_video(builders.video_file(dataset, 1), builders.stamped(range(7)))
    builders.write_video(builders.video_file(dataset, 3), builders.stamped(range(9)))
    (tmp_path / "never.py").write_text("raise RuntimeError('loaded')")

    with pytest.raises(lc.SourceError) as error:
        encode(dataset, cache, f"{tmp_path / 'never.py'}:model")

    message = str(error.value)
    assert f"episode 0: camera {TOP}: a file is missing (videos/" in message
    assert f"episode 1: camera {TOP}: it has 7 frames for 8 rows" in message
    assert f"episode 3: camera {TOP}: it has 9 frames for 7 rows" in message
    assert "--skip-bad" in message
    assert not cache.exists()


@pytest.mark.heavy
@pytest.mark.parametrize("bad", [0, 1, 2])
@pytest.mark.parametrize("frames", [19, 21])
def test_a_wrong_count_in_a_shared_video_spoils_only_its_episode(bad, frames, tmp_path, cache):
    made = episodes(20, 20, 20)
    made[bad].frames = builders.stamped(range(frames))
    source = builders.write_lerobot(tmp_path / "data", made, "v3.0")

    with pytest.warns(
        lc.LatentCacheWarning, match=f"episode {bad}: .* {frames} frames for 20 rows"
    ):
        encode(source, cache, skip_bad=True)

    assert stamps(cache) == {n: e.stamps for n, e in enumerate(made) if n != bad}


def test_skipped_episodes_are_recorded_until_they_are_repaired(dataset, cache):
    video = builders.video_file(dataset, 2)
    whole = video.read_bytes()
    video.write_bytes(whole[: len(whole) // 2])

    with pytest.warns(lc.LatentCacheWarning, match="Skipping 1 bad episode"):
        result = encode(dataset, cache, skip_bad=True)

    assert (result.encoded, [skip["episode"] for skip in result.skipped]) == (3, [2])
    assert [skip["episode"] for skip in lc.status(cache).skipped] == [2]
    video.write_bytes(whole)
    assert encode(dataset, cache).encoded == 1
    assert lc.status(cache).skipped == []


def test_a_frame_that_does_not_decode_is_never_painted_over(tmp_path, cache):
    made = episodes(6, 6, 6)
    made[1].frames = np.random.default_rng(0).integers(0, 256, made[1].frames.shape, np.uint8)
    source = builders.write_lerobot(tmp_path / "data", made)
    video = builders.video_file(source, 1)
    content = bytearray(video.read_bytes())
    content[1500:4500] = bytes(3000)
    video.write_bytes(content)

    with pytest.raises(lc.SourceError, match="episode 1: .* does not decode"):
        encode(source, cache)
    with pytest.warns(lc.LatentCacheWarning):
        result = encode(source, cache, skip_bad=True)

    assert (result.encoded, result.reused, lc.open(cache).episodes) == (0, 2, [0, 2])


@pytest.mark.parametrize(
    ("feature", "reason"),
    [
        ({"dtype": "video"}, "has no video files"),
        ({"dtype": "video", "info": {"is_depth_map": True}}, "depth map"),
        ({"dtype": "Video", "shape": [32, 48, 3]}, "dtype in meta/info.json is 'Video'"),
        ({}, "dtype in meta/info.json is None"),
    ],
)
def test_an_unusable_camera_is_a_warning_unless_asked_for(feature, reason, dataset, cache):
    edit_json(dataset / "meta/info.json", lambda info: info["features"].update({WRIST: feature}))

    with pytest.raises(lc.SourceError, match=reason):
        encode(dataset, cache, cameras="wrist")
    with pytest.warns(lc.LatentCacheWarning, match=f"{WRIST} is left out: .*{reason}"):
        assert encode(dataset, cache).keys == [f"blocks/{TOP}"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.slice(0, 7), "has 7 rows for it, and the metadata says 8"),
        (lambda table: table.take([1, 0, 2, 3, 4, 5, 6, 7]), "out of order"),
    ],
)
def test_rows_that_disagree_with_the_metadata_are_refused(change, message, dataset, cache):
    edit_parquet(builders.data_file(dataset, 1), change)

    with pytest.raises(lc.SourceError, match=f"episode 1: .*{message}"):
        encode(dataset, cache)


def test_columns_of_mixed_type_are_widened_and_ragged_ones_left_out(dataset, cache):
    wide = pa.array([[0.1, 1e300]] * 8)
    ragged = pa.array([[1.0] * n for n in range(8)])
    edit_parquet(
        builders.data_file(dataset, 1),
        lambda table: table.set_column(0, "action", wide).append_column("contacts", ragged),
    )

    with pytest.warns(lc.LatentCacheWarning, match="contacts is left out"):
        encode(dataset, cache)

    assert lc.open(cache).read("action", 1)[0].tolist() == [0.1, 1e300]
    assert lc.open(cache).read("action", 2)[1].tolist() == [201, -201]


def test_the_task_follows_the_frame(tmp_path, cache):
    made = [builders.episode(0, 4, task="öffne die Tür"), builders.episode(1, 4, task="置く\u2028")]
    source = builders.write_lerobot(tmp_path / "data", made)
    edit_parquet(
        builders.data_file(source, 0), lambda t: t.set_column(5, "task_index", [[0, 0, 1, 1]])
    )
    for file in (source / "meta").iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))

    encode(source, cache)

    assert [lc.open(cache).task(0, frame) for frame in (1, 2)] == [e.task for e in made]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v4.0"}, "LeRobot v4.0"),
        ({"fps": None}, "info.json: `fps` is null"),
        ({"video_path": "../{episode_index}.mp4"}, "leads outside"),
        ({"video_path": "{video_key.__class__}"}, "use only"),
    ],
)
def test_bad_metadata_is_named(changes, message, dataset, cache):
    edit_json(dataset / "meta/info.json", lambda info: info.update(changes))

    with pytest.raises(lc.SourceError, match=message):
        encode(dataset, cache)


@pytest.mark.parametrize("line", ['{"task_index": 0, "task": null}', '{"task_index": 0}'])
def test_a_task_without_text_is_never_read_as_the_word_none(line, dataset, cache):
    (dataset / "meta/tasks.jsonl").write_text(line)

    with pytest.raises(lc.SourceError, match="`task` is null"):
        encode(dataset, cache)


def test_a_frame_lost_in_the_middle_of_an_array_spoils_every_episode(tmp_path, cache):
    made = episodes(5, 5, 5)
    made[0].frames = made[0].frames[:4]

    with pytest.raises(lc.SourceError, match="14 frames for 15 rows"):
        encode(builders.write_hdf5(tmp_path / "data.h5", made), cache, skip_bad=True)


def test_a_missing_zarr_chunk_is_not_read_as_black(tmp_path, cache):
    source = builders.write_zarr(tmp_path / "data.zarr", episodes(7, 7, 7))
    (source / "data/img/1.0.0.0").unlink()

    with pytest.raises(lc.SourceError, match="1 bad episode:\n  episode 1: camera img"):
        encode(source, cache)


def test_floats_outside_either_range_are_refused(tmp_path, cache):
    source = builders.write_zarr(tmp_path / "z", episodes(3), convert=lambda f: f / 127.5 - 1)

    with pytest.raises(lc.SourceError, match="span -1 to 1"):
        encode(source, cache)


def test_what_is_no_dataset_is_explained(tmp_path, cache):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["demo"] = [1]
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.h5").write_bytes((DATA / "upstream/swm_hdf5/pusht.h5").read_bytes()[:9000])
    shutil.copytree(DATA / "upstream/lerobot_v3_video/meta", tmp_path / "bare/meta")
    cases = {
        "absent": "no dataset at",
        "empty": "no format that latentcache reads",
        "other.h5": r"(?s)no frames to encode.*demo: its shape is \[1\]",
        "cut.h5": "Cannot read",
        "bare": "no frames to encode",
    }
    for name, message in cases.items():
        with pytest.raises(lc.SourceError, match=message):
            encode(tmp_path / name, cache)


@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_a_frame_lost_inside_a_shared_video_spoils_all_that_it_shifts(codec, tmp_path, cache):
    made = episodes(10, 12, 10, 14, size=(64, 64))
    source = builders.write_lerobot(tmp_path / "data", made, "v3.0", codec=codec)
    clips = [e.frames[1:] if number == 1 else e.frames for number, e in enumerate(made)]
    builders.join_videos(next(source.rglob("*.mp4")), clips, codec)

    with pytest.warns(lc.LatentCacheWarning, match="episodes 1-2: .*45 frames for 46 rows"):
        encode(source, cache, skip_bad=True)

    assert stamps(cache) == {0: made[0].stamps}


def test_absent_chunks_of_a_zarr_column_are_a_warning(tmp_path, cache):
    source = builders.write_zarr(tmp_path / "data.zarr", episodes(7, 7))
    (source / "data/action/0.0").unlink()

    with pytest.warns(lc.LatentCacheWarning, match="action lacks 1 of its 1 chunks"):
        encode(source, cache)


def test_frames_behind_an_hdf5_link_are_found_and_watched(tmp_path, cache):
    source = builders.write_hdf5(tmp_path / "data.h5", episodes(3, 3), cameras=())
    builders.write_hdf5(tmp_path / "frames.h5", episodes(3, 3))
    with h5py.File(source, "a") as file:
        file["pixels"] = h5py.ExternalLink("frames.h5", "pixels")
    encode(source, cache)
    builders.write_hdf5(tmp_path / "frames.h5", [builders.episode(0, 3), builders.episode(5, 3)])

    assert not lc.status(cache).ok
    assert encode(source, cache).reasons == {1: "pixels changed"}
