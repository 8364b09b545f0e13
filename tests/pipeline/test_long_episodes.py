"""Several threads decode one long episode, and give what one thread gives."""

import threading

import av
import numpy as np
import pytest

import builders
import latentcache as lc
from latentcache._util.parallel import ParallelReader
from latentcache.pipeline.worker import long_episodes
from latentcache.sources import open_source
from latentcache.sources.io.video import VideoIndex
from latentcache.sources.runs import runs_of
from support import contents, encode, stamps

LENGTH = 60
X264 = {"crf": "18", "g": "10", "bf": "3", "mbtree": "0", "sc_threshold": "0"}


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(long_episodes, "_BYTES_PER_RUN", 8 * 3 * 32 * 48)


def pixels(frames):
    return (frames * 255).round()


def write_folder(root, name="episode_0.mp4", codec="libx264", options=X264):
    builders.write_video(root / name, builders.stamped(range(LENGTH)), codec, options)
    return root


def decode_with_av(file):
    with av.open(str(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("episode_0.mp4", "libx264", X264),
        ("episode_0.mp4", "libx264", X264 | {"x264-params": "open-gop=1"}),
        ("episode_0.mp4", "libx264", X264 | {"x264-params": "intra-refresh=1"}),
        ("episode_0.mkv", "libx264", X264),
        ("episode_0.mp4", "libsvtav1", None),
    ],
    ids=["closed groups", "open groups", "false keyframes", "matroska", "av1"],
)
def test_the_pixels_are_those_of_decoding_from_the_start(tmp_path, cache, name, codec, options):
    source = write_folder(tmp_path / "data", name, codec, options)

    encode(source, cache, pixels, dtype="float16", threads=4)

    expected = decode_with_av(source / name).transpose(0, 3, 1, 2).astype(np.float16)
    assert list(contents(cache).values()) == [expected.tobytes()]


def test_threads_share_an_episode_in_the_middle_of_a_file(tmp_path, cache, monkeypatch):
    made = builders.episodes(5, LENGTH, 5)
    source = builders.write_lerobot(tmp_path / "data", made, "v3.0", codec="libsvtav1")
    decode, together, waited = VideoIndex.decode, threading.Barrier(3), set()

    def decode_together(video, first):
        if first and (thread := threading.get_ident()) not in waited:
            waited.add(thread)
            together.wait(30)
        return decode(video, first)

    monkeypatch.setattr(VideoIndex, "decode", decode_together)
    encode(source, cache, episodes=[1], threads=3)

    assert len(waited) == 3
    assert stamps(cache) == {1: made[1].stamps}


def test_damage_in_a_late_run_makes_the_episode_bad(tmp_path, cache):
    file = write_folder(tmp_path / "data") / "episode_0.mp4"
    with av.open(str(file)) as container:
        place = [packet.pos for packet in container.demux(video=0)][45]
    content = bytearray(file.read_bytes())
    content[place : place + 8] = b"\xff" * 8
    file.write_bytes(content)

    messages = []
    for threads in (1, 4):
        with pytest.raises(lc.SourceError, match="does not decode") as error:
            encode(file.parent, tmp_path / f"cache-{threads}", threads=threads)
        messages.append(str(error.value))

    assert messages[0] == messages[1]


def test_a_source_that_wraps_another_does_not_offer_its_runs(tmp_path):
    source = open_source(write_folder(tmp_path))

    class Wrapper:
        def __getattr__(self, name):
            return getattr(source, name)

    where = source.episodes[0], source.cameras[0]
    assert [run.start for run in runs_of(source, *where, 20)] == [0, 20, 40]
    assert not runs_of(Wrapper(), *where, 20)
    source.close()


def test_pieces_stay_in_order_if_a_later_item_is_read_first():
    later_is_read = threading.Event()

    def read(item):
        if item == 0:
            assert later_is_read.wait(30)
        yield from ((item, 0), (item, 1))
        later_is_read.set()

    pieces = ParallelReader(range(9), read, frames=None, threads=3, ahead=3).pieces()

    assert list(pieces) == [(item, piece) for item in range(9) for piece in range(2)]
