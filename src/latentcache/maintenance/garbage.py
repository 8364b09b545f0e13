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


class GarbageFinder:
    """Reads a cache's manifests once. Its results hold only while no job is running.

    Without `checksums`, a version counts as whole if its files exist and have the right sizes.
    """

    def __init__(self, folder: CacheDir, *, checksums: bool) -> None:
        self._folder, self._checksums = folder, checksums
        self._newest, self._numbers = folder.newest_number(), folder.version_numbers()
        self._manifests = {manifest.version: manifest for manifest in folder.readable_manifests()}
        self._digests = {
            version: {*manifest.tables(), *(digest for _, digest in manifest.shards())}
            for version, manifest in self._manifests.items()
        }
        """The names of the tables and shards of each version whose manifest can be read."""

    def find(self, seconds: float) -> Garbage:
        """Find what has not been needed for `seconds`. The newest whole version always stays."""
        folder, newest = self._folder, self._newest
        # `keep=0` must also delete what a machine whose clock is ahead has written.
        cutoff = time.time() - seconds if seconds else float("inf")
        abandoned, scratch = list(_abandoned_parts(folder, cutoff)), _scratch_files(folder, cutoff)
        if not newest:  # Any shards may be those of a copy whose manifests have yet to arrive.
            return Garbage(files=[*abandoned, *scratch])
        if newest not in self._manifests:  # There is no telling which files it needs.
            return Garbage(damaged=newest)
        pairs = itertools.pairwise(self._numbers)
        expired = [old for old, new in pairs if self._published_at(new) <= cutoff]
        whole = self._newest_whole_version(checksums=self._checksums and bool(expired))
        expired = [version for version in expired if version < whole]
        # Parts, and files that no manifest names, may hold rows that the newest version lacks.
        abandoned = abandoned if whole == newest else []
        unused = self._unused_files(set(expired), set(abandoned), unnamed_too=whole == newest)
        files = [*map(folder.version_path, expired), *abandoned, *unused, *scratch]
        return Garbage(expired, files, None if whole == newest else newest)

    def _published_at(self, version: int) -> float:
        manifest = self._manifests.get(version)
        return manifest.created if manifest else self._folder.version_path(version).stat().st_mtime

    def _unused_files(
        self, expired: set[int], abandoned: set[Path], *, unnamed_too: bool
    ) -> list[Path]:
        """Return the tables and shards that neither a kept version nor kept parts need."""
        folder, kept = self._folder, set(self._numbers) - expired
        if not kept <= self._digests.keys():  # A damaged manifest may yet be copied again.
            return []
        needed: set[str | None] = set().union(*(self._digests[version] for version in kept))
        for lineage, owner in parts.read_owners(folder).items():
            if parts.owner_path(folder, lineage) not in abandoned:
                needed.add(owner.canary)  # A job that resumes recognises its parts by this.
        named = set().union(*self._digests.values())
        stored = [*folder.tables.glob(f"*{DATA_SUFFIX}"), *folder.shards.glob(f"*/*{DATA_SUFFIX}")]
        return [p for p in stored if p.stem not in needed and (unnamed_too or p.stem in named)]

    def _newest_whole_version(self, *, checksums: bool) -> int:
        """Return the number of the newest version whose files are all intact, or else 0."""
        folder = self._folder
        # Most rows are in shards that all versions share. Those are not read, because no version
        # could stand in for another if one of them were damaged.
        shared = set.intersection(*self._digests.values())

        @cache
        def is_intact(path: Path, nbytes: int | None = None) -> bool:
            if not path.is_file() or nbytes not in (None, path.stat().st_size):
                return False
            return not checksums or path.stem in shared or atomic.is_intact(path)

        def is_whole(manifest: Manifest) -> bool:
            return all(is_intact(folder.table_path(table)) for table in manifest.tables()) and all(
                is_intact(folder.shard_path(stream.lineage, shard.digest), shard.nbytes)
                for stream in manifest.streams.values()
                for shard in stream.shards
            )

        return next((version for version, each in self._manifests.items() if is_whole(each)), 0)


def describe_garbage(folder: CacheDir) -> list[str]:
    """Return a sentence on the space that `gc` would free, or none if old versions take none."""
    with suppress(FileNotFoundError):  # A job or `gc` is deleting files at this moment.
        if any(job.is_running() for job in jobs.unfinished(folder.path)):
            return []
        finder = GarbageFinder(folder, checksums=False)
        everything = finder.find(0)
        if everything.versions or any(path.suffix == DATA_SUFFIX for path in everything.files):
            default = finder.find(KEEP_DAYS * 86400)
            return [
                f"`latentcache gc` would free {text.size(default.nbytes())}, and with --keep 0, "
                f"{text.size(everything.nbytes())}."
            ]
    return []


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
