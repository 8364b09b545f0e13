"""`verify --repair`."""

import os

import pytest

import builders
import latentcache as lc
from latentcache.store import parts
from support import (
    DATA,
    Counting,
    contents,
    encode,
    flip_byte,
    largest_shard,
    tree,
)

ROW = 8 * 8 * 3 * 2


@pytest.fixture
def source(tmp_path):
    return builders.write_hdf5(
        tmp_path / "data.h5", builders.episodes(5, 8, 6, 7), cameras=("top",)
    )


def shard_of(cache, name):
    [stream] = (s for n, s in lc.open(cache)._snapshot.manifest.streams.items() if n == name)
    return cache / "shards" / stream.lineage / f"{stream.shards[0].digest}.safetensors"


@pytest.mark.parametrize(
    ("damage", "episodes", "frames"),
    [
        (lambda file: flip_byte(file, 4096 + 6 * ROW), [1], 8),
        (lambda file: os.truncate(file, 4096 + 15 * ROW), [2, 3], 13),
        (lambda file: flip_byte(file, -1), [], 0),
        (lambda file: flip_byte(file, 8), [], 0),
        (lambda file: file.unlink(), [0, 1, 2, 3], 26),
    ],
    ids=["a bit", "cut short", "the receipt", "the header", "missing"],
)
def test_only_damaged_episodes_are_encoded_again(damage, episodes, frames, source, cache):
    encode(source, cache, threads=1)
    before, counting = contents(cache), Counting()
    (shard := largest_shard(cache)).chmod(0o644)
    damage(shard)

    report = lc.verify(cache, repair=True, encoder=counting, progress=False)

    assert report.ok and report.repaired == {"blocks/top": episodes}
    assert counting.frames == frames + 2 * bool(frames)  # The canary has two.
    assert contents(cache) == before and lc.status(cache).ok
    assert not any(cache.glob("parts/*/*.safetensors"))


def test_columns_texts_parents_and_heads_are_mended_across_shards(source, cache, cli, monkeypatch):
    monkeypatch.setattr(parts, "SHARD_BYTES", 5000)
    kinds = DATA / "format-1/kinds.py"
    encode(source, cache, f"{kinds}:video")
    encode(source, cache, f"{kinds}:head", name="head", parent="blocks")
    encode(source, cache, f"{kinds}:text", name="text", kind="texts")
    before = contents(cache)
    for name in ("head/top", "blocks/top", "text/task", "action"):
        flip_byte(shard_of(cache, name), 4096)
    assert "--trust-code" in cli("verify", cache, "--repair").err

    done = cli("verify", cache, "--repair", "--trust-code")

    assert done.code == 0 and "Mended head/top, and made episode 0 again." in done.out
    assert contents(cache) == before and lc.status(cache).ok


def test_without_the_same_source_nothing_published_is_touched(source, cache):
    encode(source, cache)
    flip_byte(largest_shard(cache), 4096)
    before = tree(cache / "shards"), tree(cache / "versions")
    builders.write_hdf5(source, builders.episodes(4, 8, 6, 7), cameras=("top",))

    with pytest.raises(lc.SourceError, match="no longer gives what it was made from, in episode 0"):
        lc.verify(cache, repair=True, encoder=Counting())

    assert (tree(cache / "shards"), tree(cache / "versions")) == before
    assert not any(cache.glob("jobs/*"))


def test_a_whole_cache_is_left_alone(source, cache):
    encode(source, cache)
    before = tree(cache)

    assert lc.verify(cache, repair=True).repaired == {} and tree(cache) == before
