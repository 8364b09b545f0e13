"""A PushT policy that finds the block in the image's latents, and plans from the block's view.

Points of the table are complex numbers here, so multiplying by a unit number rotates them. A
*pose* is the block's position and its direction, which is such a unit number.
"""

import math

import torch
from torch import Tensor, nn

TABLE = 512  # The side of the table, in the simulator's units.
CHUNK = 16
MOVE = 48  # The typical length of a move, which the planner gets as 1.
GOAL = 256 + 256j, complex(math.cos(math.pi / 4), math.sin(math.pi / 4))
# The ends of the T's bar and stem, and their joint, relative to the block's pose.
KEYPOINTS = torch.tensor([-45 + 15j, 45 + 15j, 105j, 15j])

Pose = tuple[Tensor, Tensor]


def as_points(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.contiguous())


def keypoints_at(pose: Pose) -> Tensor:
    position, direction = pose
    return position[:, None] + direction[:, None] * KEYPOINTS


def fit_pose(keypoints: Tensor) -> Pose:
    """Return the pose whose keypoints are nearest to these, by least squares."""
    direction = (keypoints * (KEYPOINTS - KEYPOINTS.mean()).conj()).sum(1).sgn()
    return keypoints.mean(1) - direction * KEYPOINTS.mean(), direction


class Locator(nn.Module):
    """Finds the block's keypoints. Each patch predicts all of them, and its own weight for each."""

    def __init__(self, side: int, channels: int, width: int = 64) -> None:
        super().__init__()
        self.side = side
        self.embed = nn.Linear(channels, width)
        self.mix = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.predict = nn.Conv2d(width, 3 * len(KEYPOINTS), 1)
        centres = (torch.arange(side) + 0.5) * TABLE / side
        self.register_buffer("centres", torch.cartesian_prod(centres, centres).flip(1))

    def forward(self, patches: Tensor) -> Tensor:
        features = self.embed(patches).unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)
        features = nn.functional.gelu(features)
        for layer in self.mix:
            features = features + nn.functional.gelu(layer(features))
        weight, right, down = self.predict(features).flatten(2).chunk(3, dim=1)
        guesses = as_points(self.centres) + torch.complex(right, down) * (TABLE / self.side)
        return (guesses * weight.softmax(2)).sum(2)


class Planner(nn.Module):
    """Turns noise into the pusher's next moves, by flow matching.

    All its points are relative to the block's pose, so a push that was shown at one place of the
    table is learnt for all places.
    """

    def __init__(self, width: int = 256, depth: int = 3) -> None:
        super().__init__()
        inputs = 4 + 4 * len(KEYPOINTS)
        self.embed = nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width))
        self.first = nn.Linear(2 * CHUNK + 1, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 2 * width),
                nn.SiLU(),
                nn.Linear(2 * width, width),
            )
            for _ in range(depth)
        )
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * CHUNK))

    def forward(self, scene: Tensor, moves: Tensor, time: Tensor) -> Tensor:
        """Return the velocity of `moves` on their way from noise at time 0 to a plan at time 1."""
        before, now, goal = scene[:, :1], scene[:, 1:2], scene[:, 2:]
        error = torch.view_as_real(goal - KEYPOINTS)
        parts = [now / 64, (now - before) / 16, goal / 128]
        # The last few units of the error decide the score, so they get inputs of their own.
        inputs = torch.cat([*map(torch.view_as_real, parts), (error / 16).tanh()], 1).flatten(1)
        hidden = self.embed(inputs) + self.first(torch.cat([moves, 4 * time - 2], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden)

    def sample(self, scene: Tensor, steps: int = 10) -> Tensor:
        moves = torch.randn(len(scene), 2 * CHUNK)
        for step in range(steps):
            moves = moves + self(scene, moves, torch.full((len(scene), 1), step / steps)) / steps
        return as_points(moves.unflatten(1, (CHUNK, 2))) * MOVE


def describe_scene(pose: Pose, pusher: Tensor) -> Tensor:
    """Return the pusher's last two positions and the goal's keypoints, relative to `pose`."""
    position, direction = pose
    goal = (GOAL[0] + GOAL[1] * KEYPOINTS).expand(len(position), -1)
    return (torch.cat([as_points(pusher), goal], 1) - position[:, None]) / direction[:, None]


class Policy(nn.Module):
    def __init__(self, side: int, channels: int) -> None:
        super().__init__()
        self.locator, self.planner = Locator(side, channels), Planner()

    def forward(self, patches: Tensor, pusher: Tensor) -> Tensor:
        """Return the next `CHUNK` targets of the pusher, relative to its position."""
        pose = fit_pose(self.locator(patches))
        moves = self.planner.sample(describe_scene(pose, pusher))
        return torch.view_as_real(moves * pose[1][:, None])
