"""The source's frames, as an encoder was given them."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.encoders.settings import Settings
from latentcache.errors import LatentCacheError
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
