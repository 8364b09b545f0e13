"""Files that version 0.1.0 wrote still load, and give what they gave then.

A failure here means that a change breaks users' caches, checkpoints or robots. Correct the change,
not the test or its data.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import released_files as released

import latentcache as lc

EXPECTED = released.stored("expected.json")


@pytest.fixture(autouse=True)
def in_a_copy_of_the_released_files(tmp_path, monkeypatch):
    monkeypatch.chdir(released.copy_to(tmp_path))


def unpickle(name):
    return pickle.loads(Path(f"pickles/{name}.pkl").read_bytes())


def assert_same_batch(batch, expected):
    assert batch.keys() >= expected.keys()
    for name, stored in expected.items():
        assert (str(batch[name].dtype), batch[name].shape) == (
            stored["dtype"],
            np.shape(stored["values"]),
        ), name
        values = np.array(stored["values"], float)
        np.testing.assert_allclose(batch[name].double(), values, 1e-5, 1e-5, err_msg=name)


@pytest.mark.parametrize("name", released.CACHES)
def test_a_cache_holds_the_same_rows_and_is_current(name):
    assert released.describe_cache(f"caches/{name}") == EXPECTED["caches"][name]
    assert lc.status(f"caches/{name}").problems == []


@pytest.mark.parametrize("name", released.COMMANDS)
def test_the_same_command_encodes_nothing(name):
    done = released.run(*released.COMMANDS[name].split(), "--json")

    assert done.code == 0, done.err
    result = json.loads(done.out)
    assert (result["encoded"], result["copied"], result["frames"], result["texts"]) == (0, 0, 0, 0)
    assert (result["new_bytes"], result["recipe_changes"]) == (0, [])
    assert result["reused"] == (2 if name == "import" else 3)


@pytest.mark.parametrize("name", ["episodes", "samples"])
def test_every_encoder_still_gives_the_stored_latents(name):
    report = lc.verify(f"caches/{name}", reencode=3, trust_code=True, device="cpu")

    assert report.problems == []
    checked = {each["key"].partition("/")[0] for each in report.reencoded}
    assert checked == {key.partition("/")[0] for key in EXPECTED["caches"][name] if "/" in key}


@pytest.mark.parametrize("name", released.SAMPLERS)
@pytest.mark.parametrize("made_from", ["new fields", "pickled fields", "pickled samples"])
def test_samples_give_the_same_batches(name, made_from):
    if made_from == "pickled samples":
        samples = unpickle(f"samples-{name}")
    else:
        given = unpickle("fields")[name] if made_from == "pickled fields" else None
        samples = released.samples(name, given)

    batches = samples.batches(2, seed=3, epoch=1, epochs=2)

    assert isinstance(samples, lc.Samples)
    for expected in EXPECTED["batches"][name]:
        assert_same_batch(next(batches), expected)


@pytest.mark.parametrize("name", released.SAMPLERS)
def test_a_saved_state_goes_on_with_the_same_batch(name):
    for samples in (released.samples(name), unpickle(f"samples-{name}")):
        batches = samples.batches(2, epochs=3)

        batches.load_state_dict(EXPECTED["states"][name])

        assert_same_batch(next(batches), EXPECTED["batches"][name][1])


def test_pickled_fields_equal_new_ones():
    loaded, kinds = unpickle("fields"), set()

    for sampler, fields in loaded.items():
        for name, field in fields.items():
            kinds.add(type(field))
            if name != "mixed":  # It holds a `Stats`, which equals only itself.
                assert field == released.fields(sampler)[name]
    assert kinds == {lc.Window, lc.Goal, lc.Clip, lc.Text, lc.Label}


def test_pickled_statistics_normalize_as_before():
    stats = unpickle("stats")

    assert isinstance(stats, lc.Stats)
    assert stats.normalize(np.array([5.0, -6.0])).tolist() == [1, -1]
    assert stats.denormalize(np.array([1.0, -1.0])).tolist() == [5, -6]


def test_a_pickled_cache_keeps_its_episodes_and_its_split():
    training, validation = unpickle("cache")

    assert isinstance(training, lc.Cache)
    assert (training.episodes, validation.episodes) == ([0, 1], [2])
    assert validation.read("action", 2)[:, 0].tolist() == list(range(200, 206))
    assert [clip.text for clip in training.clips("wan/top", 1)] == ["lift it", "pull"]
    actions = [*range(5), *range(100, 110)]
    assert validation.stats("action").mean[0] == pytest.approx(np.mean(actions))
    assert validation.stats("action", "minmax").mean[0] == pytest.approx(109 / 2)
    assert not validation.samples({"action": lc.Window("action")}).training


def test_the_bundle_gives_the_same_actions():
    assert lc.check_bundle(released.DATA / "bundle-1").problems == []
    np.testing.assert_allclose(released.drive_bundle_1(), EXPECTED["actions"]["bundle-1"], 2e-3)


@pytest.mark.parametrize("label", released.POLICIES)
def test_each_policy_of_the_set_gives_the_same_actions(label):
    report = lc.check_bundle("set")

    assert report.problems == []
    assert label in [policy["label"] for policy in report.policies]
    actions, expected = released.drive(f"set/{label}"), np.array(EXPECTED["actions"][label])
    np.testing.assert_allclose(actions, expected, atol=2e-3 * np.abs(expected).max())


@pytest.mark.parametrize("label", released.POLICIES)
def test_a_pickled_policy_gives_the_same_actions(label):
    with released.importable("set/runtime"):
        actions = released.call_pickled(f"set/{label}/policy.pt")

    np.testing.assert_allclose(actions, EXPECTED["policy.pt"][label], atol=1e-5)


@pytest.mark.parametrize("name", released.ENCODER_PICKLES)
def test_a_pickled_encoder_gives_the_same_latents(name):
    with released.importable(*Path("set").glob("encoders/*/runtime")):
        latents = released.call_pickled(released.ENCODER_PICKLES[name])

    np.testing.assert_allclose(latents, EXPECTED["encoder.pt"][name], atol=1e-4)
