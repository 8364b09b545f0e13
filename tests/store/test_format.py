"""What every release must reproduce: format 1 of caches and bundles, and the seeded sequences.

A failure here means that a change breaks users' caches or runs. Correct the change, not the test.
"""

import hashlib
import json
import math
import re
import shutil
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import builders
import latentcache as lc
from latentcache.sampling.rng import shuffle
from support import DATA, encode, tree

KEYS = {"video": "vae/top", "images": "vae/top", "array": "vae/frames"}


@pytest.fixture
def pinned(tmp_path):
    return Path(shutil.copytree(DATA / "format-1", tmp_path / "format-1"))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KEYS)
def test_a_format_1_cache_opens_whole(kind, pinned):
    before = tree(pinned)

    cache = lc.open(pinned / kind / "cache")

    assert cache.episodes == list(range(6))
    for number in cache.episodes:
        made = builders.episode(number, 4)
        assert builders.read_stamps(cache.read(f"{KEYS[kind]}/mu", number)) == made.stamps
        logvar = cache.read(f"{KEYS[kind]}/logvar", number)
        np.testing.assert_allclose(logvar, -made.frames.mean((1, 2)) / 255, atol=0.02)
        if kind == "array":
            np.testing.assert_array_equal(cache.read("actions", number), made.action[:-1])
        else:
            np.testing.assert_array_equal(cache.read("action", number), made.action)
            assert (cache.task(number), cache.fps) == (["push", "pull"][number % 2], 30)
    assert lc.status(cache.path).ok
    assert lc.verify(cache.path, reencode=6, trust_code=True).ok
    assert tree(pinned) == before


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KEYS)
def test_a_format_1_cache_is_still_current(kind, pinned):
    source, cache = pinned / kind / "dataset", pinned / kind / "cache"
    factory = f"{pinned / 'encoder.py'}:posterior"

    results = [encode(source, cache, factory, name="vae", args={"cells": 8})]
    if kind == "array":
        results += [
            encode(source, cache, pinned / "model", name="dino", dtype="bfloat16", fit="pad")
        ]

    assert {(result.reused, result.new_bytes) for result in results} == {(6, 0)}


def test_format_1_clips_and_texts_open_whole_and_are_still_current(pinned):
    source, cache = pinned / "clips/dataset", lc.open(pinned / "clips/cache")

    clips = cache.clips("video/top", 1)
    assert [(c.start, c.end, c.text, list(c.frames)) for c in clips] == [
        (3, 8, "lift", [3, 5, 7]),
        (0, 4, "pull", [0, 2]),
    ]
    assert builders.read_stamps(cache.read("video/top", 1)) == [103, 105, 107, 100, 102]
    assert builders.read_stamps(cache.read("video/top", 0)) == [0, 2]
    for text in ("", "push", "lift", "pull"):
        assert cache.read_text("text/task", text).ravel().tolist() == [*text.encode(), 0]
    results = [
        encode(source, cache.path, f"{pinned}/kinds.py:video", name=None, kind="clips", stride=2),
        encode(source, cache.path, f"{pinned}/kinds.py:text", name=None, kind="texts"),
    ]
    assert {(result.reused, result.new_bytes) for result in results} == {(2, 0)}
    assert lc.status(cache.path).ok and lc.verify(cache.path, reencode=2, trust_code=True).ok


def test_format_1_samples_and_heads_open_whole_and_are_still_current(pinned):
    source, cache = pinned / "labels/dataset/train.json", lc.open(pinned / "labels/cache")

    for number, sample in enumerate(builders.samples(3)):
        assert cache.labels(number) == sample["metadata"]
        assert builders.read_stamps(cache.read("belief/images", number)) == [number + 1]
        assert cache.read("head/images/mean", number).tolist() == [200]
    results = [
        encode(source, cache.path, f"{pinned}/kinds.py:belief", name=None),
        encode(source, cache.path, f"{pinned}/kinds.py:head", name=None, parent="belief"),
    ]
    assert {(result.reused, result.new_bytes) for result in results} == {(3, 0)}
    assert lc.status(cache.path).ok and lc.verify(cache.path, reencode=3, trust_code=True).ok


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("video", [[2, 3, 4, 5], [0, 1, 5]]), ("array", [[3], [0, 3, 4, 5]])],
)
def test_splits_are_pinned_for_old_caches_and_new(kind, expected, pinned, cache):
    encode(pinned / kind / "dataset", cache)

    for opened in (lc.open(pinned / kind / "cache"), lc.open(cache)):
        assert [opened.split(0.4, seed=seed)[1].episodes for seed in (0, 1)] == expected


@pytest.mark.parametrize(
    ("seed", "epoch", "samples", "goals"),
    [
        (0, 0, [41, 20, 30, 10, 21, 1, 11, 50, 51, 0, 40, 31], "112211121111"),
        (0, 1, [10, 0, 30, 31, 40, 51, 21, 20, 1, 41, 11, 50], "121121111112"),
        (7, 0, [20, 11, 51, 50, 21, 10, 0, 30, 31, 1, 41, 40], "211111221112"),
    ],
)
def test_order_and_goals_are_pinned(seed, epoch, samples, goals):
    cache = lc.open(DATA / "format-1/array/cache")

    (batch,) = cache.samples({"goal": lc.Goal("actions")}).batches(99, seed=seed, epoch=epoch)

    assert (batch["episode"] * 10 + batch["frame"]).tolist() == samples
    assert "".join(map(str, batch["goal_offset"].tolist())) == goals


