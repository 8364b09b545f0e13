"""Trajectories in two dimensions, as SVG."""

import numpy as np

from latentcache._util.types import Array
from latentcache.reporting.markup import Html, tag
from latentcache.reporting.summary import Map

_WIDTH, _HEIGHT, _MARGIN = 540, 280, 10
_SMOOTHING = 0.04
"""The deviation of the Gaussian that smooths a path, as a share of its length."""
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
"""Okabe and Ito's, which colour-blind readers tell apart."""
_HOW = ", raw and smoothed, with a dot at the start, among other rows"


def trajectories(found: Map, unit: str) -> Html:
    every = np.concatenate([found.cloud, *found.paths.values()])
    low, reach = every.min(0), np.ptp(every, axis=0)
    room = np.array([_WIDTH, _HEIGHT]) - 2 * _MARGIN

    def place(points: Array) -> list[list[float]]:
        shares = np.where(reach > 0, (points - low) / np.where(reach > 0, reach, 1), 0.5)
        return list((_MARGIN + shares * room).round(1).tolist())

    dots = "".join(f"M{x} {y}h0" for x, y in place(found.cloud))
    marks, legend = [tag("path", d=dots, class_="cloud")], []
    for (number, path), colour in zip(found.paths.items(), _COLOURS, strict=False):
        smooth = place(_smooth(path))
        for points, kind in ((place(path), "raw"), (smooth, None)):
            line, title = " ".join(f"{x},{y}" for x, y in points), tag("title", f"{unit} {number}")
            marks.append(tag("polyline", title, points=line, stroke=colour, class_=kind))
        marks.append(tag("circle", cx=smooth[0][0], cy=smooth[0][1], r=4, fill=colour))
        legend += [" ", tag("b", str(number), style=f"color:{colour}")]
    across, down = found.shares
    return tag(
        "figure",
        tag("svg", marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Trajectories"),
        tag(
            "figcaption",
            [unit.title() + "s" * (len(found.paths) > 1), legend, _HOW] if legend else "Rows",
            f". These two principal components hold {across:.0%} and {down:.0%} of the variance.",
        ),
    )


def _smooth(path: Array) -> Array:
    along = np.linspace(0, 1, len(path))
    weights = np.exp(-0.5 * ((along[:, None] - along) / _SMOOTHING) ** 2)
    return np.asarray(weights @ path / weights.sum(1, keepdims=True))
