"""No row is used before its block has passed its checksum on this copy of the cache."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch

import builders
import latentcache as lc
from latentcache._util.hashing import digest
from latentcache.sampling import compute_stats
from latentcache.store import check_log, shards
from support import DATA, blocks, encode, export, first_and_last, gather, head, largest_shard, tree

LENGTHS = (5, 8, 6, 7)
LATENTS = {"z": lc.Window("latents")}
REFUSAL = r"latents fails its checksum in episode 2\..*latentcache verify --repair"


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    """The folder of the check logs, which even these tiny shards get."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(check_log, "MIN_BYTES", 0)
    return tmp_path / "home/latentcache/checks"


@pytest.fixture
def path(flat_cache):
    return flat_cache(*LENGTHS).path


@pytest.fixture
def checked(monkeypatch):
    """The number of rows of each block whose checksum has been computed."""
    lengths, compute = [], shards.compute_checksums

    def recording(tensors, starts, stops):
        lengths.extend(np.subtract(stops, starts).tolist())
        return compute(tensors, starts, stops)

    monkeypatch.setattr(shards, "compute_checksums", recording)
    return lengths


def zero(shard, content):
    """Overwrite these bytes with zeros in place, and restore the time of modification."""
    before = shard.stat()
    shard.chmod(0o644)
    with shard.open("r+b") as file:
        file.seek(shard.read_bytes().index(content))
        file.write(bytes(len(content)))
    shard.chmod(before.st_mode)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


def damage(cache):
    """Zero the latent of frame 3 of episode 2."""
    zero(largest_shard(cache), np.full(3, 2003, np.float32).tobytes())


def load(cache, **options):
    data = cache.samples(LATENTS).dataset()
    return list(torch.utils.data.DataLoader(data, 4, collate_fn=data.collate, **options))


USES = {
    "read": lambda cache: cache.read("latents", 2),
    "batches": lambda cache: gather(cache.samples(LATENTS)),
    "numpy": lambda cache: gather(cache.samples(LATENTS), numpy=True),
    "prefetched": lambda cache: gather(cache.samples(LATENTS), prefetch=2),
    "resident": lambda cache: gather(cache.samples(LATENTS), resident=True),
    "loader": load,
    "statistics": lambda cache: cache.stats("latents"),
    "quantiles": lambda cache: cache.stats("latents", "quantile"),
    "export": lambda cache: export(cache.path, cache.path.with_name("out"), "flat-npy"),
    "pickled": lambda cache: pickle.loads(pickle.dumps(cache)).read("latents", 2),
    "single rows": lambda cache: cache._snapshot.stored_key("latents").copy_rows(2, np.array([0])),
}


@pytest.mark.parametrize("use", USES)
def test_a_damaged_block_is_refused_with_its_episode_and_the_remedy(use, path):
    damage(path)

    with pytest.raises(lc.CacheError, match=REFUSAL):
        USES[use](lc.open(path))


def test_the_other_episodes_of_a_damaged_shard_are_served(path):
    damage(path)

    served = gather(lc.open(path).select([0, 1, 3]).samples(LATENTS), shuffle=False)

    assert served["z"][:, 0].tolist() == [*range(5), *range(1000, 1008), *range(3000, 3007)]


def test_a_goal_from_another_episode_is_checked_too(path):
    damage(path)
    samples = lc.open(path).samples({"goal": lc.Goal("latents", mix={"random": 1})})

    with pytest.raises(lc.CacheError, match=REFUSAL):
        for seed in range(20):  # The first batch holds only samples of episode 0.
            next(samples.batches(4, seed=seed, shuffle=False))


def test_a_report_refuses_damaged_rows(path, tmp_path):
    damage(path)

    with pytest.raises(lc.CacheError, match=REFUSAL):
        lc.report(path, tmp_path / "report.html", progress=False)


def test_a_head_is_not_encoded_from_damaged_rows(tmp_path, cache):
    source = builders.write_labels(tmp_path / "data/train.json", builders.samples(3))
    encode(source, cache, first_and_last, name="belief")
    rows = lc.open(cache).read("belief/images", 1)
    zero(largest_shard(cache), rows.tobytes())

    with pytest.raises(lc.CacheError, match=r"checksum in sample 1\..*--repair"):
        encode(source, cache, head, name="head", parent="belief")
    lc.verify(cache, repair=True, encoder=first_and_last, progress=False)
    encode(source, cache, head, name="head", parent="belief")

    expected = rows[0, :192].astype(float).sum()
    assert lc.open(cache).read("head/images/mean", 1) == pytest.approx(expected, rel=1e-3)


