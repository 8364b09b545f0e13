"""What is particular to the Hub: visibility, the card, revisions and the limits on files."""

import getpass
import itertools
import re

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt

import builders
import latentcache as lc
from latentcache.remote.stores import hub as hub_store
from latentcache.store import parts
from strangers import forge, forge_table
from support import contents, encode, stamps

MADE = builders.episodes(5, 8, 6)


@pytest.fixture
def store(make_store):
    return make_store("hub")


def files(store):
    return store.hub.commits[store.hub.main]


@pytest.mark.parametrize("public", [False, True])
def test_a_new_repository_is_private_unless_asked(store, record, cache, public):
    record(cache, MADE)
    lc.push(cache, store.url, public=public)

    assert store.hub.private is not public


def test_public_does_not_open_up_a_repository_that_exists(store, record, cache):
    record(cache, MADE[:2])
    lc.push(cache, store.url)
    record(cache, MADE)

    with pytest.warns(lc.LatentCacheWarning, match="stays private"):
        lc.push(cache, store.url, public=True)
    assert store.hub.private


def test_the_card_describes_the_cache_and_its_code_runs(store, record, cache, factory, tmp_path):
    record(cache, MADE, encoder=factory, size=16)
    lc.push(cache, store.url)
    card = files(store)["README.md"].decode()

    assert "latentcache" in yaml.safe_load(card.split("---")[1])["tags"]
    for words in ("3 episodes with 19 frames", "`data-0`", "`encoder.py:blocks`", "16x16"):
        assert words in card
    assert "| `blocks/observation.images.top` | `float16 [8, 8, 3]` | 19 | 7.3 kB |" in card
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1], scope := {})
    np.testing.assert_array_equal(scope["rows"], lc.open(cache).read("blocks/top", 0))
    sent = repr([files(store), store.proxy.log])
    assert str(tmp_path) not in sent and not re.search(rf"\b{getpass.getuser()}\b", sent)


def test_a_card_that_its_owner_has_taken_over_is_kept(store, record, cache):
    record(cache, MADE[:2])
    lc.push(cache, store.url)
    store.hub.commit(files(store) | {"README.md": b"My own words"})
    record(cache, MADE)

    assert lc.push(cache, store.url).version == 2
    assert files(store)["README.md"] == b"My own words"


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_names_stay_text_in_the_card(store, record, cache):
    evil = "a` | <img src=x> [b](c)\n# d\n```"
    name = evil.replace("\n", " ")
    record(cache, MADE)
    forge(
        cache, lambda d: d["streams"].update({name: d["streams"].pop("action") | {"input": name}})
    )
    forge(cache, lambda d: d["encoders"]["blocks"].update(hint={"object": evil}))
    forge_table(cache, dict, name)
    lc.push(cache, store.url)

    page = MarkdownIt().enable("table").render(files(store)["README.md"].decode())
    assert page.count("&lt;img src=x&gt;") == 2
    assert ("<img" in page, "<a " in page, page.count("<h1>")) == (False, False, 1)


def test_many_appends_leave_few_files_and_every_version_in_the_history(
    store, record, cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(parts, "MERGE_COUNT", 3)
    monkeypatch.setattr(hub_store, "FILES_IN_COMMIT", 7)
    made, urls, counts = builders.episodes(*[4] * 10), [], []
    data = record(cache, made, episodes=0, cameras="top")
    for number in range(10):
        encode(data, cache, cameras="top", episodes=number)
        urls.append(lc.push(cache, store.url).url)
        counts.append(len(files(store)))

    assert max(counts) <= 3 * counts[0]
    commits = list(store.hub.commits.values())
    assert max(len(a.keys() ^ b.keys()) for a, b in itertools.pairwise(commits)) == 7
    assert stamps(lc.open(urls[2])) == {number: made[number].stamps for number in range(3)}
    lc.pull(store.url, tmp_path / "mine")
    assert contents(tmp_path / "mine") == contents(cache)


def test_a_cache_with_too_many_files_is_refused_before_any_upload(
    store, record, cache, monkeypatch
):
    monkeypatch.setattr(hub_store, "FILES_IN_FOLDER", 3)
    record(cache, MADE)

    with pytest.raises(lc.CacheError, match="Push to S3"):
        lc.push(cache, store.url)
    assert store.hub.main is None
