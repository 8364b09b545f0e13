"""The demo's simulated task: steer a blue hand onto a red target, seeing only pixels.

The module also records demonstrations of the task, runs policies on it and draws their rollouts.
"""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from latentcache._util.types import Array

SIZE = 56
"""The height and width of a frame, in pixels."""
_RECORDED_STEPS, _ROLLOUT_STEPS = 7, 24
# The table is a unit square, so these lengths are fractions of its width.
_TARGET_RADIUS = 0.08
_HAND_RADIUS = 0.06
_SPEED = 0.08
_MARGIN = 0.1
_MIN_START_DISTANCE = 0.3
_BEIGE, _RED, _BLUE = (236, 232, 222), (214, 52, 44), (30, 80, 200)
_GREY, _GREEN = (60, 60, 66), (20, 130, 70)
_TILE, _GAP, _TITLE = 300, 16, 56
"""In the picture of the rollouts, these are the pixels of a tile, a gap and a row's title."""
_TRIALS_SHOWN = 6


class ReachEnv:
    """Several independent copies of the task. `hand` and `target` are positions, `[copies, 2]`."""

    def __init__(self, copies: int, rng: np.random.Generator) -> None:
        self.hand, self.target = rng.uniform(_MARGIN, 1 - _MARGIN, (2, copies, 2))
        while (near := self.distance() < _MIN_START_DISTANCE).any():
            self.hand[near] = rng.uniform(_MARGIN, 1 - _MARGIN, (near.sum(), 2))

    def distance(self) -> Array:
        """Return each hand's distance from its target."""
        return np.asarray(np.linalg.norm(self.target - self.hand, axis=1))

    def expert_action(self) -> Array:
        """Return the actions that move straight to the targets, without overshooting them."""
        scale = np.maximum(self.distance(), _SPEED)
        return np.asarray((self.target - self.hand) / scale[:, None])

    def step(self, action: Array) -> None:
        """Move the hands. An action is a velocity in x and y, each from -1 to 1."""
        self.hand = (self.hand + _SPEED * action.clip(-1, 1)).clip(_HAND_RADIUS, 1 - _HAND_RADIUS)

    def render(self, size: int = SIZE) -> Array:
        """Draw every copy, as uint8 RGB `[copies, size, size, 3]`."""
        grid = (np.stack(np.meshgrid(np.arange(size), np.arange(size)), -1) + 0.5) / size
        image = np.broadcast_to(np.array(_BEIGE, float), (len(self.hand), size, size, 3))
        discs = (self.target, _TARGET_RADIUS, _RED), (self.hand, _HAND_RADIUS, _BLUE)
        for centres, radius, colour in discs:
            inside = radius - np.linalg.norm(grid - centres[:, None, None], axis=-1)
            # Blending over the width of one pixel smooths the edge of the disc.
            image = image + (inside * size + 0.5).clip(0, 1)[..., None] * (colour - image)
        return image.round().astype(np.uint8)


def record(folder: Path, episodes: int, rng: np.random.Generator) -> None:
    """Write the expert's demonstrations into `folder`, as `frames.npy` and `actions.npy`.

    Noise is added to the action that is executed, but not to the one that is recorded. The data
    therefore shows how to recover from a mistake.
    """
    task = ReachEnv(episodes, rng)
    frames = [task.render()]
    actions = []
    for _ in range(_RECORDED_STEPS):
        actions.append(task.expert_action())
        task.step(actions[-1] + rng.normal(0, 0.8, (episodes, 2)))
        frames.append(task.render())
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "frames.npy", np.stack(frames, axis=1))
    np.save(folder / "actions.npy", np.stack(actions, axis=1).astype(np.float32))


class Rollouts(NamedTuple):
    """What one policy did in each trial."""

    paths: Array
    """The positions of the hand, as `[trials, steps + 1, 2]`."""
    reached: Array
    """Whether the hand reached the target, as `[trials]`."""


def roll_out(
    start: ReachEnv, policy: Callable[[Array], Array], reset: Callable[[], None] = lambda: None
) -> Rollouts:
    """Run one trial from each copy in `start`, until the hand reaches the target or time is up.

    `policy` maps a frame to an action, and `reset` is called before each trial.
    """
    paths = np.empty((len(start.hand), _ROLLOUT_STEPS + 1, 2))
    for trial, path in enumerate(paths):
        reset()
        task = copy.copy(start)
        task.hand, task.target = start.hand[[trial]], start.target[[trial]]
        path[0] = task.hand[0]
        for step in range(1, len(path)):
            if task.distance()[0] > _TARGET_RADIUS:
                task.step(policy(task.render()[0]))
            path[step] = task.hand[0]
    return Rollouts(paths, np.linalg.norm(start.target - paths[:, -1], axis=1) <= _TARGET_RADIUS)


def draw_rollouts(file: Path, start: ReachEnv, rollouts: Mapping[str, Rollouts]) -> None:
    """Save a picture with a titled row for each policy, and a tile for each of the first trials.

    The first trials are shown whether or not they succeeded.
    """
    scenes = start.render(_TILE)[:_TRIALS_SHOWN]
    size = len(scenes) * (_TILE + _GAP) + _GAP, len(rollouts) * (_TILE + _TITLE) + _GAP
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(28)
    for row, (title, (paths, reached)) in enumerate(rollouts.items()):
        top = row * (_TILE + _TITLE) + _TITLE
        draw.text((_GAP, top - 40), f"{title}: {reached.sum()} of {len(reached)}", _GREY, font)
        for column, scene in enumerate(scenes):
            corner = _GAP + column * (_TILE + _GAP), top
            image.paste(Image.fromarray(scene), corner)
            points = [(x, y) for x, y in (paths[column] * _TILE + corner).tolist()]
            colour = _GREEN if reached[column] else _GREY
            draw.line(points, colour, width=4, joint="curve")
            draw.circle(points[-1], 8, colour)
    image.reduce(2).save(file)  # Drawing at twice the final size gives smooth lines.
