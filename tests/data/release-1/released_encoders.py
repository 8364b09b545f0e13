import torch.nn.functional as F
from torch import nn


class Blocks(nn.Module):
    def __init__(self, cells):
        super().__init__()
        self.cells = cells

    def forward(self, pixels):
        return F.adaptive_avg_pool2d(pixels, self.cells).flatten(2).transpose(1, 2)


def blocks(cells=2):
    return Blocks(cells)


def head():
    return lambda rows: {"mean": rows.sum(1), "logvar": -rows.abs().mean(1)}
