"""What is left to chance: goals, curricula and posteriors. Every test is seeded."""

from statistics import NormalDist

import numpy as np
import pytest
import torch

import builders
import latentcache as lc
from support import encode, gather


def epochs_of(samples, count):
    return gather(samples, 4096, epochs=count)


def assert_follows(values, chances):
    """Pearson's test, which a right sampler fails once in a thousand seeds."""
    expected, free = np.array(chances) * len(values), len(chances) - 1
    counts = np.bincount(values, minlength=len(chances))
    limit = free * (1 - 2 / (9 * free) + 3.09 * (2 / (9 * free)) ** 0.5) ** 3
    assert ((counts - expected) ** 2 / expected).sum() < limit


def test_goals_are_uniform_over_what_is_left_and_agree_across_keys(flat_cache):
    fields = {key: lc.Goal(key, max_steps=4, stride=2) for key in ("latents", "action")}

    found = epochs_of(flat_cache(*[12] * 200).samples(fields), 10)

    np.testing.assert_array_equal(found["latents"][:, 0], found["action"][:, 0])
    for frame, choices in ((0, 4), (5, 3), (7, 2)):
        steps = found["action_offset"][found["frame"] == frame]
        assert_follows(steps - 1, [1 / choices] * choices)


def test_geometric_goals_fall_off_by_the_discount_and_stop_at_the_end(flat_cache):
    samples = flat_cache(*[8] * 200).samples(
        {"goal": lc.Goal("latents", mix="geometric", discount=0.7)}
    )

    found = epochs_of(samples, 30)

    steps = found["goal_offset"][found["frame"] == 2]
    assert_follows(steps - 1, [*(0.3 * 0.7 ** np.arange(4)), 0.7**4])


def test_a_mixture_has_its_shares_and_random_goals_cover_just_the_split(flat_cache):
    train, _ = flat_cache(3, 9, 5, 4).split(val=[2])
    mix = {"current": 0.2, "uniform": 0.4, "final": 0.1, "random": 0.3}

    found = epochs_of(train.samples({"goal": lc.Goal("latents", mix=mix)}), 1500)

    frames = [0, 1, 2, *range(1000, 1009), *range(3000, 3004)]
    chances = np.full(16, 0.3 / 16)
    chances[7:12] += [0.2, 0.1, 0.1, 0.1, 0.1 + 0.1]
    goals = found["goal"][(found["episode"] == 1) & (found["frame"] == 4), 0]
    assert_follows([frames.index(goal) for goal in goals], chances)


def test_an_actor_and_a_critic_draw_their_goals_apart(flat_cache):
    fields = {
        "actor": lc.Goal("latents", mix="uniform", max_steps=2),
        "critic": lc.Goal("latents", mix="geometric", max_steps=2, discount=0.5),
    }

    found = epochs_of(flat_cache(4000).samples(fields), 1)

    assert_follows(2 * found["actor_offset"] + found["critic_offset"] - 3, [0.25] * 4)


def test_a_curriculum_follows_the_position_and_validation_gets_its_last_stage(flat_cache):
    train, val = flat_cache(401, 401).split(val=[1])
    fields = {"goal": lc.Goal("latents", max_steps={0: 2, 1: 3, 2.5: 5})}
    samples = train.samples(fields)

    steps = epochs_of(samples, 4)["goal_offset"]

    assert steps.reshape(8, 200).max(1).tolist() == [2, 2, 3, 3, 3, 5, 5, 5]
    resumed = gather(samples, 33, epoch=2, start=150)["goal_offset"]
    assert resumed.tolist() == steps[950:1200].tolist()
    assert gather(val.samples(fields))["goal_offset"].max() == 5


MEANS, DEVIATIONS = np.array([0, 100, -3, 0, 0]), np.array([1, 0.01, 4, 1, 1])


@pytest.fixture(scope="module")
def posteriors(tmp_path_factory):
    def vae(pixels):
        mu, logvar = torch.tensor(np.array([MEANS, 2 * np.log(DEVIATIONS)])).float()
        return {"mu": mu.expand(len(pixels), -1), "logvar": logvar.expand(len(pixels), -1)}

    root = tmp_path_factory.mktemp("posteriors")
    source = builders.write_hdf5(root / "data.h5", builders.episodes(101, 9), cameras=("a", "b"))
    encode(source, root / "cache", vae, name="vae")
    return lc.open(root / "cache").split(val=[1])


def test_draws_are_normal_and_independent_across_elements_frames_and_cameras(posteriors):
    field = lc.Window(["vae/a", "vae/b/mu"], [0, 1], draw=True)

    drawn = epochs_of(posteriors[0].samples({"z": field}), 100)["z"]

    noise = ((drawn - MEANS) / DEVIATIONS).reshape(10_000, 20)
    deciles = [NormalDist().inv_cdf(share / 10) for share in range(1, 10)]
    assert_follows(np.searchsorted(deciles, noise.ravel()), [0.1] * 10)
    np.testing.assert_allclose(np.cov(noise.T), np.eye(20), atol=0.05)
    assert np.mean(noise**4) == pytest.approx(3, abs=0.08)


def test_a_frame_is_drawn_once_in_a_sample_and_afresh_in_every_other(posteriors):
    fields = {
        "inputs": lc.Window("vae/a", [0, 1], draw=True),
        "targets": lc.Window("vae/a", [1, 2], draw=True),
        "goal": lc.Goal("vae/a", max_steps=1, draw=True),
    }
    samples = posteriors[0].samples(fields)

    first, second = (gather(samples, shuffle=False, epoch=epoch) for epoch in (0, 1))

    np.testing.assert_array_equal(first["inputs"][:, 1], first["targets"][:, 0])
    np.testing.assert_array_equal(first["inputs"][:, 1], first["goal"])
    assert (first["inputs"][:-1, 1] != first["inputs"][1:, 0]).any(1).all()
    assert (first["goal"] != second["goal"]).any(1).all()
    again = gather(samples, 64, shuffle=False, numpy=True)
    np.testing.assert_allclose(again["goal"], first["goal"], atol=1e-5)


def test_evaluation_gets_the_mean(posteriors):
    train, val = posteriors
    fields = {"z": lc.Window("vae/a", draw=True)}

    for samples in (val.samples(fields), train.samples(fields, training=False)):
        assert (gather(samples)["z"] == MEANS).all()
    assert (gather(val.samples(fields, training=True))["z"] != MEANS).any()
