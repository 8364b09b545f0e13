"""A bundle is saved, loaded and stepped on a GPU, and acts as the policy does on the CPU."""

import numpy as np
import pytest
import torch

import latentcache as lc
from shipping import join

pytestmark = [pytest.mark.cuda, pytest.mark.heavy]
POLICIES = """

class Recurrent(Head):
    def __init__(self, width, shape):
        super().__init__(width, shape)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.register_buffer("scale", torch.full((width,), 0.5), persistent=False)

    def forward(self, *inputs):
        joined = torch.cat([each.reshape(len(each), 1, -1).float() for each in inputs], 2)
        return super().forward(self.lstm(joined * self.scale)[0])


class Noisy(Head):
    def forward(self, *inputs):
        actions = super().forward(*inputs)
        return actions + torch.randn_like(actions)
"""


@pytest.mark.parametrize(("saved_on", "loaded_on"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_runner_acts_as_the_policy_did_in_training(saved_on, loaded_on, lab):
    lab.encode("posterior", name="vae", parent="conv/top")
    lab.encode("words", name="words", kind="texts")
    fields = {
        "z": lc.Window(["conv/wrist", "conv/top"], [-2, 0], normalize="zscore"),
        "mu": lc.Window("vae/top/mu"),
        "goal": lc.Goal("conv/top", mix="final"),
        "text": lc.Text("words/task", tokens=4),
        "s": lc.Window("state", [-1, 0], normalize="minmax"),
        "g": lc.Window("grip", [-3, -1], block=2),
        "a": lc.Window("action", range(3), normalize="zscore"),
    }
    inputs = ["z", "z_is_pad", "mu", "goal", "text", "text_is_pad", "s", "g"]
    policy = lab.prepare(fields, inputs, extra=POLICIES, kind="Recurrent")
    [batch] = lab.val.samples(fields, edges="pad").batches(16, shuffle=False)
    seen = lab.data["action"][:32]
    output = policy(*(join(batch, group) for group in inputs)).detach().numpy()
    expected = output[:4, 0] * seen.std(0) + seen.mean(0)

    policy.to(saved_on)
    lab.save(exec_n=1)
    runner = lab.load(device=loaded_on)
    runner.reset(goal=lab.observation(15), task="go")
    actions = []
    for frame in range(4):
        observation = lab.observation(frame).items()
        actions.append(runner.step({name: torch.tensor(v).cuda() for name, v in observation}))

    assert next(policy.parameters()).device.type == saved_on
    np.testing.assert_allclose(actions, expected, rtol=1e-3, atol=1e-2)


def test_a_policy_that_draws_noise_on_the_gpu_is_replayed_and_leaves_the_generator_alone(lab):
    lab.prepare(extra=POLICIES, kind="Noisy").cuda()
    before = torch.cuda.get_rng_state()

    lab.save()

    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert lc.check_bundle(lab.out, trust_code=True, device="cuda").ok
    assert lab.load(device="cpu").step(lab.observation(0)).shape == (2,)
