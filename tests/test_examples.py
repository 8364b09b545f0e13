"""The scripts in `examples/`, run with the flags that their users type."""

import importlib
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import builders
from support import EXAMPLES, encode, run_example


def test_a_head_learns_actions_that_the_frames_show(tmp_path, cache, capsys):
    made = builders.episodes(*[30] * 12)
    for episode in made:
        episode.action = builders.block_means(episode.frames)[:, 2, -2:, 0]
    encode(builders.write_hdf5(tmp_path / "data.h5", made), cache)

    run_example("train_head", cache, "--latents", "blocks/pixels", "--epochs", 60)

    head, _, mean = map(float, re.findall(r"\d\.\d{3}", capsys.readouterr().out))
    assert head < mean / 4


@pytest.fixture
def walks(tmp_path):
    """A point that keeps turning. Its latent is its place, and each last action is NaN."""
    rng, lengths = np.random.default_rng(0), np.array([15, *[80] * 59])
    steps = [rng.normal(size=(n // 5, 2)).repeat(5, 0).astype(np.float32) for n in lengths]
    latents = np.concatenate([each.cumsum(0) - each for each in steps]).astype(np.float16) / 5
    actions = np.concatenate(steps)
    actions[lengths.cumsum() - 1] = np.nan
    stats = {"latent_dim": 2, "action_mean": [0.25, 0], "action_std": [1, 2]}
    return builders.write_flat_npy(tmp_path / "walks", latents, actions, lengths, stats)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("goal_dataset")


def test_the_goal_dataset_serves_what_the_files_hold(walks, example, capsys):
    latents, actions = np.load(walks / "latents.npy"), np.load(walks / "actions.npy")
    scaled = (actions - [0.25, 0]) / [1, 2]

    data = example.GoalDataset(walks, 3, [0, 2], horizon=5, in_memory=True)

    assert len(data) == 80 - 15 and "1 episodes give no sample" in capsys.readouterr().err
    for row, sample in enumerate(data, 15 + 80 + 10):
        steps = sample["goal_offset"]
        assert steps.dtype == torch.int64 and 1 <= steps <= min(3, (15 + 159 - row) // 5)
        expected = {
            "context": latents[[row - 10, row - 5, row]],
            "past_actions": scaled[row - 10 : row].reshape(2, 10),
            "real_action": scaled[row : row + 5].reshape(10),
            "goal": latents[row + 5 * steps],
        }
        for name, values in expected.items():
            torch.testing.assert_close(sample[name], torch.tensor(values).float())


@pytest.mark.heavy
def test_the_goal_datasets_curriculum_reaches_persistent_workers(walks, example):
    data = example.GoalDataset(walks, 2, range(1, 4))
    loader = DataLoader(data, 64, num_workers=2, persistent_workers=True)

    def offsets(most):
        data.set_max_offset(most)
        return torch.cat([batch["goal_offset"] for batch in loader]).tolist()

    passes = [offsets(most) for most in (2, 3, 5, 5)]
    data.rewind()

    assert [max(each) for each in passes] == [2, 3, 5, 5]
    assert passes[3] != passes[2] == offsets(5)


def test_the_old_split_is_reproduced(example):
    train, val = example.split_episodes(100, seed=3)

    assert [*val, *train] == np.random.default_rng(3).permutation(100).tolist()
    assert (len(val), len(example.split_episodes(4)[1])) == (5, 1)


def test_a_head_learns_to_follow_goals(walks, capsys):
    run_example("goal_dataset", walks, "--epochs", 4)

    *_, head, mean = map(float, re.findall(r"\d\.\d{3}", capsys.readouterr().out))
    assert head < mean * 0.6
