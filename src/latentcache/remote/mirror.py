"""Keeps local copies of the caches that are opened by their URLs.

Each URL has a folder in `LATENTCACHE_HOME`, with a *mirror* for each version that was opened. A
mirror is a cache's folder whose shards are downloaded when their stream is first read.
"""

import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import Hasher, digest
from latentcache._util.paths import absolute, user_cache_folder
from latentcache._util.progress import track_bytes
from latentcache.errors import CacheError, MismatchError, NotFoundError, explain_disk_errors, warn
from latentcache.remote import versions
from latentcache.remote.download import Downloader
from latentcache.remote.placement import ShardCopy
from latentcache.remote.pulling import pull
from latentcache.remote.stores import open_store
from latentcache.remote.stores.base import Store, Unreachable
from latentcache.store import atomic, notes
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Shard, Stream
from latentcache.store.tensorfile import TensorFile

_MIRRORS = "[0-9a-f]" * 32


class Mirror(CacheDir):
    """One version of the cache at `url`. It holds no connection, so it can be pickled or forked."""

    def __init__(self, path: Path, url: str) -> None:
        super().__init__(path)
        self.url = url

    def open_shard(self, stream: Stream, shard: Shard) -> TensorFile:
        if not self.is_fetched(stream, shard):
            # The first process on the machine downloads, and the others wait for it here.
            with atomic.lock(self.path.parent / f"{stream.lineage}.lock"):
                self._fetch(stream)
        return super().open_shard(stream, shard)

    def is_fetched(self, stream: Stream, shard: Shard) -> bool:
        return self.shard_path(stream.lineage, shard.digest).exists()

    @property
    def repair_command(self) -> str:
        return f"rm -r {shlex.quote(str(self.path.parent))}"

    def _fetch(self, stream: Stream) -> None:
        for path in self.shard_paths(stream):
            copies = self.path.parent.glob(f"{_MIRRORS}/{path.relative_to(self.path).as_posix()}")
            if not path.exists() and (copy := next(copies, None)):
                atomic.link_or_copy(copy, path.parent)
        missing = [
            ShardCopy.whole(stream, s) for s in stream.shards if not self.is_fetched(stream, s)
        ]
        if missing:
            name = "/".join(filter(None, (stream.encoder, stream.input)))
            nbytes = sum(copy.nbytes for copy in missing)
            with track_bytes(f"Fetching {name}", nbytes, progress=True) as advance:
                list(Downloader(open_store(self.url), self).shards(missing, advance))


def open_mirror(url: str | os.PathLike[str], version: int | None) -> Mirror:
    """Fetch a version's manifest and tables, and return its mirror.

    If the store cannot be reached, this returns the mirror that the same request gave last time.
    """
    store = open_store(url)
    home = _home_of(store)
    note = home / f"opened-{digest(store.revision, version)}.json"
    last = notes.read(note, needs_checksum=True)
    known = Mirror(home / last["mirror"], last["url"]) if last else None
    known = known if known and known.newest_number() else None
    if known and store.is_pinned:
        return known
    try:
        manifest = versions.read_manifest(store, version)
    except Unreachable as error:
        if not known:
            raise
        _warn_of_old_copy(store, error)
        return known
    versions.require_shards(store, manifest)
    content = manifest.to_json()
    mirror = Mirror(home / Hasher(content).hexdigest(), store.pinned_url)
    with explain_disk_errors(home):
        if not mirror.newest_number():
            mirror.create()
            with atomic.lock(home / "tables.lock"):
                versions.fetch_tables(store, manifest, mirror, map(CacheDir, home.glob(_MIRRORS)))
                atomic.write(mirror.version_path(manifest.version), content)
        if last != (opened := {"mirror": mirror.path.name, "url": mirror.url}):
            notes.write(note, opened)
    return mirror


def working_copy(url: str | os.PathLike[str], encoders: Collection[str]) -> Path:
    """Pull some encoders' rows into a cache that a job may add to, and return its path."""
    store = open_store(url)
    folder = CacheDir(_home_of(store) / f"pulled-{digest(store.revision)[:8]}")
    try:
        pull(os.fspath(url), folder.path, streams=list(encoders))
    except NotFoundError as error:
        raise CacheError(
            f"{store.url} does not hold the rows of this run. {error} If they are there under "
            "another name, give it with --as. Otherwise, give --cache a folder."
        ) from error
    except MismatchError as error:
        raise MismatchError(
            f"An earlier run has changed this machine's copy of {store.url}, and the two can no "
            f"longer be joined. To fetch it anew, run: rm -r {shlex.quote(str(folder.path))}"
        ) from error
    except Unreachable as error:
        if not folder.newest_number():
            raise
        _warn_of_old_copy(store, error)
    return folder.path


def _home_of(store: Store) -> Path:
    home = os.environ.get("LATENTCACHE_HOME") or user_cache_folder() / "remote"
    words = re.sub(r"[^\w.-]+", "-", store.url, flags=re.ASCII)[:80]
    return absolute(home) / f"{words}-{digest(store.endpoint, store.url)[:12]}"


def _warn_of_old_copy(store: Store, error: Unreachable) -> None:
    from huggingface_hub.errors import OfflineModeIsEnabled

    if not isinstance(error.__cause__, OfflineModeIsEnabled):
        warn(
            f"{store.url} cannot be reached ({text.first_line(error.__cause__ or error)}), so its "
            "copy on this machine is used, and it may be out of date."
        )
