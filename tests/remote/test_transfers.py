"""`push` and `pull` give the same rows, and move only those that are missing."""

import shutil

import numpy as np
import pytest
import torch

import builders
import latentcache as lc
from builders import episodes
from latentcache.remote import download
from latentcache.remote.stores import folder
from support import DATA, contents, encode, expected_stamps, first_and_last, stamps, tree

MADE = episodes(5, 8, 6, 7, 9, 4)
FIELDS = {"z": lc.Window("blocks/top", [-1, 0]), "a": lc.Window("action", normalize="zscore")}
RELEASED = [marker.parent for marker in sorted(DATA.rglob("latentcache.json"))]


def batches(cache):
    return list(cache.samples(FIELDS).batches(7, seed=3))


def test_pulled_batches_equal_the_originals_whole_and_in_part(any_store, record, cache, tmp_path):
    record(cache, MADE)
    pushed, mine = lc.push(cache, any_store.url), tmp_path / "mine"

    part = lc.pull(any_store.url, mine, streams="blocks/top", episodes="1,3:5")
    assert (part.episodes, lc.open(mine).episodes) == (3, [1, 3, 4])
    assert set(pushed.keys) - set(lc.open(mine).keys()) == {"blocks/observation.images.wrist"}
    torch.testing.assert_close(batches(lc.open(mine)), batches(lc.open(cache).select([1, 3, 4])))
    assert lc.status(mine).ok and lc.verify(mine).ok

    assert lc.pull(any_store.url, mine).version == 2
    assert contents(mine) == contents(cache)
    torch.testing.assert_close(batches(lc.open(mine)), batches(lc.open(cache)))
    assert lc.verify(mine).ok
    for again in (
        lc.pull(any_store.url, mine),
        lc.push(cache, any_store.url),
        lc.push(mine, any_store.url),
    ):
        assert not again.published


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_kind_of_cache_is_pulled_one_episode_at_a_time(released, url, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "PIECE_BYTES", 1000)
    monkeypatch.setattr(folder, "CHUNK_BYTES", 77)
    original = lc.open(shutil.copytree(released, tmp_path / "original"))
    lc.push(original.path, url)
    expected = lc.status(original.path).streams

    for number in original.episodes[::-1]:
        lc.pull(url, tmp_path / "mine", episodes=number)
        assert lc.verify(tmp_path / "mine").ok
    for key in (k for k in expected if expected[k]["episodes"] == len(original.episodes)):
        for number in original.episodes:
            rows = lc.open(tmp_path / "mine").read(key, number)
            assert rows.tobytes() == original.read(key, number).tobytes()
    assert lc.status(tmp_path / "mine").streams == expected


def test_a_copy_of_the_stores_files_is_an_ordinary_cache(url, record, cache, tmp_path):
    record(cache, MADE)
    lc.push(cache, url)

    assert contents(shutil.copytree(tmp_path / "a store", tmp_path / "copy")) == contents(cache)


def test_an_append_or_a_tenth_moves_few_bytes(server, cache, tmp_path):
    rows = np.random.default_rng(0).normal(size=(101 * 40, 1024)).astype(np.float16)

    def grow(count):
        used = rows[: 40 * count]
        files = builders.write_flat_npy(
            tmp_path / f"{count}", used, used[:, :2], np.full(count, 40)
        )
        lc.import_latents(files, cache, format="flat-npy", progress=False)
        lc.push(cache, server.url)
        return server.proxy.moved() / rows.nbytes

    def pull(name, **options):
        lc.pull(server.url, tmp_path / name, **options)
        return server.proxy.moved() / rows.nbytes

    assert 0.99 < grow(100) < 1.05
    assert 0.09 < pull("mine", episodes=range(0, 100, 10)) < 0.15
    assert 0.89 < pull("mine") < 0.93
    assert 0.01 < grow(101) < 0.05
    assert 0.01 < pull("mine") < 0.05
    assert contents(tmp_path / "mine") == contents(cache)


