"""`pull` copies a store's cache, or some of its streams and episodes, into a local cache."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from dataclasses import replace as changed
from pathlib import Path

from latentcache._util import text
from latentcache._util.progress import track_bytes
from latentcache.errors import CacheError, explain_disk_errors, require_flag, require_whole
from latentcache.pipeline.result import free_bytes
from latentcache.remote import history, merging, untrusted, versions
from latentcache.remote.contents import Contents, as_pushed
from latentcache.remote.download import Downloader
from latentcache.remote.local_blocks import intact_blocks
from latentcache.remote.placement import Placement
from latentcache.remote.result import TransferResult, keys_of
from latentcache.remote.stores import open_store
from latentcache.remote.stores.base import Store, version_numbers
from latentcache.scan.selection import EpisodesLike, Selection
from latentcache.sources import Episode
from latentcache.store import atomic, jobs
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest


def pull(
    url: str,
    cache: str | os.PathLike[str],
    *,
    streams: str | Sequence[str] | None = None,
    episodes: EpisodesLike | None = None,
    version: int | None = None,
    replace: bool = False,
    progress: bool = True,
) -> TransferResult:
    """Download a cache, or a part of it, from the Hugging Face Hub, from S3 or from a folder.

    Only the rows that the local cache lacks are fetched, and a pull that was killed goes on where
    it stopped. Every byte has passed its checksum before the new version opens. The result is an
    ordinary cache. A later pull widens it and brings it up to date, and `encode` can add to it.

    Args:
        url: `hf://OWNER/NAME`, `s3://BUCKET/PREFIX` or `file:///FOLDER`. On the Hub,
            `hf://OWNER/NAME@REVISION` names a branch, a tag or a commit.
        cache: The local cache's folder, which is created if it does not exist.
        streams: The encoders or streams to fetch, such as `dino` or `dino/top`. The columns come
            with them, and so do the streams that the cache has already. The default is all.
        episodes: The episodes to fetch, in any form that `encode` takes, such as `"0:50"`. Those
            that the cache has already are added to them. The default is all.
        version: The number of the remote version to fetch. The default is the newest.
        replace: Publish just what was asked for, whatever the local cache holds. Its earlier
            versions stay until `gc` deletes them.
        progress: Whether to show progress on stderr.

    Returns:
        What was received, and what the local cache now holds.

    Raises:
        MismatchError: The folder holds another cache, or changes that contradict the remote one.
        CacheError: The remote cache cannot be reached, is damaged or is refused, or the disk is
            full.
        NotFoundError: The remote cache has no such stream or episode.
        UsageError: `url` is none of these URLs.

    Example:
        from pathlib import Path

        url = lc.push("cache", Path("shared").absolute().as_uri()).url
        lc.pull(url, "part", streams="dino/top", episodes="0:3")
    """
    require_whole(1, version=version)
    require_flag(replace=replace)
    names = [streams] if isinstance(streams, str) else list(streams or ())
    selection = Selection.parse(episodes)
    flags = {
        "episodes": episodes is not None and selection,
        "at_version": version,
        "replace": replace,
    }
    command = ["latentcache", "pull", os.fspath(url), None, *text.flags(flags)]
    command += (word for name in names for word in text.flags({"stream": name}))
    started, folder, store = time.monotonic(), CacheDir(cache), open_store(url)
    with explain_disk_errors(folder.path), tempfile.TemporaryDirectory() as temporary:
        folder.exists()  # This raises if the folder holds something other than a cache.
        staging, remote = CacheDir(temporary), versions.read_manifest(store, version)
        versions.require_shards(store, remote)
        downloader = Downloader(store, folder)
        downloader.nbytes = versions.fetch_tables(store, remote, staging, [folder])
        theirs = Contents.read(staging, remote)
        asked = _choose_streams(remote, names), _choose_episodes(theirs, selection)
        while True:  # Start again if another job publishes a version before this one does.
            plan = _plan(folder, store, theirs, *asked, replace=replace)
            folder.create()
            with atomic.lock(folder.path / "pull.lock"), jobs.running(folder.path, "", command):
                if folder.latest() != plan.base or not all(map(Path.exists, plan.held)):
                    continue
                _download(plan.placement, downloader, store, progress)
                if latest := _publish(plan, folder, staging):
                    break
        result = plan.placement.result()
        history.remember(folder, store, result, theirs, has_own_rows=plan.has_own_rows)
    return TransferResult(
        url=store.pinned_url,
        cache=str(folder.path),
        version=latest.version,
        published=latest is not plan.base,
        episodes=len(result.episodes),
        keys=sorted(keys_of(result)),
        removed=sorted(plan.old_keys - keys_of(result)),
        bytes=downloader.nbytes,
        seconds=time.monotonic() - started,
    )


def _choose_streams(manifest: Manifest, names: list[str]) -> set[str]:
    """Return the named streams with the columns, and with the parents of any heads."""
    streams = manifest.streams
    if not names:
        return set(streams)
    latents = manifest.about("latents") if manifest.source["imported"] else ()
    chosen = {name for name, stream in streams.items() if not (stream.encoder or name in latents)}
    keys = {key: name for name, stream in streams.items() for key in stream.keys(name)}
    for given in names:
        name = text.resolve(given, {*manifest.encoders, *streams, *keys}, "encoder or stream")
        chosen |= {n for n, stream in streams.items() if name in (stream.encoder, n)}
        chosen |= {keys[name]} if name in keys else set()
    return chosen.union(*(streams[name].ancestors for name in chosen))


def _choose_episodes(contents: Contents, selection: Selection) -> set[int]:
    listed = [Episode(e.number, e.name, e.length, splits=e.splits) for e in contents.episodes]
    numbers = {episode.number for episode in selection.pick(listed)}
    return {episode.uid for episode in contents.episodes if episode.number in numbers}


@dataclass(frozen=True, kw_only=True)
class _Plan:
    base: Manifest | None
    """The local version that the plan was made for."""
    old_keys: set[str]
    placement: Placement
    held: set[Path]
    """The local shards that the plan needs. Until the job is registered, `gc` may delete some."""
    has_own_rows: bool
    """Whether the next version will hold anything that the store lacks."""


def _plan(
    folder: CacheDir,
    store: Store,
    theirs: Contents,
    streams: set[str],
    uids: set[int],
    *,
    replace: bool,
) -> _Plan:
    """Decide what the next local version holds, and make sure that it fits on the disk."""
    base = folder.latest()
    ours = Contents.read(folder, base) if base else None
    wanted = offered = theirs.select(streams, uids)
    if ours and not replace:
        merging.require_same_dataset(ours, theirs, str(folder.path))
        offered = theirs.select(streams | ours.blocks.keys(), uids | ours.uids)
        last = history.LastTransfer.read(folder, store)
        if last.local == ours.fingerprint:
            wanted = _with_local_paths(offered, ours)
        elif last.remote == theirs.fingerprint and not merging.lacks(ours, offered):
            wanted = ours
        else:
            # What an earlier version lacks has not been removed.
            is_newest = theirs.manifest.version == max(version_numbers(store.files))
            own = last.without_removals(ours, theirs) if is_newest else ours
            wanted = merging.merge(own, offered, str(folder.path))
    held = {
        stream.lineage: intact_blocks(folder, base, stream, wanted.blocks[name].values())
        for name, stream in wanted.manifest.streams.items()
    }
    placement = Placement(wanted, theirs, held)
    _require_disk_space(folder, placement.nbytes)
    return _Plan(
        base=base,
        old_keys=keys_of(ours),
        placement=placement,
        held={
            folder.shard_path(lineage, p.shard.digest) for lineage in held for p in held[lineage]
        },
        has_own_rows=wanted.fingerprint != offered.fingerprint,
    )


def _with_local_paths(pulled: Contents, local: Contents) -> Contents:
    """Return `pulled` with the paths that a push has withheld, as far as `local` knows them."""
    known = {as_pushed(episode): episode for episode in local.episodes}
    return changed(
        pulled,
        manifest=untrusted.keep_locations(pulled.manifest, local.manifest),
        episodes=[known.get(episode, episode) for episode in pulled.episodes],
    )


def _require_disk_space(folder: CacheDir, needed: int) -> None:
    for begun in folder.shards.glob(f"*/.*{atomic.TEMPORARY_SUFFIX}"):
        with suppress(FileNotFoundError):  # Another pull may have finished it.
            needed -= begun.stat().st_size
    if needed > (free := free_bytes(folder.path)):
        raise CacheError(
            f"{folder.path} needs {text.size(needed)} of disk space, and {text.size(free)} is "
            "free. Free some space, or fetch less with --stream or --episodes."
        )


def _download(placement: Placement, downloader: Downloader, store: Store, progress: bool) -> None:
    with track_bytes(f"Pulling from {store.url}", placement.nbytes, progress) as advance:
        arrived = downloader.shards(placement.copies, advance)
        for shard, copy in zip(arrived, placement.copies, strict=True):
            placement.arrived(copy, shard)


def _publish(plan: _Plan, folder: CacheDir, staging: CacheDir) -> Manifest | None:
    """Return the new version, the old one if nothing differs, or None if another job was first."""
    manifest = plan.placement.result().write_tables(folder)
    for stream in manifest.streams.values():
        if stream.canary and staging.table_path(stream.canary).exists():
            atomic.link_or_copy(staging.table_path(stream.canary), folder.tables)
    return plan.base if manifest == plan.base else folder.publish(manifest, plan.base)
