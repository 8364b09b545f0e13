"""What a damaged manifest or table costs, and how `verify --repair` restores it."""

import json
import shutil

import pytest

import builders
import latentcache as lc
from support import DATA, Counting, blocks, contents, encode, expected_stamps, stamps, tree

MADE = builders.episodes(5, 8, 5, 7)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "data.h5"


@pytest.fixture
def publish(source, cache):
    """Publish a version for each number of episodes. latentcache 0.1 wrote no spare."""

    def run(*counts, spare=True):
        for count in counts:
            encode(builders.write_hdf5(source, MADE[:count], ("top",)), cache)
        if not spare:
            shutil.rmtree(cache / "spares")

    return run


def newest(cache):
    return max(cache.glob("versions/*.json"))


def table(cache, name, stream=None):
    manifest = json.loads(newest(cache).read_text())
    entry = manifest["streams"][stream] if stream else manifest
    return cache / "tables" / f"{entry[name]}.safetensors"


def empty(file):
    file.unlink()
    file.touch()


def repair(cache, **options):
    return lc.verify(cache, repair=True, progress=False, **options)


@pytest.mark.parametrize("file", [newest, lambda cache: table(cache, "episodes")])
@pytest.mark.parametrize("damage", [empty, lambda file: file.unlink()])
def test_the_error_names_the_repair_and_an_older_version_that_opens(file, damage, publish, cache):
    publish(2, 4)
    damage(file(cache))

    with pytest.raises(lc.CacheError, match="is damaged.*--repair.*version=1"):
        lc.open(cache)

    assert stamps(lc.open(cache, version=1)) == expected_stamps(MADE[:2])


def test_the_only_version_is_restored_without_source_or_encoder(publish, source, cache, cli):
    publish(4)
    before = tree(cache)
    source.unlink()
    for name in ("versions", "tables"):
        shutil.rmtree(cache / name)
    empty(cache / "latentcache.json")

    done = cli("verify", cache, "--repair")

    assert done.code == 0 and "Restored the manifest of version 1 from its spare." in done.out
    assert tree(cache) == before


@pytest.mark.parametrize("counts", [[4], [2, 4]])
def test_without_spare_or_source_the_indexes_come_from_the_receipts(counts, publish, source, cache):
    publish(*counts, spare=False)
    before = tree(cache / "tables")
    source.unlink()
    for file in (table(cache, "index", "blocks/top"), table(cache, "index", "action")):
        empty(file)
    table(cache, "unselected").unlink()

    assert repair(cache).ok and tree(cache / "tables") == before


@pytest.mark.filterwarnings("ignore:Version 1 could not be restored exactly")
@pytest.mark.parametrize("name", ["array", "variants"])
def test_a_released_cache_gets_its_episode_table_from_the_source(name, tmp_path):
    cache = shutil.copytree(DATA / "format-1" / name, tmp_path / name) / "cache"
    before, file = contents(cache), table(cache, "episodes")
    original = file.read_bytes()
    empty(file)

    assert repair(cache).ok and contents(cache) == before and file.read_bytes() == original


def test_a_lost_manifest_is_rebuilt_from_the_one_before_and_the_source(publish, source, cache):
    publish(2, 4, spare=False)
    empty(newest(cache))
    source.rename(moved := source.with_name("moved.h5"))
    with pytest.raises(lc.SourceError, match="--source.*To go back.*00000002.json"):
        repair(cache)

    with pytest.warns(lc.LatentCacheWarning, match="has the encoders of version 1"):
        report = repair(cache, source=moved)

    assert report.ok and report.restored == ["Rebuilt version 2 as version 3, with 4 episodes."]
    assert stamps(cache) == expected_stamps(MADE)


@pytest.mark.filterwarnings("ignore:Version 2 could not be restored exactly")
def test_an_encoder_that_only_the_lost_manifest_knew_keeps_its_rows(publish, source, cache):
    publish(4)
    encode(source, cache, name="second")
    shutil.rmtree(cache / "spares")
    empty(newest(cache))

    repair(cache)
    lc.gc(cache)

    assert encode(source, cache, name="second").encoded == 0
    assert stamps(cache, "second/top") == expected_stamps(MADE)


def test_without_any_manifest_encode_publishes_the_rows_again(publish, source, cache):
    publish(4, spare=False)
    lc.gc(cache, keep=0)
    empty(newest(cache))

    with pytest.raises(lc.CacheError, match="rows have been recovered. Run the `latentcache enc"):
        repair(cache)

    assert encode(source, cache).encoded == 0 and stamps(cache) == expected_stamps(MADE)


def test_only_the_same_encoder_restores_a_canary(publish, cache):
    publish(4, spare=False)
    file = table(cache, "canary", "blocks/top")
    original, counting = file.read_bytes(), Counting()
    empty(file)

    with pytest.raises(lc.MismatchError):
        repair(cache, encoder=lambda pixels: blocks(pixels) / 2)

    assert repair(cache, encoder=counting).ok and file.read_bytes() == original
    assert counting.frames < 5  # No episode is this short.


def test_shards_under_each_others_names_lose_no_row(publish, source, cache):
    publish(4)
    encode(source, cache, lambda pixels: blocks(pixels) / 2, name="half")
    before = tree(cache / "shards")
    one, other = sorted(cache.glob("shards/*/*"), key=lambda file: file.stat().st_size)[-2:]
    one.rename(cache / "aside"), other.rename(one), (cache / "aside").rename(other)
    source.unlink()

    assert repair(cache).repaired == {"blocks/top": [], "half/top": []}
    assert tree(cache / "shards") == before


def test_a_repair_gives_a_spare_to_a_cache_that_has_none(publish, cache):
    publish(4)
    before = tree(cache)
    shutil.rmtree(cache / "spares")

    assert repair(cache).ok and tree(cache) == before


def test_a_rerun_clears_a_partition_that_finished_after_the_publish(source, cache, tmp_path):
    builders.write_hdf5(source, MADE, ("top",))
    encode(source, cache, shard="0/2")
    late = shutil.copytree(cache, tmp_path / "late")
    assert encode(source, cache, shard="1/2").published
    shutil.copytree(late / "parts", cache / "parts", dirs_exist_ok=True)
    shutil.copy(*late.glob("notes/shard-*"), cache / "notes")
    assert "wait for the others" in lc.status(cache).problems[0]

    assert encode(source, cache).encoded == 0 and lc.status(cache).ok
