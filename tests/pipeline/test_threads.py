"""Many reading threads share what is costly, and give the same pixels as one."""

import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import builders
import latentcache as lc
from latentcache._util.parallel import ParallelReader
from latentcache.sources import open_source
from latentcache.sources.io.video import VideoIndex
from support import encode


def test_threads_scan_a_shared_video_once(tmp_path, monkeypatch):
    episodes, scanned, scan = builders.episodes(*[3] * 16), [], VideoIndex.scan
    source = open_source(builders.write_lerobot(tmp_path, episodes, "v3.0", joined=False))
    all_started = threading.Barrier(16)

    def slow_scan(path, opener):
        scanned.append(path)
        time.sleep(0.01)  # The other threads ask for the file meanwhile.
        return scan(path, opener)

    def read(episode):
        all_started.wait(60)
        frames = np.concatenate(list(source.frames(episode, source.cameras[0])))
        yield episode.number, builders.read_stamps(builders.block_means(frames))

    monkeypatch.setattr(VideoIndex, "scan", slow_scan)
    reader = ParallelReader(source.episodes, read, frames=lambda _: 3, threads=16)

    assert dict(reader.pieces()) == dict(enumerate(episode.stamps for episode in episodes))
    assert len(scanned) == 1
    source.close()


@pytest.fixture(params=[1, 2])
def torch_threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize(("interpolation", "mode"), [("aliased", "bilinear"), ("area", "area")])
def test_one_thread_resizes_in_floats_to_torchs_own_pixels(
    interpolation, mode, torch_threads, tmp_path, cache, monkeypatch
):
    """Each thread that calls torch's kernel gets a pool of threads of its own."""
    episodes, callers, interpolate = builders.episodes(*[2] * 8), set(), F.interpolate
    for number, episode in enumerate(episodes):
        episode.frames = np.random.default_rng(number).integers(0, 256, (2, 90, 110, 3), np.uint8)
    source = builders.write_hdf5(tmp_path / "data.h5", episodes, cameras=("top",))

    def watched(*args, **kwargs):
        callers.add(threading.current_thread())
        return interpolate(*args, **kwargs)

    monkeypatch.setattr(F, "interpolate", watched)
    options = {"size": 70, "interpolation": interpolation, "dtype": "float32", "threads": 8}
    encode(source, cache, lambda pixels: pixels, **options)

    assert torch_threads == 1 or len(callers - {threading.current_thread()}) == 1
    for number, episode in enumerate(episodes):
        floats = torch.from_numpy(episode.frames).permute(0, 3, 1, 2).float()
        expected = interpolate(floats, (70, 70), mode=mode).numpy() / np.float32(255)
        np.testing.assert_array_equal(lc.open(cache).read("blocks/top", number), expected)
