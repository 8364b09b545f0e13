"""Bundles of policies that use `dims`, `join`, `relative_to`, tasks, filters and mixtures."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import latentcache as lc
from shipping import Lab, replaying_in_this_process
from support import DATA

CLOSE = {"rtol": 1e-4, "atol": 1e-3}
RELATIVE = {
    "z": lc.Window(["conv/top", "conv/wrist"], [-1, 0], join="concat", dims=[5, 0]),
    "agent": lc.Window("state", [-2, 0], dims=[2, 0], relative_to="state", normalize="zscore"),
    "goal": lc.Goal("state", mix="final", dims=[0], relative_to="state"),
    # This is the gripper as it is, and the action's first dimension less the state's.
    "a": lc.Window(
        ["action", "grip"],
        range(3),
        join="concat",
        dims=[2, 0],
        relative_to="state",
        absolute=[2],
        normalize="zscore",
    ),
}


def outputs(lab, fields):
    """The policy's output at each held-out frame, without its normalisation."""
    [batch] = lab.val.samples(fields, edges="pad").batches(16, shuffle=False)
    output = lab.policy(*(batch[name] for name in lab.field_names["inputs"])).detach().numpy()
    stats = lab.samples.stats.get("a")
    return output * stats.std + stats.mean if stats else output


def read_json(lab, name):
    return json.loads((lab.out / name).read_text())


@pytest.fixture(scope="module")
def relative(tmp_path_factory):
    """A lab with a saved bundle, and in `chunks` the absolute actions at each held-out frame."""
    lab = Lab(tmp_path_factory.mktemp("lab"))
    lab.prepare(RELATIVE, ["z", "agent", "goal"])
    with replaying_in_this_process():
        lab.report = lab.save(exec_n=3, held_out=lab.val)
    lab.chunks = outputs(lab, RELATIVE)
    lab.chunks[..., 1] += lab.data["state"][32:, :1]
    return lab


@pytest.mark.parametrize("whole", [True, False], ids=["whole columns", "just the dimensions"])
def test_a_relative_chunk_gets_the_state_of_the_frame_at_which_it_was_predicted(whole, relative):
    runner, state = relative.load(), relative.data["state"][32:]
    # A dimension that the policy does not take may hold anything.
    given = np.where([True, False, True], state, np.nan) if whole else state[:, [2, 0]]

    runner.reset(goal={"state": state[15] * [1, 1e9, np.nan] if whole else state[15, 0]})
    found = [runner.step(relative.observation(t) | {"state": given[t]}) for t in range(16)]

    np.testing.assert_allclose(found, relative.chunks[::3].reshape(-1, 2)[:16], **CLOSE)


def test_the_card_the_score_and_the_errors_speak_of_the_dimensions(relative):
    runner, data = relative.load(), relative.data
    true = np.stack([data["grip"], data["action"][:, 0]], 1)
    score = relative.report.policies[0]["held_out"]

    assert read_json(relative, "bundle.json")["format"] == 2
    assert runner.card["dims"] == {"state": [2, 0]} and runner.card["goal_dims"] == {"state": [0]}
    assert runner.card["act_dims"] == {"action": [0]}
    assert runner.card["act_fields"] == ["action", "grip"]
    errors = relative.chunks[:, 0] - true[32:], true[:32].mean(0) - true[32:]
    expected = [np.sqrt(np.square(each).mean()) for each in errors]
    assert [score["error"], score["error_of_the_mean"]] == pytest.approx(expected, 1e-4)
    with pytest.raises(lc.UsageError, match=r"\[3\], or \[2\] with just its dimensions \[2, 0\]"):
        runner.step(relative.observation(0) | {"state": [1.0]})
    with pytest.raises(lc.UsageError, match="state holds NaN"):
        runner.step(relative.observation(0) | {"state": [1.0, np.nan]})


def test_entries_that_a_later_release_adds_are_ignored(relative, tmp_path):
    lab = Lab.__new__(Lab)
    lab.out = shutil.copytree(relative.out, tmp_path / "ship")
    contract = read_json(lab, "policy/contract.json")
    [target] = contract["target"]
    for entry in (contract, target, target["builder"]["reference"], contract["keys"]["state"]):
        entry["later"] = 1
    (lab.out / "policy/contract.json").write_text(json.dumps(contract))
    lab.reseal()

    assert lab.load().card == relative.load().card


@pytest.mark.filterwarnings("ignore:Preflight")
def test_the_sample_of_format_2_gives_its_actions():
    runner = lc.load_bundle(DATA / "bundle-2", trust_code=True, device="cpu")
    runner.reset(task="go")

    chunk = runner.predict({"top": np.full((16, 16, 3), 51, np.uint8), "state": [3.0, 5.0]})

    # tests/data/README.md gives this policy's formula.
    np.testing.assert_allclose(chunk, [[3 + 0.2 + 2 + 1, 5 * 2]] * 2, rtol=1e-3)


