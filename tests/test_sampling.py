"""Each latent and first action is `1000 * episode + frame`, so a sample shows its origin."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import builders
import latentcache as lc
from latentcache.store import parts

FIELDS = {"z": lc.Window("latents"), "goal": lc.Goal("latents", max_steps=4)}


def gather(samples, batch_size=7, **options):
    batches = list(samples.batches(batch_size, **options))
    return {name: torch.cat([batch[name] for batch in batches]).numpy() for name in batches[0]}


def order(samples, batch_size=7, **options):
    batches = samples.batches(batch_size, **options)
    return [
        pair
        for b in batches
        for pair in zip(b["z"][:, 0].tolist(), b["goal_offset"].tolist(), strict=True)
    ]


LENGTHS = [1, 3, 10, 2, 17, 6, 25, 4]
GAPS = {(2, 9), (4, 0), (4, 7), (4, 8), (6, 24)}


@pytest.fixture(scope="module", params=[parts.SHARD_BYTES, 100], ids=["one shard", "many"])
def gappy(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("gappy")
    frames = [(e, t) for e, length in enumerate(LENGTHS) for t in range(length)]
    latents = np.array([[1000 * e + t] for e, t in frames], np.float32)
    actions = np.where([[frame in GAPS] for frame in frames], np.nan, latents).astype(float)
    builders.write_flat_npy(root / "flat", latents, actions, np.array(LENGTHS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "SHARD_BYTES", request.param)
        lc.import_latents(root / "flat", root / "cache", format="flat-npy")
    return lc.open(root / "cache")


offsets = st.one_of(
    st.lists(st.integers(-6, 6), min_size=1, max_size=4),
    st.builds(
        lambda start, n: list(range(start, start + n)), st.integers(-5, 3), st.integers(1, 5)
    ),
)


@settings(max_examples=150)
@given(offsets, offsets, st.integers(1, 4), st.integers(1, 3), st.booleans(), st.booleans())
def test_samples_equal_a_plain_loop(gappy, context, chunk, most, stride, pad, gappy_goal):
    def clamp(episode, frame):
        return min(max(frame, 0), LENGTHS[episode] - 1)

    expected, at_edges = [], 0
    for e, length in enumerate(LENGTHS):
        for t in range(length):
            goals = [k * stride for k in range(1, most + 1) if k == 1 or t + k * stride < length]
            if not pad and not all(0 <= t + o < length for o in [*context, *chunk, *goals]):
                at_edges += 1
            elif not any((e, clamp(e, t + o)) in GAPS for o in chunk + goals * gappy_goal):
                expected.append((e, t))
    fields = {
        "context": lc.Window("latents", context),
        "chunk": lc.Window("action", chunk),
        "goal": lc.Goal("action" if gappy_goal else "latents", max_steps=most, stride=stride),
    }

    samples = gappy.samples(fields, edges="pad" if pad else "drop")
    found = gather(samples)

    frames = list(zip(found["episode"].tolist(), found["frame"].tolist(), strict=True))
    assert sorted(frames) == expected
    nan = sum(LENGTHS) - len(expected) - at_edges
    assert samples.dropped == {"edges": at_edges, "nan": nan, "missing": 0}
    for row, (e, t) in enumerate(frames):
        steps = found["goal_offset"][row]
        assert 1 <= steps <= most
        for name, taken in (("context", context), ("chunk", chunk), ("goal", [steps * stride])):
            assert found[name][row].ravel().tolist() == [1000 * e + clamp(e, t + o) for o in taken]
            padded = found[f"{name}_is_pad"][row].ravel().tolist() if pad else [False] * len(taken)
            assert padded == [clamp(e, t + o) != t + o for o in taken]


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


def test_goals_are_uniform_over_what_is_left_and_agree_across_keys(flat_cache):
    fields = {
        "a": lc.Goal("latents", max_steps=4, stride=2),
        "b": lc.Goal("action", max_steps=4, stride=2),
    }
    samples = flat_cache(*[12] * 200).samples(fields)
    epochs = [gather(samples, 512, epoch=epoch) for epoch in range(10)]
    frames, steps = (np.concatenate([e[name] for e in epochs]) for name in ("frame", "a_offset"))

    np.testing.assert_array_equal(epochs[0]["a"][:, 0], epochs[0]["b"][:, 0])
    for frame, choices in ((0, 4), (5, 3), (7, 2), (9, 1)):
        shares = np.bincount(steps[frames == frame])[1:] / 2000
        np.testing.assert_allclose(shares, [1 / choices] * choices, atol=0.035)


def test_a_kept_batch_never_changes(flat_cache):
    samples = flat_cache(50).samples({**FIELDS, "chunk": lc.Window("action", range(2))})
    batches = samples.batches(5)
    kept = next(batches)
    copy = {name: tensor.clone() for name, tensor in kept.items()}

    for batch in batches:
        for tensor in batch.values():
            tensor.zero_()

    torch.testing.assert_close(kept, copy)
    torch.testing.assert_close(next(samples.batches(5)), copy)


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
        (lambda c: c.split(1.5), "fraction"),
        (lambda c: c.split([0, 1]), "every episode"),
        (lambda c: c.select([1]).read("action", 0), "no episode 0"),
        (lambda c: lc.Window("latents", [0.5]), "whole numbers"),
        (lambda c: lc.Window("latents", normalize="unit"), "zscore, minmax, quantile"),
        (lambda c: lc.Goal("latents", stride=0), "stride"),
        (lambda c: lc.Stats([np.nan], [1]), "NaN"),
    ],
)
def test_bad_requests_say_what_to_do(use, message, flat_cache):
    cache = flat_cache(4, 6)

    with pytest.raises(lc.LatentCacheError, match=message):
        use(cache)