def test_encode_adds_to_a_part_and_a_push_adds_that_to_the_whole(url, record, cache, tmp_path):
    record(cache, MADE[:4])
    lc.push(cache, url)
    lc.pull(url, mine := tmp_path / "mine", streams="blocks/top", episodes="0:2")

    data = builders.write_lerobot(
        tmp_path / "my copy", MADE, cameras=(builders.TOP, builders.WRIST)
    )
    result = encode(data, mine, cameras="top", episodes="0,1,5")
    assert (result.encoded, result.reused) == (1, 2)
    assert lc.push(mine, url).removed == []

    lc.pull(url, cache)
    assert stamps(cache) == {n: MADE[n].stamps for n in (0, 1, 2, 3, 5)}
    assert stamps(lc.open(cache).select(range(4)), "blocks/wrist").keys() == {0, 1, 2, 3}


def test_a_pull_follows_replaced_and_removed_episodes_and_streams(url, record, cache, tmp_path):
    record(cache, MADE)
    lc.push(cache, url)
    lc.pull(url, mine := tmp_path / "mine")
    later = [*MADE[:2], builders.episode(40, 6), MADE[3]]
    record(cache, later, prune=True)
    lc.drop(cache, "blocks/wrist")

    assert lc.push(cache, url).removed == ["blocks/observation.images.wrist"]
    assert lc.pull(url, mine).removed == ["blocks/observation.images.wrist"]
    assert stamps(mine) == expected_stamps(later)
    lc.pull(url, mine, version=1)
    assert stamps(mine) == expected_stamps(MADE)


def test_rows_that_were_pruned_are_not_uploaded(url, record, cache, tmp_path):
    record(cache, MADE)
    secret = lc.open(cache).read("blocks/top", 5).tobytes()
    record(cache, MADE[:5], prune=True)
    lc.push(cache, url)

    assert any(secret in file for file in tree(cache / "shards").values())
    assert not any(secret in file for file in tree(tmp_path / "a store").values())


def test_two_labs_add_encoders_in_turn_and_neither_loses_anything(url, record, cache, tmp_path):
    data = record(cache, MADE)
    lc.push(cache, url)
    lc.pull(url, mine := tmp_path / "mine")
    encode(data, mine, name="mine", cameras="top")
    encode(data, cache, name="theirs", cameras="top")
    lc.drop(cache, "blocks/wrist")
    lc.push(cache, url)

    with pytest.raises(lc.MismatchError, match=r"has rows of theirs/.* `latentcache pull`"):
        lc.push(mine, url)
    lc.pull(url, mine)
    lc.push(mine, url)
    lc.pull(url, cache)

    latents = {key.partition("/")[0] + key[-4:] for key in lc.open(cache).keys() if "/" in key}  # noqa: SIM118
    assert latents == {"blocks.top", "mine.top", "theirs.top"}
    assert contents(mine) == contents(cache)


def test_pushing_a_part_twice_keeps_the_rows_that_it_lacks(url, record, cache, tmp_path):
    data = record(cache, MADE)
    lc.push(cache, url)
    lc.pull(url, part := tmp_path / "part", episodes="0:3")
    encode(data, part, name="mine")
    lc.push(part, url)

    assert not lc.push(part, url).published
    assert stamps(lc.open(url)) == expected_stamps(MADE)


def test_a_pull_keeps_a_stream_that_was_added_to_and_an_older_version_removes_nothing(
    url, record, cache, tmp_path
):
    data = builders.write_lerobot(tmp_path / "all", MADE, cameras=(builders.TOP, builders.WRIST))
    for count in (2, 4):
        encode(data, cache, episodes=range(count))
        lc.push(cache, url)
    lc.pull(url, mine := tmp_path / "mine")
    encode(data, mine)
    lc.drop(cache, "blocks/wrist")
    lc.push(cache, url)
    before = contents(mine)

    for version in (1, None):
        lc.pull(url, mine, version=version)
        assert contents(mine) == before


def test_a_pull_of_nothing_new_keeps_what_was_encoded_again(url, record, cache, tmp_path):
    data = record(cache, MADE)
    lc.push(cache, url)
    lc.pull(url, mine := tmp_path / "mine")
    encode(data, mine, size=16, replace=True)

    assert not lc.pull(url, mine).published
    assert lc.push(mine, url).published


