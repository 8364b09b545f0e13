"""The ways in which real LeRobot datasets depart from the format."""

import json
import os
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import builders
import latentcache as lc
from builders import TOP, episodes
from support import DATA, edit_json, edit_parquet, encode, expected_stamps, stamps, tree

MADE = episodes(5, 8, 6)
EPISODE_TABLE = "meta/episodes/chunk-000/file-000.parquet"


def info(**changes):
    return lambda root: edit_json(root / "meta/info.json", lambda found: found.update(changes))


def camera(**entry):
    return info(features={TOP: entry})


def rows(change):
    return lambda root: [edit_parquet(file, change) for file in root.glob("data/*/*.parquet")]


def replace(table, name, values):
    return table.set_column(table.column_names.index(name), name, values)


def as_floats(table):
    indices = [f.name for f in table.schema if pa.types.is_integer(f.type)]
    return table.cast(
        pa.schema([f.with_type(pa.float64()) if f.name in indices else f for f in table.schema])
    )


def without(*endings):
    def drop(table):
        return table.drop([name for name in table.column_names if name.endswith(endings)])

    return lambda root: edit_parquet(root / EPISODE_TABLE, drop)


def split_the_episode_table(root):
    table = pq.read_table(root / EPISODE_TABLE)
    pq.write_table(table.slice(0, 1), root / EPISODE_TABLE)
    (root / "meta/episodes/chunk-001").mkdir()
    pq.write_table(table.slice(1), root / "meta/episodes/chunk-001/file-000.parquet")


def as_raw_pixels(root):
    for number, e in enumerate(MADE):
        pixels = pa.array(e.frames.tolist(), pa.list_(pa.list_(pa.list_(pa.uint8()))))
        edit_parquet(builders.data_file(root, number), lambda t, p=pixels: replace(t, TOP, p))
    camera(dtype="uint8", shape=[32, 48, 3], names=None)(root)


LANGUAGE = [{"role": "user", "content": "hurry", "timestamp": 0.0}]
QUIRKS = {
    "wrong codec": ("v2.1", "libx264", camera(dtype="video", info={"video.codec": "av1"})),
    "channels first, no names": ("v2.1", "libx264", camera(dtype="video", shape=[3, 32, 48])),
    "wrong shape": ("v2.0", "libx264", camera(dtype="video", shape=[480, 640, 3], names=None)),
    "float fps": ("v3.0", "libx264", info(fps=30.0)),
    "stale totals": (
        "v2.1",
        "libx264",
        info(total_episodes=9, total_frames=1, splits={"train": "0:1"}),
    ),
    "no indices": (
        "v2.0",
        "libx264",
        rows(lambda t: t.drop(["frame_index", "index", "task_index"])),
    ),
    "late, drifting timestamps": (
        "v3.0",
        "libx264",
        rows(lambda t: replace(t, "timestamp", [t["timestamp"].to_numpy() * 7 + 1 / 30])),
    ),
    "episode_file": (
        "v2.1",
        "libx264",
        info(video_path="videos/chunk-{chunk_index:03d}/{video_key}/{episode_file}.mp4"),
    ),
    "episode_file in v3": (
        "v3.0",
        "libx264",
        info(data_path="data/chunk-{episode_chunk:03d}/file-{episode_file:03d}.parquet"),
    ),
    "windows separators": (
        "v2.1",
        "libx264",
        info(data_path="data\\chunk-000\\episode_{episode_index:06d}.parquet"),
    ),
    "no file columns": ("v3.0", "libx264", without("chunk_index", "file_index")),
    "no timestamp columns": ("v3.0", "libx264", without("timestamp")),
    "neither": ("v3.0", "libsvtav1", without("chunk_index", "file_index", "timestamp")),
    "float indices": (
        "v3.0",
        "libx264",
        lambda root: [edit_parquet(f, as_floats) for f in root.rglob("*.parquet")],
    ),
    "several episode tables": ("v3.0", "libx264", split_the_episode_table),
    "tasks by place": (
        "v3.0",
        "png",
        lambda root: pq.write_table(
            pa.table({"__index_level_0__": ["push"]}), root / "meta/tasks.parquet"
        ),
    ),
    "language columns": (
        "v3.0",
        "png",
        rows(lambda t: t.append_column("language_persistent", [[LANGUAGE] * len(t)])),
    ),
    "bare binary images": (
        "v2.1",
        "png",
        rows(lambda t: replace(t, TOP, t[TOP].combine_chunks().field("bytes"))),
    ),
    "raw pixels": ("v2.1", "png", as_raw_pixels),
}


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:The times within a row differ")
@pytest.mark.parametrize("quirk", QUIRKS)
def test_row_i_still_gets_frame_i(quirk, tmp_path, cache):
    version, codec, change = QUIRKS[quirk]
    change(source := builders.write_lerobot(tmp_path / "data", MADE, version, codec=codec))

    encode(source, cache)

    assert stamps(cache) == expected_stamps(MADE)
    assert lc.open(cache).read("action", 2)[:, 0].tolist() == MADE[2].stamps
    assert lc.open(cache).task(2) == "push"


