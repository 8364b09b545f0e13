"""The demo's policy. Its bundle gets a copy of this file."""

from torch import nn


class Head(nn.Sequential):
    """From a grid of features, `[B, cells, width]`, to an action."""

    def __init__(self, cells: int, width: int, actions: int) -> None:
        super().__init__(
            nn.Linear(width, 64),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(cells * 64, 256),
            nn.GELU(),
            nn.Linear(256, actions),
        )
