"""A small simulated task: steer a blue hand onto a red target, seeing only pixels."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

Points = NDArray[np.float64]
Frames = NDArray[np.uint8]
Policy = Callable[[Frames], Points]
"""From a frame to a velocity, `[2]`, within -1..1."""

SIZE = 56
TARGET_RADIUS = 0.08
_HAND_RADIUS = 0.06
_SPEED = 0.08
_MARGIN = 0.1
_NEAREST_START = 0.3
_TABLE, _TARGET, _HAND = (236, 232, 222), (214, 52, 44), (30, 80, 200)


class ReachEnv:
    """Many copies of the task, on a unit square."""

    def __init__(self, copies: int, rng: np.random.Generator) -> None:
        self.hand, self.target = rng.uniform(_MARGIN, 1 - _MARGIN, (2, copies, 2))
        while (near := self.distance() < _NEAREST_START).any():
            self.hand[near] = rng.uniform(_MARGIN, 1 - _MARGIN, (near.sum(), 2))

    def distance(self) -> Points:
        return np.asarray(np.linalg.norm(self.target - self.hand, axis=1))

    def expert(self) -> Points:
        pace = np.maximum(self.distance(), _SPEED)
        return np.asarray((self.target - self.hand) / pace[:, None])

    def step(self, action: Points) -> None:
        self.hand = (self.hand + _SPEED * action.clip(-1, 1)).clip(_HAND_RADIUS, 1 - _HAND_RADIUS)

    def render(self, size: int = SIZE) -> Frames:
        grid = (np.stack(np.meshgrid(np.arange(size), np.arange(size)), -1) + 0.5) / size
        image = np.broadcast_to(np.array(_TABLE, float), (len(self.hand), size, size, 3))
        discs = (self.target, TARGET_RADIUS, _TARGET), (self.hand, _HAND_RADIUS, _HAND)
        for centres, radius, colour in discs:
            inside = radius - np.linalg.norm(grid - centres[:, None, None], axis=-1)
            image = image + (inside * size + 0.5).clip(0, 1)[..., None] * (colour - image)
        return image.round().astype(np.uint8)


def record(folder: Path, episodes: int, steps: int, rng: np.random.Generator) -> None:
    """Write `frames.npy` and `actions.npy`.

    The hand is jostled while the expert's clean action is recorded, so that the data shows how
    to recover from a mistake.
    """
    task = ReachEnv(episodes, rng)
    frames, actions = [task.render()], []
    for _ in range(steps):
        actions.append(task.expert())
        task.step(actions[-1] + rng.normal(0, 0.8, (episodes, 2)))
        frames.append(task.render())
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "frames.npy", np.stack(frames, axis=1))
    np.save(folder / "actions.npy", np.stack(actions, axis=1).astype(np.float32))


def roll_out(
    start: ReachEnv, begin: Callable[[], Policy], steps: int
) -> tuple[Points, NDArray[np.bool_]]:
    """Drive each copy until it arrives. Returns the paths, `[N, steps + 1, 2]`, and who did."""
    paths, arrived = np.empty((len(start.hand), steps + 1, 2)), []
    for at, path in enumerate(paths):
        task, policy = copy.copy(start), begin()
        task.hand, task.target = start.hand[[at]], start.target[[at]]
        path[:] = task.hand
        for step in range(1, steps + 1):
            if task.distance()[0] > TARGET_RADIUS:
                task.step(policy(task.render()[0]))
            path[step] = task.hand[0]
        arrived.append(task.distance()[0] <= TARGET_RADIUS)
    return paths, np.array(arrived)


_TILE, _GAP, _TITLE, _COLUMNS = 300, 16, 56, 6
_INK, _REACHED = (60, 60, 66), (20, 130, 70)


def draw_rollouts(
    file: Path, start: ReachEnv, rollouts: Mapping[str, tuple[Points, NDArray[np.bool_]]]
) -> None:
    """Draw the first trials, whatever their outcome."""
    scenes = start.render(_TILE)[:_COLUMNS]
    size = len(scenes) * (_TILE + _GAP) + _GAP, len(rollouts) * (_TILE + _TITLE) + _GAP
    image = Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(28)
    for row, (title, (paths, reached)) in enumerate(rollouts.items()):
        top = row * (_TILE + _TITLE) + _TITLE
        draw.text((_GAP, top - 40), f"{title}: {reached.sum()} of {len(reached)}", _INK, font)
        for column, scene in enumerate(scenes):
            corner = _GAP + column * (_TILE + _GAP), top
            image.paste(Image.fromarray(scene), corner)
            points = [(x, y) for x, y in (paths[column] * _TILE + corner).tolist()]
            colour = _REACHED if reached[column] else _INK
            draw.line(points, colour, width=4, joint="curve")
            draw.circle(points[-1], 8, colour)
    image.reduce(2).save(file)  # Drawn at twice the size, for smooth lines.
