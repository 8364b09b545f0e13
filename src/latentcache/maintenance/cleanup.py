"""`drop` and `gc`: taking streams out of a cache, and freeing their disk space."""

import itertools
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from latentcache._util import text
from latentcache.errors import CacheError, UsageError, explain_disk_errors
from latentcache.store import jobs, parts
from latentcache.store.atomic import DATA_SUFFIX, DRAFT_SUFFIX
from latentcache.store.directory import STATS_NOTE, CacheDir
from latentcache.store.manifest import Manifest


def drop(cache: str | os.PathLike[str], name: str) -> list[str]:
    """Publish a version without an encoder, or without one stream. Returns the keys removed.

    An unfinished build of that name is abandoned. Published files stay until `gc`.
    """
    folder = CacheDir(cache)
    with explain_disk_errors(folder.path):
        folder.require()
        with jobs.no_new_jobs(folder.path):
            while True:
                base, unfinished = folder.latest(), jobs.unfinished(folder.path)
                streams = base.streams if base else {}
                known = {*streams, *(base.encoders if base else ()), *(j.name for j in unfinished)}
                notes = folder.shard_notes()
                known |= {note.get("name", "") for note in notes.values()}
                name = text.resolve(name, known - {""}, "encoder or stream")
                encoder = name.partition("/")[0]
                if any(job.name == encoder and job.is_running() for job in unfinished):
                    raise CacheError(f"{encoder} is being encoded. Stop that job, then drop it.")
                gone = {n: s for n, s in streams.items() if s.encoder == name}
                gone = gone or {n: s for n, s in streams.items() if n == name}
                if base is None or not gone or folder.publish(_without(base, set(gone)), base):
                    break
            jobs.forget_dead(folder.path, name)
            for path, note in notes.items():
                if note.get("name") == name:
                    path.unlink(missing_ok=True)
            lineages = {stream.lineage for stream in gone.values() if stream.encoder}
            for lineage, label in parts.read_labels(folder).items():
                if label.encoder == name or lineage in lineages:
                    shutil.rmtree(folder.parts / lineage)
    return [key for each, stream in gone.items() for key in stream.keys(each)]


def _without(base: Manifest, gone: set[str]) -> Manifest:
    streams = {name: stream for name, stream in base.streams.items() if name not in gone}
    in_use = {stream.encoder for stream in streams.values()}
    encoders = {name: entry for name, entry in base.encoders.items() if name in in_use}
    return replace(base, streams=streams, encoders=encoders)


@dataclass(frozen=True, kw_only=True)
class GcResult:
    versions: list[int]
    """Those that were removed."""
    kept: list[int]
    files: int
    bytes: int
    running: list[str]
    """The commands of running builds. While there is one, nothing is removed."""
    dry_run: bool


def gc(
    cache: str | os.PathLike[str], *, keep: float | timedelta = 7, dry_run: bool = False
) -> GcResult:
    """Delete what no kept version needs.

    A version is kept for `keep` days after it was superseded, since a training run may still be
    reading it. An interrupted build's work is kept for as long after its last write.
    """
    seconds = keep.total_seconds() if isinstance(keep, timedelta) else keep * 86400
    if not seconds >= 0:
        raise UsageError(f"keep cannot be {keep!r}. Give a number of days, 0 or more.")
    folder = CacheDir(cache)
    with explain_disk_errors(folder.path):
        folder.require()
        with jobs.no_new_jobs(folder.path):
            running = [job.command for job in jobs.unfinished(folder.path) if job.is_running()]
            versions = folder.version_numbers()
            # With no time to keep anything, another machine's clock must not matter.
            cutoff = time.time() - seconds if seconds else float("inf")
            pairs = [] if running else itertools.pairwise(versions)
            old = [version for version, after in pairs if _created(folder, after) <= cutoff]
            kept = [folder.manifest(version) for version in versions if version not in old]
            # Manifests go first, so that a kill leaves no version without its files.
            doomed = [folder.version_path(version) for version in old]
            doomed += [] if running else _garbage(folder, kept, cutoff)
            # A part and its shard may be two names for one file.
            sizes = {(info := path.stat()).st_ino: info.st_size for path in doomed}
            if not (dry_run or running):
                for path in doomed:
                    path.unlink()
                for lineage in [*folder.shards.glob("*"), *folder.parts.glob("*")]:
                    with suppress(OSError):
                        lineage.rmdir()
    return GcResult(
        versions=old,
        kept=[manifest.version for manifest in kept],
        files=len(doomed),
        bytes=sum(sizes.values()),
        running=running,
        dry_run=dry_run,
    )


def _created(folder: CacheDir, version: int) -> float:
    try:
        return folder.manifest(version).created
    except CacheError:  # A damaged version must not stand in the way of its own removal.
        return folder.version_path(version).stat().st_mtime


def _garbage(folder: CacheDir, kept: list[Manifest], cutoff: float) -> Iterator[Path]:
    """Only files that latentcache names itself: anything else in the folder is the user's."""
    needed = {folder.table_path(table) for manifest in kept for table in manifest.tables()}
    needed |= {folder.shard_path(*shard) for manifest in kept for shard in manifest.shards()}
    for lineage, label in parts.read_labels(folder).items():
        work = list((folder.parts / lineage).glob(f"*{DATA_SUFFIX}"))
        if any(part.stat().st_mtime > cutoff for part in work):
            needed |= {folder.table_path(label.canary or "")}
        else:
            yield from (*work, parts.label_path(folder, lineage))
    for pattern in (f"tables/*{DATA_SUFFIX}", f"shards/*/*{DATA_SUFFIX}"):
        yield from (path for path in folder.path.glob(pattern) if path not in needed)
    noted = (*folder.notes.glob(f"{STATS_NOTE}*.json"), *folder.shard_notes())
    yield from (note for note in noted if note.stat().st_mtime <= cutoff)
    for place in ("versions", "tables", "notes", "jobs", "shards/*", "parts/*"):
        yield from folder.path.glob(f"{place}/.*{DRAFT_SUFFIX}")