def test_one_output_of_a_block_is_refused_if_another_is_damaged(dataset, cache):
    encode(dataset, cache, lambda x: {"a%s": blocks(x), "b": -blocks(x)})
    zero(largest_shard(cache), lc.open(cache).read("blocks/top/b", 1).tobytes())

    assert builders.read_stamps(lc.open(cache).read("blocks/top/a%s", 0)) == [0, 1, 2, 3, 4]
    with pytest.raises(lc.CacheError, match="checksum in episode 1"):
        lc.open(cache).read("blocks/top/a%s", 1)


def test_texts_of_a_released_cache_are_checked(tmp_path):
    cache = shutil.copytree(DATA / "format-1/clips/cache", tmp_path / "cache")
    stream = json.loads(max(cache.glob("versions/*")).read_text())["streams"]["text/task"]
    [shard] = cache.glob(f"shards/{stream['lineage']}/*")
    zero(shard, lc.open(cache).read_text("text/task", "lift").tobytes())

    fields = {"video": lc.Clip("video/top"), "text": lc.Text("text/task")}
    with pytest.raises(lc.CacheError, match="text/task fails its checksum"):
        gather(lc.open(cache).samples(fields))
    with pytest.raises(lc.CacheError, match="text/task fails its checksum"):
        lc.open(cache).read_text("text/task", "lift")


def test_clips_are_numbered_without_reading_their_latents(checked):
    cache = lc.open(DATA / "release-1/caches/episodes")

    samples = cache.samples({"video": lc.Clip("wan/top")})

    assert (len(samples), checked) == (4, [])


def test_a_damaged_record_of_clips_is_refused(tmp_path):
    cache = shutil.copytree(DATA / "release-1/caches/episodes", tmp_path / "cache")
    stored = lc.open(cache)._snapshot.stored_key("wan/top")
    [shard] = cache.glob(f"shards/{stored.stream.lineage}/*")
    zero(shard, stored.episode(1, "frames")[2:].tobytes())

    with pytest.raises(lc.CacheError, match="checksum in episode 1"):
        lc.open(cache).samples({"video": lc.Clip("wan/top")})


def test_a_block_is_checked_when_it_is_first_used_and_not_in_later_runs(path, checked):
    before = tree(path)

    next(lc.open(path).samples(LATENTS).batches(2, shuffle=False))
    assert checked == [5]
    for _ in range(2):
        gather(lc.open(path).samples(LATENTS))

    assert sorted(checked) == sorted(LENGTHS)
    assert tree(path) == before


def test_two_open_readers_share_their_checks(path, checked):
    first, second = lc.open(path), lc.open(path)

    for cache, episode in ((first, 0), (second, 1), (first, 1), (second, 0)):
        cache.read("latents", episode)

    assert checked == [5, 8]


def test_the_checks_of_a_loader_worker_count_for_its_parent(path, checked):
    load(lc.open(path), num_workers=1, multiprocessing_context="fork")

    gather(lc.open(path).samples(LATENTS))

    assert checked == []


def test_a_copy_is_checked_again(path, tmp_path, checked):
    gather(lc.open(path).samples(LATENTS))

    copy = shutil.copytree(path, tmp_path / "copy")  # This keeps the times, as `cp -a` does.
    gather(lc.open(copy).samples(LATENTS))

    assert sorted(checked) == sorted(2 * LENGTHS)


@pytest.mark.parametrize("use", ["read", "batches", "loader", "statistics"])
def test_an_edit_that_restores_size_and_time_is_found(use, path):
    opened = lc.open(path)
    gather(opened.samples(LATENTS))

    damage(path)

    for cache in (opened, lc.open(path)):
        with pytest.raises(lc.CacheError, match=REFUSAL):
            USES[use](cache)


def test_an_edit_is_found_in_the_next_epoch(path):
    batches = lc.open(path).samples(LATENTS).batches(sum(LENGTHS), epochs=2)
    next(batches)

    damage(path)

    with pytest.raises(lc.CacheError, match=REFUSAL):
        next(batches)


