"""The times of cameras and rows are compared, and on request decide which frame a row gets."""

import numpy as np
import pyarrow as pa
import pytest

import builders
import latentcache as lc
from latentcache.sources.io.video import VideoIndex
from recordings import write_named_images, write_timed_video
from support import edit_parquet, encode, stamps

ALL = list(range(12))
BY_TIME = {"source_args": {"align": "time"}}
DATE = 1_700_000_000


def without(*lost):
    return [tick for tick in ALL if tick not in lost]


def videos(suffix):
    return lambda folder, ticks: write_timed_video(folder.with_suffix(suffix), ticks)


def images(name):
    return lambda folder, ticks: write_named_images(folder, map(name, ticks), ticks)


def warnings_of(source, cache, **options):
    with pytest.warns(lc.LatentCacheWarning) as warned:
        encode(source, cache, **options)
    return [str(warning.message) for warning in warned]


@pytest.mark.filterwarnings("ignore:top has gaps in episode 1")
@pytest.mark.parametrize(
    ("write", "args", "top", "wrist", "seconds"),
    [
        (videos(".mp4"), {}, without(2, 3), without(8, 9), 0.2),
        (videos(".mkv"), {}, without(5), without(6), 0.1),
        (videos(".mp4"), {}, ALL[3:], ALL[:-3], 0.3),
        (images(lambda t: f"{DATE + t / 10:.6f}.png"), {}, without(4), without(9), 0.1),
        (
            images(lambda t: f"{DATE * 1000 + t * 100}.png"),
            {"timestamps": True},
            ALL[2:],
            ALL[:-2],
            0.2,
        ),
    ],
)
def test_cameras_that_lose_other_frames(write, args, top, wrist, seconds, tmp_path, cache):
    source = tmp_path / "data"
    for path, ticks in {"0/top": ALL, "0/wrist": ALL, "1/top": top, "1/wrist": wrist}.items():
        write(source / f"ep{path}", ticks)

    warned = warnings_of(source, cache, source_args=args)

    assert f"top and wrist by up to {seconds} s in episode 1." in warned[0]
    assert lc.inspect(source, source_args=args, progress=False).warnings == warned
    assert stamps(cache) == {0: ALL, 1: top}

    assert encode(source, cache, **BY_TIME).encoded == 1

    expected = {0: ALL, 1: sorted(set(top) & set(wrist))}
    assert stamps(cache, "blocks/top") == stamps(cache, "blocks/wrist") == expected
    assert lc.status(cache).ok


def test_a_pause_is_named_in_every_run_but_looked_for_once(tmp_path, cache, monkeypatch):
    source = tmp_path / "data"
    write_timed_video(source / "ep0.mp4", ALL)
    write_timed_video(source / "ep1.mp4", [*range(6), *range(20, 26)])

    [warning] = warnings_of(source, cache)
    monkeypatch.delattr(VideoIndex, "scan")

    assert warning.startswith("video has gaps in episode 1, of up to 1.5 s.")
    assert warnings_of(source, cache) == warnings_of(source, cache, dry_run=True) == [warning]
    assert encode(source, cache, episodes=0).encoded == 0


@pytest.mark.parametrize(
    ("column", "start", "second"),
    [("timestamp", 0.1, 1), ("time", 0.7, 1), ("t", 500, 1e3), ("robot_timestamps", DATE, 1e9)],
)
def test_a_column_is_compared_whatever_its_start_and_unit(column, start, second, tmp_path, cache):
    jitter = np.random.default_rng(0).uniform(-0.015, 0.015, 11)
    for number, ticks in enumerate([ALL[:-1], without(4)]):
        write_timed_video(tmp_path / f"data/ep{number}.mp4", ticks)
        times = (start + np.arange(11) / 10 + jitter) * second
        np.savez(tmp_path / f"data/ep{number}.npz", **{column: times})

    apart, _ = warnings_of(tmp_path / "data", cache)

    assert f"differ: {column} and video by up to 0.1" in apart
    assert " s in episode 1. " in apart


