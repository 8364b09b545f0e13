import errno
import json
import os
import pickle
import time
from datetime import timedelta

import numpy as np
import pytest

import builders
import latentcache as lc
from builders import episode, episodes
from latentcache.pipeline import build
from latentcache.store import parts
from support import blocks, encode, expected_stamps, flip_byte, largest_shard, stamps, tree

MADE = episodes(5, 8, 6, 7)


def test_an_open_cache_and_its_copies_keep_their_version(dataset, cache):
    encode(dataset, cache)
    opened = lc.open(cache)
    sent = pickle.dumps(opened.select([1]))
    builders.write_video(builders.video_file(dataset, 1), episode(9, 8).frames)

    encode(dataset, cache)
    lc.gc(cache)

    assert stamps(cache)[1] == episode(9, 8).stamps
    for old in (opened, pickle.loads(sent), lc.open(cache, version=1)):
        assert stamps(old)[1] == MADE[1].stamps


def test_reading_a_collected_version_raises(dataset, cache):
    encode(dataset, cache, episodes="0:2")
    old = lc.open(cache)
    samples = old.samples({"z": lc.Window("blocks/top")})
    encode(dataset, cache)
    before = tree(cache)
    would = lc.gc(cache, keep=0, dry_run=True)
    assert tree(cache) == before

    collected = lc.gc(cache, keep=0)

    assert (collected.versions, collected.kept, collected.files) == ([1], [2], would.files)
    assert collected.bytes == sum(len(before[name]) for name in before.keys() - tree(cache).keys())
    for read in (lambda: old.read("action", 0), lambda: samples.batches(2)):
        with pytest.raises(lc.CacheError, match="collected"):
            read()
    assert stamps(cache) == expected_stamps(MADE) and lc.verify(cache).ok


def test_a_version_is_kept_from_when_it_was_superseded(dataset, cache, monkeypatch):
    now = time.time()
    for days_ago, chosen in ((30, "0:1"), (10, "0:2"), (2, "0:3")):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda d=days_ago: now - d * 86400)
            encode(dataset, cache, episodes=chosen)

    assert lc.gc(cache).kept == [2, 3]
    assert lc.gc(cache, keep=timedelta(hours=47)).kept == [3]


def test_drop_removes_one_encoder_and_gc_its_files(dataset, cache):
    encode(dataset, cache, name="a")
    encode(dataset, cache, name="b")
    (cache / "README.txt").write_text("mine")

    assert lc.drop(cache, "a") == ["a/observation.images.top"]

    assert lc.gc(cache, keep=0).bytes > 26 * 8 * 8 * 3 * 2
    assert stamps(cache, "b/top") == expected_stamps(MADE)
    assert (cache / "README.txt").exists()
    with pytest.raises(lc.NotFoundError, match="no encoder or stream 'a'.*b/observation"):
        lc.drop(cache, "a")
    assert encode(dataset, cache, lambda x: blocks(x) / 2, name="a").encoded == 4


