"""What `latentcache lerobot-train` does before it needs LeRobot."""

import sys
from types import ModuleType

import pytest

from latentcache.integrations import lerobot as integration


def test_a_missing_lerobot_is_named_with_its_install_command(cli, cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "lerobot.scripts.lerobot_train", None)

    result = cli("lerobot-train", "--cache", cache, "--policy.type=act")

    assert result.code == 1
    assert "pip install 'lerobot[training]==0.7.1'" in result.err
    assert not cache.exists()


def test_a_lerobot_whose_functions_have_moved_is_refused(cli, cache, monkeypatch):
    for name in ("lerobot.scripts.lerobot_train", "lerobot.datasets.dataset_reader", "accelerate"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    script = sys.modules["lerobot.scripts.lerobot_train"]
    script.make_accelerator = lambda cfg: None
    script.make_dataloaders = lambda dataset, cfg: None

    result = cli("lerobot-train", "--cache", cache)

    assert result.code == 1
    assert "make_dataloaders(cfg, dataset, eval_dataset) is not there" in result.err
    assert "make_accelerator" not in result.err


def test_lerobots_flags_pass_through_in_their_order(cli, monkeypatch):
    given = []

    def train(options, say):
        given.append(options)
        raise KeyboardInterrupt

    monkeypatch.setattr(integration, "train", train)
    before = ["--policy.type=act", "--steps", "5", "--seed", "-1", "--job_name=--frames"]
    after = ['--rename_map={"a": "b"}', "--dataset.episodes", "[0, 1]", "--cache_size=3"]

    cli("lerobot-train", *before, "--freeze", "--cache=c", *after, "--frozen", "a.b", "--as", "x")

    [options] = given
    assert list(options.flags) == [*before, *after]
    assert (options.cache, options.frozen, options.name) == ("c", "a.b", "x")
    assert (options.freeze, options.frames) == (True, False)


@pytest.mark.parametrize("words", [[], ["--cache=c", "--frames", "--freeze"]])
def test_wrong_usage(cli, words):
    result = cli("lerobot-train", "--policy.type=act", *words)

    assert result.code == 2
    assert ("--freeze" if words else "--cache") in result.err
