"""Restores the very bytes of a cache's damaged marker, manifest, tables and spare.

A table is named after its digest, so a guess at its content can be checked. Nothing here needs the
source or publishes a version. What cannot be restored in this way is left to `rebuild.py`.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from latentcache._util.hashing import Hasher
from latentcache.errors import CacheError, MismatchError
from latentcache.store import atomic, tensorfile
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.shards import read_receipt
from latentcache.store.spare import Spare
from latentcache.store.tables import IndexEntry, Table, index_to_table, pack_json

if TYPE_CHECKING:
    from latentcache.encoders.loaded import LoadedEncoder


def damaged_tables(folder: CacheDir, manifest: Manifest) -> set[str]:
    """Return the digests of a version's tables that are missing or damaged."""
    return {table for table in manifest.tables() if not atomic.is_intact(folder.table_path(table))}


def spare_differs(folder: CacheDir, manifest: Manifest) -> bool:
    """Return whether a version has a spare, which is not a true copy of its manifest and tables."""
    with suppress(FileNotFoundError):
        return folder.spare_path(manifest.version).read_bytes() != _spare_bytes(folder, manifest)
    return False


def write_spare(folder: CacheDir, manifest: Manifest) -> None:
    _replace(folder.spare_path(manifest.version), _spare_bytes(folder, manifest))


def _spare_bytes(folder: CacheDir, manifest: Manifest) -> bytes:
    content = folder.version_path(manifest.version).read_bytes()
    return folder.make_spare(manifest, content).serialize()


def restore_files(folder: CacheDir) -> Iterator[str]:
    """Restore the marker and the newest manifest and tables if possible, with a line for each."""
    if not folder.has_intact_marker():
        folder.write_marker()
        yield f"Restored {folder.marker.name}."
    if origin := _restore_manifest(folder, newest := folder.newest_number()):
        yield f"Restored the manifest of version {newest} from {origin}."
    manifest = next(folder.readable_manifests(), None)
    if manifest is None or manifest.version != newest:
        return
    for digest in sorted(damaged_tables(folder, manifest)):
        if content := folder.spare_table(digest):
            _replace(folder.table_path(digest), content)
            yield f"Restored the table {digest} from its spare."
    damaged = damaged_tables(folder, manifest)
    if manifest.unselected in damaged and _save(folder, {"names": pack_json([])}, damaged):
        yield f"Restored the table {manifest.unselected}, which is empty."
    for name, stream in manifest.streams.items():
        if stream.index in damaged:
            # The shards or the episode table may be damaged too.
            with suppress(CacheError, ValueError, KeyError):
                if _save(folder, index_to_table(_guess_index(folder, manifest, name)), damaged):
                    yield f"Restored the index of {name} from its shards."


def restore_canaries(
    folder: CacheDir, manifest: Manifest, load: Callable[[Manifest, str], "LoadedEncoder"]
) -> Iterator[str]:
    """Compute a version's damaged canaries again, and yield a line for each.

    `load` loads an encoder, given a manifest to check it against and its name.
    """
    damaged = damaged_tables(folder, manifest)
    lacking = {name: s for name, s in manifest.streams.items() if s.canary in damaged}
    without = {name: replace(stream, canary=None) for name, stream in lacking.items()}
    unchecked = replace(manifest, streams=manifest.streams | without)
    for name, stream in lacking.items():
        from latentcache.encoders.canary import Canary  # This imports torch.

        assert stream.encoder
        canary = Canary(load(unchecked, stream.encoder))
        if not _save(folder, canary.output(stream.kind, stream.frame_size, stream.reads), damaged):
            raise MismatchError(
                f"The canary of {name} is damaged, and this encoder does not give the same bytes. "
                "Its rows can still be read. Repair the cache on the machine that encoded them, "
                f"copy {folder.table_path(stream.canary or '')} again, or run `latentcache drop "
                f"CACHE {stream.encoder}` and encode them again."
            )
        yield f"Restored the canary of {name} by running its encoder."


def _restore_manifest(folder: CacheDir, version: int) -> str | None:
    """Replace a version's manifest with an intact copy that differs, and say where that was."""
    path = folder.version_path(version)
    # The manifest's own file is the first of these, and a later one can only have the wrong name.
    files = map(folder.version_path, reversed(folder.version_numbers()))
    spare = "its spare", Spare.read(folder.spare_path(version)).manifest
    for origin, content in chain([spare], ((file.name, file.read_bytes()) for file in files)):
        with suppress(ValueError):
            folder.parse_manifest(content, version)
            if path.exists() and path.read_bytes() == content:
                return None
            _replace(path, content)
            return origin
    return None


def _replace(path: Path, content: bytes) -> None:
    with atomic.AtomicFile(path.parent) as temporary:
        temporary.file.write(content)
        temporary.save_as(path, read_only=True)


def _save(folder: CacheDir, table: Table, damaged: set[str]) -> bool:
    """Write a table if its digest is among the `damaged` ones, and return whether it is."""
    if is_wanted := Hasher(tensorfile.serialize(table)).hexdigest() in damaged:
        folder.write_table(table)
    return is_wanted


def _guess_index(folder: CacheDir, manifest: Manifest, name: str) -> dict[int, IndexEntry]:
    """Return a stream's likely index, from its shards' receipts and an earlier version's index.

    A receipt does not say which episode a block belongs to. But blocks are packed in the order of
    their episodes, and episodes that share a block have the same length.
    """
    stream = manifest.streams[name]
    entries = {
        block.input: IndexEntry(position, block)
        for position, shard in enumerate(stream.shards)
        for block in read_receipt(folder.open_shard(stream, shard))
    }
    if stream.kind == "texts":
        return {int(digest[:16], 16): entry for digest, entry in entries.items()}
    before = replace(stream, index=newest_intact_index(folder, name, stream))
    earlier = {uid: entry.block.input for uid, entry in folder.read_index(before).items()}
    known = set(earlier.values())
    new = deque(entry for digest, entry in entries.items() if digest not in known)
    episodes = folder.read_table(manifest.episodes)
    index: dict[int, IndexEntry] = {}
    by_length: dict[int, IndexEntry] = {}
    for uid, length in zip(episodes["uid"].tolist(), episodes["length"].tolist(), strict=True):
        if earlier.get(uid) in entries:
            index[uid] = by_length[length] = entries[earlier[uid]]
        elif new and (length not in by_length or new[0].block.rows == by_length[length].block.rows):
            index[uid] = by_length[length] = new.popleft()
        elif length in by_length:
            index[uid] = by_length[length]
    return index


def newest_intact_index(folder: CacheDir, name: str, stream: Stream) -> str:
    """Return the digest of the newest intact index that any version has for a stream, or ""."""
    versions = (manifest.streams.get(name) for manifest in folder.readable_manifests())
    indexes = (each.index for each in versions if each and each.lineage == stream.lineage)
    return next((index for index in indexes if atomic.is_intact(folder.table_path(index))), "")
