"""Splitting twice, copies of episodes, masks, and reading some of an episode's frames."""

import pickle

import numpy as np
import pytest
import torch

import builders
import latentcache as lc
from builders import episodes
from support import encode, stamps

SEEDS = range(8)


def sides(cache, seed):
    with pytest.warns(lc.LatentCacheWarning) as warned:
        train, val = cache.split(0.4, seed=seed)
    return train, val, str(warned[-1].message)


def test_a_second_split_is_a_fresh_draw(flat_cache):
    cache = flat_cache(*[2] * 1000)
    train, _ = cache.split(0.15)

    second = train.split(0.2)
    third = second[0].split(0.2)

    # Four standard deviations of a binomial draw are about 0.06 here.
    for rest, held_out in (second, third):
        share = len(held_out.episodes) / (len(rest.episodes) + len(held_out.episodes))
        assert 0.14 < share < 0.26
    for same in (pickle.loads(pickle.dumps(train)), cache.select(train), train.select(train)):
        assert same.split(0.2)[1].episodes == second[1].episodes


def test_a_second_split_with_another_seed_is_the_one_that_the_whole_cache_has(flat_cache):
    cache = flat_cache(*[2] * 200)
    train, _ = cache.split(0.15)

    expected = set(cache.split(0.2, seed=1)[1].episodes) & set(train.episodes)

    assert train.split(0.2, seed=1)[1].episodes == sorted(expected)


def test_copies_share_a_side_and_appending_them_moves_no_episode(tmp_path, cache):
    made = episodes(*[3] * 8)
    encode(builders.write_lerobot(tmp_path / "data", made, codec="png"), cache)
    before = [lc.open(cache).split(0.4, seed=seed)[1].episodes for seed in SEEDS]
    for copies in (2, 3):
        encode(builders.write_lerobot(tmp_path / "data", made * copies, codec="png"), cache)
    encode(tmp_path / "data", tmp_path / "at once")

    for seed in SEEDS:
        _, val, message = sides(lc.open(cache), seed)
        assert val.episodes == [n + copy for copy in (0, 8, 16) for n in before[seed]]
        assert "episodes 8-23 of episodes 0-7" in message and "same side" in message
        train, val, _ = sides(lc.open(tmp_path / "at once"), seed)
        assert not {*map(tuple, stamps(train).values())} & {*map(tuple, stamps(val).values())}


def test_copies_on_both_sides_are_named(tmp_path, cache):
    encode(builders.write_lerobot(tmp_path / "data", episodes(3, 3) * 2, codec="png"), cache)

    with pytest.warns(lc.LatentCacheWarning, match="episode 3 of episode 1.*both sides.*but 2-3"):
        lc.open(cache).split(val=[3])


def test_the_same_actions_with_other_frames_are_no_copy(tmp_path, cache):
    made = episodes(3, 3, 3)
    for episode in made:
        episode.action = made[0].action
    encode(builders.write_lerobot(tmp_path / "data", made, codec="png"), cache)

    assert lc.open(cache).split(val=[1])[0].episodes == [0, 2]  # A warning would be an error.


def test_copies_that_are_appended_to_a_cache_of_two_encoders_share_a_side(tmp_path, cache):
    made = episodes(*[3] * 8)
    for copies in (1, 2):
        builders.write_lerobot(tmp_path / "data", made * copies, codec="png")
        for name in ("blocks", "second"):
            encode(tmp_path / "data", cache, name=name)

    for seed in SEEDS:
        assert "same side" in sides(lc.open(cache), seed)[2]


def test_a_text_encoder_does_not_take_episodes_of_one_length_for_copies(tmp_path, cache):
    made = episodes(*[3] * 8)
    for episode in made:
        episode.action[:] = 0
    data = builders.write_lerobot(tmp_path / "data", made, codec="png")

    encode(data, cache, lambda texts: [torch.ones(1, 2) for _ in texts], name="t", kind="texts")
    train, val = lc.open(cache).split(val=[1, 2])  # A warning would be an error.
    encode(data, cache)

    assert len(train.episodes) == 6 and val.episodes == [1, 2]
    assert 1 < max(len(lc.open(cache).split(0.5, seed=seed)[1].episodes) for seed in (0, 1)) < 8


def test_copies_of_a_single_episode_can_still_be_split(tmp_path, cache):
    encode(builders.write_lerobot(tmp_path / "data", episodes(3) * 4, codec="png"), cache)

    train, val, message = sides(lc.open(cache), 0)

    assert sorted(train.episodes + val.episodes) == [0, 1, 2, 3] and "both sides" in message


def test_zeros_and_ones_for_every_episode_are_numbers_with_a_warning(flat_cache):
    with pytest.warns(lc.LatentCacheWarning, match="convert them to bools"):
        assert flat_cache(2, 2, 2).select([0, 1, 1]).episodes == [0, 1]


@pytest.mark.parametrize("make", [list, iter, np.array, torch.tensor, lambda m: [*np.array(m)]])
def test_bools_are_a_mask_over_the_selected_episodes(flat_cache, make):
    cache = flat_cache(2, 2, 2, 2).select([0, 2, 3])

    assert cache.select(make([False, True, True])).episodes == [2, 3]
    assert cache.split(val=make([False, True, False]))[1].episodes == [2]
    assert cache.select(make([0, 3])).episodes == [0, 3]
    with pytest.raises(lc.UsageError, match="2 values for 3 episodes"):
        cache.select(make([True, True]))


@pytest.mark.parametrize(
    "frames", [[0, 4], [3, -1, 3], [], 2, -5, slice(1, None, 2), range(2), np.arange(5) > 2]
)
def test_frames_are_read_as_numpy_would_index_them(flat_cache, frames):
    cache = flat_cache(3, 5)
    expected = cache.read("latents", 1)[frames]

    rows = cache.read("latents", 1, frames=frames)

    assert (rows.shape, rows.dtype) == (expected.shape, expected.dtype)
    assert (rows == expected).all() and rows.flags.writeable


@pytest.mark.parametrize(
    ("frames", "error", "message"),
    [
        ([0, 5], lc.NotFoundError, "rows 0 to 4, not 5"),
        (-6, lc.NotFoundError, "not -6"),
        ([0.5], lc.UsageError, "whole numbers"),
        (slice(0.5), lc.UsageError, "whole numbers"),
        ("0:2", lc.UsageError, "whole numbers"),
        ([True], lc.UsageError, "mask of 5 bools"),
    ],
)
def test_frames_that_do_not_exist_are_named(flat_cache, frames, error, message):
    with pytest.raises(error, match=message):
        flat_cache(3, 5).read("latents", 1, frames=frames)
