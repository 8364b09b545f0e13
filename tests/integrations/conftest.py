"""Fixtures for the tests that train under LeRobot."""

from functools import partial
from itertools import count

import lerobot_runs
import pytest
import torch
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    return lerobot_runs.write_dataset(tmp_path_factory.mktemp("lerobot") / "videos")


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    return lerobot_runs.write_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture
def smolvla(smolvlm):
    """The flags of a narrow SmolVLA with random weights."""
    return lerobot_runs.smolvla(smolvlm)


@pytest.fixture
def stock(tmp_path, videos):
    """A function that runs `lerobot-train` with some flags, each time into a new folder."""
    numbers, threads = count(), torch.get_num_threads()

    def train(*flags, **options):
        flags = [f"--dataset.root={videos}", *flags]
        return lerobot_runs.train(tmp_path / f"run-{next(numbers)}", flags, **options)

    torch.set_num_threads(1)  # The models are too narrow to gain from more.
    yield train
    torch.set_num_threads(threads)


@pytest.fixture
def cached(stock, cache):
    """Like `stock`, for `latentcache lerobot-train`."""
    return partial(stock, cache=cache)
