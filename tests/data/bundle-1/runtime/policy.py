
import torch
from torch import nn

from nets.layers import squash


class Head(nn.Module):
    """Every value of every input counts."""

    def __init__(self, width, shape):
        super().__init__()
        self.width, self.shape = width, list(shape)
        self.linear = nn.Linear(width, torch.Size(shape).numel())

    def forward(self, *inputs):
        joined = torch.cat([each.reshape(len(each), -1).float() for each in inputs], 1)
        return squash(self.linear(joined)).reshape(-1, *self.shape)


class Shifted(Head):
    def forward(self, *inputs):
        return super().forward(*inputs) + self.shift["all"]