def test_past_actions_are_the_predicted_dimensions_or_those_that_were_executed(lab):
    fields = {
        "past": lc.Window(["grip", "action"], [-2, -1], join="concat", dims=[2, 0]),
        "s": lc.Window("state", dims=[1]),
        "a": lc.Window(["action", "grip"], range(2), join="concat", dims=[1, 2]),
    }
    policy = lab.prepare(fields, ["past", "s"])
    lab.save()
    runner, data = lab.load(), {name: lab.data[name][32:] for name in ("action", "grip", "state")}

    own = [runner.step({"state": data["state"][t]}) for t in range(3)]
    runner.reset()
    before = [{}, *({"action": data["action"][t, 1], "grip": data["grip"][t]} for t in range(15))]
    told = [runner.step({"state": data["state"][t]} | before[t]) for t in range(16)]

    from_own = policy(torch.tensor(np.array(own[:2]))[None], torch.tensor(data["state"][2:3, 1]))
    np.testing.assert_allclose(own[2], from_own[0, 0].detach(), **CLOSE)
    np.testing.assert_allclose(told[1:], outputs(lab, fields)[1:, 0], **CLOSE)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"a": lc.Window("action", range(2), relative_to="action")}, "has yet to predict"),
        (
            {"z": lc.Window("action", -1), "a": lc.Window("action", dims=[0])},
            r"dimensions \[1\] of past actions",
        ),
        ({"a": lc.Window(["action", "action"])}, 'several with join="concat"'),
    ],
)
def test_fields_that_a_robot_cannot_serve_stop_the_export(fields, message, lab):
    lab.prepare({"z": lc.Window("state")} | fields)

    with pytest.raises(lc.UsageError, match=message):
        lab.save()


CONDITIONED = """
class Conditioned(Head):
    def forward(self, s, task, dataset):
        assert type(task) is list and dataset.dtype == torch.int64
        return super().forward(s) + (torch.tensor([*map(len, task)]) + 10 * dataset)[:, None].cpu()
"""


@pytest.mark.filterwarnings("ignore:Preflight")
def test_a_policy_from_a_mixture_ships_for_one_dataset_and_takes_its_task_as_text(lab):
    fields = {"z": lc.Window("state"), "a": lc.Window("action", normalize="zscore")}
    policy = lab.prepare(fields, extra=CONDITIONED, kind="Conditioned")
    fields["task"] = lc.Task()
    real = lab.cache.select([1]).samples(fields, where=lambda _: np.arange(16) > 3, weights=abs)
    lab.samples = lc.mix({"sim": lab.cache.select([0]).samples(fields), "real": real})
    inputs = ["z", "task", "dataset"]

    with pytest.raises(lc.UsageError, match="dataset=: real, sim"):
        lab.save(inputs=inputs)
    with pytest.raises(lc.UsageError, match="cannot give the policy 'dataset'"):
        lab.save(inputs=inputs, samples=real)
    lab.save(inputs=inputs, dataset="real")

    runner, seen = lab.load(envs=2, device="cpu"), lab.data["action"][16:32]
    with pytest.raises(lc.UsageError, match="needs a task"):
        runner.step({"state": np.ones((2, 3))})
    found = runner.step({"state": np.ones((2, 3))}, task=["", "hurry"])
    output = policy.linear(torch.ones(3)).detach().numpy() / 2 + [[10], [15]]
    np.testing.assert_allclose(found, output * seen.std(0) + seen.mean(0), **CLOSE)
    assert runner.card["needs"] == ["task"]
    mixture = read_json(lab, "policy/provenance.json")["mixture"]
    assert mixture == {"datasets": ["sim", "real"], "for": "real"}


@pytest.mark.parametrize("as_released", [False, True])
def test_a_joint_that_never_moved_is_not_magnified(as_released, lab):
    with h5py.File(lab.dataset, "r+") as file:
        file["state"][:, 0] = 1.5 + 1e-7 * np.sign(lab.data["state"][:, 0] - 1)
        file["action"][:, 1] = 2
    lab.encode("load", name="conv", size=16)
    fields = {"z": lc.Window("state", normalize="zscore")}
    lab.prepare(fields | {"a": lc.Window("action", normalize="zscore")})
    if as_released:  # latentcache 0.1 divided by 1e-6, in training and in the recording.
        for stats in lab.samples._query.stats.values():
            object.__setattr__(stats, "std", np.maximum(stats._given_std, 1e-6))
    lab.save()
    stored = load_file(lab.out / "policy/statistics.safetensors")
    runner = lab.load()

    still, moved = (runner.step({"state": [joint, 1, 1]}) for joint in (1.5, 1.5015))

    assert stored["fields/z/std"][0] == (1e-6 if as_released else 1)
    assert read_json(lab, "bundle.json")["format"] == 1
    np.testing.assert_allclose(moved, still, atol=0.02)
    assert (moved[1] == pytest.approx(2, abs=1e-5)) == as_released
