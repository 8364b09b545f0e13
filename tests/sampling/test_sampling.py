"""Each latent and first action is `1000 * episode + frame`, so a sample shows its origin."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import builders
import latentcache as lc
from support import gather

FIELDS = {"z": lc.Window("latents"), "goal": lc.Goal("latents", max_steps=4)}


def order(samples, batch_size=7, **options):
    batches = samples.batches(batch_size, **options)
    return [
        pair
        for b in batches
        for pair in zip(b["z"][:, 0].tolist(), b["goal_offset"].tolist(), strict=True)
    ]


def test_windows_stay_in_their_episode_and_short_ones_are_counted(flat_cache):
    samples = flat_cache(1, 3, 10).samples({"z": lc.Window("latents", range(3))})

    assert (len(samples), samples.dropped["edges"], samples.unused_episodes) == (9, 5, [0])


def test_the_goal_conditioned_recipe_has_its_shapes_and_types(flat_cache):
    cache = flat_cache(40, 16, 15, edit=lambda _, actions: actions[39].fill(np.nan))
    samples = cache.samples(
        {
            "context": lc.Window("latents", [-10, -5, 0]),
            "past": lc.Window("action", range(-10, 0), normalize="zscore"),
            "action": lc.Window("action", range(5), normalize="zscore"),
            "goal": lc.Goal("latents", max_steps=5, stride=5),
        }
    )

    (batch,) = samples.batches(64)

    assert {name: (tuple(t.shape), t.dtype) for name, t in batch.items()} == {
        "context": ((26, 3, 3), torch.float32),
        "past": ((26, 10, 2), torch.float32),
        "action": ((26, 5, 2), torch.float32),
        "goal": ((26, 3), torch.float32),
        **dict.fromkeys(["goal_offset", "episode", "frame"], ((26,), torch.int64)),
    }
    assert all(tensor.is_contiguous() for tensor in batch.values())
    assert next(samples.batches(4, dtype=torch.bfloat16))["past"].dtype == torch.bfloat16


def test_the_order_depends_on_seed_and_epoch_but_not_on_batch_size(flat_cache):
    samples = flat_cache(30, 20, 41).samples(FIELDS)
    first = order(samples)

    assert (
        first
        == order(samples, 1)
        == order(samples, 100)
        == order(pickle.loads(pickle.dumps(samples)))
    )
    assert order(samples, start=33) == first[33:]
    assert order(samples, drop_last=True) == first[:84]
    others = [order(samples, seed=s, epoch=e) for s, e in ((0, 0), (1, 0), (0, 1), (1, 1))]
    assert len({tuple(each) for each in others}) == 4
    assert [z for z, _ in order(samples, shuffle=False)] == sorted(z for z, _ in first)


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_ranks_share_the_order_step_by_step(world_size, flat_cache):
    samples = flat_cache(30, 20, 41).samples(FIELDS)
    ranks = [
        list(samples.batches(4, rank=r, world_size=world_size, start=5)) for r in range(world_size)
    ]

    together = [z for step in zip(*ranks, strict=True) for b in step for z in b["z"][:, 0].tolist()]

    assert together == [z for z, _ in order(samples)][5 : 5 + 83 // world_size * world_size]


def test_a_large_epoch_is_a_well_mixed_permutation(flat_cache):
    found = gather(flat_cache(*[1000] * 40).samples({"z": lc.Window("latents")}), 1000)["z"][:, 0]

    np.testing.assert_array_equal(np.sort(found), np.arange(40_000))
    for lag in (1, 2, 256):
        assert abs(np.corrcoef(found[lag:], found[:-lag])[0, 1]) < 0.02
    assert abs(np.corrcoef(found, np.arange(40_000))[0, 1]) < 0.02


def test_small_epochs_take_every_order_equally(flat_cache):
    samples = flat_cache(3).samples({"z": lc.Window("latents")})

    orders = Counter(tuple(gather(samples, epoch=epoch)["frame"]) for epoch in range(300))

    assert len(orders) == 6 and all(30 < count < 70 for count in orders.values())


def test_statistics_come_from_training_skip_nan_and_floor_the_deviation(flat_cache):
    cache = flat_cache(4, 4, 4, edit=lambda _, actions: actions[3].fill(np.nan))
    values = np.array([0, 1, 2, 1000, 1001, 1002, 1003])

    train, val = cache.split(val=[2])
    found = gather(val.samples({"a": lc.Window("action", normalize="zscore")}), shuffle=False)["a"]

    assert (train.episodes, val.episodes) == ([0, 1], [2])
    np.testing.assert_allclose(
        found[:, 0], (np.arange(2000, 2004) - values.mean()) / values.std(), 1e-6
    )
    assert found[:, 1].tolist() == [0] * 4
    restored = train.stats("action").denormalize(torch.from_numpy(found))
    np.testing.assert_allclose(restored, cache.read("action", 2), 1e-6)


def test_statistics_stay_exact_over_many_pieces_and_a_large_mean(tmp_path, cache):
    actions = np.random.default_rng(0).normal([1e9, 0], [1e-3, 5], (400_000, 2))
    lengths = np.array([300_000, 100_000])
    files = builders.write_flat_npy(tmp_path / "flat", np.zeros((400_000, 1)), actions, lengths)
    lc.import_latents(files, cache, format="flat-npy")

    stats = lc.open(cache).stats("action")

    centred = actions - [1e9, 0]
    np.testing.assert_allclose(stats.mean - [1e9, 0], centred.mean(0), atol=1e-6)
    np.testing.assert_allclose(stats.std, centred.std(0), 1e-4)


def test_given_statistics_are_used(flat_cache):
    window = lc.Window("action", [0, 1], normalize=lc.Stats([1, 5], [2, 4]))

    found = gather(flat_cache(2).samples({"a": window}))["a"]

    assert found.tolist() == [[[-0.5, 0.5], [0, 0.5]]]


def test_adding_episodes_moves_none_across_the_split(flat_cache):
    before = flat_cache(*[2] * 400).split(0.1, seed=3)[1].episodes
    cache = flat_cache(*[2] * 450)

    assert [e for e in cache.split(0.1, seed=3)[1].episodes if e < 400] == before
    assert 25 < len(before) < 55
    assert cache.split(0.1, seed=4)[1].episodes[:20] != before[:20]


@pytest.mark.parametrize(("fraction", "sizes"), [(1e-6, [2, 1]), (1 - 1e-6, [1, 2])])
def test_an_empty_side_takes_the_nearest_episode(fraction, sizes, flat_cache):
    with pytest.warns(lc.LatentCacheWarning, match="nearest"):
        sides = flat_cache(2, 2, 2).split(fraction)

    assert [len(side.episodes) for side in sides] == sizes


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda c: c.samples({"z": lc.Window("latents", [-5, 4])}), "need 10 frames.* 4 to 6"),
        (lambda c: c.samples({"frame": lc.Window("latents")}), "already have frame"),
        (lambda c: c.samples({"z": "latents"}), "dict of Window, Goal"),
        (lambda c: c.samples(FIELDS, edges="wrap"), "drop, pad"),
        (lambda c: c.samples({"z": lc.Window("action", normalize=lc.Stats([0] * 3, 1))}), "shape"),
        (lambda c: c.samples(FIELDS).batches(0), "batch_size"),
        (lambda c: c.samples(FIELDS).batches(2, rank=2, world_size=2), "rank"),
        (lambda c: c.samples(FIELDS).batches(2, start=99), "start"),
        (lambda c: c.samples(FIELDS).batches(2, dtype="int8"), "floating-point"),
        (lambda c: pickle.dumps(c.samples(FIELDS).batches(2)), "state_dict"),
        (lambda c: c.samples(FIELDS).dataset().set_epoch(None), "whole number"),
        (lambda c: c.samples({0: lc.Window("latents")}), "dict of Window"),
        (lambda c: c.split(1.5), "fraction"),
        (lambda c: c.split([0, 1]), "every episode"),
        (lambda c: c.select([1]).read("action", 0), "no episode 0"),
        (lambda c: lc.Window("latents", [0.5]), "whole numbers"),
        (lambda c: lc.Window("latents", normalize="unit"), "zscore, minmax, quantile"),
        (lambda c: lc.Goal("latents", stride=0), "stride"),
        (lambda c: lc.Goal("latents", max_steps={1: 2}), "from 0 on"),
        (lambda c: lc.Goal("latents", mix={"final": 0.5}), "add up to 1"),
        (lambda c: lc.Goal("latents", mix="future"), "uniform, geometric"),
        (lambda c: lc.Goal("latents", discount=1), "between 0 and 1"),
        (lambda c: lc.Window([]), "a list of keys"),
        (lambda c: lc.Window("action", block=0), "block"),
        (lambda c: lc.Window("action", nan=np.nan), "finite number"),
        (lambda c: lc.Text("task", dropout=2), "share from 0 to 1"),
        (lambda c: lc.Label("goal", ["a", "a"]), "once"),
        (lambda c: c.samples(FIELDS).batches(2, numpy=True, resident=True), "plain arrays"),
        (lambda c: c.samples(FIELDS).batches(2, device="cuda:99"), "not available"),
        (lambda c: c.samples(FIELDS).dataset()[8], "8 samples"),
        (lambda c: c.samples(FIELDS).dataset()[1:3], "whole numbers"),
        (lambda c: lc.Stats([np.nan], [1]), "NaN"),
    ],
)
def test_bad_requests_say_what_to_do(use, message, flat_cache):
    cache = flat_cache(4, 6)

    with pytest.raises(lc.LatentCacheError, match=message):
        use(cache)