def test_episodes_are_placed_in_several_files_that_nothing_names(tmp_path, cache):
    source = shutil.copytree(DATA / "upstream/lerobot_v3_video", tmp_path / "data")
    for table in source.glob("meta/episodes/*/*.parquet"):
        edit_parquet(table, lambda t: t.select(["episode_index", "tasks", "length"]))

    encode(source, cache, cameras="wrist")

    drawn = [stamp >> 4 for own in stamps(cache, "blocks/wrist").values() for stamp in own]
    assert drawn == list(range(299))
    next(source.glob("videos/*wrist/chunk-000/file-000.mp4")).unlink()
    with pytest.raises(lc.SourceError, match="no `videos/.*file_index`, .* do not add up"):
        encode(source, tmp_path / "other", cameras="wrist")


def test_without_timestamps_a_deleted_episode_leaves_no_way_to_place_the_rest(tmp_path, cache):
    source = builders.write_lerobot(tmp_path / "data", episodes(5, 5, 5), "v3.0")
    without("timestamp")(source)
    edit_parquet(source / EPISODE_TABLE, lambda table: table.slice(1))

    with pytest.raises(lc.SourceError, match="no `from_timestamp`.* 15 frames for 10 rows"):
        encode(source, cache, skip_bad=True)


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("observation.images.side", {"video_info": {"video.is_depth_map": True}, "info": {"a": 1}}),
        ("observation.images.side_depth", {}),
        ("observation.depth.side", {}),
    ],
)
def test_depth_in_three_channels_is_left_out(name, entry, tmp_path, cache):
    source = builders.write_lerobot(tmp_path / "data", MADE[:1], cameras=(TOP, name))
    edit_json(source / "meta/info.json", lambda found: found["features"][name].update(entry))

    with pytest.warns(lc.LatentCacheWarning, match=f"{name} is left out: .*depth map"):
        assert encode(source, cache).keys == [f"blocks/{TOP}"]


def test_depth_that_nothing_declares_is_known_by_its_pixels(dataset, cache):
    with av.open(str(builders.video_file(dataset, 0)), "w") as container:
        stream = container.add_stream("libx265", 30, {"x265-params": "lossless=1:log-level=0"})
        stream.pix_fmt, stream.height, stream.width = "gray12le", 64, 64
        frame = av.VideoFrame.from_ndarray(np.full((64, 64), 999, np.uint16), format="gray12le")
        container.mux([p for at in range(5) for p in stream.encode(frame)] + stream.encode())

    with pytest.raises(lc.SourceError, match="episode 0: .*gray12le, as depth maps are"):
        encode(dataset, cache)


@pytest.mark.parametrize(
    ("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
@pytest.mark.parametrize("is_full", [False, True])
def test_colours_follow_the_range_and_matrix_of_the_video(
    matrix, red, blue, is_full, dataset, cache
):
    """The planes are worked out from the standards' coefficients, so no converter is trusted."""
    colour = np.array([200, 90, 30]) / 255
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = (colour[[2, 0]] - luma) / (2 - 2 * np.array([blue, red]))
    levels = (
        [255 * luma, *(128 + 255 * chroma)] if is_full else [16 + 219 * luma, *(128 + 224 * chroma)]
    )
    planes = np.repeat(np.round(levels), [32 * 48, 8 * 48, 8 * 48]).astype(np.uint8).reshape(-1, 48)
    with av.open(str(builders.video_file(dataset, 0)), "w") as container:
        stream = container.add_stream("libx264", 30, {"qp": "0"})
        stream.height, stream.width = 32, 48
        tags = {"colorspace": matrix, "color_range": 1 + is_full}
        for _ in range(5):
            frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
            for name, value in tags.items():
                setattr(frame, name, value)
                if not stream.codec_context.is_open:
                    setattr(stream.codec_context, name, value)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())

    encode(dataset, cache, episodes=0)

    np.testing.assert_allclose(lc.open(cache).read("blocks/top", 0)[0, 4, 4], 255 * colour, atol=3)


def test_a_read_only_tree_of_links_is_read_and_left_alone(dataset, tmp_path, cache):
    """As the Hub's cache lays a dataset out."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "données de test"
    blobs.mkdir()
    for at, (name, content) in enumerate(tree(dataset).items()):
        (blobs / str(at)).write_bytes(content)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to(os.path.relpath(blobs / str(at), (snapshot / name).parent))
    (tmp_path / "link").symlink_to(snapshot)
    for path in (*blobs.iterdir(), *snapshot.rglob("*"), snapshot):
        path.chmod(0o555)

    assert encode(tmp_path / "link", cache).encoded == 4
    assert encode(dataset, cache).encoded == 0
    assert tree(snapshot) == tree(dataset)


def test_conversions_that_are_not_read_say_what_they_are(dataset, tmp_path, cache):
    shutil.move(dataset / "data", dataset / "pick.lance")
    (tmp_path / "rlds/1.0.0").mkdir(parents=True)
    (tmp_path / "rlds/1.0.0/pick-train.tfrecord-00000-of-00001").write_text(json.dumps({}))

    for source, message in ((dataset, "converted to Lance"), (tmp_path / "rlds", "RLDS")):
        with pytest.raises(lc.SourceError, match=message):
            encode(source, cache)
