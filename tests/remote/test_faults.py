"""No failure of a transfer gives a wrong row or a version that is half there."""

import errno
import itertools
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import builders
import latentcache as lc
import transfer_process
from faults import PROCESSES
from latentcache.remote import download, pulling
from support import contents, tree


@pytest.fixture
def versions(tmp_path):
    """Two copies of one cache, of which the second has another episode."""
    rows = np.random.default_rng(0).normal(size=(30, 512)).astype(np.float16)
    old, new = tmp_path / "old", tmp_path / "new"
    for count, cache in ((2, old), (3, new)):
        used = rows[: 10 * count]
        files = builders.write_flat_npy(
            tmp_path / f"{count}", used, used[:, :2], np.full(count, 10)
        )
        lc.import_latents(files, cache, format="flat-npy", progress=False)
        if cache is old:
            shutil.copytree(old, new)
    return old, new


def at_request(proxy, number, fault):
    """Disturb one request, and return a list that gets an entry if there is such a request."""
    count, met = itertools.count(), []

    def disturb(method, path):
        if next(count) == number:
            met.append(path)
            return fault() if callable(fault) else fault
        return None

    proxy.fault = disturb
    return met


def kill_at(server, number, *call):
    """Run a transfer in a process, and kill it once it has sent this request."""
    arguments = dict(os.environ), server.proxy.url, *map(str, call)
    process = PROCESSES.Process(target=transfer_process.run, args=arguments)
    started = threading.Event()

    def kill():
        started.wait()
        os.kill(process.pid, signal.SIGKILL)
        return "lose"

    met = at_request(server.proxy, number, kill)
    process.start()
    started.set()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if met else 0)
    at_request(server.proxy, -1, None)
    return bool(met)


def remote_contents(url, tmp_path):
    shutil.rmtree(tmp_path / "look", ignore_errors=True)
    lc.pull(url, tmp_path / "look")
    return contents(tmp_path / "look")


@pytest.mark.processes
def test_a_push_that_is_killed_at_any_request_shows_one_version_and_resumes(
    server, versions, tmp_path
):
    old, new = versions
    for number in itertools.count():
        url = f"{server.url}/{number}"
        lc.push(old, url)
        if not kill_at(server, number, "push", new, url):
            break
        assert remote_contents(url, tmp_path) in (contents(old), contents(new))
        assert lc.push(new, url).version == 2
        assert remote_contents(url, tmp_path) == contents(new)
    assert number > 6


@pytest.mark.processes
def test_a_pull_that_is_killed_at_any_request_opens_nothing_and_resumes(server, versions, tmp_path):
    lc.push(versions[1], server.url)
    for number in itertools.count():
        if not kill_at(server, number, "pull", server.url, mine := tmp_path / f"mine-{number}"):
            break
        with pytest.raises(lc.CacheError, match=r"no cache at|Finish it with:\s+latentcache pull"):
            lc.open(mine)
        lc.pull(server.url, mine)
        assert contents(mine) == contents(versions[1])
        assert lc.status(mine).ok
        assert not list(mine.rglob("*.tmp"))
    assert number > 6


def test_a_pull_resumes_within_a_file(make_store, versions, cache, monkeypatch):
    monkeypatch.setattr(download, "PIECE_BYTES", 4096)
    server = make_store("hub")
    lc.push(versions[0], server.url)
    shard = max(versions[0].glob("shards/*/*"), key=lambda file: file.stat().st_size)
    count = itertools.count()
    server.proxy.fault = lambda _, path: 403 if shard.name in path and next(count) > 3 else None
    with pytest.raises(lc.CacheError):
        lc.pull(server.url, cache)
    server.proxy.fault, server.proxy.log = lambda *_: None, []

    lc.pull(server.url, cache)

    again = sum(nbytes for _, path, _, nbytes in server.proxy.log if shard.name in path)
    assert again <= shard.stat().st_size - 3 * 4096
    assert contents(cache) == contents(versions[0])


@pytest.mark.processes
@pytest.mark.parametrize("fault", [503, "drop", "lose", "cut", "flip"])
def test_a_fault_in_any_request_of_a_pull_gives_the_right_rows_or_none(
    server, versions, tmp_path, fault
):
    lc.push(versions[1], server.url)
    expected = {key: rows for key, rows in contents(versions[1]).items() if key[1] != 1}
    failures = 0
    for number in itertools.count():
        met, mine = at_request(server.proxy, number, fault), tmp_path / f"mine-{number}"
        try:
            lc.pull(server.url, mine, episodes=[0, 2])
        except lc.CacheError:
            failures += 1
            assert not list(mine.glob("versions/*"))
            at_request(server.proxy, -1, None)
            lc.pull(server.url, mine, episodes=[0, 2])
        assert contents(mine) == expected
        if not met:
            break
    # Retries cure all but changed bytes, and the requests with which the Hub's files are listed.
    assert failures >= 5 if fault == "flip" else failures <= 2


