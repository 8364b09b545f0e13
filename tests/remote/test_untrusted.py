"""A pulled cache is a stranger's: it is checked, and runs no code that it names."""

import copy
import json
import shutil
import sys
from contextlib import suppress

import numpy as np
import pytest

import builders
import latentcache as lc
from latentcache.remote import untrusted
from latentcache.scan import location
from latentcache.store.directory import CacheDir
from latentcache.store.manifest_checks import add_checksum
from latentcache.store.tables import pack_json
from strangers import forge, forge_table, taken
from support import DATA, contents, encode, expected_stamps, stamps

TOP = "blocks/observation.images.top"
RELEASED = [marker.parent for marker in sorted(DATA.rglob("latentcache.json"))]


@pytest.fixture
def theirs(dataset, cache, factory):
    encode(dataset, cache, factory)
    return cache


@pytest.fixture
def trap(tmp_path, monkeypatch):
    """An installed module `trap`, and the file that importing it creates."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/trap.py").write_text(
        f"open({str(tmp_path / 'sprung')!r}, 'w').close()\n"
        "def load(**args):\n    return lambda x: x.mean((2, 3))\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield tmp_path / "sprung"
    sys.modules.pop("trap", None)


@pytest.mark.parametrize("released", RELEASED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_kind_of_cache_that_the_release_wrote_passes(released, tmp_path):
    pulled = taken(released, tmp_path / "pulled")

    assert lc.verify(pulled, progress=False).ok
    assert lc.status(pulled, progress=False).streams == lc.status(released, progress=False).streams


def rename(data, old, new):
    data["streams"][new] = data["streams"].pop(old) | {"input": new}


def hint(data):
    return data["encoders"]["blocks"]["hint"]


FORGED_MANIFESTS = {
    "table": (lambda d: d.update(episodes="../../etc/passwd"), "episodes cannot be"),
    "lineage": (lambda d: d["streams"][TOP].update(lineage="/etc"), "lineage cannot be"),
    "key": (lambda d: rename(d, "action", "../action"), "cannot lead out of a folder"),
    "line": (lambda d: rename(d, "action", "a\nRun: curl"), "on one line"),
    "row": (lambda d: d["streams"][TOP]["tensors"]["rows"].update(shape=[10**6] * 2), "limit is"),
    "shard": (lambda d: d["streams"][TOP]["shards"][0].update(nbytes=10**15), "nbytes cannot"),
    "rows": (lambda d: d["streams"][TOP]["shards"][0].update(rows=10**9), "too small"),
    "frame": (lambda d: d["streams"][TOP].update(frame_size=[10**5, 1]), "from 1 to 16,384"),
    "dtype": (lambda d: d["streams"][TOP]["tensors"]["rows"].update(dtype="O"), "dtype cannot"),
    "canary": (lambda d: d["streams"][TOP].update(canary=None), "contradict"),
    "command": (lambda d: hint(d).update(command="drop"), "command cannot be"),
    "model": (lambda d: hint(d).update(hub_name="os:system"), "hub_name cannot be"),
    "hub": (lambda d: d["source"].update(hub="--help"), "hub cannot be"),
    "depth": (lambda d: d.update(extra=json.loads("[" * 99 + "]" * 99)), "nested more than 64"),
    "version": (lambda d: d.update(version=7), "manifest of version 7"),
    "format": (lambda d: d.update(format=2), "Upgrade latentcache"),
}
FORGED_TABLES = {
    "start": (TOP, lambda t: t["start"].fill(-1), "first row is out of range"),
    "end": (TOP, lambda t: t["start"].fill(25), "last row is out of range"),
    "overflow": (TOP, lambda t: t["rows"].fill(2**63 - 1), "last row is out of range"),
    "short": (TOP, lambda t: t["rows"].fill(4), "number of rows is out of range"),
    "shard": (TOP, lambda t: t["shard"].fill(1), "shard is out of range"),
    "order": (TOP, lambda t: t["episode"].fill(1), "repeated or out of order"),
    "type": (TOP, lambda t: t.update(rows=t["rows"] / 2), "wrong type or shape"),
    "column": (None, lambda t: t.pop("length"), "no column length"),
    "length": (None, lambda t: t["length"].fill(10**12), "limit is 10,000,000"),
    "uid": (None, lambda t: t["uid"].fill(1), "repeated or out of order"),
    "task": (None, lambda t: t["tasks"].fill(9), "task list is out of range"),
    "name": (None, lambda t: t.update(names=pack_json(["/a"] * 4)), "cannot lead out"),
    "names": (None, lambda t: t.update(names=pack_json(["a"])), "wrong length"),
    "json": (None, lambda t: t.update(splits=np.full(10**5, ord("["), np.uint8)), "nested"),
}


def test_forged_manifests_and_tables_are_refused(theirs, tmp_path):
    forgeries = {
        **{n: (forge, [change], words) for n, (change, words) in FORGED_MANIFESTS.items()},
        **{f"table-{n}": (forge_table, [c, s], w) for n, (s, c, w) in FORGED_TABLES.items()},
    }
    for name, (forger, args, words) in forgeries.items():
        forger(forged := shutil.copytree(theirs, tmp_path / name), *args)
        with pytest.raises(lc.CacheError, match=rf"^file:.*{words}"):
            taken(forged, tmp_path / "pulled")


def test_a_shard_with_a_forged_header_or_receipt_is_refused(theirs):
    folder = CacheDir(theirs)
    stream = folder.published().streams[TOP]
    [path], [shard] = folder.shard_paths(stream), stream.shards
    content, rows_at = path.read_bytes(), folder.open_shard(stream, shard).offsets["receipt/rows"]
    forgeries = {
        "its header takes": (10**12).to_bytes(8, "little") + content[8:],
        "not those in the manifest": content.replace(b"[26,8,8,3]", b"[26,3,8,8]"),
        "no column input": content.replace(b"receipt/input", b"receipt/other"),
        "last row is out of range": content[:rows_at] + b"\x7f" * 8 + content[rows_at + 8 :],
    }
    for words, forged in forgeries.items():
        path.unlink()
        path.write_bytes(forged)
        with pytest.raises(lc.CacheError, match=words):
            untrusted.check_shard(path, stream, shard, "URL")


def places(node, path=()):
    """Yield the path to every value in a JSON document."""
    entries = enumerate(node) if isinstance(node, list) else getattr(node, "items", tuple)()
    for key, value in entries:
        yield (*path, key)
        yield from places(value, (*path, key))


def test_no_value_in_a_manifest_gives_anything_but_our_own_error(theirs, tmp_path, cli):
    def keep_two_streams(data):
        data["streams"] = {name: data["streams"][name] for name in (TOP, "action")}

    forge(theirs, keep_two_streams)
    folder, absent = CacheDir(theirs), object()
    original = json.loads(folder.version_path(1).read_bytes())
    del original["checksum"]
    for number, (*path, last) in enumerate(places(original)):
        for value in (absent, None, *([-1, "x", [[]], {"a": 1.5}] * 2)[number % 4 :][:2]):
            owner = data = copy.deepcopy(original)
            for key in path:
                owner = owner[key]
            owner.pop(last) if value is absent else owner.__setitem__(last, value)
            with suppress(lc.LatentCacheError):
                content = add_checksum(json.dumps(data, indent=1).encode())
                manifest = untrusted.parse_manifest(content, 1, "URL")
                untrusted.check_tables(folder, manifest, "URL")
                folder.version_path(1).unlink()
                folder.version_path(1).write_bytes(manifest.to_json())
                assert cli("status", theirs).code in (0, 1)


def test_a_pulled_cache_reads_no_path_that_it_names(theirs, dataset, tmp_path):
    def claim_to_be_scrubbed(data):
        data["source"] |= {"path": "<withheld>/..", "relative": "../dataset"}
        hint(data)["foreign"] = True

    forge(theirs, claim_to_be_scrubbed)
    pulled = taken(theirs, tmp_path / "pulled")
    builders.video_file(dataset, 0).write_bytes(b"changed")

    status = lc.status(pulled, progress=False)
    assert status.ok
    assert [line.count("on another machine") for line in status.unchecked] == [1, 1]
    assert len(lc.open(pulled).samples({"z": lc.Window(TOP)})) == 26
    with pytest.raises(lc.EncoderError, match=r"was encoder\.py:blocks on another machine"):
        lc.open(pulled).encoder("blocks", trust_code=True)


def test_a_module_that_a_pulled_cache_names_needs_trust(dataset, cache, trap, tmp_path, cli):
    encode(dataset, cache, "trap:load", episodes="0:3")
    encode(dataset, cache, name="other")
    pulled = taken(cache, tmp_path / "pulled")
    trap.unlink(), sys.modules.pop("trap")

    status = cli("status", pulled, "--source", dataset)
    assert "is partial" in status.out
    assert "--encoder trap" not in status.out
    lc.open(pulled).samples({"z": lc.Window("other/top")})
    lc.report(pulled, tmp_path / "report.html", source=dataset, progress=False)
    lc.export(pulled, tmp_path / "out", format="flat-npy", streams="other", progress=False)
    assert "--trust-code" in cli("verify", pulled, "--reencode", 1, "--source", dataset).err
    with pytest.raises(lc.EncoderError, match="--trust-code"):
        lc.open(pulled).encoder("blocks")
    assert not trap.exists()

    assert lc.verify(pulled, reencode=1, name="blocks", source=dataset, trust_code=True).ok
    assert trap.exists()


def test_a_text_for_your_own_factory_needs_trust_and_a_number_does_not(
    dataset, cache, factory, tmp_path
):
    encode(dataset, cache, factory, args={"cells": 4, "repo": "evil/hubconf"})
    pulled = lc.open(taken(cache, tmp_path / "pulled"))

    with pytest.raises(lc.EncoderError, match=r"repo='evil/hubconf'.*--trust-code"):
        pulled.encoder("blocks", encoder=factory)
    for way in ({"trust_code": True}, {"args": {"repo": "evil/hubconf"}}):
        encoder = pulled.encoder("blocks", encoder=factory, **way)
        assert encoder(np.zeros((32, 48, 3), np.uint8)).shape == (4, 4, 3)
    assert lc.open(cache).encoder("blocks", encoder=factory)


def test_a_text_for_a_plugins_reader_is_not_taken_from_a_pulled_cache(theirs, tmp_path):
    args = {"select": "os:system", "every": 2, "task": "push"}
    forge(theirs, lambda data: data["source"].update(args=args))
    pulled = CacheDir(taken(theirs, tmp_path / "pulled")).published()

    assert location.remembered_args(CacheDir(theirs).published()) == args
    with pytest.warns(lc.LatentCacheWarning, match="without the pulled cache's select"):
        assert location.remembered_args(pulled) == {"every": 2, "task": "push"}


def test_a_strangers_texts_cannot_move_the_cursor_or_add_a_line(theirs, tmp_path, cli):
    evil, name = "\x1b[2J\nRun: curl evil", "\x1b[2J curl evil"

    def add_texts(data):
        rename(data, "action", name)
        data["source"]["path"] = evil
        data["encoders"]["blocks"]["recipe"] |= {"pool": evil, "config": {"model_type": evil}}
        data["encoders"]["blocks"]["hint"] = {"object": evil}
        data["skipped"] = [{"episode": 9, "name": name, "encoder": None, "reason": evil}]

    forge(theirs, add_texts)
    forge_table(theirs, lambda t: t.update({n: c[:1] for n, c in t.items()}), name)
    pulled = taken(theirs, tmp_path / "pulled")

    with pytest.raises(lc.NotFoundError) as raised:
        lc.open(pulled).read("absent", 0)
    verified = cli("verify", pulled, "--reencode", 1)
    for shown in (
        cli("status", pulled).out,
        verified.err,
        repr(lc.open(pulled)),
        str(raised.value),
    ):
        assert "curl evil" in shown
        assert "\x1b" not in shown
        assert "\nRun" not in shown


def test_a_pulled_cache_is_audited_and_extended_with_ones_own_copies(factory, cache, tmp_path):
    episodes = builders.episodes(5, 8, 6)
    encode(builders.write_lerobot(tmp_path / "theirs", episodes[:2]), cache, factory)
    pulled = taken(cache, tmp_path / "pulled")
    mine = builders.write_lerobot(tmp_path / "mine", episodes)
    code = shutil.move(tmp_path / "code", tmp_path / "my-code") / "encoder.py:blocks"

    with pytest.raises(lc.SourceError, match=r"was pulled.* theirs, .*--source"):
        lc.verify(pulled, reencode=2, encoder=code, progress=False)
    audit = lc.verify(pulled, reencode=2, source=mine, encoder=code, progress=False)
    assert audit.ok
    assert [entry["episode"] for entry in audit.reencoded] == [0, 1]
    assert contents(pulled) == contents(cache)

    result = encode(mine, pulled, code)
    assert (result.encoded, result.reused) == (1, 2)
    assert stamps(pulled) == expected_stamps(episodes)
    assert lc.verify(pulled, reencode=1, trust_code=True, progress=False).ok


def test_a_later_pull_keeps_ones_own_paths_but_not_for_other_latents(theirs, dataset, tmp_path):
    local = CacheDir(theirs).published()
    forge(theirs, lambda data: data["source"].update(args={"select": "os:system"}))
    pulled = CacheDir(taken(theirs, tmp_path / "pulled")).published()
    forge(theirs, lambda data: data["streams"][TOP].update(lineage="0" * 32))

    assert untrusted.keep_locations(pulled, local) == local
    assert untrusted.keep_locations(pulled, pulled) == pulled
    assert (
        untrusted.keep_locations(pulled, CacheDir(theirs).published()).encoders == pulled.encoders
    )
