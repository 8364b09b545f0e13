"""A few frames as the encoder saw them, each with a picture of its latent's patches."""

import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.encoders.settings import Settings, parse_grid
from latentcache.errors import LatentCacheError
from latentcache.reporting.subsample import Components, Draw, evenly, frames_of, read
from latentcache.scan.freshness import scan_if_unchanged
from latentcache.scan.location import reopen
from latentcache.scan.scanner import SourceChanged, read_frames
from latentcache.sources import Source
from latentcache.store.snapshot import Snapshot, StoredKey
from latentcache.store.tables import unpack_json


class Frames:
    """Gives only frames that are still the ones behind the rows."""

    def __init__(self, snapshot: Snapshot, path: Path) -> None:
        self.notes: list[str] = []
        self._snapshot = snapshot
        self._source: Source | None = None
        if snapshot.manifest.source["imported"]:
            return
        try:
            self._source = reopen(snapshot.manifest, path).source
        except LatentCacheError as error:
            cause = text.first_line(error) if path.exists() else f"The source is not at {path}."
            self.notes.append(f"{cause} For frames beside the latents, give --source.")

    def seen(self, rows: StoredKey, position: int, frames: Array) -> list[Array] | None:
        """As uint8 `[H, W, 3]`, turned and resized. `frames` rise."""
        stream, snapshot, source = rows.stream, self._snapshot, self._source
        if not (source and stream.camera and stream.encoder) or stream.parent:
            return None
        from latentcache.encoders.preprocess import prepare

        settings = Settings.from_recipe(snapshot.manifest.encoders[stream.encoder].recipe)

        def ready(pixels: Array) -> Array:
            planes = prepare(pixels, settings.size_for(stream.reads), settings)
            return np.asarray(planes.round().clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1))

        name = unpack_json(snapshot.table["names"])[position]
        episode = next((episode for episode in source.episodes if episode.name == name), None)
        if episode and (scanner := scan_if_unchanged(source, episode, [rows], position)):
            with suppress(LatentCacheError, SourceChanged):
                if stream.kind == "samples":
                    return [ready(next(source.frames(episode, stream.camera)))[0]]
                pieces = read_frames(scanner, episode, stream.camera, ready, frames)
                return [frame for piece in pieces for frame in piece]
        note = "Some frames are not shown, as the source no longer has those that were encoded."
        self.notes += [note] * (note not in self.notes)
        return None

    def close(self) -> None:
        if self._source:
            self._source.close()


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


_TILES = 6
_ROWS_FOR_COLOURS, _VALUES_FOR_COLOURS = 64, 1 << 23


class Tile(NamedTuple):
    episode: int
    frame: int
    seen: Array | None
    colours: Array | None


def make_tiles(rows: StoredKey, draw: Draw, positions: Array, frames: Frames) -> list[Tile]:
    def grids_of(some: list[tuple[int, Array]]) -> Array | None:
        pieces = [piece for at, places in some for piece in read(rows, {at: places})]
        return as_grids(rows, np.concatenate(pieces).reshape(-1, *rows.spec.shape))

    every = [(at, place[None]) for at, places in draw.picks.items() for place in places]
    most = min(_ROWS_FOR_COLOURS, max(_TILES, _VALUES_FOR_COLOURS // len(draw.variance)))
    others = grids_of([every[at] for at in evenly(len(every), most)])
    each = 1 if rows.stream.kind == "samples" else _TILES // min(len(positions), 2)
    tiles = []
    for at in sorted(positions[: _TILES // each]):
        places = evenly(rows.counts[at], each)
        numbers, first = np.unique(frames_of(rows, at, places), return_index=True)
        grids = grids_of([(at, places[first])])
        colours = None if grids is None or others is None else colour(grids, others)
        seen = frames.seen(rows, at, numbers)
        tiles += [
            Tile(
                int(rows.snapshot.numbers[at]),
                frame,
                None if seen is None else seen[n],
                None if colours is None else colours[n],
            )
            for n, frame in enumerate(numbers.tolist())
            if seen is not None or colours is not None
        ]
    return tiles
