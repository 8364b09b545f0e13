"""Statistics of elements that never or seldom move, and quantiles in bounded memory."""

import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import builders
import latentcache as lc
from latentcache.sampling import compute_stats, quantiles
from latentcache.store.tensorfile import numpy_dtype
from support import gather


def import_actions(root, actions):
    latents, lengths = np.zeros((len(actions), 1), np.float32), np.array([len(actions)])
    files = builders.write_flat_npy(root / "flat", latents, actions, lengths)
    lc.import_latents(files, root / "cache", format="flat-npy", progress=False)
    return lc.open(root / "cache")


@pytest.mark.parametrize("method", ["zscore", "minmax", "quantile"])
def test_a_joint_that_never_moved_is_not_magnified(tmp_path, method):
    actions = np.c_[np.arange(50), np.full(50, 1.5)].astype(np.float32)
    actions[::2, 1] = np.nextafter(np.float32(1.5), np.float32(2))

    samples = import_actions(tmp_path, actions).samples(
        {"a": lc.Window("action", normalize=method)}
    )

    stats = samples.stats["a"]
    assert stats.normalize(np.array([0, 1.5015]))[1] == pytest.approx(0.0015, abs=1e-6)
    assert stats.denormalize(stats.normalize(np.array([3, 1.6]))) == pytest.approx([3, 1.6])
    assert abs(gather(samples)["a"][:, 1]).max() < 1e-6


def test_given_statistics_without_spread_do_not_magnify():
    assert lc.Stats([1, 1, 1], [0, 1e-6, 1e-5]).std.tolist() == [1, 1, 1e-5]
    assert lc.Stats.from_range([2, 0], [2, 4]).normalize(np.array([3, 4])).tolist() == [1, 1]


def test_a_field_that_the_release_pickled_gets_the_new_defaults_and_is_not_magnified():
    stats, field = object.__new__(lc.Stats), object.__new__(lc.Window)
    vars(stats).update(mean=np.array([1.5, 0]), std=np.array([1e-6, 2]))
    vars(field).update(key="a", normalize=stats, draw=False, nan="drop", offsets=0, block=None)

    loaded = pickle.loads(pickle.dumps(field))

    assert loaded == lc.Window("a", normalize=loaded.normalize)
    assert loaded.normalize.std.tolist() == [1, 2]


@pytest.mark.parametrize(("moves", "noise"), [(50, 1e-5), (50, 1e-3), (2, 1e-5)])
def test_a_noisy_gripper_that_seldom_moves_is_bounded_with_a_warning(
    tmp_path, monkeypatch, moves, noise
):
    monkeypatch.setattr(compute_stats, "_MIN_BYTES_TO_SAVE", 0)
    actions = np.random.default_rng(0).normal(0, [1, noise], (10_000, 2))
    actions[:moves, 1] = 1
    low, high = np.quantile(actions[:, 0], [0.01, 0.99])
    path = import_actions(tmp_path, actions).path

    for _ in ("computed", "saved"):
        with pytest.warns(lc.LatentCacheWarning, match="dimension 1 of action.*gripper"):
            scaled = lc.open(path).stats("action", "quantile").normalize(actions)

        assert [scaled[:, 1].min(), scaled[:, 1].max()] == pytest.approx([-1, 1])
        np.testing.assert_allclose(scaled[:, 0], 2 * (actions[:, 0] - low) / (high - low) - 1)


def test_a_rare_outlier_does_not_shrink_the_other_values(tmp_path):
    actions = np.random.default_rng(0).normal(size=(5000, 1))
    actions[7] = 1e6

    stats = import_actions(tmp_path, actions).stats("action", "quantile")

    assert stats.std == pytest.approx(np.ptp(np.quantile(actions, [0.01, 0.99])) / 2)


def quantiles_of(scan, width):
    _, _, count = quantiles.extremes(scan, width)
    return quantiles.tail_quantiles(scan, count, 0.01)


@settings(max_examples=40)
@given(
    st.sampled_from(
        ["float16", "bfloat16", "float32", "float64", "uint8", "int16", "int64", "bool"]
    ),
    st.integers(1, 300),
    st.sampled_from([16, 400, 1 << 21]),
    st.integers(0, 99),
)
def test_quantiles_equal_numpys(dtype, rows, counters, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal([0, 100, -1, 0], [30, 1, 1e-3, 0], (rows, 4))
    if "float" in dtype:
        values[1:][rng.random((rows - 1, 4)) < 0.1] = rng.choice([np.nan, np.inf, -np.inf])
    stored = (abs(values) if dtype == "uint8" else values).astype(numpy_dtype(dtype))
    exact = stored.astype(float)

    with mock.patch.object(quantiles, "_MAX_COUNTERS", counters):
        found = quantiles_of(lambda: iter(np.array_split(stored, min(rows, 3))), 4)

    expected = np.nanquantile(np.where(np.isfinite(exact), exact, np.nan), [0.01, 0.99], axis=0)
    np.testing.assert_allclose(found, expected, 1e-12, 1e-12)


@pytest.mark.parametrize("method", ["zscore", "minmax", "quantile"])
def test_an_element_that_is_never_finite_is_left_as_it_is(tmp_path, method):
    stats = import_actions(tmp_path, np.c_[np.arange(9), np.full(9, np.nan)]).stats(
        "action", method
    )

    assert (stats.mean[1], stats.std[1]) == (0, 1)


def test_the_memory_for_quantiles_does_not_grow_with_the_rows():
    chunk = np.random.default_rng(0).normal(size=(2000, 4)).astype(np.float16)

    def peak(chunks):
        tracemalloc.start()
        quantiles_of(lambda: (chunk for _ in range(chunks)), 4)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(200) < 1.05 * peak(2)
