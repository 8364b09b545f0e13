"""`examples/pusht`, with a narrow random encoder, random data and a stand-in simulator."""

import importlib
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import zarr
from PIL import Image

import builders
import latentcache as lc
from shipping import replaying_in_this_process
from support import EXAMPLES, run_example


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "pusht")
    yield
    for name in ("policy", "simulation", "training"):
        sys.modules.pop(name, None)


def test_a_pose_is_recovered_from_its_keypoints():
    policy, angle = importlib.import_module("policy"), 2.0
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    points = torch.view_as_real(policy.KEYPOINTS).numpy() @ rotation.T + [100, 300]

    position, direction = policy.fit_pose(policy.as_points(torch.tensor(points[None]).float()))

    assert position.item() == pytest.approx(100 + 300j, abs=1e-3)
    assert direction.angle().item() == pytest.approx(angle, abs=1e-5)


class Simulator:
    """Rewards the episode's first step by its seed, and later steps with nothing."""

    def reset(self, seed):
        self.rewards, self.frame = [[0.5, 1.0][seed % 2]], builders.stamped([seed % 2], (96, 96))[0]
        return self.observe(), {}

    def observe(self):
        return {"pixels": self.frame, "agent_pos": np.array([250.0, 260.0])}

    def step(self, action):
        assert action.shape == (2,)
        return self.observe(), self.rewards.pop() if self.rewards else 0.0

    def render(self):
        return self.frame


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:Preflight")
def test_one_command_goes_from_demonstrations_to_a_score(tmp_path, monkeypatch, capsys):
    import transformers

    config = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 1}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**config))
    model.save_pretrained(encoder := tmp_path / "dino")
    made = builders.episodes(20, 20)
    for episode in made:
        episode.frames = builders.stamped(episode.stamps, (96, 96))
    data = builders.write_zarr(tmp_path / "pusht.zarr", made)
    states = np.random.default_rng(0).uniform(0, 512, (40, 5)).astype(np.float32)
    zarr.open_group(data).create_array("data/state", data=states)
    monkeypatch.setitem(sys.modules, "gymnasium", mock.Mock(make=lambda *_, **__: Simulator()))
    monkeypatch.setattr(importlib.import_module("simulation"), "STEPS", 6)

    with replaying_in_this_process():
        words = "--encoder", encoder, "--steps", 60, "--episodes", 2
        run_example("pusht/run", data, "--out", tmp_path / "run", *words)

    assert "Mean best overlap: 0.750" in capsys.readouterr().out
    with Image.open(tmp_path / "run/rollouts.gif") as gif:
        assert gif.size == (2 * 96, 96)
    runner = lc.load_bundle(tmp_path / "run/bundle", trust_code=True)
    assert runner.predict({"img": made[0].frames[0], "state": states[0, :2]}).shape == (16, 2)
