"""A small policy with common quirks: it keeps state outside `state_dict`, and returns a tuple."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Codebook(nn.Module):
    """Typical action chunks, found by k-means."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.centres, self.fitted = size, None, False

    def fit(self, chunks: Tensor) -> None:
        centres = chunks[torch.randint(len(chunks), (self.size,))]
        for _ in range(10):
            nearest = torch.cdist(chunks, centres).argmin(1)[:, None].expand_as(chunks)
            centres = centres.scatter_reduce(0, nearest, chunks, "mean")
        self.centres, self.fitted = centres, True


class Policy(nn.Module):
    """Predicts a chunk of actions at each frame of `obs`, which is `[B, horizon, tokens, width]`.

    It returns the actions `[B, horizon, chunk, actions]`, the loss if it is given a target, and
    the weights with which it mixed the codebook's entries.
    """

    def __init__(self, horizon: int, tokens: int, width: int, chunk: int, actions: int) -> None:
        super().__init__()
        self.horizon, self.tokens, self.chunk = horizon, tokens, chunk
        self.action_mean, self.action_std = torch.zeros(actions), torch.ones(actions)
        self.codebook = Codebook(16)
        self.look = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Flatten(2))
        self.memory = nn.GRU(32 * tokens, 128, batch_first=True)
        self.choose, self.correct = nn.Linear(128, 16), nn.Linear(128, chunk * actions)

    def forward(self, obs: Tensor, goal: None, target: Tensor | None) -> tuple:
        states, _ = self.memory(self.look(obs))
        codes, centres = self.choose(states).softmax(-1), self.codebook.centres
        actions = codes @ centres + self.correct(states) * centres.std(0)
        actions = actions.unflatten(-1, (self.chunk, -1))
        return actions, None if target is None else F.mse_loss(actions[:, -1], target), codes


def act(policy: Policy, obs: Tensor) -> Tensor:
    """Return the actions `[B, chunk, actions]` for the latest frame. The bundle calls this."""
    return policy(obs, None, None)[0][:, -1]
