"""Damage in a manifest is detected, with its checksum or by what it must agree with."""

import json
import shutil

import pytest
import xxhash

import latentcache as lc
from latentcache.store.manifest import Manifest
from support import DATA, contents, encode

RELEASED = sorted(DATA.glob("*-1/**/versions/*.json"))


def flips(content):
    """Yield the content with each of its bits flipped in turn."""
    for at, byte in enumerate(content):
        for bit in range(8):
            yield content[:at] + bytes([byte ^ 1 << bit]) + content[at + 1 :]


def replace(file, content):
    file.unlink()
    file.write_bytes(content)


def test_every_flipped_bit_in_a_manifest_is_detected(flat_cache):
    cache = flat_cache(3, stats={"action_mean": [1e-05, 0.1 + 0.2], "action_std": [1, 1]}).path
    [file] = cache.glob("versions/*.json")
    content = file.read_bytes()

    for flipped in flips(content):
        with pytest.raises(ValueError):
            Manifest.parse(flipped)

    replace(file, content.replace(b"1e-05", b"1e-04"))
    with pytest.raises(lc.CacheError, match="damaged: its checksum fails.*--repair"):
        lc.open(cache)


def test_the_checksum_is_the_digest_of_the_bytes_before_it(flat_cache):
    [file] = flat_cache(3).path.glob("versions/*.json")

    before, _, _ = file.read_bytes().rpartition(b",")

    assert json.loads(file.read_bytes())["checksum"] == xxhash.xxh3_128_hexdigest(before)


def test_all_released_manifests_are_consistent():
    assert len(RELEASED) >= 9
    for file in RELEASED:
        assert Manifest.parse(file.read_bytes()).version == int(file.stem)


@pytest.mark.heavy
def test_a_flip_in_a_released_manifest_changes_no_key_and_no_row(tmp_path):
    cache = shutil.copytree(DATA / "release-1/caches/imported", tmp_path / "cache")
    [file] = cache.glob("versions/*.json")
    original, expected = file.read_bytes(), contents(cache)
    refused = 0

    for flipped in list(flips(original))[::7]:
        replace(file, flipped)
        try:
            assert contents(cache) == expected
        except lc.CacheError:
            refused += 1

    assert refused > 0.9 * len(original) * 8 / 7


def test_the_next_version_of_a_released_cache_has_a_checksum(tmp_path):
    pinned = shutil.copytree(DATA / "format-1/array", tmp_path / "array")
    before = contents(pinned / "cache")

    encode(pinned / "dataset", pinned / "cache")

    manifest = json.loads(max(pinned.glob("cache/versions/*.json")).read_text())
    assert "checksum" in manifest and manifest["format"] == 1
    assert contents(pinned / "cache").items() > before.items()