def plain_shuffle(position, size, seed, epoch):
    """The order as docs/format.md specifies it, in Python's unbounded integers."""
    words = hashlib.blake2b(f"order:{seed}:{epoch}".encode()).digest()
    bits = max(8, (size - 1).bit_length())
    widths = [bits - bits // 2, bits // 2]
    while True:
        halves = list(divmod(position, 2 ** widths[1]))
        for step in range(8):
            key = int.from_bytes(words[8 * step : 8 * step + 4], "little")
            x = (halves[1 - step % 2] + key) * 0x85EBCA6B % 2**32
            x = (x ^ x >> 15) * 0xC2B2AE35 % 2**32
            halves[step % 2] ^= x >> 32 - widths[step % 2]
        position = halves[0] * 2 ** widths[1] + halves[1]
        if position < size:
            return position


@pytest.mark.parametrize("size", [1, 12, 257, 2_054_165, 5 * 10**9])
def test_the_order_follows_its_specification_at_any_size(size):
    positions = np.unique(np.linspace(0, size - 1, 50).astype(np.int64))

    found = shuffle(positions, size, 3, 2)

    assert found.tolist() == [
        plain_shuffle(position, size, 3, 2) for position in positions.tolist()
    ]


def test_a_cache_is_read_without_latentcache_as_the_specification_shows(dataset, cache):
    encode(dataset, cache)
    specification = (Path(__file__).parents[2] / "docs/format.md").read_text()
    scope = {}
    exec(re.search(r"```python\n(.*?)```", specification, re.DOTALL)[1], scope)

    rows = scope["read"](cache, "blocks/observation.images.top", 2)

    assert builders.read_stamps(rows) == builders.episode(2, 6).stamps
    for file in cache.rglob("*.safetensors"):
        with safe_open(file, "np") as opened:
            assert opened.keys()


def plain_bits(key, counter):
    """`bits` as docs/format.md specifies it."""
    x = (key + counter * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def word(text, at=0):
    return int.from_bytes(hashlib.blake2b(text.encode()).digest()[8 * at : 8 * at + 8], "little")


def test_format_1_variants_are_still_current_and_drawn_as_specified(pinned):
    source, cache = pinned / "variants/dataset", lc.open(pinned / "variants/cache")
    [shard] = (f for f in cache.path.glob("shards/*/*") if b"variants/mu" in f.read_bytes())
    stored = load_file(shard)

    [batch] = cache.samples({"z": lc.Window("vae/frames/mu")}).batches(4, seed=5, shuffle=False)

    plain = np.concatenate([cache.read("vae/frames/mu", e) for e in (0, 1)])
    for at, z in enumerate(batch["z"].numpy()):
        row = stored["rows/mu"].tolist().index(plain[at].tolist())
        variant = (plain_bits(word("variant:5:0"), at) >> 32) * 2 >> 32
        np.testing.assert_array_equal(z, stored["variants/mu"][row, variant])
    options = {"name": "vae", "args": {"cells": 2}, "variants": 2}
    assert encode(source, cache.path, f"{pinned}/encoder.py:posterior", **options).new_bytes == 0
    assert lc.verify(cache.path, reencode=2, trust_code=True).ok


def test_noise_follows_its_specification(dataset, cache):
    encode(dataset, cache, lambda x: dict.fromkeys(["mu", "logvar"], x.new_zeros(len(x), 6)))
    samples = lc.open(cache).samples({"z": lc.Window("blocks/top", 1, draw=True)})

    batch = next(samples.batches(9, seed=2, epoch=3))

    table = json.loads(max(cache.glob("versions/*")).read_text())["episodes"]
    uids = load_file(cache / f"tables/{table}.safetensors")["uid"]
    key = word("noise:blocks/observation.images.top/mu:2:3")
    for at, (z, e, t) in enumerate(
        zip(*(values.tolist() for values in batch.values()), strict=True)
    ):
        seed = plain_bits(plain_bits(key, at), int(uids[e]) + t + 1)
        levels = [plain_bits(seed, n // 4) >> 16 * (n % 4) & 0xFFFF for n in range(6)]
        assert z == pytest.approx([NormalDist().inv_cdf((n + 0.5) / 2**16) for n in levels])


def test_mixed_goals_follow_their_specification(flat_cache):
    goal = lc.Goal("latents", mix={"random": 0.25, "geometric": 0.75}, discount=0.5)

    [batch] = flat_cache(40).samples({"goal": goal}).batches(40, shuffle=False)

    purpose = 'goal:[[[0.0,0]],1,{"geometric":0.75,"random":0.25},0.5]:0:0'
    for t, frame in enumerate(batch["goal"][:, 0].tolist()):
        steps, kind, anywhere = (plain_bits(word(purpose, at), t) for at in range(3))
        ahead = min(39, t + 1 + math.log(((steps >> 32) + 1) / 2**32) // math.log(0.5))
        signed = anywhere - (anywhere >> 63 << 64)
        assert frame == (ahead if kind >> 32 < 0.75 * 2**32 else signed % 40)


@pytest.mark.heavy
def test_a_format_1_bundle_loads_and_acts_as_its_policy_did():
    frames = builders.stamped([1, 2, 3], (8, 8))
    runner = lc.load_bundle(DATA / "bundle-1", trust_code=True)

    runner.reset(task="go", goal={"top": frames[0]})
    actions = [runner.step({"top": f, "wrist": f, "state": np.ones(3)}) for f in frames]

    expected = [[115.3696, 1.6109], [117.1436, 1.3012], [114.1055, 1.7080]]
    np.testing.assert_allclose(actions, expected, rtol=2e-3)
