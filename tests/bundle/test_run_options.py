"""`exec_n`, `predict`, `ensemble`, `rename` and `envs`, against the policy on cached samples."""

import numpy as np
import pytest
import torch

import latentcache as lc
from latentcache.bundle.run.load import load_policy
from latentcache.bundle.run.runner import RunOptions
from shipping import Lab, replaying_in_this_process

FIELDS = {
    "z": lc.Window(["conv/top", "conv/wrist"], [-3, 0]),
    "s": lc.Window("state", [-1, 0]),
    "a": lc.Window("action", range(4), normalize="zscore"),
}
CLOSE = {"rtol": 1e-4, "atol": 1e-3}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A lab with a saved bundle, and in `chunks` the policy's chunk at each held-out frame."""
    lab = Lab(tmp_path_factory.mktemp("lab"))
    policy = lab.prepare(FIELDS, ["z", "s"])
    with replaying_in_this_process():
        lab.save(exec_n=2)
    [batch] = lab.val.samples(FIELDS, edges="pad").batches(16, shuffle=False)
    seen = lab.data["action"][:32]
    lab.chunks = policy(batch["z"], batch["s"]).detach().numpy() * seen.std(0) + seen.mean(0)
    return lab


def drive(lab, runner):
    return np.array([runner.step(lab.observation(t)) for t in range(16)])


@pytest.mark.parametrize(("given", "exec_n"), [(None, 2), (1, 1), (3, 3), (4, 4)])
def test_exec_n_can_be_chosen_when_loading(given, exec_n, shipped):
    runner = shipped.load(exec_n=given)

    expected = [shipped.chunks[t - t % exec_n, t % exec_n] for t in range(16)]
    np.testing.assert_allclose(drive(shipped, runner), expected, **CLOSE)
    assert runner.card["exec_n"] == exec_n


def test_predict_returns_the_whole_chunk_at_any_frame_and_steps_go_on_from_it(shipped):
    runner, buffer, start = shipped.load(exec_n=4), shipped.observation(0), 0
    buffer = {name: np.array(value) for name, value in buffer.items()}

    for t in range(16):
        for name, value in shipped.observation(t).items():
            buffer[name][...] = value  # A camera's driver may reuse its buffer.
        if t in (2, 3, 9, 14):
            chunk, start = runner.predict(buffer), t
            np.testing.assert_allclose(chunk, shipped.chunks[t], **CLOSE)
            chunk[:] = 0
        else:
            done = (t - start) % 4
            np.testing.assert_allclose(runner.step(buffer), shipped.chunks[t - done, done], **CLOSE)


@pytest.mark.parametrize(("m", "exec_n"), [(0.01, None), (0, None), (-0.5, None), (0.7, 3)])
def test_the_ensemble_is_that_of_act(m, exec_n, shipped):
    # ACT keeps a table with a row for each call of the policy, and a column for each frame.
    table, expected = np.full((16, 20, 2), np.nan), []
    for t in range(16):
        if t % (exec_n or 1) == 0:
            table[t, t : t + 4] = shipped.chunks[t]
        predicted = table[~np.isnan(table[:, t, 0]), t]
        weights = np.exp(-m * np.arange(len(predicted)))
        expected.append(weights @ predicted / weights.sum())
    runner = shipped.load(ensemble=m, exec_n=exec_n)

    first = drive(shipped, runner)
    runner.reset()

    np.testing.assert_allclose(first, expected, **CLOSE)
    np.testing.assert_array_equal(drive(shipped, runner), first)
    assert first.dtype == np.float32


def test_a_huge_ensemble_coefficient_gives_the_newest_action_and_no_nan(shipped):
    found = drive(shipped, shipped.load(ensemble=-1e308))

    np.testing.assert_allclose(found, shipped.chunks[:, 0], **CLOSE)


