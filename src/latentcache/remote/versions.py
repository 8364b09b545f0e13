"""Reads a store's manifest and tables, which `push`, `pull` and `lc.open` all begin with."""

from collections.abc import Iterable

from latentcache._util import text
from latentcache.errors import CacheError
from latentcache.remote import untrusted
from latentcache.remote.download import Downloader
from latentcache.remote.stores.base import (
    Store,
    Unreachable,
    manifest_name,
    shard_name,
    table_name,
    version_numbers,
)
from latentcache.store import atomic
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest


def read_manifest(store: Store, version: int | None = None) -> Manifest:
    """Return a version's checked manifest, by default the newest, or raise `CacheError`."""
    versions = version_numbers(store.files)
    if not versions:
        raise Unreachable(
            f"There is no cache at {store.url}, or its first push has not finished. Check the URL. "
            "If it is a private repository on the Hub, run `hf auth login`."
        )
    version = version or versions[-1]
    if version not in versions:
        raise CacheError(
            f"{store.url} has no version {version}, but {text.spans(versions)}. On the Hub, name "
            "an earlier version by its commit, as in hf://OWNER/NAME@COMMIT."
        )
    name = manifest_name(version)
    untrusted.require_size(store.files[name], untrusted.MANIFEST_BYTES, store.url, "its manifest")
    return untrusted.parse_manifest(store.read(name, 0, store.files[name]), version, store.url)


def fetch_tables(
    store: Store, manifest: Manifest, folder: CacheDir, nearby: Iterable[CacheDir]
) -> int:
    """Put a version's checked tables into `folder`, and return the number of bytes downloaded.

    A table that one of the `nearby` caches has is taken from there.
    """
    missing, nearby = [], list(nearby)
    for digest in dict.fromkeys(manifest.tables()):
        if (size := store.files.get(table_name(digest))) is None:
            raise _incomplete(store, table_name(digest))
        untrusted.require_size(size, untrusted.TABLE_BYTES, store.url, "a table")
        if copy := next(filter(atomic.is_intact, (c.table_path(digest) for c in nearby)), None):
            atomic.link_or_copy(copy, folder.tables)
        else:
            missing.append(digest)
    downloader = Downloader(store, folder)
    downloader.tables(missing)
    untrusted.check_tables(folder, manifest, store.url)
    return downloader.nbytes


def require_shards(store: Store, manifest: Manifest) -> None:
    """Raise `CacheError` unless the store has each of a version's shards, in its right size."""
    for stream in manifest.streams.values():
        for shard in stream.shards:
            if store.files.get(name := shard_name(stream.lineage, shard.digest)) != shard.nbytes:
                raise _incomplete(store, name)


def _incomplete(store: Store, name: str) -> CacheError:
    return CacheError(
        f"{store.url} is incomplete: {name} is missing or has the wrong size. Ask its owner to "
        "push it again with --replace."
    )
