"""All that the page says of one key."""

from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array, Json
from latentcache.reporting import patches
from latentcache.reporting.frames import Frames
from latentcache.reporting.health import Components, Health
from latentcache.reporting.probes import ProbeSuite
from latentcache.reporting.subsample import Draw, evenly, frames_of, pick, read, shuffled
from latentcache.store.snapshot import Snapshot, StoredKey

_TILES, _PATHS, _POINTS_A_PATH, _POINTS_IN_THE_CLOUD = 6, 5, 100, 600
_ROWS_FOR_COLOURS, _VALUES_FOR_COLOURS = 64, 1 << 23


class Tile(NamedTuple):
    episode: int
    frame: int
    seen: Array | None
    colours: Array | None


class Map(NamedTuple):
    """Rows along their first two principal components."""

    cloud: Array
    paths: dict[int, Array]
    """By episode."""
    shares: Array


@dataclass(frozen=True)
class Study:
    rows: StoredKey
    logvar: StoredKey | None = None
    health: Health | None = None
    map: Map | None = None
    tiles: list[Tile] = field(default_factory=list)

    def warnings(self) -> list[str]:
        unit, present = self.rows.snapshot.manifest.unit, self.rows.present
        found = list(self.health.warnings(unit)) if self.health else []
        if not present.all():
            found.append(f"It has only {present.sum():,} of the cache's {len(present):,} {unit}s.")
        return found

    def summary(self) -> Json:
        nbytes = sum(rows.nbytes for rows in filter(None, (self.rows, self.logvar)))
        health = asdict(self.health) if self.health else {}
        return {"bytes": nbytes, **health, "warnings": self.warnings()}


def subjects(snapshot: Snapshot) -> list[StoredKey]:
    """The keys of latents. A posterior's mean stands for its log-variance too."""
    keys = set(filter(snapshot.is_latent, snapshot.keys)) - {*snapshot.posteriors.values()}
    return [snapshot.rows(key) for key in sorted(keys)]


def study(rows: StoredKey, trial: ProbeSuite, frames: Frames) -> Study:
    snapshot, positions = rows.snapshot, shuffled(rows, np.flatnonzero(rows.present))
    logvar = snapshot.rows(key) if (key := snapshot.posteriors.get(rows.key)) else None
    if rows.stream.kind == "texts" or not len(positions):
        return Study(rows, logvar)
    draw = Draw.of(rows, pick(rows, positions))
    components = Components.of(draw.values, 2)
    is_paired = logvar and logvar.spec.shape == rows.spec.shape
    health = Health.of(rows, draw, components, logvar if is_paired else None)
    shown = trial.positions if rows in trial.keys else positions
    paths = {
        int(snapshot.numbers[at]): components.project(
            draw.others(rows, {at: evenly(rows.counts[at], _POINTS_A_PATH)})
        )
        for at in sorted(shown[:_PATHS])
        if rows.counts[at] > 1
    }
    cloud = components.project(draw.values[evenly(len(draw.values), _POINTS_IN_THE_CLOUD)])
    return Study(
        rows=rows,
        logvar=logvar,
        health=health,
        map=Map(cloud, paths, components.shares[:2]),
        tiles=_tiles(rows, draw, shown, frames),
    )


def _tiles(rows: StoredKey, draw: Draw, positions: Array, frames: Frames) -> list[Tile]:
    def grids_of(some: list[tuple[int, Array]]) -> Array | None:
        pieces = [piece for at, places in some for piece in read(rows, {at: places})]
        return patches.as_grids(rows, np.concatenate(pieces).reshape(-1, *rows.spec.shape))

    every = [(at, place[None]) for at, places in draw.picks.items() for place in places]
    most = min(_ROWS_FOR_COLOURS, max(_TILES, _VALUES_FOR_COLOURS // len(draw.variance)))
    others = grids_of([every[at] for at in evenly(len(every), most)])
    each = 1 if rows.stream.kind == "samples" else _TILES // min(len(positions), 2)
    tiles = []
    for at in sorted(positions[: _TILES // each]):
        places = evenly(rows.counts[at], each)
        numbers, first = np.unique(frames_of(rows, at, places), return_index=True)
        grids = grids_of([(at, places[first])])
        colours = None if grids is None or others is None else patches.colour(grids, others)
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
