"""What `gc` must keep: the last whole version, and the work of a job that may be running."""

import os
import shutil

import pytest

import builders
import latentcache as lc
from latentcache.maintenance.garbage import describe_garbage
from latentcache.store import atomic, jobs
from latentcache.store.directory import CacheDir
from support import encode, expected_stamps, stamps, tree

MADE = builders.episodes(5, 8, 6, 7)


@pytest.fixture
def history(tmp_path, cache):
    """Publish versions of 2, 3 and 4 episodes, and return the files that the last one added."""
    for count in (2, 3, 4):
        before = set(cache.rglob("*"))
        encode(builders.write_hdf5(tmp_path / "data.h5", MADE[:count], ("top",)), cache)
    return sorted(set(cache.rglob("*")) - before)


def zero(file):
    size = file.stat().st_size
    file.unlink()
    file.write_bytes(bytes(size))


@pytest.mark.parametrize(
    ("folders", "damage", "kept"),
    [
        ({"shards", "tables", "spares"}, os.unlink, [2, 3]),
        ({"shards"}, zero, [2, 3]),
        ({"tables"}, zero, [2, 3]),
        ({"versions"}, zero, [1, 2, 3]),
        ({"versions"}, os.unlink, [1, 2]),
    ],
)
def test_the_newest_whole_version_is_kept(folders, damage, kept, history, cache):
    for file in history:
        if file.relative_to(cache).parts[0] in folders:
            damage(file)

    with pytest.warns(lc.LatentCacheWarning, match="Version 3 .* is damaged.*verify --repair"):
        assert lc.gc(cache, keep=0).kept == kept

    assert stamps(lc.open(cache, version=2)) == expected_stamps(MADE[:3])


def test_a_copy_whose_manifests_have_yet_to_arrive_keeps_its_rows(history, cache):
    for name in ("versions", "spares"):
        shutil.rmtree(cache / name)
    before = tree(cache / "shards"), tree(cache / "tables")

    lc.gc(cache, keep=0)

    assert (tree(cache / "shards"), tree(cache / "tables")) == before


def test_a_lock_that_cannot_be_tested_counts_as_held(history, cache, monkeypatch):
    original = atomic.lock

    def another_users(path):
        if path.parent.name == "jobs":
            raise PermissionError(13, "Permission denied")
        return original(path)

    with jobs.running(cache, "theirs", ["latentcache", "encode"]), monkeypatch.context() as patch:
        patch.setattr(atomic, "lock", another_users)
        result = lc.gc(cache, keep=0)

    assert (result.running, result.files, result.kept) == (["latentcache encode"], 0, [1, 2, 3])


@pytest.mark.parametrize("damage", [zero, os.unlink])
def test_a_running_job_is_seen_without_its_record(damage, history, cache):
    with jobs.running(cache, "blocks", ["latentcache", "encode"]):
        damage(*cache.glob("jobs/*.json"))
        assert lc.gc(cache, keep=0).files == 0

    assert lc.gc(cache, keep=0).kept == [3]


def test_the_space_that_gc_would_free_is_told_beforehand(history, cache):
    [note], before = describe_garbage(CacheDir(cache)), tree(cache)

    lc.gc(cache, keep=0)

    freed = sum(len(before[name]) for name in before.keys() - tree(cache).keys())
    assert float(note.split("--keep 0, ")[1].removesuffix(" kB.")) == pytest.approx(
        freed / 1000, abs=0.5
    )
    assert describe_garbage(CacheDir(cache)) == []
