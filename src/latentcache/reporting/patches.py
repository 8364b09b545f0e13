"""Colouring the places in a latent by their first three principal components."""

import math

import numpy as np

from latentcache._util.types import Array
from latentcache.encoders.settings import parse_grid
from latentcache.reporting.health import Components
from latentcache.store.snapshot import StoredKey

_SAME_SHAPE = 0.15
"""How far the logarithms of a grid's and a frame's proportions may differ."""


def as_grids(rows: StoredKey, latents: Array) -> Array | None:
    """From `[N, ...]` to `[N, rows, columns, channels]`. None if a row has no places."""
    stream, shape = rows.stream, rows.spec.shape
    entry = rows.snapshot.manifest.encoders.get(stream.encoder or "")
    recipe = entry.recipe if entry else {}
    size = stream.reads.get("size") or recipe.get("size")
    if not size and (size := stream.frame_size) and recipe.get("rotate") in (90, 270):
        size = size[::-1]

    def misfit(height: int, width: int) -> float:
        return abs(math.log(height / width * (size[1] / size[0] if size else 1)))

    if len(shape) == 3:
        is_last = misfit(*shape[:2]) < misfit(*shape[1:])
        return latents if is_last else latents.transpose(0, 2, 3, 1)
    if len(shape) != 2 or shape[0] < 4 or stream.kind == "samples":
        return None
    if not (grid := parse_grid(str(recipe.get("pool")))):
        heights = (height for height in range(1, shape[0] + 1) if shape[0] % height == 0)
        grid = min(((h, shape[0] // h) for h in heights), key=lambda each: misfit(*each))
        if recipe.get("pool") != "patches" and misfit(*grid) > _SAME_SHAPE:
            return None
    return latents.reshape(len(latents), *grid, -1)


def colour(grids: Array, others: Array) -> Array:
    """As uint8 RGB, by components and ranges that all of `others` share.

    The means of each place and of each frame are taken off first. Otherwise the colours would show
    mostly where a patch lies, and which frame it is in.
    """
    grids, others = (each - each.mean((1, 2), keepdims=True) for each in (grids, others))
    usual = others.mean(0)
    places = (others - usual).reshape(-1, others.shape[-1])
    places = np.random.default_rng(0).permutation(places)
    components = Components.of(places, 3)
    reach = np.quantile(np.abs(components.project(places)), 0.98, axis=0)
    levels = components.project(grids - usual) / np.where(reach > 0, reach, 1)
    return np.asarray(127.5 + 127.5 * levels.clip(-1, 1)).round().astype(np.uint8)