def test_an_append_leaves_the_earlier_shards_as_they_are(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(parts, "SHARD_BYTES", 12 * 384)
    source, made = tmp_path / "data.h5", episodes(*[6] * 6)

    def shards_after(count):
        encode(builders.write_hdf5(source, made[:count]), cache)
        manifest = json.loads(max(cache.glob("versions/*.json")).read_text())
        return manifest["streams"]["blocks/pixels"]["shards"]

    before, after = shards_after(5), shards_after(6)

    assert [[shard["rows"] for shard in each] for each in (before, after)] == [
        [12, 12, 6],
        [12, 12, 6, 6],
    ]
    assert after[:3] == before
    assert stamps(cache, "blocks/pixels") == expected_stamps(made)
    assert not list(cache.glob("parts/*/*.safetensors"))


def test_the_loser_of_a_race_rebases(dataset, cache, monkeypatch):
    original = build.publish

    def overtaken(*args):
        monkeypatch.setattr(build, "publish", original)
        encode(dataset, cache, name="rival")
        return original(*args)

    monkeypatch.setattr(build, "publish", overtaken)

    assert encode(dataset, cache).version == 2
    assert stamps(cache) == stamps(cache, "rival/top") == expected_stamps(MADE)


def test_a_file_system_without_hard_links_works(dataset, cache, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    encode(dataset, cache)

    assert stamps(cache) == expected_stamps(MADE) and lc.verify(cache).ok


@pytest.mark.heavy
@pytest.mark.parametrize("damage", [lambda f: os.truncate(f, 5000), lambda f: f.unlink()])
def test_a_truncated_shard_is_refused_and_a_rerun_restores_it(damage, dataset, cache):
    encode(dataset, cache)
    damage(largest_shard(cache))

    with pytest.raises(lc.CacheError, match="truncated or damaged.*--repair"):
        lc.open(cache).read("blocks/top", 0)
    with pytest.raises(lc.CacheError, match="truncated or damaged"):
        lc.open(cache).samples({"z": lc.Window("blocks/top")})
    assert not lc.status(cache).ok and not lc.verify(cache).ok

    assert set(encode(dataset, cache).reasons.values()) == {"its stored rows are damaged"}
    assert stamps(cache) == expected_stamps(MADE) and lc.verify(cache).ok


def test_a_flipped_bit_is_found_and_never_repacked_as_sound(dataset, cache, monkeypatch):
    monkeypatch.setattr(parts.BlockCatalog, "_shards_to_merge", lambda self: self._stream.shards)
    encode(dataset, cache, episodes="0:3")
    shard = largest_shard(cache)
    flip_byte(shard, 4096 + 6 * 384)

    assert "in episode 1." in lc.verify(cache).problems[0]
    with pytest.raises(lc.CacheError, match="checksum fails.*--repair"):
        encode(dataset, cache)
    shard.unlink()
    encode(dataset, cache)
    assert stamps(cache) == expected_stamps(MADE) and lc.verify(cache).ok


def test_verify_finds_a_flipped_bit_in_any_data_file(dataset, cache):
    encode(dataset, cache)

    for file in [*cache.glob("tables/*"), *cache.glob("shards/*/*")]:
        flip_byte(file, -1)
        assert file.name in lc.verify(cache).problems[0]
        flip_byte(file, -1)


def test_a_damaged_part_is_made_again(dataset, cache, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(build, "publish", None)
        encode(dataset, cache)
    flip_byte(max(cache.glob("parts/*/*"), key=lambda part: part.stat().st_size), 5000)

    assert encode(dataset, cache).encoded == 4
    assert stamps(cache) == expected_stamps(MADE)


def test_reencoding_finds_what_the_canary_cannot(dataset, cache):
    def only_on_real_frames(pixels):
        return blocks(pixels) + 3 * (pixels[:, 0, -4:].std((1, 2)) < 0.01).view(-1, 1, 1, 1)

    encode(dataset, cache, only_on_real_frames)

    assert lc.verify(cache, reencode=2, encoder=only_on_real_frames).ok
    report = lc.verify(cache, reencode=2, encoder=blocks)
    assert [(c["episode"], c["ok"]) for c in report.reencoded] == [(0, False), (3, False)]
    assert report.reencoded[0]["absolute_error"] == pytest.approx(3, abs=0.25)


@pytest.mark.parametrize("file", ["latentcache.json", "versions/00000001.json"])
def test_a_newer_format_is_refused_untouched(file, dataset, cache):
    encode(dataset, cache)
    (cache / file).unlink()
    (cache / file).write_text(json.dumps({"format": 2}))
    before = tree(cache)

    for use in (lc.open, lc.status, lc.verify, lc.gc, lambda path: encode(dataset, path)):
        with pytest.raises(lc.CacheError, match="format 2.*Upgrade"):
            use(cache)
    assert tree(cache) == before


def test_a_folder_that_holds_something_else_is_left_alone(dataset):
    before = tree(dataset)

    for use in (lc.open, lc.status, lc.gc, lambda path: encode(dataset, path)):
        with pytest.raises(lc.CacheError, match="not a cache: it holds data, meta, videos"):
            use(dataset)
    assert tree(dataset) == before


def test_lookups_take_suffixes_and_list_what_exists(tmp_path, cache):
    cameras = ("left.rgb", "right.rgb")
    encode(builders.write_hdf5(tmp_path / "data.h5", MADE, cameras), cache)
    opened = lc.open(cache)

    with pytest.raises(lc.NotFoundError, match="ambiguous.*blocks/left.rgb, blocks/right.rgb"):
        opened.read("blocks/rgb", 0)
    with pytest.raises(lc.NotFoundError, match="no key 'blocks/gb'.*action, blocks/left.rgb"):
        opened.read("blocks/gb", 0)
    with pytest.raises(lc.NotFoundError, match="no episode 4.*0-3"):
        opened.read("action", 4)


def test_changing_what_was_read_does_not_change_the_cache(dataset, cache):
    encode(dataset, cache)
    opened = lc.open(cache)

    opened.read("action", 1)[:] = 0

    np.testing.assert_array_equal(opened.read("action", 1), MADE[1].action)


def test_a_collection_while_the_model_loads_loses_no_publish(dataset, cache):
    for name in "ab":
        encode(dataset, cache, name=name)

    def meddling(pixels):
        if "a/observation.images.top" in lc.status(cache).streams:
            lc.drop(cache, "a"), lc.drop(cache, "b"), lc.gc(cache, keep=0)
        return blocks(pixels)

    assert encode(dataset, cache, meddling).version == lc.open(cache).version == 5
    assert stamps(cache) == expected_stamps(MADE) and lc.verify(cache).ok


def test_a_damaged_old_version_can_be_collected(dataset, cache):
    encode(dataset, cache, episodes=0)
    encode(dataset, cache)
    (cache / "versions/00000001.json").unlink()
    (cache / "versions/00000001.json").write_text("{")

    assert lc.gc(cache, keep=0).versions == [1]
