"""Hydra's containers work wherever a list or a dict does, and give the same results."""

import pickle

import numpy as np
import pytest
from omegaconf import OmegaConf

import latentcache as lc
from support import gather

CONFIG = {
    "val": [1, 3],
    "stats": {"mean": [1000, 7], "std": [500.0, 1]},
    "range": {"low": [[0, 1, 2]], "high": [[9, 9, 9]]},
    "window": {"key": ["latents", "latents"], "offsets": [-2, 0], "block": 2},
    "goal": {
        "key": ["latents"],
        "max_steps": {0.5: 4, 0: 2},
        "mix": {"random": 0.25, "uniform": 0.75},
    },
    "label": {"name": "outcome", "classes": ["safe", 3, None]},
}


def make_fields(config):
    return {
        "window": lc.Window(**config["window"]),
        "goal": lc.Goal(**config["goal"], normalize=lc.Stats.from_range(**config["range"])),
        "action": lc.Window("action", normalize=lc.Stats(**config["stats"])),
    }


@pytest.fixture
def config():
    """Hydra's configs are in struct mode, where a missing key is an error."""
    config = OmegaConf.create(CONFIG)
    OmegaConf.set_struct(config, True)
    return config


def test_fields_from_a_config_keep_none_of_its_containers(config):
    for kind, name in ((lc.Window, "window"), (lc.Goal, "goal"), (lc.Label, "label")):
        field = kind(**config[name])

        assert field == kind(**CONFIG[name])
        assert b"omegaconf" not in pickle.dumps(field)


def test_a_config_gives_the_same_batches_and_the_same_saved_state(flat_cache, config):
    cache = flat_cache(9, 12, 7, 8)
    plain = cache.split(val=CONFIG["val"])[0].samples(make_fields(CONFIG))
    samples = cache.split(val=config.val)[0].samples(make_fields(config))

    assert cache.select(config.val).episodes == [1, 3]
    np.testing.assert_equal(gather(samples), gather(plain))
    assert samples.batches(4).state_dict() == plain.batches(4).state_dict()
    assert b"omegaconf" not in pickle.dumps(samples)


def test_a_state_that_was_kept_in_a_config_resumes(flat_cache):
    samples = flat_cache(9, 12).samples(make_fields(CONFIG))
    batches, resumed = samples.batches(4, seed=3, numpy=True), samples.batches(4, numpy=True)
    next(batches)

    resumed.load_state_dict(OmegaConf.create(batches.state_dict()))

    np.testing.assert_equal(list(resumed), list(batches))