@pytest.mark.processes
@pytest.mark.parametrize("fault", [503, "lose", "flip request"])
def test_a_fault_in_any_request_of_a_push_gives_one_version_or_a_refusal(
    server, versions, tmp_path, fault
):
    old, new = versions
    for number in itertools.count():
        lc.push(old, url := f"{server.url}/{number}")
        met = at_request(server.proxy, number, fault)
        with suppress(lc.CacheError, lc.MismatchError):
            lc.push(new, url)
        at_request(server.proxy, -1, None)
        try:
            assert remote_contents(url, tmp_path) in (contents(old), contents(new))
        except lc.CacheError:  # moto stores a changed byte, where S3 would refuse the upload.
            assert fault == "flip request"
        lc.push(new, url, replace=fault == "flip request")
        assert remote_contents(url, tmp_path) == contents(new)
        if not met:
            break


def test_of_two_racing_pushes_one_wins_and_the_other_is_told(
    any_store, record, tmp_path, monkeypatch
):
    from latentcache.remote.stores import Store

    made, caches = builders.episodes(5, 6, 7), [tmp_path / "a", tmp_path / "b"]
    record(caches[0], made[:1])
    lc.push(caches[0], any_store.url)
    lc.pull(any_store.url, caches[1])
    record(caches[0], made[:2]), record(caches[1], made)
    together, publish = threading.Barrier(2), Store.publish

    def publish_together(*args):
        together.wait(30)
        return publish(*args)

    monkeypatch.setattr(Store, "publish", publish_together)
    with ThreadPoolExecutor(2) as pool:
        pushes = {cache: pool.submit(lc.push, cache, any_store.url) for cache in caches}

    [winner] = [cache for cache, push in pushes.items() if not push.exception()]
    [told] = [push.exception() for push in pushes.values() if push.exception()]
    assert isinstance(told, lc.MismatchError) and "Another push has published version 2" in str(
        told
    )
    assert remote_contents(any_store.url, tmp_path) == contents(winner)


def test_a_wrong_key_changes_nothing(server, versions, cache, monkeypatch):
    old, new = versions
    lc.push(old, server.url)
    before = tree(new)
    with monkeypatch.context() as wrong:
        wrong.setenv("HF_TOKEN", "wrong"), wrong.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        if server.kind == "s3":  # moto takes any key.
            wrong.setattr(server.proxy, "fault", lambda *_: 403)
        for transfer in (lambda: lc.push(new, server.url), lambda: lc.pull(server.url, cache)):
            with pytest.raises(lc.CacheError, match=r"hf auth login|AWS_ACCESS_KEY_ID"):
                transfer()

    assert tree(new) == before and not cache.exists()
    assert lc.open(server.url).version == 1


def test_a_missing_bucket_and_a_prefix_with_other_files_are_named(make_store, versions, cache):
    server = make_store("s3")
    server.client.put_object(Bucket=server.bucket, Key="thesis.pdf", Body=b"x")

    with pytest.raises(lc.CacheError, match="There is no bucket absent"):
        lc.push(versions[0], "s3://absent/pick")
    with pytest.raises(lc.CacheError, match=r"is not a cache: it holds thesis\.pdf"):
        lc.push(versions[0], f"s3://{server.bucket}")
    with pytest.raises(lc.CacheError, match="There is no cache at s3://"):
        lc.pull(server.url, cache)
    assert server.client.list_objects_v2(Bucket=server.bucket)["KeyCount"] == 1


def test_a_full_disk_leaves_the_earlier_version_on_both_sides(url, versions, cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    old, new = versions
    lc.push(old, url), lc.pull(url, cache)
    with monkeypatch.context() as patch, pytest.raises(lc.CacheError, match="Free some space"):
        patch.setattr(shutil, "copyfile", full)
        lc.push(new, url)
    assert not lc.pull(url, cache).published
    lc.push(new, url)
    before = tree(cache)

    with monkeypatch.context() as patch, pytest.raises(lc.CacheError, match=r"needs .* --episodes"):
        patch.setattr(pulling, "free_bytes", lambda _: 100)
        lc.pull(url, cache)
    assert tree(cache) == before
    with monkeypatch.context() as patch, pytest.raises(lc.CacheError, match="Free some disk space"):
        patch.setattr(download.Downloader, "shards", full)
        lc.pull(url, cache)
    assert contents(cache) == contents(old)
    lc.pull(url, cache)
    assert contents(cache) == contents(new)


@pytest.mark.parametrize("linked", ["shards/*/*", "shards/*", "tables", "versions/*"])
def test_a_link_in_a_store_is_refused(url, versions, cache, tmp_path, linked):
    lc.push(versions[0], url)
    path = min((tmp_path / "a store").glob(linked))
    path.symlink_to(path.rename(tmp_path / "outside"))

    with pytest.raises(lc.CacheError, match="is a link"):
        lc.pull(url, cache)
    assert not cache.exists()


def test_a_missing_or_huge_file_is_refused_before_anything_is_written(
    url, versions, cache, tmp_path
):
    for pattern, size, words in [
        ("shards/*/*", 10, "is incomplete"),
        ("tables/*", 3 * 10**9, "a table: it takes 3.* GB, and the limit"),
        ("versions/*", 10**9, "its manifest: it takes 1.* GB, and the limit"),
    ]:
        lc.push(versions[0], url, replace=True)
        (file := max((tmp_path / "a store").glob(pattern))).chmod(0o644)
        os.truncate(file, size)
        with pytest.raises(lc.CacheError, match=words):
            lc.pull(url, cache)
        assert not cache.exists()
