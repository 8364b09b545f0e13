"""Prepares a few frames as the encoder saw them, each with a picture of its latent's patches."""

import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.encoders.settings import Settings, parse_grid
from latentcache.errors import LatentCacheError
from latentcache.pipeline.tiles import read_cameras
from latentcache.reporting.subsample import PCA, Subsample, evenly_spaced, frame_numbers, read_rows
from latentcache.scan.freshness import scan_if_unchanged
from latentcache.scan.location import reopen
from latentcache.scan.scanner import SourceChanged
from latentcache.sources import Source
from latentcache.store.snapshot import Snapshot, StoredKey
from latentcache.store.tables import unpack_json

_PREVIEWS = 6
_MAX_REFERENCE_ROWS, _MAX_REFERENCE_VALUES = 64, 1 << 23
"""These limit the reference latents, from which the colour scale is computed."""
_ASPECT_TOLERANCE = 0.15
"""How far the logarithms of a grid's and a frame's aspect ratios may differ."""


class FramePreview(NamedTuple):
    """The pictures of one frame, as uint8 RGB. At least one of the two is present."""

    episode: int
    frame: int
    image: Array | None
    """The frame as the encoder saw it, or None if the source cannot supply it."""
    patches: Array | None
    """One pixel for each patch of the latent, or None if the latent is not a grid."""


class SourceFrames:
    """Reads frames from a cache's source, provided that they are still those that were encoded.

    A source that is missing or changed raises no error. `notes` gets a sentence about it instead.
    """

    def __init__(self, snapshot: Snapshot, path: Path) -> None:
        self.notes: list[str] = []
        self._source: Source | None = None
        if snapshot.manifest.source["imported"]:
            return
        try:
            self._source = reopen(snapshot.manifest, path).source
        except LatentCacheError as error:
            cause = text.first_line(error) if path.exists() else f"The source is not at {path}."
            self.notes.append(f"{cause} For frames beside the latents, give --source.")

    def read(self, stored: StoredKey, position: int, frames: Array) -> list[Array] | None:
        """Return frames of one episode, flipped, rotated and resized as they were for `stored`.

        `frames` must be in ascending order. Each image is uint8 `[H, W, 3]`. The result is None if
        the frames are unavailable, or if the key was not encoded from a camera.
        """
        stream, source = stored.stream, self._source
        if not (source and stream.camera and stream.encoder) or stream.parent:
            return None
        from latentcache.encoders.preprocess import prepare_cameras

        settings = Settings.from_recipe(stored.snapshot.manifest.encoders[stream.encoder].recipe)

        def preprocess(*pixels: Array) -> Array:
            planes = prepare_cameras(pixels, settings.size_for(stream.reads), settings)
            return np.asarray(planes.round().clip(0, 255).astype(np.uint8).transpose(0, 2, 3, 1))

        name = unpack_json(stored.snapshot.table["names"])[position]
        episode = next((episode for episode in source.episodes if episode.name == name), None)
        if episode and (scanner := scan_if_unchanged(source, episode, [stored], position)):
            with suppress(LatentCacheError, SourceChanged):
                if stream.kind == "samples":
                    # A labelled sample has several images and one row. Show its first image.
                    return [preprocess(next(source.frames(episode, stream.camera)))[0]]
                chunks = read_cameras(scanner, episode, stream.cameras, preprocess, frames)
                return [frame for chunk in chunks for frame in chunk]
        note = "Some frames are not shown, as the source no longer has those that were encoded."
        self.notes.append(note)
        return None

    def close(self) -> None:
        if self._source:
            self._source.close()


