"""One version of a cache with its tables read, which is what `push` and `pull` compare."""

from dataclasses import dataclass, replace

from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.tables import (
    CachedEpisode,
    IndexEntry,
    episodes_to_table,
    index_to_table,
    pack_json,
    table_to_episodes,
)


@dataclass(frozen=True, kw_only=True)
class Contents:
    """A manifest and its tables. If they disagree, the tables here count, and not its digests."""

    manifest: Manifest
    episodes: list[CachedEpisode]
    unselected: list[str]
    """The names of the source's episodes that the cache does not hold."""
    indexes: dict[str, dict[int, IndexEntry]]
    """Each stream's index, by the stream's name and then by uid."""

    @classmethod
    def read(cls, folder: CacheDir, manifest: Manifest) -> "Contents":
        """Read a version's tables. Raises `CacheError` if one is missing or damaged."""
        return cls(
            manifest=manifest,
            episodes=table_to_episodes(folder.read_table(manifest.episodes)),
            unselected=folder.unselected_names(manifest),
            indexes={name: folder.read_index(stream) for name, stream in manifest.streams.items()},
        )

    def write_tables(self, folder: CacheDir) -> Manifest:
        """Save the episode table and the indexes, and return the manifest that names them."""
        streams = {
            name: replace(stream, index=folder.write_table(index_to_table(self.indexes[name])))
            for name, stream in self.manifest.streams.items()
        }
        return replace(
            self.manifest,
            episodes=folder.write_table(episodes_to_table(self.episodes)),
            unselected=folder.write_table({"names": pack_json(self.unselected)}),
            streams=streams,
        )
