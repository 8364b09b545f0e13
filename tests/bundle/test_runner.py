"""Stepping a bundle through an episode, against the policy on that episode's cached samples."""

import numpy as np
import pytest
import torch

import latentcache as lc
from latentcache.encoders.kinds import FrameEncoder
from shipping import join
from support import needs_cuda

ACTION = lc.Window("action", range(4), normalize="zscore")


def trained_actions(lab, fields):
    """The policy's chunk at each held-out frame, unscaled by NumPy's own statistics."""
    [batch] = lab.val.samples(fields, edges="pad").batches(16, shuffle=False)
    with torch.no_grad():
        output = lab.policy(*(join(batch, group) for group in lab.field_names["inputs"])).numpy()
    seen = lab.data["action"][:32]
    return output.reshape(16, -1, 2) * seen.std(0) + seen.mean(0)


def drive(lab, runner, **options):
    runner.reset(**options)
    return np.array([runner.step(lab.observation(t)) for t in range(16)])


@pytest.mark.parametrize(
    ("fields", "inputs"),
    [
        ({"z": lc.Window("conv/top")}, ["z"]),
        ({"z": lc.Window(["conv/wrist", "conv/top"], [-6, -3, 0], normalize="zscore")}, ["z"]),
        ({"z": lc.Window("conv/top", [0, -2], block=1)}, ["z", "z_is_pad"]),
        (
            {
                "z": lc.Window("conv/wrist", -1),
                "s": lc.Window("state", [-3, -1], block=2, normalize="minmax"),
                "g": lc.Window("grip", [-3, -1], block=2, nan="mask"),
            },
            [["g", "s"], "z", "g_is_nan"],
        ),
    ],
    ids=["one frame", "two cameras at a stride", "a mask", "proprioception"],
)
def test_steps_give_the_actions_of_the_cached_samples(fields, inputs, lab):
    lab.prepare(fields := fields | {"a": ACTION}, inputs)
    lab.save()
    runner = lab.load()

    first, again = drive(lab, runner), drive(lab, runner)

    np.testing.assert_allclose(first, trained_actions(lab, fields)[:, 0], rtol=1e-4, atol=1e-3)
    np.testing.assert_array_equal(first, again)
    assert first.dtype == np.float32


def test_a_task_and_a_goal_are_taken_as_in_training(lab):
    lab.encode("words", kind="texts")
    fields = {
        "z": lc.Window("conv/top"),
        "text": lc.Text("words/task", tokens=5, dropout=0.5),
        "goal": lc.Goal(["conv/top", "conv/wrist"], mix="final", normalize="zscore"),
        "a": ACTION,
    }
    lab.prepare(fields, ["z", "text", "text_is_pad", "goal"])
    lab.save()
    runner, goal = lab.load(), lab.observation(15)

    found = drive(lab, runner, task="go", goal=goal)

    np.testing.assert_allclose(found, trained_actions(lab, fields)[:, 0], rtol=1e-4, atol=1e-3)
    assert (runner.step(goal, task="stop") != found[-1]).all()
    assert runner.card["needs"] == ["task", "goal"]
    with pytest.raises(lc.UsageError, match="has 6 tokens.* up to 5"):
        runner.reset(task="hurry")
    with pytest.raises(lc.UsageError, match=r"needs a goal.*reset\(goal="):
        drive(lab, runner, task="go")


def test_a_head_runs_on_its_parent_and_a_posterior_gives_its_mean(lab):
    lab.encode("posterior", name="vae", parent="conv/top")
    lab.prepare(fields := {"z": lc.Window("vae/top", [-1, 0], draw=True), "a": ACTION})
    lab.save()

    found = drive(lab, lab.load())

    np.testing.assert_allclose(found, trained_actions(lab, fields)[:, 0], rtol=1e-4, atol=1e-3)


def test_earlier_actions_are_the_runners_own_unless_it_is_told_others(lab):
    fields = {"z": lc.Window("conv/top"), "a": ACTION}
    fields["past"] = lc.Window("action", [-2, -1], normalize="zscore")
    lab.prepare(fields, ["z", "past"], edges="drop")
    lab.save()
    runner, recorded = lab.load(), lab.data["action"][32:]

    def told(actions):
        runner.reset()
        before = [{}, *({"action": action} for action in actions)]
        return np.array([runner.step(lab.observation(t) | before[t]) for t in range(16)])

    own = drive(lab, runner)

    np.testing.assert_allclose(told(recorded)[1:], trained_actions(lab, fields)[1:, 0], atol=1e-3)
    np.testing.assert_array_equal(own, told(own))


