"""Rollouts as one picture: a row for each policy, a tile for each trial."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from latentcache.demo.env import Points, ReachEnv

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