def test_a_pull_keeps_the_paths_in_the_owners_labels(url, cache, tmp_path):
    samples = [{"images": [n], "metadata": {"log": f"/mnt/logs/{n}.txt"}} for n in range(2)]
    encode(builders.write_labels(tmp_path / "labels/train.json", samples), cache, first_and_last)
    lc.push(cache, url)

    assert not lc.pull(url, cache).published


def changed_video(episode):
    return builders.Episode(**vars(episode) | {"frames": episode.frames[::-1]})


@pytest.mark.parametrize(
    ("others", "options", "words"),
    [
        ([builders.episode(n, 5) for n in (50, 51)], {}, "holds another cache"),
        (MADE, {"size": 16}, "blocks is another encoder in each .*size"),
        (MADE[::-1], {}, "episode 0 differs"),
        ([changed_video(MADE[0]), *MADE[1:]], {}, "top.* of episode 0 differs"),
    ],
    ids=["dataset", "recipe", "numbers", "video"],
)
def test_a_destination_with_another_cache_is_left_as_it_was(
    url, record, cache, tmp_path, others, options, words
):
    record(cache, MADE)
    lc.push(cache, url)
    record(other := tmp_path / "other", others, **options)
    before = tree(tmp_path / "a store"), tree(other)

    with pytest.raises(lc.MismatchError, match=f"{words}.*--replace"):
        lc.pull(url, other)
    with pytest.raises(lc.MismatchError, match="--replace"):
        lc.push(other, url)
    assert (tree(tmp_path / "a store"), tree(other)) == before

    lc.push(other, url, replace=True)
    lc.pull(url, cache, replace=True)
    assert contents(cache) == contents(other)


def test_another_encoders_rows_of_an_older_video_are_not_joined(url, record, cache, tmp_path):
    record(cache, [changed_video(MADE[0]), *MADE[1:]])
    lc.push(cache, url)
    record(mine := tmp_path / "mine", MADE, name="mine")

    with pytest.raises(lc.MismatchError, match="of episode 0 differs"):
        lc.pull(url, mine)


def test_a_pull_replaces_a_damaged_shard_and_a_push_refuses_one(url, record, cache, tmp_path):
    record(cache, MADE)
    lc.push(cache, url)
    expected, shard = contents(cache), max(cache.glob("shards/*/*"), key=lambda f: f.stat().st_size)
    content = bytearray(shard.read_bytes())
    content[5000] ^= 1
    shard.unlink(), shard.write_bytes(content)

    with pytest.raises(lc.CacheError, match=r"is damaged.*verify --repair"):
        lc.push(cache, (tmp_path / "second").as_uri())
    assert not list((tmp_path / "second").glob("versions/*"))
    lc.pull(url, cache)
    assert contents(cache) == expected


def test_the_commands_say_what_they_did(url, record, cache, tmp_path, cli):
    record(cache, MADE)

    assert f"Published version 1 at {url}, with 6 episodes." in cli("push", cache, url).out
    assert "Nothing new to publish" in cli("push", cache, url).out
    words = "pull", url, tmp_path / "mine", "--stream", "blocks", "--episodes", "0:2"
    assert cli(*words, "--at-version", 1, "--json").json()["episodes"] == 2
    assert "Use one of" in cli("pull", url, tmp_path / "new", "--stream", "dino").err
    assert "has no version 7, but 1" in cli("pull", url, tmp_path / "new", "--at-version", 7).err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("push", "cache", "elsewhere"), "is not a cache's URL"),
        (("push", "cache", "s3://key:secret@host/bucket"), "names no place on S3"),
        (("push", "cache", "file://host/folder"), "names no folder"),
        (("push", "cache", "hf://name"), "names no dataset on the Hub"),
        (("push", "cache", "file:///x", "--public"), "applies only to the Hugging Face Hub"),
        (("pull", "file:///x", "s3://bucket/x"), "a folder is needed here"),
        (("verify", "hf://lab/pick"), "`latentcache pull URL FOLDER`"),
    ],
)
def test_a_wrong_url_is_explained(cli, words, message):
    result = cli(*words)
    assert (result.code, message in result.err, "secret" in result.err) == (2, True, False)