@pytest.mark.parametrize(
    ("offsets", "block", "exec_n", "steps", "encoded"),
    [
        (range(4), None, 1, [0], range(16)),
        (range(-1, 4), None, 4, [1, 2, 3, 4], [0, 3, 4, 7, 8, 11, 12, 15]),
        ([0, 2], 2, 3, [0, 1, 2], [0, 2, 3, 5, 6, 8, 9, 11, 12, 14, 15]),
        ([0, 2, 4], None, 2, [0, 0, 1, 1], [0, 3, 4, 7, 8, 11, 12, 15]),
    ],
    ids=["every step", "from offset 0", "blocks", "held for a stride"],
)
def test_chunks_are_executed_and_only_frames_that_are_seen_are_encoded_once(
    offsets, block, exec_n, steps, encoded, lab, monkeypatch
):
    target = lc.Window("action", offsets, block=block, normalize="zscore")
    lab.prepare(fields := {"z": lc.Window("conv/top", [-1, 0]), "a": target})
    lab.save(exec_n=exec_n)
    runner, seen, prepare = lab.load(), [], FrameEncoder.prepare
    runner.step(lab.observation(0))  # The first step's preflight encodes copies of the frame.
    monkeypatch.setattr(FrameEncoder, "prepare", lambda *a: seen.append(a[1][0]) or prepare(*a))

    found = drive(lab, runner)

    chunks = trained_actions(lab, fields)[:: len(steps)]
    np.testing.assert_allclose(found, chunks[:, steps].reshape(-1, 2)[:16], rtol=1e-4, atol=1e-3)
    np.testing.assert_array_equal(seen, lab.data["top"][32:][list(encoded)])


def test_raw_output_is_left_alone_and_joined_targets_are_scaled_apart(lab):
    fields = {
        "z": lc.Window("conv/top"),
        "a": lc.Window("action", block=1, normalize=lc.Stats([10, 20], 2)),
        "g": lc.Window("grip", block=1),
    }
    policy = lab.prepare(fields, target=["a", "g"])
    output = policy(torch.tensor(lab.cache.read("conv/top", 2))).detach().numpy()

    for kind, expected in (("raw", output), ("normalized", output * [2, 2, 1] + [10, 20, 0])):
        lab.save(output=kind)
        np.testing.assert_allclose(drive(lab, lab.load()), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: {"tpo": o["top"], "state": o["state"]}, "'tpo'. Use one of: state, top"),
        (lambda o: {"wrist": o["top"], "state": o["state"]}, "lacks top.*needs: state, top"),
        (lambda o: o["top"], "Give a dict of: state, top"),
        (lambda o: o | {"top": o["top"] / 255}, r"float64 .*uint8 RGB in 0..255.*\[32, 48, 3\]"),
        (lambda o: o | {"top": o["top"].transpose(2, 0, 1)}, r"\[3, 32, 48\]"),
        (lambda o: o | {"top": o["top"] // 255}, "all 0 or 1"),
        (lambda o: o | {"top": o["top"][::2, ::2]}, "16x24, and was 32x48.*any_size"),
        (lambda o: o | {"state": o["state"][:2]}, r"float64 \[2\]. Give float64 \[3\]"),
        (lambda o: o | {"state": [1, np.nan, 1]}, "NaN"),
        (lambda o: o | {"state": [1, [2], 1]}, r"Give float64 \[3\]"),
        (lambda o: o | {"state": np.degrees(o["state"])}, "Check its units"),
    ],
)
def test_a_wrong_observation_says_what_is_expected_and_costs_no_step(change, message, lab):
    fields = {"z": lc.Window("conv/top", [-1, 0]), "s": lc.Window("state"), "a": ACTION}
    lab.prepare(fields, ["z", "s"])
    lab.save()
    runner = lab.load()
    runner.step(lab.observation(0))

    with pytest.raises(lc.LatentCacheError, match=message):
        runner.step(change(lab.observation(1)))

    expected = trained_actions(lab, fields)[1, 0]
    np.testing.assert_allclose(runner.step(lab.observation(1)), expected, rtol=1e-4, atol=1e-3)


def test_another_frame_size_is_resized_by_the_recipe_if_that_is_allowed(lab):
    policy = lab.prepare({"z": lc.Window("conv/top"), "a": lc.Window("action")})
    lab.save()
    large = np.random.default_rng(0).integers(0, 256, (720, 1280, 3), np.uint8)

    action = lab.load(any_size=True).step({"top": torch.from_numpy(large)})

    latent = lab.cache.encoder("conv", trust_code=True)(large)
    np.testing.assert_allclose(action, policy(latent[None])[0].detach(), rtol=1e-5)


@needs_cuda
def test_a_bundle_moves_between_the_cpu_and_cuda(lab):
    lab.prepare().scale = torch.ones(1)
    lab.save()
    on_cuda = drive(lab, lab.load(device="cuda"))
    lab.policy.cuda()
    lab.save()

    np.testing.assert_allclose(drive(lab, lab.load(device="cpu")), on_cuda, rtol=1e-3, atol=1e-2)
