"""Mixtures of datasets: their order, their values, and what they refuse."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import builders
import latentcache as lc
from support import DATA, blocks, encode, flip_byte, gather, largest_shard

LENGTHS = {"a": (20, 9, 31), "b": (14,), "c": (8, 25)}
PLAIN = {"z": lc.Window("latents"), "goal": lc.Goal("latents", max_steps=3)}


def write_cache(folder, lengths, scale, dtype=np.float32):
    rng, rows = np.random.default_rng(scale), sum(lengths)
    latents = rng.normal(size=(rows, 80)).astype(np.float16)
    actions = rng.normal(10 * scale, scale, (rows, 3)).astype(dtype)
    actions[5, 1] = np.nan
    files = builders.write_flat_npy(folder / "flat", latents, actions, np.array(lengths))
    lc.import_latents(files, folder / "cache", format="flat-npy", progress=False)
    return lc.open(folder / "cache")


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return {
        name: write_cache(tmp_path_factory.mktemp(name), lengths, scale)
        for scale, (name, lengths) in enumerate(LENGTHS.items(), 1)
    }


def mixture(caches, fields=PLAIN, weights=None, **options):
    return lc.mix({n: cache.samples(fields, **options) for n, cache in caches.items()}, weights)


def ids(batch):
    columns = (np.asarray(batch[name]).tolist() for name in ("dataset", "episode", "frame"))
    return list(zip(*columns, strict=True))


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name)


def varied_fields(is_alike, dataset):
    """Return fields of all kinds. Unless `is_alike`, each dataset reads other rows for them."""
    step = 1 if is_alike else dataset + 1
    return {
        "z": lc.Window("latents", [-step, 0]),
        "scaled": lc.Window("latents", [0, step], normalize="minmax"),
        "views": lc.Window(["action", "action"], step, normalize="zscore", nan=0.5),
        "chunk": lc.Window("action", [0, step], block=2, normalize="zscore", nan="mask"),
        "move": lc.Window(
            "action", [1, 2], dims=[2, step % 3], relative_to="action", normalize="zscore"
        ),
        "last": lc.Goal("latents", mix="final", stride=step),
        "task": lc.Task(),
    }


@pytest.mark.parametrize("is_alike", [True, False])
@pytest.mark.parametrize(
    ("edges", "options"),
    [
        ("drop", {"numpy": True}),
        ("pad", {"reuse": True, "prefetch": 1}),
        ("pad", {"resident": True}),
    ],
)
def test_each_sample_has_the_values_that_its_own_dataset_gives(caches, is_alike, edges, options):
    parts = {
        name: cache.samples(varied_fields(is_alike, dataset), edges=edges)
        for dataset, (name, cache) in enumerate(caches.items())
    }
    alone = [gather(samples, shuffle=False) for samples in parts.values()]
    expected = {name: np.concatenate([each[name] for each in alone]) for name in alone[0]}
    expected["dataset"] = np.repeat([0, 1, 2], [len(samples) for samples in parts.values()])

    mixed = lc.mix(parts)
    shuffled = gather(mixed, 6, **options)

    order = np.lexsort([shuffled["frame"], shuffled["episode"], shuffled["dataset"]])
    assert_equal({name: values[order] for name, values in shuffled.items()}, expected)
    assert_equal(gather(mixed, shuffle=False, **options), expected)
    assert ids(shuffled) != ids(expected)


@pytest.mark.parametrize(
    ("folder", "fields"),
    [
        (
            "episodes",
            {
                "bfloat16": lc.Window("dinov3/top"),
                "variant": lc.Window("resnet/top"),
                "posterior": lc.Window("vae/top", draw=True),
                "text": lc.Text("t5/task", tokens=5, dropout=0.5),
            },
        ),
        (
            "episodes",
            {"video": lc.Clip("wan/top"), "a": lc.Clip("action"), "s": lc.Window("action")},
        ),
        (
            "samples",
            {
                "z": lc.Window("vlm/images"),
                "y": lc.Label("goal", ["lift it it", "lift", "lift it"]),
            },
        ),
    ],
    ids=["draws", "clips", "labels"],
)
def test_a_cache_that_is_filtered_in_two_and_mixed_again_gives_its_own_batches(
    tmp_path, folder, fields
):
    cache = lc.open(shutil.copytree(DATA / "release-1/caches" / folder, tmp_path / "cache"))
    first = cache.episodes[0]
    parts = {
        "first": cache.samples(fields, where=lambda episode: episode == first),
        "rest": cache.samples(fields, where=lambda episode: episode != first),
    }

    served = gather(lc.mix(parts), 3, shuffle=False)

    expected = gather(cache.samples(fields), shuffle=False)
    assert_equal(served, expected | {"dataset": expected["episode"] != first})


@pytest.mark.parametrize("mix", [None, {"uniform": 0.5, "random": 0.5}])
def test_goals_stay_in_their_own_dataset(caches, mix):
    served = gather(mixture(caches, {"goal": lc.Goal("latents", mix=mix)}), epochs=4)

    rows = [[cache.read("latents", e) for e in cache.episodes] for cache in caches.values()]
    for (d, e, f), steps, goal in zip(
        ids(served), served["goal_offset"], served["goal"], strict=True
    ):
        possible = np.concatenate(rows[d]) if steps < 0 else rows[d][e][f + steps][None]
        assert (possible == goal).all(1).any()
    assert served["goal_offset"].max() > 20


def test_datasets_have_their_own_statistics_unless_they_are_given_the_same(caches, tmp_path):
    caches = caches | {"wide": write_cache(tmp_path, (11,), 5, np.float64)}
    shared = lc.Stats(mean=[1, 2, 3], std=4)
    fields = {"own": lc.Window("action", normalize="zscore")}
    mixed = mixture(caches, fields | {"shared": lc.Window("action", normalize=shared)})

    served = gather(mixed, shuffle=False)

    for dataset, (name, cache) in enumerate(caches.items()):
        rows = np.concatenate([cache.read("action", episode) for episode in cache.episodes])
        own, raw = served["dataset"] == dataset, np.delete(rows, 5, 0)
        np.testing.assert_allclose(served["shared"][own], (raw - [1, 2, 3]) / 4, rtol=1e-5)
        np.testing.assert_allclose(
            mixed.stats[name]["own"].denormalize(served["own"][own]), raw, rtol=1e-5
        )
        np.testing.assert_allclose(mixed.stats[name]["own"].mean[0], rows[:, 0].mean(), rtol=1e-5)


@pytest.mark.parametrize("shuffle", [True, False])
def test_weights_are_fractions_and_no_sample_repeats_until_all_were_served(caches, shuffle):
    mixed = mixture(caches, weights={"c": 0.001, "b": 3, "a": 0.999})

    drawn = ids(gather(mixed, 101, epochs=60, shuffle=shuffle, numpy=True))

    assert mixed.weights == pytest.approx({"a": 0.24975, "b": 0.75, "c": 0.00025})
    assert len(drawn) == 60 * len(mixed) == 60 * (57 + 13 + 31)
    for dataset, (name, samples) in enumerate(mixed.datasets.items()):
        own, size = [each for each in drawn if each[0] == dataset], len(samples)
        assert abs(len(own) - mixed.weights[name] * len(drawn)) < 2
        passes = [tuple(own[start : start + size]) for start in range(0, len(own), size)]
        assert all(len(set(each)) == len(each) for each in passes)
        assert len(set(passes)) == len(passes)


def test_a_long_epoch_is_evenly_mixed_and_the_same_for_any_ranks(tmp_path):
    sizes = {"a": 70_000, "b": 9_000, "c": 10}
    caches = {name: write_cache(tmp_path / name, (size,), 1) for name, size in sizes.items()}
    fields = {"a": lc.Window("action", nan=0)}
    mixed = mixture(caches, fields, {"a": 2, "b": 1, "c": 1})

    served = gather(mixed, 1000, epoch=10**9, numpy=True)

    per_batch = np.equal.outer(served["dataset"][:79_000].reshape(-1, 100), [0, 1, 2]).sum(1)
    assert abs(per_batch - [50, 25, 25]).max() <= 4
    frames = served["frame"][served["dataset"] == 0]
    assert abs(np.corrcoef(frames[1:], frames[:-1])[0, 1]) < 0.03
    assert abs(np.corrcoef(frames, np.arange(len(frames)))[0, 1]) < 0.03
    one_rank = gather(mixed, 2, epoch=10**9, rank=7, world_size=20, drop_last=True, numpy=True)
    own = np.add.outer(np.arange(0, 79_000, 40), [14, 15]).ravel()
    assert_equal(one_rank, {name: values[own] for name, values in served.items()})


def test_a_dataset_keeps_its_own_filter_and_weights(caches):
    a = caches["a"].samples(PLAIN, where=lambda e: e != 1, weights=lambda e: [1, 1, 19 / 30 * 3][e])
    mixed = lc.mix({"b": caches["b"].samples(PLAIN), "a": a}, {"a": 1, "b": 1})

    served = gather(mixed, 62, epochs=50, numpy=True)

    episodes = served["episode"][served["dataset"] == 1]
    assert np.bincount(episodes) / len(episodes) == pytest.approx([0.25, 0, 0.75], abs=0.02)


def test_a_pickled_mixture_resumes_exactly_and_other_mixtures_refuse_its_state(caches):
    weights = {"a": 1, "b": 2, "c": 0.5}
    mixed = mixture(caches, PLAIN, weights)
    expected = gather(mixed, seed=5, epochs=3)
    batches = mixed.batches(10, seed=5, epochs=3)
    for _ in range(13):
        next(batches)
    state = json.loads(json.dumps(batches.state_dict()))

    resumed = pickle.loads(pickle.dumps(mixed)).batches(4, epochs=3, prefetch=2)
    resumed.load_state_dict(state)

    rest = list(resumed)
    rest = {name: torch.cat([batch[name] for batch in rest]) for name in expected}
    assert_equal(rest, {name: values[121:] for name, values in expected.items()})
    assert ids(gather(mixed, seed=6)) != ids(expected)[: len(mixed)]
    for other, what in (
        (mixture(caches), "the datasets' weights"),
        (mixture(dict(reversed(caches.items())), PLAIN, weights), "the datasets or their order"),
        (mixture(caches | {"a": caches["a"].select([0])}, PLAIN, weights), "the episodes in a"),
    ):
        with pytest.raises(lc.MismatchError, match=what):
            other.batches(4).load_state_dict(state)


def test_a_loader_follows_the_weights_and_is_the_same_for_any_number_of_workers(caches):
    mixed = mixture(caches, PLAIN | {"task": lc.Task()}, {"a": 1, "b": 3, "c": 0})

    def load(workers):
        data = mixed.dataset(seed=2)
        sampler = np.random.default_rng(0).permutation(len(data)).tolist()
        collate = data.collate if workers else None
        loader = DataLoader(data, 32, sampler=sampler, num_workers=workers, collate_fn=collate)
        batches = [batch for _ in range(2) for batch in loader]
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    served = load(0)

    assert_equal(load(2), served)
    assert np.bincount(served["dataset"]).tolist() == [50, 152]
    assert len({each for each in ids(served) if each[0] == 0}) == 50


@pytest.mark.cuda
@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("is_alike", [True, False])
def test_a_mixture_on_a_gpu_equals_that_on_the_cpu(caches, is_alike, resident):
    mixed = lc.mix({n: caches[n].samples(varied_fields(is_alike, i)) for i, n in enumerate("ac")})

    on_gpu = mixed.batches(32, device="cuda", resident=resident)

    for there, here in zip(on_gpu, mixed.batches(32), strict=True):
        assert there.pop("task") == here.pop("task")
        torch.testing.assert_close(there, {name: values.cuda() for name, values in here.items()})


def test_a_mixture_serves_no_row_of_a_damaged_cache(caches, tmp_path):
    mixed = mixture({"a": caches["a"], "new": write_cache(tmp_path / "two", (9, 40), 1)})
    gather(mixed)
    shard = largest_shard(tmp_path / "two/cache")
    flip_byte(shard, shard.stat().st_size // 2)

    with pytest.raises(lc.CacheError, match="damaged"):
        gather(mixed)


def test_bad_datasets_and_weights_are_named(caches):
    a, b = caches["a"], caches["b"]
    pair = {"a": a.samples(PLAIN), "b": b.samples(PLAIN)}

    def beside(fields, **options):
        return {"a": pair["a"], "b": b.samples(fields, **options)}

    for arguments, message in (
        ([{}], "Give the datasets as a dict"),
        ([list(pair.values())], "Give the datasets as a dict"),
        ([{"a": a}], "results of `cache.samples`"),
        ([pair, {"a": 1, "x": 1}], "The datasets are a, b, and the weights have a, x"),
        ([pair, [1, 3]], "the weights have no names"),
        ([pair, {"a": 1, "b": -1}], "weight of 'b' cannot be -1"),
        ([pair, {"a": np.nan, "b": 1}], "weight of 'a' cannot be nan"),
        ([pair, {"a": 0, "b": 0}], "Every dataset's weight is 0"),
        ([{"a": a.samples({"dataset": PLAIN["z"]})}], "already have `dataset`"),
        ([beside({"z": PLAIN["z"]})], r"goal: float32 \[B, 80\] in 'a', and absent in 'b'"),
        ([beside(PLAIN | {"z": lc.Window("action")})], r"\[B, 80\] in 'a', and float32 \[B, 3\]"),
        ([beside(PLAIN, edges="pad")], r"z_is_pad: absent in 'a', and bool \[B\] in 'b'"),
    ):
        with pytest.raises(lc.UsageError, match=message):
            lc.mix(*arguments)


def brighter(pixels):
    return blocks(pixels) * 1.02


def test_latents_of_other_recipes_are_refused_and_other_frame_rates_are_warned_of(
    tmp_path, monkeypatch
):
    def samples(name, encoder=blocks, key="top", **options):
        camera = f"observation.images.{key}"
        made = builders.episodes(4, task=name)
        source = builders.write_lerobot(tmp_path / name, made, codec="png", cameras=[camera])
        encode(source, tmp_path / f"{name}-cache", encoder, name=name, **options)
        fields = {"z": lc.Window(f"{name}/{key}"), "task": lc.Task()}
        return lc.open(tmp_path / f"{name}-cache").samples(fields)

    sim = samples("sim")
    monkeypatch.setattr(builders, "FPS", 10)
    with pytest.warns(lc.LatentCacheWarning, match="30 fps in sim; 10 fps in real"):
        batch = next(lc.mix({"sim": sim, "real": samples("real", key="front")}).batches(8))

    assert batch["task"] == [["sim", "real"][dataset] for dataset in batch["dataset"]]
    with pytest.raises(lc.MismatchError, match=r"(?s)field 'z'.*'sim'.*'small'.*size: unset ->"):
        lc.mix({"sim": sim, "small": samples("small", size=16)})
    with pytest.raises(lc.MismatchError, match="the canary"):
        lc.mix({"sim": sim, "other": samples("other", brighter)})
