"""An append writes about as much as it adds, and many appends leave few files."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest

import builders
import latentcache as lc
from latentcache.store import parts
from support import gather

FRAMES, WIDTH = 30, 1024


def append(folder, episodes):
    """Import this many episodes, in which each latent is its row's number."""
    rows = np.arange(episodes * FRAMES, dtype=np.float32)[:, None]
    lengths = np.full(episodes, FRAMES)
    source = builders.write_flat_npy(folder / "flat", rows.repeat(WIDTH, 1), rows, lengths)
    lc.import_latents(source, folder / "cache", format="flat-npy", progress=False)
    return lc.open(folder / "cache")


def disk_bytes(folder):
    return sum(file.stat().st_size for file in (folder / "cache").rglob("*") if file.is_file())


def latent_shards(cache):
    return [shard.rows // FRAMES for shard in cache._snapshot.manifest.streams["latents"].shards]


def test_an_append_writes_about_what_it_adds(tmp_path):
    append(tmp_path, 20)
    before = disk_bytes(tmp_path)

    append(tmp_path, 21)

    assert 1 < (disk_bytes(tmp_path) - before) / (FRAMES * WIDTH * 4) < 1.2


def test_small_shards_of_similar_size_are_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "MERGE_COUNT", 3)

    found = [latent_shards(append(tmp_path, episodes)) for episodes in range(1, 9)]

    assert found == [[1], [1, 1], [1, 1, 1], [4], [4, 1], [4, 1, 1], [4, 1, 1, 1], [4, 4]]
    for version in (3, 8):
        samples = lc.open(tmp_path / "cache", version=version).samples({"z": lc.Window("latents")})
        assert gather(samples, shuffle=False)["z"][:, 0].tolist() == list(range(version * FRAMES))
    assert lc.verify(tmp_path / "cache").ok


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_mapped_shards_take_no_file_descriptors_and_are_unmapped_in_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SHARD_BYTES", 1)
    samples = append(tmp_path, 20).samples({"z": lc.Window("latents")})

    assert len(gather(samples, 200, numpy=True)["z"]) == 20 * FRAMES

    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert not [path for path in opened if path.startswith(str(tmp_path))]
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == 20
    del samples
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