def test_rows_and_cameras_at_three_rates_are_paired_by_time(tmp_path, cache):
    source = tmp_path / "data"
    write_timed_video(source / "ep0/top.mp4", range(20), fps=30)
    write_timed_video(source / "ep0/wrist.mp4", range(4), fps=5)
    times = DATE + np.arange(12) / 15
    np.savez(source / "ep0/arm.npz", timestamp=times, state=np.arange(12), action=np.arange(11))

    encode(source, cache, **BY_TIME)

    opened = lc.open(cache)
    assert (opened.fps, stamps(cache)) == (15, {0: list(range(0, 20, 2))})
    assert stamps(cache, "blocks/wrist") == {0: [0, 0, 1, 1, 1, 2, 2, 2, 3, 3]}
    assert opened.read("state", 0).tolist() == list(range(10))
    assert opened.read("action", 0).tolist() == list(range(9))


def test_a_new_time_in_one_camera_outdates_the_rows_of_the_other(tmp_path, cache):
    for camera in ("top", "wrist"):
        write_timed_video(tmp_path / f"data/ep0/{camera}.mp4", ALL)
    encode(tmp_path / "data", cache, cameras="top", **BY_TIME)

    write_timed_video(tmp_path / "data/ep0/wrist.mp4", ALL[3:])

    assert not lc.status(cache).ok
    encode(tmp_path / "data", cache, cameras="top")
    assert stamps(cache) == {0: ALL[3:]}


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_rows_whose_frames_were_lost_are_left_out(version, tmp_path, cache):
    made = [builders.episode(0, 6), builders.episode(1, 6, segments=[(0, 3, "a"), (3, 6, "b")])]
    source = builders.write_lerobot(tmp_path / "data", made, version)
    kept = [0, 2, 3, 4, 5]
    ticks, shown = kept, [100 + tick for tick in kept]
    if version == "v3.0":
        ticks, shown = [*range(6), *(6 + tick for tick in kept)], [*range(6), *shown]
    write_timed_video(max(source.rglob("*.mp4")), ticks, fps=builders.FPS, stamps=shown)

    [warning] = warnings_of(source, cache, **BY_TIME)

    assert warning.startswith("timestamp has gaps in episode 1")
    assert stamps(cache) == {0: made[0].stamps, 1: shown[-5:]}
    assert lc.open(cache).read("action", 1)[:, 0].tolist() == shown[-5:]


def test_a_column_that_is_named_after_a_camera_has_its_times(tmp_path, cache):
    source = builders.write_lerobot(tmp_path / "data", builders.episodes(6, 6), codec="png")
    for number, delay in enumerate((0, 2)):
        times = pa.array((np.arange(6) + delay) / builders.FPS)
        file = builders.data_file(source, number)
        edit_parquet(file, lambda table, times=times: table.append_column("top_timestamp", times))

    [warning] = warnings_of(source, cache)
    encode(source, cache, **BY_TIME)

    assert "timestamp and observation.images.top by up to 0.0667 s in episode 1" in warning
    assert stamps(cache)[1] == [100, 101, 102, 103]
    assert lc.open(cache).read("action", 1)[:, 0].tolist() == [102, 103, 104, 105]


def test_an_episode_that_cannot_be_aligned_is_bad(tmp_path, cache):
    write_timed_video(tmp_path / "data/ep0.mp4", range(5))
    np.savez(tmp_path / "data/ep0.npz", timestamp=[0, 0.1, 0.3, 0.2, 0.4])

    with pytest.raises(lc.SourceError, match="episode 0: the times of timestamp run backwards"):
        encode(tmp_path / "data", cache, **BY_TIME)
    with pytest.raises(lc.UsageError, match="align cannot be 'nearest'"):
        encode(tmp_path / "data", cache, source_args={"align": "nearest"})
