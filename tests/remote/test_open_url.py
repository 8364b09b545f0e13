"""`lc.open` and `status` on a URL."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants
from torch.utils.data import DataLoader

import builders
import latentcache as lc
from latentcache.store.directory import CacheDir
from support import expected_stamps, stamps

MADE = builders.episodes(5, 8, 6, 7)
FIELDS = {"z": lc.Window("blocks/top"), "a": lc.Window("action", normalize="zscore")}


def shards_fetched(proxy):
    log, proxy.log = proxy.log, []
    return sorted(path.split("/")[-1] for method, path, *_ in log if "/shards/" in path)


def shards_of(cache, *streams):
    manifest = CacheDir(cache).published()
    return sorted(f"{s.digest}.safetensors" for n in streams for s in manifest.streams[n].shards)


@pytest.fixture
def pushed(server, record, cache):
    record(cache, MADE[:3])
    url = lc.push(cache, server.url).url
    server.proxy.moved()
    return url


def test_a_stream_is_fetched_when_it_is_first_sampled(server, pushed, cache, tmp_path, cli):
    remote = lc.open(server.url)
    assert (remote.episodes, remote.keys()) == ([0, 1, 2], lc.open(cache).keys())
    status = cli("status", server.url)
    assert (status.code, status.out.startswith(f"{server.url}: version 1, 3 episodes")) == (0, True)
    assert shards_fetched(server.proxy) == []

    batches = [list(each.samples(FIELDS).batches(4)) for each in (remote, lc.open(cache))]

    torch.testing.assert_close(*batches)
    assert shards_fetched(server.proxy) == shards_of(cache, f"blocks/{builders.TOP}", "action")
    assert remote.path.is_relative_to(tmp_path / "home of mirrors")


def test_ranks_share_one_download(server, pushed, cache):
    together = threading.Barrier(4)

    def rank(_):
        together.wait(30)
        return stamps(pickle.loads(pickle.dumps(lc.open(server.url))))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rank, range(4))) == [expected_stamps(MADE[:3])] * 4
    assert shards_fetched(server.proxy) == shards_of(cache, f"blocks/{builders.TOP}")


def test_a_new_version_fetches_only_new_shards_and_an_old_one_can_be_pinned(
    server, pushed, record, cache
):
    before = lc.open(server.url)
    stamps(before)
    old = shards_of(cache, f"blocks/{builders.TOP}")
    record(cache, MADE)
    lc.push(cache, server.url)
    server.proxy.moved()

    assert stamps(lc.open(server.url)) == expected_stamps(MADE)
    assert sorted(shards_fetched(server.proxy) + old) == shards_of(cache, f"blocks/{builders.TOP}")
    pinned = lc.open(pushed) if server.kind == "hub" else lc.open(pushed, version=1)
    assert (pinned.version, stamps(pinned)) == (1, expected_stamps(MADE[:3]))
    assert stamps(before, "blocks/wrist").keys() == {0, 1, 2}


def test_what_was_fetched_works_offline(server, pushed):
    stamps(lc.open(server.url))
    server.proxy.fault = lambda *_: "drop"

    with pytest.warns(lc.LatentCacheWarning, match="cannot be reached.* may be out of date"):
        offline = lc.open(server.url)
    assert stamps(offline) == expected_stamps(MADE[:3])
    for unfetched in (
        lambda: offline.read("blocks/wrist", 0),
        lambda: lc.open(f"{server.url}/other"),
    ):
        with pytest.raises(lc.CacheError, match="cannot be reached"):
            unfetched()


def test_what_was_fetched_works_while_a_shared_disk_is_away(url, record, cache, tmp_path):
    record(cache, MADE)
    lc.push(cache, url)
    stamps(lc.open(url))
    (tmp_path / "a store").rename(tmp_path / "away")

    with pytest.warns(lc.LatentCacheWarning, match="may be out of date"):
        assert stamps(lc.open(url)) == expected_stamps(MADE)


def test_the_hub_is_not_asked_about_a_commit_or_in_offline_mode(
    make_store, record, cache, monkeypatch
):
    server = make_store("hub")
    record(cache, MADE)
    pinned = lc.push(cache, server.url).url
    stamps(lc.open(server.url)), lc.open(pinned)
    server.proxy.moved()

    assert stamps(lc.open(pinned)) == expected_stamps(MADE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert stamps(lc.open(server.url)) == expected_stamps(MADE)
    assert server.proxy.log == []


def test_a_changed_byte_is_never_served(server, pushed):
    remote = lc.open(server.url)
    server.proxy.fault = lambda *_: "flip"
    with pytest.raises(lc.CacheError, match="fails its checksum"):
        remote.read("blocks/top", 0)

    server.proxy.fault = lambda *_: None
    assert stamps(remote) == expected_stamps(MADE[:3])


@pytest.mark.heavy
def test_the_workers_of_a_data_loader_read_a_url(url, record, cache):
    record(cache, MADE)
    lc.push(cache, url)
    fields = {"z": lc.Window("blocks/top")}

    loaders = (
        DataLoader(lc.open(each).samples(fields).dataset(), 5, num_workers=2)
        for each in (url, cache)
    )
    torch.testing.assert_close(*map(list, loaders))
