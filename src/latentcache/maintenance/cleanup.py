"""`drop` removes streams from a cache, and `gc` frees the disk space that nothing needs."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta

from latentcache._util import text
from latentcache.errors import CacheError, UsageError, explain_disk_errors, warn
from latentcache.maintenance.garbage import KEEP_DAYS, Garbage, GarbageFinder
from latentcache.store import jobs, parts
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest


def drop(cache: str | os.PathLike[str], name: str) -> list[str]:
    """Publish a new version of a cache without one encoder, or without one stream.

    An unfinished job of that encoder is abandoned, and its unpublished work is deleted. Published
    files stay on disk until `gc` deletes them, so a cache that is already open remains readable.

    Args:
        cache: The cache's folder.
        name: An encoder's name, such as `dino`, to remove all of its streams. Or the name of one
            stream, such as `dino/top` or `action`, which may be abbreviated as a key may.

    Returns:
        The full names of the keys that were removed. The list is empty if the encoder had only
        unfinished work, and then no version is published.

    Raises:
        NotFoundError: If `name` matches no encoder or stream, or matches several.
        CacheError: If there is no cache at that path, if it cannot be written, or if a running
            job is using that encoder.

    Example:
        removed = lc.drop("cache", "dino/wrist")
        print(removed, lc.open("cache").keys())
    """
    folder = CacheDir(cache)
    with explain_disk_errors(folder.path):
        folder.require()
        with jobs.no_new_jobs(folder.path):
            while True:  # Start again if another job publishes a version before this one does.
                base, unfinished = folder.latest(), jobs.unfinished(folder.path)
                streams = base.streams if base else {}
                notes = folder.partition_notes()
                known = {*streams, *(base.encoders if base else ()), *(j.name for j in unfinished)}
                known |= {note.get("name", "") for note in notes.values()}
                name = text.resolve(name, known - {""}, "encoder or stream")
                encoder = name.partition("/")[0]
                if any(job.name == encoder and job.is_running() for job in unfinished):
                    raise CacheError(f"{encoder} is being encoded. Stop that job, then drop it.")
                # If an encoder and a column have the same name, the encoder is meant.
                dropped = {n: stream for n, stream in streams.items() if stream.encoder == name}
                dropped = dropped or {n: stream for n, stream in streams.items() if n == name}
                if not (base and dropped) or folder.publish(_without(base, set(dropped)), base):
                    break
            # Delete the unfinished work: job records, the notes of partitions, and parts.
            jobs.forget_interrupted(folder.path, name)
            for path, note in notes.items():
                if note.get("name") == name:
                    path.unlink(missing_ok=True)
            lineages = {stream.lineage for stream in dropped.values() if stream.encoder}
            for lineage, owner in parts.read_owners(folder).items():
                if owner.encoder == name or lineage in lineages:
                    shutil.rmtree(folder.parts / lineage)
    return [key for stream_name, stream in dropped.items() for key in stream.keys(stream_name)]


def _without(base: Manifest, dropped: set[str]) -> Manifest:
    """Return the manifest without these streams, and without encoders that have no stream left."""
    streams = {name: stream for name, stream in base.streams.items() if name not in dropped}
    in_use = {stream.encoder for stream in streams.values()}
    encoders = {name: entry for name, entry in base.encoders.items() if name in in_use}
    return replace(base, streams=streams, encoders=encoders)


@dataclass(frozen=True, kw_only=True)
class GcResult:
    """What `gc` deleted, or what it would have deleted in a dry run.

    Example:
        result = lc.gc("cache", keep=0, dry_run=True)
        print(f"Deleting versions {result.versions} would free {result.bytes} bytes.")
    """

    versions: list[int]
    """The numbers of the versions that were deleted."""
    kept: list[int]
    """The numbers of the versions that remain."""
    files: int
    """The number of files that were deleted."""
    bytes: int
    """The total size of those files."""
    running: list[str]
    """The commands of the jobs that are running. If there are any, nothing was deleted."""
    dry_run: bool
    """Whether the files were only counted, and are still there."""


def gc(
    cache: str | os.PathLike[str], *, keep: float | timedelta = KEEP_DAYS, dry_run: bool = False
) -> GcResult:
    """Free disk space by deleting a cache's superseded versions and abandoned work.

    The latest version is always kept, and so are files of your own in the cache's folder. If the
    latest version is damaged or lacks files, the newest one that is whole is kept too, with a
    warning. Nothing is deleted while a job is running, or has a lock that you may not test.

    Args:
        cache: The cache's folder.
        keep: How long a version is kept after the next one was published, since a training run
            may still be reading it. Give a number of days or a `timedelta`. An interrupted job's
            work is kept for as long after its last write. With 0, only the latest version stays.
        dry_run: Whether to report what would be deleted, and delete nothing.

    Returns:
        The versions that were deleted and kept, and the number and size of the deleted files.

    Raises:
        UsageError: If `keep` is negative or NaN.
        CacheError: If there is no cache at that path, or if it cannot be written.

    Example:
        from datetime import timedelta

        result = lc.gc("cache", keep=timedelta(hours=12))
        print(result.files, result.bytes)
    """
    seconds = keep.total_seconds() if isinstance(keep, timedelta) else keep * 86400
    if not seconds >= 0:  # This refuses NaN too.
        raise UsageError(f"keep cannot be {keep!r}. Give a number of days, 0 or more.")
    folder = CacheDir(cache)
    with explain_disk_errors(folder.path):
        folder.require()
        with jobs.no_new_jobs(folder.path):
            running = [job.command for job in jobs.unfinished(folder.path) if job.is_running()]
            versions = folder.version_numbers()
            garbage = Garbage() if running else GarbageFinder(folder, checksums=True).find(seconds)
            nbytes = garbage.nbytes()
            if not (dry_run or running):
                for path in garbage.files:
                    path.unlink()
                for lineage_folder in [*folder.shards.glob("*"), *folder.parts.glob("*")]:
                    with suppress(OSError):  # Only an empty folder can be removed.
                        lineage_folder.rmdir()
    if garbage.damaged:
        warn(
            f"Version {garbage.damaged} of {folder.path} is damaged or lacks files, so whatever "
            f"may help to repair it is kept. Copy it again, or run `{folder.repair_command}`."
        )
    return GcResult(
        versions=garbage.versions,
        kept=[version for version in versions if version not in garbage.versions],
        files=len(garbage.files),
        bytes=nbytes,
        running=running,
        dry_run=dry_run,
    )
