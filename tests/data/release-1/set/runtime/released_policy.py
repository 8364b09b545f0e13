import torch
from torch import nn


class Policy(nn.Module):
    """Predict two actions from the mean and the extremes of each input."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4)

    def forward(self, *inputs):
        rows = [each.flatten(1).float() for each in inputs]
        summary = sum(torch.stack([r.mean(1), r.amin(1), r.amax(1)], 1) for r in rows)
        return self.linear(summary).reshape(-1, 2, 2)
