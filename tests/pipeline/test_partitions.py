"""`--shard I/N`, with the shards run one after another unless a test says otherwise."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import builders
import latentcache as lc
from latentcache.pipeline.executors import pool
from latentcache.pipeline.partitions import Partition
from latentcache.sources import Episode
from latentcache.sources.io.array_source import ArraySource
from support import (
    AT_SCALE,
    EXAMPLES,
    MADE,
    Counting,
    blocks,
    contents,
    encode,
    expected_stamps,
    flip_byte,
    logged,
    stamps,
)


@pytest.fixture
def touched(monkeypatch):
    """The episodes whose frames or columns were read, to hash or to encode them."""
    numbers = set()
    for name in ("frames", "rows"):

        def spy(self, episode, *rest, original=getattr(ArraySource, name)):  # noqa: B008
            numbers.add(episode.number)
            return original(self, episode, *rest)

        monkeypatch.setattr(ArraySource, name, spy)
    return numbers


@given(st.lists(st.integers(0, 500), min_size=1, max_size=40), st.integers(1, 50))
def test_shards_divide_the_episodes_evenly_by_frames(lengths, count):
    episodes = [Episode(number, "", length) for number, length in enumerate(lengths)]

    shares = [Partition(number, count).pick(episodes) for number in range(count)]

    assert [episode for share in shares for episode in share] == episodes
    for share in shares:
        frames = sum(episode.length for episode in share)
        assert abs(frames - sum(lengths) / count) <= max(lengths) + len(lengths)


def test_three_shards_resumed_as_two_read_only_their_own_and_the_last_publishes(
    source, cache, tmp_path, touched, cli
):
    encode(source, tmp_path / "alone")
    seen, encoded = [], []

    def encoder(pixels):
        encoded.extend(builders.read_stamps(blocks(pixels).numpy()) * (len(pixels) > 2))
        return blocks(pixels)

    def run(shard):
        touched.clear()
        result = encode(source, cache, encoder, shard=shard)
        seen.append((sorted(touched), result.encoded, result.waiting, result.published))

    run("2/3")
    run((0, 3))
    with pytest.raises(lc.CacheError, match="unfinished"):
        lc.open(cache)
    assert "Shards 0, 2 of 3 have encoded blocks, and wait" in cli("status", cache).out
    run("0/2")
    run("1/2")

    assert seen == [
        ([5, 6], 2, 5, False),
        ([0, 1], 2, 3, False),
        ([2], 1, 2, False),
        ([3, 4], 2, 0, True),
    ]
    assert contents(cache) == contents(tmp_path / "alone")
    assert sorted(encoded) == [stamp for episode in MADE for stamp in episode.stamps]
    assert (
        lc.open(cache).split(0.5)[1].episodes == lc.open(tmp_path / "alone").split(0.5)[1].episodes
    )
    assert lc.status(cache).ok and not list(cache.glob("notes/shard-*"))


def test_more_shards_than_episodes_and_a_second_array_over_a_grown_dataset(source, cache):
    first = [encode(source, cache, shard=(number, 12)) for number in range(12)]
    assert sum(r.encoded for r in first) == 7 and sum(r.published for r in first) == 1
    grown = [*MADE[:2], builders.episode(8), *MADE[3:], builders.episode(9)]
    builders.write_hdf5(source, grown, cameras=("top",))

    second = [encode(source, cache, shard=(number, 3)) for number in (1, 2, 0)]

    assert [(r.encoded, r.published) for r in second] == [(1, False), (1, False), (0, True)]
    assert stamps(cache) == expected_stamps(grown)


def test_a_shard_with_another_encoder_is_refused_and_rounding_is_not(source, cache):
    encode(source, cache, shard="0/2")

    with pytest.raises(lc.MismatchError, match=r"Other shards \(0/2\) ran another encoder"):
        encode(source, cache, lambda pixels: blocks(pixels) * 0.9, shard="1/2")
    last = encode(source, cache, lambda pixels: blocks(pixels) * (1 + 1e-6), shard="1/2")

    assert (last.encoded, last.published) == (4, True) and lc.status(cache).ok


def test_damaged_parts_are_made_again_by_the_publisher(source, cache):
    for number in range(11):
        encode(source, cache, shard=(number, 12))
    for part in cache.glob("parts/*/*.safetensors"):
        flip_byte(part, 4096)

    assert encode(source, cache, shard="11/12").published

    assert stamps(cache) == expected_stamps(MADE) and lc.verify(cache).ok


def test_a_note_from_before_a_change_counts_for_nothing(source, cache):
    for shard in ("0/2", "1/2", "0/2"):  # The last is a task that Slurm ran again.
        encode(source, cache, shard=shard)
    edited = [builders.episode(7, 5), *MADE[1:]]
    builders.write_hdf5(source, edited, cameras=("top",))

    results = [encode(source, cache, shard=shard) for shard in ("1/2", "0/2")]

    assert [(r.encoded, r.waiting) for r in results] == [(0, 3), (1, 0)]
    assert stamps(cache) == expected_stamps(edited)


@pytest.mark.heavy
def test_a_shard_survives_an_episode_that_crashes_its_decoder(source, cache, monkeypatch):
    monkeypatch.setattr(pool, "_TRIES", 1)
    options = {"args": {"crash_on": 2}, "skip_bad": True}

    with pytest.warns(lc.LatentCacheWarning, match="ended early|episode 0: its worker died"):
        results = [encode(source, cache, AT_SCALE, shard=(n, 2), **options) for n in (0, 1)]

    assert results[1].published and lc.open(cache).episodes == [1, 2, 3, 4, 5, 6]


def test_one_shards_bad_episode_is_skipped_by_the_publisher_unread(source, cache, touched):
    def overflowing(pixels):
        means = blocks(pixels)
        bad = [stamp == 2 for stamp in builders.read_stamps(means.numpy())]
        means[bad] = 1e6
        return means

    encode(source, cache, overflowing, shard="0/2", skip_bad=True)
    touched.clear()
    with pytest.warns(lc.LatentCacheWarning, match="Skipping 1 bad episode"):
        last = encode(source, cache, overflowing, shard="1/2", skip_bad=True)

    assert [skip["episode"] for skip in last.skipped] == [0] and touched == {3, 4, 5, 6}


def test_the_plain_command_finishes_an_abandoned_array_and_drop_abandons_one(source, cache):
    for name in ("blocks", "other"):
        encode(source, cache, shard="0/2", name=name)

    result = encode(source, cache, counting := Counting())
    lc.drop(cache, "other")

    assert (result.encoded, result.reused) == (4, 3) and counting.frames < 60
    assert lc.status(cache).ok


def test_labelled_samples_are_sharded_under_one_canary(tmp_path, cache):
    source = builders.write_labels(tmp_path / "train.json", builders.samples(8))

    def belief(images, labels):
        pairs = zip(images, labels, strict=True)
        return torch.cat([blocks(own[:1]) + each["tta"] for own, each in pairs])

    results = [encode(source, cache, belief, shard=(number, 2)) for number in (1, 0)]

    assert [(r.encoded, r.published) for r in results] == [(4, False), (4, True)]


@pytest.mark.heavy
def test_torchrun_gives_each_process_its_shard(source, cache, tmp_path):
    launch = "--nproc-per-node=2 --local-addr=127.0.0.1 --rdzv-backend=c10d"
    launch += " --rdzv-endpoint=127.0.0.1:0 -m latentcache encode"
    words = [
        source,
        cache,
        "--encoder",
        AT_SCALE,
        "--arg",
        f"log={tmp_path}/log",
        "--shard",
        "auto",
    ]

    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch.split(), *words],
        check=True,
        timeout=120,
    )

    assert stamps(cache) == expected_stamps(MADE) and lc.status(cache).ok
    assert sorted(len(seen) for _, seen in logged(tmp_path / "log")) == [43, 48]


@pytest.mark.heavy
def test_the_sbatch_example_runs_as_slurm_would_run_it(source, cache):
    script, path = EXAMPLES / "encode.sbatch", f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for number in (1, 0):
        slurm = {"SLURM_ARRAY_TASK_ID": str(number), "SHARDS": "2", "PATH": path}
        command = ["bash", script, source, cache, "--encoder", AT_SCALE]
        subprocess.run(command, env=os.environ | slurm, check=True, timeout=120)

    assert stamps(cache) == expected_stamps(MADE)
