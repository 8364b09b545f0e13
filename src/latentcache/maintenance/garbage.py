"""Finds the files that `gc` may delete, which `status` also counts."""

import itertools
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from latentcache._util import text
from latentcache.store import atomic, jobs, parts
from latentcache.store.atomic import DATA_SUFFIX, TEMPORARY_SUFFIX
from latentcache.store.directory import STATS_NOTE, CacheDir
from latentcache.store.manifest import Manifest

KEEP_DAYS = 7
"""How long `gc` keeps a superseded version by default."""


@dataclass
class Garbage:
    """The versions and files of a cache that nothing needs."""

    versions: list[int] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    """Manifests come first, so that a kill during the deletion leaves no version without files."""
    damaged: int | None = None
    """The number of the newest version, if it is not whole."""

    def nbytes(self) -> int:
        """Return the size of the files. A part and its shard may be one file, which counts once."""
        return sum({stat.st_ino: stat.st_size for stat in map(Path.stat, self.files)}.values())


def find_garbage(folder: CacheDir, seconds: float, *, checksums: bool) -> Garbage:
    """Find what has not been needed for `seconds`. The result holds only while no job is running.

    The newest version that is whole is never garbage. Without `checksums`, a version counts as
    whole if its files exist and its shards have the right sizes.
    """
    newest, numbers = folder.newest_number(), folder.version_numbers()
    manifests = {manifest.version: manifest for manifest in folder.readable_manifests()}
    # `keep=0` must also delete what a machine whose clock is ahead has written.
    cutoff = time.time() - seconds if seconds else float("inf")
    if not newest:  # Any shards are those of a copy whose manifests have yet to arrive.
        return Garbage(files=[*_abandoned_parts(folder, cutoff), *_scratch_files(folder, cutoff)])
    if newest not in manifests:  # There is no telling which files it needs.
        return Garbage(damaged=newest)

    def published_at(version: int) -> float:
        manifest = manifests.get(version)
        return manifest.created if manifest else folder.version_path(version).stat().st_mtime

    expired = [old for old, new in itertools.pairwise(numbers) if published_at(new) <= cutoff]
    whole = _newest_whole_version(folder, manifests, checksums=checksums and bool(expired))
    expired = [version for version in expired if version < whole]
    files = {version: folder.files(manifest) for version, manifest in manifests.items()}
    needed = set().union(*(files[version] for version in files.keys() - expired))
    stored = {*folder.tables.glob(f"*{DATA_SUFFIX}"), *folder.shards.glob(f"*/*{DATA_SUFFIX}")}
    garbage = Garbage(expired, [folder.version_path(version) for version in expired])
    if whole == newest:
        garbage.files += (abandoned := list(_abandoned_parts(folder, cutoff)))
    else:  # Parts, and files that no manifest names, may hold the rows that the newest one lacks.
        garbage.damaged, abandoned = newest, []
        stored &= set().union(*files.values())
    for lineage, owner in parts.read_owners(folder).items():
        # A job that resumes needs the canary to recognise its parts.
        if owner.canary and parts.owner_path(folder, lineage) not in abandoned:
            needed.add(folder.table_path(owner.canary))
    # A version with a damaged manifest can be copied again, so its files stay until it expires.
    if manifests.keys() >= set(numbers) - set(expired):
        garbage.files += sorted(stored - needed)
    garbage.files += _scratch_files(folder, cutoff)
    return garbage


def describe_garbage(folder: CacheDir) -> list[str]:
    """Return a sentence on the space that `gc` would free, or none if old versions take none."""
    with suppress(FileNotFoundError):  # A job or `gc` is deleting files at this moment.
        if any(job.is_running() for job in jobs.unfinished(folder.path)):
            return []
        everything = find_garbage(folder, 0, checksums=False)
        if everything.versions or any(path.suffix == DATA_SUFFIX for path in everything.files):
            default = find_garbage(folder, KEEP_DAYS * 86400, checksums=False)
            return [
                f"`latentcache gc` would free {text.size(default.nbytes())}, and with --keep 0, "
                f"{text.size(everything.nbytes())}."
            ]
    return []


def _newest_whole_version(
    folder: CacheDir, manifests: dict[int, Manifest], *, checksums: bool
) -> int:
    """Return the number of the newest version whose files are all intact, or 0 if there is none."""
    # Most rows are in shards that all versions share. Those are not read, because no version
    # could stand in for another if one of them were damaged.
    shared = set.intersection(*map(folder.files, manifests.values()))

    @cache
    def is_intact(path: Path, nbytes: int | None = None) -> bool:
        if not path.is_file() or nbytes not in (None, path.stat().st_size):
            return False
        return not checksums or path in shared or atomic.is_intact(path)

    def is_whole(manifest: Manifest) -> bool:
        return all(is_intact(folder.table_path(table)) for table in manifest.tables()) and all(
            is_intact(folder.shard_path(stream.lineage, shard.digest), shard.nbytes)
            for stream in manifest.streams.values()
            for shard in stream.shards
        )

    return next((v for v in sorted(manifests, reverse=True) if is_whole(manifests[v])), 0)


def _abandoned_parts(folder: CacheDir, cutoff: float) -> Iterator[Path]:
    """Yield the files of each folder of parts in which no part was written after `cutoff`."""
    for lineage in parts.read_owners(folder):
        part_files = list((folder.parts / lineage).glob(f"*{DATA_SUFFIX}"))
        if not any(part.stat().st_mtime > cutoff for part in part_files):
            yield from (*part_files, parts.owner_path(folder, lineage))


def _scratch_files(folder: CacheDir, cutoff: float) -> Iterator[Path]:
    """Yield the old notes, and what jobs that were killed have left behind.

    Only files with the names that latentcache gives are considered. Any other is the user's.
    """
    notes = (*folder.notes.glob(f"{STATS_NOTE}*.json"), *folder.partition_notes())
    yield from (note for note in notes if note.stat().st_mtime <= cutoff)
    yield from map(folder.spare_path, folder.spare_numbers()[:-1])
    for subfolder in ("versions", "spares", "tables", "notes", "jobs", "shards/*", "parts/*"):
        yield from folder.path.glob(f"{subfolder}/.*{TEMPORARY_SUFFIX}")