def preview_frames(
    stored: StoredKey, sample: Subsample, positions: Array, source: SourceFrames
) -> list[FramePreview]:
    """Preview evenly spaced frames of the first two episodes, or the first labelled samples."""
    # The reference latents are spread over the whole subsample.
    sampled = [(at, row[None]) for at, rows in sample.indices.items() for row in rows]
    limit = min(_MAX_REFERENCE_ROWS, max(_PREVIEWS, _MAX_REFERENCE_VALUES // len(sample.variance)))
    reference = _read_grids(stored, [sampled[n] for n in evenly_spaced(len(sampled), limit)])
    per_episode = 1 if stored.stream.kind == "samples" else _PREVIEWS // min(len(positions), 2)
    previews = []
    for position in sorted(positions[: _PREVIEWS // per_episode]):
        rows = evenly_spaced(stored.counts[position], per_episode)
        # Clips may overlap, so the frames of their rows can repeat or be out of order.
        frames, first = np.unique(frame_numbers(stored, position, rows), return_index=True)
        grids = _read_grids(stored, [(position, rows[first])])
        colours = None if grids is None or reference is None else _colour(grids, reference)
        images = source.read(stored, position, frames)
        episode = int(stored.snapshot.numbers[position])
        for n, frame in enumerate(frames.tolist()):
            image = None if images is None else images[n]
            patches = None if colours is None else colours[n]
            if image is not None or patches is not None:
                previews.append(FramePreview(episode, frame, image, patches))
    return previews


def _read_grids(stored: StoredKey, indices: list[tuple[int, Array]]) -> Array | None:
    """Read latents as `[N, height, width, channels]`, or return None if they are not grids.

    `indices` pairs an episode's position with some of its rows. A cache does not record how the
    patches of a latent are arranged, so the arrangement is inferred from the frame's aspect ratio.
    """
    stream, shape = stored.stream, stored.spec.shape
    chunks = [chunk for position, rows in indices for chunk in read_rows(stored, {position: rows})]
    latents = np.concatenate(chunks).reshape(-1, *shape)
    entry = stored.snapshot.manifest.encoders.get(stream.encoder or "")
    recipe = entry.recipe if entry else {}
    size = stream.reads.get("size") or recipe.get("size")
    if not size and stream.frame_size:
        size = stream.frame_size[::-1] if recipe.get("rotate") in (90, 270) else stream.frame_size

    def aspect_error(grid: tuple[int, ...]) -> float:
        return abs(math.log(grid[0] / grid[1] * (size[1] / size[0] if size else 1)))

    if len(shape) == 3:
        is_channels_last = aspect_error(shape[:2]) < aspect_error(shape[1:])
        return latents if is_channels_last else latents.transpose(0, 2, 3, 1)
    if len(shape) != 2 or shape[0] < 4 or stream.kind == "samples":
        return None
    # The latent is `[tokens, channels]`. Unless the pooling names the grid, try every factor.
    if not (grid := parse_grid(str(recipe.get("pool")))):
        heights = (height for height in range(1, shape[0] + 1) if shape[0] % height == 0)
        grid = min(((height, shape[0] // height) for height in heights), key=aspect_error)
        if recipe.get("pool") != "patches" and aspect_error(grid) > _ASPECT_TOLERANCE:
            return None
    return latents.reshape(len(latents), *grid, -1)


def _colour(grids: Array, reference: Array) -> Array:
    """Map each patch's first three principal components to uint8 red, green and blue.

    The components and their ranges come from the `reference` grids, so that a colour means the same
    in every frame. The mean of each frame and of each grid cell is subtracted first. Otherwise the
    colours would mostly show which frame a patch is in, and where in the grid it lies.
    """
    grids, reference = (each - each.mean((1, 2), keepdims=True) for each in (grids, reference))
    cell_means = reference.mean(0)
    patches = (reference - cell_means).reshape(-1, reference.shape[-1])
    # The PCA takes evenly spaced patches, which could all come from the same few cells.
    patches = np.random.default_rng(0).permutation(patches)
    pca = PCA.fit(patches, 3)
    scale = np.quantile(np.abs(pca.project(patches)), 0.98, axis=0)
    levels = pca.project(grids - cell_means) / np.where(scale > 0, scale, 1)
    return np.asarray(127.5 + 127.5 * levels.clip(-1, 1)).round().astype(np.uint8)
