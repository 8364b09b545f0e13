"""A dataset may have other inode numbers on each machine that mounts it, as on gcsfuse."""

import os
from types import SimpleNamespace

import pytest

from latentcache._util import hashing
from latentcache.pipeline.worker.worker import Worker
from support import MADE, encode, expected_stamps, stamps


@pytest.fixture
def remount(monkeypatch):
    """A function that gives every file another inode number."""
    stat, offset = os.stat, [0]

    def on_this_mount(*args, **kwargs):
        info = stat(*args, **kwargs)
        fields = {name: getattr(info, name) for name in dir(info) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_ino": info.st_ino + offset[0]})

    def change(by=1000):
        offset[0] += by

    monkeypatch.setattr(os, "stat", on_this_mount)
    return change


def test_partitions_on_different_mounts_publish(source, cache, remount):
    results = []
    for number in range(3):
        remount()
        results.append(encode(source, cache, shard=(number, 3)))

    assert [result.published for result in results] == [False, False, True]
    assert stamps(cache) == expected_stamps(MADE)


def test_a_worker_on_another_mount_finds_the_source_unchanged(source, cache, remount, monkeypatch):
    work = Worker.work

    def work_remotely(worker, request):
        remount(1000)
        yield from work(worker, request)
        remount(-1000)

    monkeypatch.setattr(Worker, "work", work_remotely)

    assert encode(source, cache).encoded == len(MADE)
    assert stamps(cache) == expected_stamps(MADE)


def test_files_that_differ_only_in_their_inode_keep_their_own_digests(tmp_path, monkeypatch):
    files = [tmp_path / "a", tmp_path / "b"]
    for file in files:
        file.write_text(file.name)
    monkeypatch.setattr(hashing, "file_states", lambda of: [(1, files.index(*of), 5, 5)])
    digests = hashing.DigestCache()

    assert digests.file(files[0]) != digests.file(files[1])