@pytest.mark.parametrize("is_mixture", [False, True])
def test_an_edit_is_found_in_a_loaders_next_pass(is_mixture, path):
    samples = lc.open(path).samples(LATENTS)
    data = (lc.mix({"a": samples, "b": samples}) if is_mixture else samples).dataset()
    loader = torch.utils.data.DataLoader(data, 4, collate_fn=data.collate)
    list(loader)

    damage(path)

    with pytest.raises(lc.CacheError, match=REFUSAL):
        list(loader)


def test_a_repair_does_not_vouch_for_the_damaged_file_that_a_reader_has_open(path):
    damage(path)
    opened = lc.open(path)
    opened.read("latents", 0)

    lc.verify(path, repair=True, progress=False)

    assert lc.open(path).read("latents", 2)[3].tolist() == [2003] * 3
    with pytest.raises(lc.CacheError, match="open the cache again"):
        opened.read("latents", 2)


def test_a_log_of_another_state_of_the_file_vouches_for_nothing(path, logs):
    gather(lc.open(path).samples(LATENTS))
    [old] = logs.iterdir()
    damage(path)
    lc.open(path).read("latents", 0)
    [new] = set(logs.iterdir()) - {old}

    new.write_bytes(old.read_bytes())

    with pytest.raises(lc.CacheError, match=REFUSAL):
        lc.open(path).read("latents", 2)


def test_a_log_that_was_cut_short_is_continued(path, logs, checked):
    lc.open(path).read("latents", 0)
    os.truncate(next(logs.iterdir()), 5)

    for _ in range(2):
        lc.open(path).read("latents", 0)

    assert checked == [5, 5]


@pytest.mark.parametrize("home", ["a file", "missing"])
def test_without_a_place_for_logs_each_run_checks_once(home, path, monkeypatch, checked):
    monkeypatch.setenv(
        "XDG_CACHE_HOME", str(path / "latentcache.json") if home == "a file" else "~"
    )

    for _ in range(2):
        gather(lc.open(path).samples(LATENTS), epochs=2)

    assert sorted(checked) == sorted(2 * LENGTHS)


def test_large_blocks_are_checked_in_threads(path, monkeypatch):
    monkeypatch.setattr("latentcache.store.checks._GROUP_BYTES", 1)
    monkeypatch.setattr("latentcache.store.checks._MIN_THREADED_BYTES", 1)
    assert len(gather(lc.open(path).samples(LATENTS), 99)["z"]) == sum(LENGTHS)

    damage(path)

    with pytest.raises(lc.CacheError, match=REFUSAL):
        gather(lc.open(path).samples(LATENTS), 99)


def test_opting_out_serves_damaged_rows_and_leaves_no_trace(path, monkeypatch):
    monkeypatch.setattr(compute_stats, "_MIN_BYTES_TO_SAVE", 0)
    damage(path)
    unchecked = lc.open(path, verify=False)

    samples = pickle.loads(pickle.dumps(unchecked.select([2]).samples(LATENTS)))

    assert gather(samples, shuffle=False)["z"][:, 0].tolist() == [2000, 2001, 2002, 0, 2004, 2005]
    unchecked.stats("latents")
    for use in ("read", "statistics"):
        with pytest.raises(lc.CacheError, match=REFUSAL):
            USES[use](lc.open(path))


def test_saved_statistics_count_only_with_a_checksum_that_passes(path, monkeypatch):
    monkeypatch.setattr(compute_stats, "_MIN_BYTES_TO_SAVE", 0)
    mean = np.mean([1000 * e + t for e, length in enumerate(LENGTHS) for t in range(length)])
    lc.open(path).stats("latents")
    [note] = path.glob("notes/stats-*")
    saved, wrong = json.loads(note.read_text()), {"mean": [0.77] * 3, "std": [1.0] * 3}
    # Version 0.1 wrote this digest, whether or not the rows were damaged.
    released = wrong | {"digest": digest(note.stem.removeprefix("stats-"), wrong)}

    for content in (saved | wrong, released):
        note.write_text(json.dumps(content))
        assert lc.open(path).stats("latents").mean == pytest.approx([mean] * 3)


def test_published_files_are_read_only_and_keep_the_umask(dataset, cache):
    before = os.umask(0o007)
    try:
        encode(dataset, cache)
    finally:
        os.umask(before)

    files = [*cache.glob("shards/*/*"), *cache.glob("tables/*"), *cache.glob("versions/*")]
    assert {file.stat().st_mode & 0o777 for file in files} == {0o440}
    assert {file.parent.stat().st_mode & 0o777 for file in files} == {0o770}
