"""A runner names the mistakes in a robot's cameras and columns, and nothing in correct input."""

import re
import shutil
from unittest import mock

import h5py
import numpy as np
import pytest

import builders
import latentcache as lc
import shipping
from latentcache.bundle.policy import PolicyCaller
from latentcache.bundle.run.preflight import cameras
from support import DATA

HEIGHT, WIDTH = shipping.SIZE
MISTAKES = [
    (lambda frame: frame[..., ::-1], ["bgr"]),
    (lambda frame: frame[::-1], ["upside_down"]),
    (lambda frame: frame[::-1, ::-1], ["upside_down"]),
    (lambda frame: frame[:, ::-1], ["mirrored"]),
    (lambda frame: frame[::-1, ::-1, ::-1], ["bgr", "upside_down"]),
    (np.zeros_like, ["blank"]),
    (lambda frame: np.full_like(frame, 255), ["blank"]),
    (lambda frame: frame // 16, ["blank"]),
]


def film(background, rng):
    """Return 48 frames in which a dark square moves at random over a background."""
    frames = np.repeat(background.repeat(8, 0).repeat(8, 1)[None], 48, 0)
    for frame in frames:
        top, left = rng.integers(0, [HEIGHT - 7, WIDTH - 7])
        frame[top : top + 8, left : left + 8] = 20
    return frames


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A bundle that takes two coloured cameras, a grey and symmetric one, and joints in degrees."""
    lab, rng = shipping.Lab(tmp_path_factory.mktemp("lab")), np.random.default_rng(0)
    top, wrist = rng.integers(0, 256, (2, 4, 6, 3), np.uint8)
    lab.data |= {"top": film(top, rng), "wrist": film(wrist, rng)}
    lab.data |= {"grey": film(np.full_like(top, 150), rng), "state": rng.uniform(40, 90, (48, 3))}
    with h5py.File(lab.dataset, "r+") as file:
        for name in ("top", "wrist", "state"):
            del file[name]
        file.update({name: lab.data[name] for name in ("top", "wrist", "grey", "state")})
    (lab.repo / "encoder.py").write_text("import torch\npool = lambda: torch.nn.AvgPool2d(8)\n")
    shutil.rmtree(lab.root / "cache")
    lab.encode("pool", name="blocks")
    fields = {
        "z": lc.Window(["blocks/top", "blocks/wrist", "blocks/grey"]),
        "state": lc.Window("state", normalize="zscore"),
        "a": lc.Window("action", range(3), normalize="zscore"),
    }
    lab.prepare(fields, ["z", "state"])
    with shipping.replaying_in_this_process():
        lab.save()
    return lab


@pytest.fixture(scope="module")
def runner(lab):
    return lab.load()


def unseen(lab, frame=0, **changes):
    return lab.observation(frame, ("top", "wrist", "grey", "state")) | changes


def named(findings):
    return sorted((finding.input, finding.cause) for finding in findings)


def test_a_frame_with_trainings_colours_is_not_bgr_whatever_its_latent_says(lab, runner):
    def favouring_bgr(rows, reference):
        return np.where(np.arange(len(rows)) == 1, 0.0, 1.0)

    def only_bgr_on_top(_, camera, mistake):
        return (camera, mistake.cause) == ("top", "bgr")

    reversed_top = unseen(lab, top=lab.data["top"][0, ..., ::-1])
    with (
        mock.patch.object(cameras, "_distances", favouring_bgr),
        mock.patch.object(cameras.CameraCheck, "_is_visible", only_bgr_on_top),
    ):
        assert runner.preflight(unseen(lab)) == []
        assert named(runner.preflight(reversed_top)) == [("top", "bgr")]


def test_correct_frames_of_an_unseen_episode_give_no_finding(lab, runner):
    assert [runner.preflight(unseen(lab, frame)) for frame in range(16)] == [[]] * 16


@pytest.mark.parametrize(("mistake", "causes"), MISTAKES)
def test_a_cameras_mistake_is_named(mistake, causes, lab, runner):
    for frame, camera in enumerate(["top", "wrist"]):
        observation = unseen(lab, frame)

        findings = runner.preflight(observation | {camera: mistake(observation[camera])})

        assert named(findings) == [(camera, cause) for cause in causes]


@pytest.mark.parametrize("mistake", [mistake for mistake, _ in MISTAKES[:4]])
def test_the_advice_undoes_the_mistake(mistake, lab, runner):
    right = unseen(lab)["top"]

    [finding] = runner.preflight(unseen(lab, top=mistake(right)))

    advice = str(finding).partition("Give ")[2].removesuffix(".")
    np.testing.assert_array_equal(eval(advice, {"frame": mistake(right)}), right)


def test_swapped_cameras_are_both_named(lab, runner):
    right = unseen(lab)

    findings = runner.preflight(right | {"top": right["wrist"], "wrist": right["top"]})

    assert named(findings) == [("top", "swapped"), ("wrist", "swapped")]
    assert "top looks swapped: its view is given as wrist" in findings[0].message


def test_a_grey_and_symmetric_scene_is_not_judged(lab, runner):
    for mistake, _ in MISTAKES[:4]:
        assert runner.preflight(unseen(lab, grey=mistake(unseen(lab)["grey"]))) == []


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ([1.05, 1.05, 1.05], r"is 1.05, and ranged from 4\S+ to 8\S+ .* radians for degrees"),
        ([60, 200, 60], r"state\[1\] is 200, .* Check its units"),
        ([60, 60, -5000], r"state\[2\] is -5000, .* Check its units"),
    ],
)
def test_a_column_outside_its_range_is_named(state, words, lab, runner):
    [finding] = runner.preflight(unseen(lab, state=state))

    assert (finding.input, finding.cause) == ("state", "out_of_range")
    assert re.search(words, finding.message)


def test_degrees_for_radians_are_named_and_a_slightly_new_pose_is_not():
    runner = lc.load_bundle(DATA / "bundle-1", trust_code=True)
    [frame] = builders.stamped([1], (8, 8))

    def preflight(state):
        # The release's bundles hold no training rows.
        with pytest.warns(lc.LatentCacheWarning, match="whether top, wrist is BGR.*Save it again"):
            return runner.preflight({"top": frame, "wrist": 0 * frame, "state": [state] * 3})

    assert named(preflight(2.5)) == [("wrist", "blank")]
    assert "degrees for radians" in preflight(60.0)[1].message


def test_preflight_changes_no_state_and_the_first_step_warns_once(lab, runner):
    other = lab.load()
    wrong = [unseen(lab, at, top=unseen(lab, at)["top"][..., ::-1]) for at in range(3)]
    other.preflight(wrong[2])
    assert other.findings == []

    with pytest.warns(lc.LatentCacheWarning, match="Preflight: top looks like BGR") as caught:
        actions = [other.step(observation) for observation in wrong]
        other.reset()
        again = [other.step(observation) for observation in wrong]

    assert (len(caught), caught[0].filename) == (1, __file__)
    assert named(other.findings) == [("top", "bgr")]
    np.testing.assert_array_equal(actions, again)


def test_a_strict_runner_gives_no_action_until_the_input_is_right(lab):
    strict, plain = lab.load(strict=True), lab.load()

    for call in (strict.step, strict.predict):
        with pytest.raises(lc.UsageError, match="radians for degrees"):
            call(unseen(lab, state=[1.05] * 3))
    np.testing.assert_array_equal(strict.step(unseen(lab)), plain.step(unseen(lab)))
    with pytest.raises(lc.UsageError, match="wrist is blank"):
        strict.step(unseen(lab, 1, wrist=np.zeros((HEIGHT, WIDTH, 3), np.uint8)))


def test_a_camera_is_frozen_after_30_repeats_in_one_episode(lab):
    runner, buffer = lab.load(strict=True), unseen(lab)["wrist"].copy()

    def step(at):
        buffer[:] = unseen(lab, at % 16)["wrist"]  # A driver that reuses its buffer is not frozen.
        runner.step(unseen(lab, at % 16, top=unseen(lab)["top"], wrist=buffer))

    for _ in range(2):
        runner.reset()
        for at in range(30):
            step(at)

    with pytest.raises(lc.UsageError, match="top looks frozen: it gave the same frame 31 times"):
        step(30)
    assert named(runner.findings) == [("top", "frozen")]


def test_an_action_far_outside_trainings_is_named_and_costs_no_step(lab):
    strict, chunk = lab.load(strict=True), np.tile(np.float32([100, 0]), (1, 3, 1))
    chunk[0, 2, 1] = -2052

    with (
        mock.patch.object(PolicyCaller, "act", return_value=chunk),
        pytest.raises(lc.UsageError, match=r"action\[1\] is predicted as -2052"),
    ):
        strict.step(unseen(lab))

    np.testing.assert_array_equal(strict.step(unseen(lab)), lab.load().step(unseen(lab)))


def test_a_finding_names_its_environment(lab):
    runner = lab.load(envs=3)
    both = {name: np.stack([unseen(lab, at)[name] for at in range(3)]) for name in unseen(lab)}
    both["top"][2] = both["top"][2, :, ::-1]

    [finding] = runner.preflight(both)
    with pytest.warns(lc.LatentCacheWarning, match="Environment 2: top looks mirrored"):
        runner.step(both)

    assert (finding.env, finding.cause, runner.findings) == (2, "mirrored", [finding])


@pytest.mark.parametrize(("black", "found"), [(48, []), (1, [("top", "blank")])])
def test_a_camera_may_be_blank_only_if_it_often_was_in_training(black, found, tmp_path):
    lab = shipping.Lab(tmp_path)
    with h5py.File(lab.dataset, "r+") as file:
        file["top"][:black] = 0
    lab.encode("load", name="conv", size=16)
    lab.prepare()
    with shipping.replaying_in_this_process():
        lab.save()

    assert named(lab.load().preflight({"top": np.zeros((HEIGHT, WIDTH, 3), np.uint8)})) == found
