"""One version of a cache with its tables read, which is what `push` and `pull` compare."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from latentcache._util.hashing import Hasher, digest
from latentcache.store import tables
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Shard, Stream
from latentcache.store.shards import Block
from latentcache.store.tables import CachedEpisode, IndexEntry


class Placed(NamedTuple):
    """A block, and the shard that holds it."""

    shard: Shard
    block: Block


@dataclass(frozen=True, kw_only=True)
class Contents:
    """A manifest and its tables. If they disagree, the tables here count, and not its digests."""

    manifest: Manifest
    episodes: list[CachedEpisode]
    unselected: list[str]
    """The names of the source's episodes that the cache does not hold."""
    blocks: dict[str, dict[int, Placed]]
    """Each stream's blocks, by the stream's name and then by uid."""

    @classmethod
    def read(cls, folder: CacheDir, manifest: Manifest) -> "Contents":
        """Read a version's tables. Raises `CacheError` if one is missing or damaged."""

        def blocks(stream: Stream) -> dict[int, Placed]:
            index = folder.read_index(stream).items()
            return {uid: Placed(stream.shards[shard], block) for uid, (shard, block) in index}

        return cls(
            manifest=manifest,
            episodes=tables.table_to_episodes(folder.read_table(manifest.episodes)),
            unselected=folder.unselected_names(manifest),
            blocks={name: blocks(stream) for name, stream in manifest.streams.items()},
        )

    @cached_property
    def uids(self) -> set[int]:
        return {episode.uid for episode in self.episodes}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the episodes and the rows, whichever machine and files hold them."""
        hasher = Hasher()
        for column in tables.episodes_to_table(list(map(as_pushed, self.episodes))).values():
            hasher.update(column.tobytes())
        hasher.update(digest(self.stream_digests).encode())
        return hasher.hexdigest()

    @cached_property
    def stream_digests(self) -> dict[str, str]:
        """A digest of each stream's rows, in order of the names."""
        digests = {}
        for name, stream in sorted(self.manifest.streams.items()):
            blocks = self.blocks[name].items()
            lines = sorted((uid, p.block.input, p.block.checksum) for uid, p in blocks)
            digests[name] = digest(stream.lineage, lines)
        return digests

    def select(self, streams: Collection[str], uids: Collection[int]) -> "Contents":
        """Return what a cache would hold if only these streams and episodes had been encoded."""
        episodes = [episode for episode in self.episodes if episode.uid in uids]
        omitted = [e.name for e in self.episodes if e.uid not in uids and not e.departed]
        texts = {"", *(text for e in episodes for text in tables.texts_of(e.tasks, e.segments))}
        text_uids = set(map(tables.text_uid, texts))
        kept, blocks = {}, {}
        for name, stream in self.manifest.streams.items():
            wanted = text_uids if stream.kind == "texts" else uids
            found = {uid: placed for uid, placed in self.blocks[name].items() if uid in wanted}
            if name in streams and (found or stream.encoder):
                kept[name], blocks[name] = stream, found
        in_use = {None, *(stream.encoder for stream in kept.values())}
        manifest = replace(
            self.manifest,
            streams=kept,
            encoders={n: entry for n, entry in self.manifest.encoders.items() if n in in_use},
            skipped=[skip for skip in self.manifest.skipped if skip["encoder"] in in_use],
        )
        unselected = [*self.unselected, *omitted]
        return Contents(manifest=manifest, episodes=episodes, unselected=unselected, blocks=blocks)

    def write_tables(self, folder: CacheDir) -> Manifest:
        """Save the episode table and the indexes, and return the manifest that names them."""
        streams = {}
        for name, stream in self.manifest.streams.items():
            used = dict.fromkeys(placed.shard for placed in self.blocks[name].values())
            # The order is kept, so that the index of an unchanged stream is the same file.
            shards = tuple(dict.fromkeys([*filter(used.__contains__, stream.shards), *used]))
            positions = {shard: position for position, shard in enumerate(shards)}
            index = {
                u: IndexEntry(positions[p.shard], p.block) for u, p in self.blocks[name].items()
            }
            written = folder.write_table(tables.index_to_table(index))
            streams[name] = replace(stream, shards=shards, index=written)
        return replace(
            self.manifest,
            episodes=folder.write_table(tables.episodes_to_table(self.episodes)),
            unselected=folder.write_table({"names": tables.pack_json(self.unselected)}),
            streams=streams,
        )


def as_pushed(episode: CachedEpisode) -> CachedEpisode:
    """Return an episode without the paths in its labels, which a push withholds."""
    return (
        replace(episode, labels=tables.redact_labels(episode.labels)) if episode.labels else episode
    )
