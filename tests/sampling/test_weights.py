"""Filtering samples with `where`, and drawing them by `weights`."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import builders
import latentcache as lc
from support import encode, gather

FIELDS = {"z": lc.Window("action", [-1, 0, 2])}
LENGTHS = (12, 3, 30, 9)


def ids(batch):
    return (1000 * np.asarray(batch["episode"]) + np.asarray(batch["frame"])).tolist()


def chi_square_is_plausible(counts, expected):
    """Test counts against their expectation, at about five standard deviations."""
    counts, expected = np.asarray(counts), np.asarray(expected)
    if counts[expected == 0].any():
        return False
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = len(counts) - 1
    return ((counts - expected) ** 2 / expected).sum() < freedom + 5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("seed", range(4))
def test_where_keeps_the_samples_of_a_plain_loop_and_windows_reach_over_the_rest(flat_cache, seed):
    def spoil(latents, actions):
        actions[20] = np.nan  # Frame 5 of episode 2.

    rng = np.random.default_rng(seed)
    masks = [rng.random(length) < 0.6 for length in LENGTHS]
    cache = flat_cache(*LENGTHS, edit=spoil)

    samples = cache.samples(FIELDS, where=lambda episode: episode != 3 and masks[episode])

    usable = [(e, f) for e, n in enumerate(LENGTHS) for f in range(1, n - 2)]
    usable = [(e, f) for e, f in usable if e != 2 or 5 not in (f - 1, f, f + 2)]
    kept = [1000 * e + f for e, f in usable if e != 3 and masks[e][f]]
    served = gather(samples, shuffle=False)
    assert ids(served) == kept == sorted(ids(gather(samples)))
    assert served["z"][..., 0].tolist() == [[i - 1, i, i + 2] for i in kept]
    assert samples.dropped == {
        "edges": 12,
        "nan": 3,
        "missing": 0,
        "where": len(usable) - len(kept),
    }
    assert samples.unused_episodes == [1, 3]


def test_a_long_filter_with_weights_takes_at_most_16_bytes_a_frame(flat_cache):
    cache, frames = flat_cache(*[50_000] * 4), np.arange(50_000)
    options = {"where": lambda _: frames % 2 == 0, "weights": lambda _: frames + 1}
    cache.samples(FIELDS)

    tracemalloc.start()
    samples = cache.samples(FIELDS, **options)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert held < 16 * 200_000
    served = gather(cache.samples(FIELDS, where=options["where"]), 30_000, shuffle=False)
    assert served["frame"].tolist() == list(range(2, 49_998, 2)) * 4
    assert len(samples) == len(served["frame"])


def test_a_mask_may_be_as_long_as_a_column_that_is_one_row_short(tmp_path):
    encode(builders.write_frames_npy(tmp_path / "data", builders.episodes(6, 6)), tmp_path / "c")
    cache = lc.open(tmp_path / "c")
    [key] = [key for key in cache.keys() if key.startswith("action")]  # noqa: SIM118

    samples = cache.samples({"a": lc.Window(key)}, where=lambda e: cache.read(key, e)[:, 0] > 102)

    assert ids(gather(samples, shuffle=False)) == [1003, 1004]


def test_samples_are_drawn_as_often_as_their_weights_say(flat_cache):
    by_frame = np.random.default_rng(0).choice([0, 0.01, 1, 7.5], 30)
    weights = {0: 3, 1: 1, 2: by_frame, 3: 0.0}
    samples = flat_cache(*LENGTHS).samples({"z": lc.Window("latents")}, weights=weights.get)
    chances = np.concatenate([np.broadcast_to(weights[e], n) for e, n in enumerate(LENGTHS)])
    every = [1000 * e + f for e, n in enumerate(LENGTHS) for f in range(n)]
    data = samples.dataset()
    loader = DataLoader(data, 54, shuffle=True, collate_fn=data.collate)

    for drawn in (
        ids(gather(samples, 54, epochs=300, numpy=True)),
        [i for _ in range(300) for batch in loader for i in ids(batch)],
    ):
        assert len(drawn) == 300 * sum(LENGTHS)
        counts = [drawn.count(i) for i in every]
        assert chi_square_is_plausible(counts, len(drawn) * chances / chances.sum())


def test_equal_weights_give_the_plain_order(flat_cache):
    cache = flat_cache(*LENGTHS)

    weighted = cache.samples(FIELDS, weights=lambda _: 0.3)

    assert ids(gather(weighted, epochs=3)) == ids(gather(cache.samples(FIELDS), epochs=3))


def test_lambdas_pickle_and_a_state_resumes_only_the_same_filter_and_weights(flat_cache):
    cache = flat_cache(*LENGTHS)
    options = {"where": lambda e: np.arange(LENGTHS[e]) % 3 > 0, "weights": lambda e: e + 1}
    samples = cache.samples(FIELDS, **options)
    batches = samples.batches(5, seed=3, epochs=2)
    next(batches)
    state = batches.state_dict()

    copy = pickle.loads(pickle.dumps(samples))
    resumed = copy.batches(3, epochs=2)
    resumed.load_state_dict(state)

    assert [i for b in resumed for i in ids(b)] == [i for b in batches for i in ids(b)]
    assert copy.dropped == samples.dropped
    for name, other in (
        ("where", lambda e: e > 0),
        ("weights", lambda e: e + 2),
        ("weights", None),
    ):
        with pytest.raises(lc.MismatchError, match=f"What differs: .*`{name}`"):
            cache.samples(FIELDS, **options | {name: other}).batches(5).load_state_dict(state)


def test_bad_filters_and_weights_are_named(flat_cache):
    cache = flat_cache(*LENGTHS)

    for options, message in (
        ({"where": lambda _: np.ones(11, bool)}, r"episode 0, `where`.* shape \[11\].* 12 frames"),
        ({"weights": lambda _: np.ones((12, 2))}, r"`weights` returned values of shape \[12, 2\]"),
        ({"where": lambda _: None}, "`where` returned None"),
        ({"where": lambda _: np.arange(12)}, "`where` returned 2 at frame 2. Return True"),
        ({"where": lambda _: False}, "`where` removes all 42 samples"),
        ({"where": [True, False]}, "`where` cannot be a list. Give a function"),
        ({"weights": lambda e: 1 - e}, "For episode 2, `weights` returned -1"),
        ({"weights": lambda _: [1, np.nan] * 6}, "returned nan at frame 1"),
        ({"weights": lambda _: np.inf}, "returned inf"),
        ({"weights": lambda _: "3"}, "returned '3'"),
        ({"weights": lambda _: 0}, "add up to 0"),
        ({"weights": lambda _: 1e308}, "add up to inf"),
    ):
        with pytest.raises(lc.UsageError, match=message):
            cache.samples(FIELDS, **options)


@pytest.mark.parametrize("options", [{"requires_grad": True}, {"dtype": torch.bfloat16}])
def test_weights_may_be_a_models_own_output(flat_cache, options):
    samples = flat_cache(4).samples(
        {"z": lc.Window("action")}, weights=lambda _: torch.tensor([0.0, 3, 0, 1], **options)
    )

    assert sorted(ids(gather(samples))) == [1, 1, 1, 3]
