"""`push` copies a cache's newest version to a store."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import CACHE_MARKER
from latentcache._util.progress import Advance, track_bytes
from latentcache.errors import CacheError, MismatchError, explain_disk_errors, require_flag
from latentcache.pipeline.staleness import warn_if_stale
from latentcache.remote import history, merging, privacy, versions
from latentcache.remote.card import write_card
from latentcache.remote.contents import Contents, Placed
from latentcache.remote.download import Downloader
from latentcache.remote.placement import Placement, ShardCopy
from latentcache.remote.result import TransferResult, keys_of
from latentcache.remote.stores import open_store
from latentcache.remote.stores.base import (
    Store,
    data_names,
    shard_name,
    table_name,
    version_numbers,
)
from latentcache.remote.stores.folder import FolderStore
from latentcache.store import atomic
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.snapshot import Snapshot

_BATCH_BYTES = 2 << 30
"""Shards are checked and uploaded in batches of about this size, to limit temporary files."""


def push(
    cache: str | os.PathLike[str],
    url: str,
    *,
    public: bool = False,
    replace: bool = False,
    progress: bool = True,
) -> TransferResult:
    """Upload a cache's newest version to the Hugging Face Hub, to S3 or to a shared folder.

    Only the rows that the destination lacks are sent, and a push that was killed goes on where it
    stopped. Readers see the new version all at once, at the end. The paths, user names and secrets
    that the cache records are withheld.

    Args:
        cache: The cache's folder.
        url: `hf://OWNER/NAME`, `s3://BUCKET/PREFIX` or `file:///FOLDER`.
        public: Whether a new repository on the Hub is public. By default it is private.
        replace: Send every file again, and publish this cache whatever the destination holds.
        progress: Whether to show progress on stderr.

    Returns:
        What was sent, and what the destination now holds.

    Raises:
        MismatchError: The destination holds another cache, or rows that must be pulled first, or
            another push has published at the same time.
        CacheError: The cache is damaged, one of its texts holds a secret, or the destination cannot
            be reached or written.
        UsageError: `url` is none of these URLs.

    Example:
        from pathlib import Path

        lc.push("cache", Path("shared").absolute().as_uri())
    """
    require_flag(public=public, replace=replace)
    started, folder, store = time.monotonic(), CacheDir(cache), open_store(url, public=public)
    with explain_disk_errors(folder.path), tempfile.TemporaryDirectory() as temporary:
        local = Contents.read(folder, folder.published())
        privacy.require_public(local, str(folder.path))
        warn_if_stale(Snapshot(folder, local.manifest), np.arange(len(local.episodes)))
        job = _Push(folder, store, CacheDir(temporary), again=replace)
        ours, theirs = privacy.scrub(local), job.read_destination()
        wanted = _next_contents(ours, theirs, folder, store) if theirs else ours
        manifest = job.upload(wanted, ours, theirs, progress)
        is_new = not theirs or manifest != theirs.manifest
        version = job.publish(manifest, wanted) if is_new else job.newest
        history.remember(folder, store, local, wanted, has_own_rows=False)
    return TransferResult(
        url=store.pinned_url,
        cache=str(folder.path),
        version=version,
        published=is_new,
        episodes=len(wanted.episodes),
        keys=sorted(keys_of(wanted)),
        removed=sorted(keys_of(theirs) - keys_of(wanted)),
        bytes=job.nbytes,
        seconds=time.monotonic() - started,
    )


def _next_contents(ours: Contents, theirs: Contents, folder: CacheDir, store: Store) -> Contents:
    """Return what the store is to hold. Nothing is lost that this cache has never had."""
    merging.require_same_dataset(theirs, ours, store.url)
    last = history.LastTransfer.read(folder, store)
    if last.remote == theirs.fingerprint and last.whole:
        return ours
    if theirs.fingerprint not in (last.remote, ours.fingerprint):
        lacking = merging.lacks(ours, theirs)
        if last.remote or lacking:
            what = f"has rows of {text.listing(lacking)} that this cache lacks"
            raise MismatchError(
                f"{store.url} {what if lacking else 'has changed since the last transfer'}. Run "
                "`latentcache pull` into this cache, and push again. Or pass --replace to discard "
                "what only the destination has."
            )
    return merging.merge(theirs, ours, store.url)


class _Push:
    """Uploads files to one store. `staging` is a temporary folder, and `again` trusts no file."""

    def __init__(self, folder: CacheDir, store: Store, staging: CacheDir, *, again: bool) -> None:
        self._folder, self._store, self._staging = folder, store, staging
        self._present = {} if again else dict(store.files)
        self.newest = max(version_numbers(store.files), default=0)
        self.nbytes = 0

    def read_destination(self) -> Contents | None:
        """Return what the store holds, or None if that is nothing or is to be replaced."""
        others = self._store.files.keys() - {"README.md"}
        if others and not (self.newest or CACHE_MARKER in others):
            raise CacheError(
                f"{self._store.url} is not a cache: it holds {text.listing(sorted(others)[:5])}. "
                "Name a new or empty place, such as a folder within it."
            )
        if not (self.newest and self._present):
            return None
        manifest = versions.read_manifest(self._store)
        self.nbytes += versions.fetch_tables(self._store, manifest, self._staging, [self._folder])
        return Contents.read(self._staging, manifest)

    def upload(
        self, wanted: Contents, ours: Contents, theirs: Contents | None, progress: bool
    ) -> Manifest:
        """Upload the shards and tables that the store lacks, and return their manifest."""
        self._store.require_room(data_names(wanted.manifest))
        placement = Placement(wanted, ours, self._held(theirs) if theirs else {})
        self._staging.write_marker()
        self._send({CACHE_MARKER: self._staging.marker}, lambda _: None)
        with track_bytes(f"Pushing to {self._store.url}", placement.nbytes, progress) as advance:
            for batch in _batches(placement.copies):
                self._send(dict(self._prepare(batch, placement)), advance)
                for extracted in self._staging.shards.glob("*/*"):
                    extracted.unlink()
        manifest = placement.result().write_tables(self._staging)
        for digest in manifest.tables():
            if not self._staging.table_path(digest).exists():  # It is a canary.
                self._folder.read_table(digest)
                atomic.link_or_copy(self._folder.table_path(digest), self._staging.tables)
        tables = {table_name(each): self._staging.table_path(each) for each in manifest.tables()}
        self._send(tables, lambda _: None)
        return manifest

    def publish(self, manifest: Manifest, contents: Contents) -> int:
        manifest = replace(manifest, version=self.newest + 1, created=time.time())
        if not self._store.publish(manifest, write_card(contents, self._store.url)):
            raise MismatchError(
                f"Another push has published version {manifest.version} of {self._store.url} "
                "first, so this one has published nothing. Run `latentcache pull` into this "
                "cache, and push again."
            )
        return manifest.version

    def _held(self, theirs: Contents) -> dict[str, list[Placed]]:
        """Return the store's blocks by lineage, except for those in missing or truncated shards."""
        return {
            stream.lineage: [
                placed
                for placed in theirs.blocks[name].values()
                if self._present.get(shard_name(stream.lineage, placed.shard.digest))
                == placed.shard.nbytes
            ]
            for name, stream in theirs.manifest.streams.items()
        }

    def _prepare(self, batch: list[ShardCopy], placement: Placement) -> Iterator[tuple[str, Path]]:
        """Yield the name and the path of each shard to send, once it has passed its checksums.

        Of a shard that is needed only in part, those blocks are copied into a new one.
        """
        extractor = Downloader(FolderStore(self._folder.path), self._staging)
        for copy in batch:
            lineage, shard = copy.stream.lineage, copy.shard
            path = self._folder.open_shard(copy.stream, shard).path
            if copy.is_whole:
                is_intact = shard_name(lineage, shard.digest) in self._present
                if not (is_intact or atomic.is_intact(path)):
                    raise self._folder.damaged(path, "its checksum fails")
            else:
                [shard] = extractor.shards([copy], lambda _: None)
                path = self._staging.shard_path(lineage, shard.digest)
            placement.arrived(copy, shard)
            yield shard_name(lineage, shard.digest), path

    def _send(self, files: Mapping[str, Path], advance: Advance) -> None:
        sizes = {name: path.stat().st_size for name, path in files.items()}
        new = {name: size for name, size in sizes.items() if self._present.get(name) != size}
        advance(sum(sizes.values()) - sum(new.values()))
        if new:
            self._store.upload({name: files[name] for name in new}, advance)
        self._present |= new
        self.nbytes += sum(new.values())


def _batches(copies: list[ShardCopy]) -> Iterator[list[ShardCopy]]:
    batch: list[ShardCopy] = []
    for copy in copies:
        batch.append(copy)
        if sum(each.nbytes for each in batch) >= _BATCH_BYTES:
            yield batch
            batch = []
    yield batch