def test_names_are_renamed_all_at_once_or_ignored(shipped):
    runner = shipped.load(rename={"top": "wrist", "wrist": "top", "q": "state", "reward": None})
    seen = shipped.observation(0)

    given = {"top": seen["wrist"], "wrist": seen["top"], "q": seen["state"], "reward": 1.0}

    np.testing.assert_allclose(runner.step(given), shipped.chunks[0, 0], **CLOSE)
    with pytest.raises(lc.UsageError, match="mean the same"):
        runner.step(given | {"state": seen["state"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exec_n": 5}, "exec_n is 5, and a chunk has 4 actions"),
        ({"exec_n": 0}, "exec_n cannot be 0"),
        ({"ensemble": True}, "such as ACT's 0.01"),
        ({"ensemble": float("nan")}, "such as ACT's 0.01"),
        ({"rename": {"pixels": "tpo"}}, "'tpo'. Use one of: .*top"),
        ({"rename": ["top"]}, "Map the robot's names"),
        ({"envs": 0}, "envs cannot be 0"),
    ],
)
def test_a_bad_option_is_named_when_loading(options, message, shipped):
    with pytest.raises(lc.LatentCacheError, match=message):
        shipped.load(**options)


def stacked(observations):
    return {name: np.stack([each[name] for each in observations]) for name in observations[0]}


def test_eight_environments_equal_eight_runners(lab):
    lab.encode("words", kind="texts")
    fields = FIELDS | {
        "past": lc.Window("action", [-2, -1], normalize="zscore"),
        "text": lc.Text("words/task", tokens=5),
        "goal": lc.Goal("conv/top", mix="final"),
    }
    lab.prepare(fields, ["z", "s", "past", "text", "goal"])
    lab.save()
    options, rng = {"exec_n": 3, "ensemble": 0.1}, np.random.default_rng(0)
    together = lab.load(envs=8, **options)
    loaded = load_policy(lab.out, trust_code=True, device="auto")
    apart = [lc.Runner(loaded, RunOptions(**options)) for _ in range(8)]

    for t in range(12):
        done = rng.random(8) < (0.2 if t else 1)
        tasks = rng.choice(["go", "stop", "up"], 8)
        goals, seen = ([lab.observation(at) for at in rng.integers(0, 16, 8)] for _ in range(2))
        goal = {"top": stacked(goals)["top"][done]}
        together.reset(envs=done if t % 2 else np.flatnonzero(done), task=tasks[done], goal=goal)
        for at in np.flatnonzero(done):
            apart[at].reset(task=tasks[at], goal=goals[at])
        if t == 5:
            for runner, which in ((together, {"envs": 2}), (apart[2], {})):
                runner.reset(task="on", goal=goals[0], **which)
        method = "predict" if t == 7 else "step"

        found = getattr(together, method)({k: torch.tensor(v) for k, v in stacked(seen).items()})

        expected = [getattr(one, method)(own) for one, own in zip(apart, seen, strict=True)]
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-2)


def test_bad_input_for_one_environment_is_named_and_moves_none(shipped):
    runner = shipped.load(envs=2, exec_n=1)
    frames = [stacked([shipped.observation(t)] * 2) for t in range(2)]
    runner.step(frames[0])

    with pytest.raises(lc.UsageError, match="Environment 1: state holds NaN"):
        runner.step(frames[1] | {"state": [[1, 1, 1], [1, np.nan, 1]]})
    with pytest.raises(lc.UsageError, match=r"top has the shape \[32, 48, 3\].*first axis of 2"):
        runner.step(shipped.observation(1))
    with pytest.raises(lc.UsageError, match="one text, or a list of 2"):
        runner.step(frames[1], task=["go"])
    for envs in ([2], [True], "all", [0.5]):
        with pytest.raises(lc.UsageError, match="numbers below 2, or a mask"):
            runner.reset(envs=envs)
    with pytest.raises(lc.UsageError, match="has one environment"):
        shipped.load().reset(envs=0)

    np.testing.assert_allclose(runner.step(frames[1]), [shipped.chunks[1, 0]] * 2, **CLOSE)


@pytest.mark.filterwarnings("ignore:Preflight")
def test_an_action_that_is_not_finite_is_never_returned_and_costs_no_step(shipped):
    runner = shipped.load(any_range=True, ensemble=0, exec_n=4)
    huge = shipped.observation(0) | {"state": [1e300, -1e300, 1e300]}

    for method in (runner.step, runner.predict):
        with pytest.raises(lc.BundleError, match="NaN or infinity"):
            method(huge)

    np.testing.assert_allclose(drive(shipped, runner)[:4], shipped.chunks[0], **CLOSE)
