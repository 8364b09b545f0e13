"""Finds the files in a cache's folder, and reads and publishes its versions."""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import CACHE_MARKER
from latentcache._util.paths import absolute
from latentcache._util.types import Json
from latentcache.errors import CacheError, UsageError
from latentcache.store import atomic, jobs, tensorfile
from latentcache.store.atomic import DATA_SUFFIX, TEMPORARY_SUFFIX
from latentcache.store.manifest import FORMAT, Manifest, Shard, Stream
from latentcache.store.tables import IndexEntry, Table, table_to_index, unpack_json
from latentcache.store.tensorfile import TensorFile

STATS_NOTE = "stats-"
"""The prefix of the notes that hold a key's statistics."""
PARTITION_NOTE = "shard-"
"""The prefix of the notes in which the partitions of a `--shard` job report to each other."""
_IGNORED_NAMES = ("lost+found", ".DS_Store")
"""Operating systems create these, so a folder that holds nothing else counts as empty."""


class CacheDir:
    """The folder of a cache, which need not exist yet. The constructor does not touch the disk."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise UsageError("The cache's path is empty. Name a folder.")
        self.path = absolute(path)
        self.versions = self.path / "versions"
        self.tables = self.path / "tables"
        self.shards = self.path / "shards"
        self.parts = self.path / "parts"
        self.notes = self.path / "notes"

    def exists(self) -> bool:
        """Return True for a cache, and False for a missing or empty folder.

        Raises `CacheError` if the path holds anything else, or a cache of a newer format.
        """
        marker = self.path / CACHE_MARKER
        # List the folder first. A job that creates the cache meanwhile writes the marker before
        # any other file, so its files cannot be mistaken for someone else's.
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        if marker.is_file():
            self._read_json(marker)
            return True
        names = [n for n in names if not (n.startswith(".") and n.endswith(TEMPORARY_SUFFIX))]
        names = sorted(name for name in names if name not in _IGNORED_NAMES)
        if names or self.path.is_file():
            found = f"it holds {text.listing(names[:5])}" if names else "it is a file"
            raise CacheError(
                f"{self.path} is not a cache: {found}. Name a cache, or a new or empty folder."
            )
        return False

    def require(self) -> None:
        """Raise `CacheError` unless the folder is a cache."""
        if not self.exists():
            raise CacheError(
                f"There is no cache at {self.path}. Make one with "
                "`latentcache encode SOURCE CACHE --encoder ENCODER`."
            )

    def create(self) -> None:
        """Make the folder a cache, unless it is one already."""
        if not self.exists():
            atomic.write(self.path / CACHE_MARKER, json.dumps({"format": FORMAT}).encode())

    def version_path(self, version: int) -> Path:
        return self.versions / f"{version:08d}.json"

    def version_numbers(self) -> list[int]:
        """Return the numbers of the versions on disk, oldest first."""
        stems = (path.stem for path in self.versions.glob("*.json"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def latest(self) -> Manifest | None:
        """Return the newest version's manifest, or None if no version has been published."""
        numbers = self.version_numbers()
        return self.manifest(numbers[-1]) if numbers else None

    def published(self) -> Manifest:
        """Return the newest version's manifest, or raise `CacheError` if there is none."""
        self.require()
        if manifest := self.latest():
            return manifest
        commands = [job.command for job in jobs.unfinished(self.path)]
        raise CacheError(
            f"{self.path} is unfinished, and holds nothing to read yet. Finish it with:"
            + text.bullets(commands or ["the `latentcache encode` command that started it"])
        )

    def manifest(self, version: int) -> Manifest:
        """Read one version's manifest. Raises `CacheError` if it is missing or damaged."""
        path = self.version_path(version)
        self.require_version(version)
        try:
            return Manifest.from_json(self._read_json(path))
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise self.damaged(path, f"it is not a manifest ({error!r})") from error

    def require_version(self, version: int) -> None:
        if not self.version_path(version).exists():
            raise CacheError(
                f"Version {version} of {self.path} is not there: `latentcache gc` has collected "
                f"it, or the cache has moved. Versions on disk: "
                f"{text.spans(self.version_numbers())}. Open the cache again."
            )

    def publish(self, manifest: Manifest, base: Manifest | None) -> Manifest | None:
        """Write `manifest` as the version after `base`, and return it with its number and time.

        Returns None if another job has published that version first.
        """
        version = base.version + 1 if base else 1
        manifest = replace(manifest, version=version, created=time.time())
        try:
            atomic.write(self.version_path(version), manifest.to_json(), new=True)
        except FileExistsError:
            return None
        return manifest

    def table_path(self, digest: str) -> Path:
        return self.tables / f"{digest}{DATA_SUFFIX}"

    def write_table(self, table: Table) -> str:
        """Save a table, and return its digest."""
        with atomic.AtomicFile(self.tables) as temporary:
            temporary.file.write(tensorfile.serialize(table))
            return temporary.save_by_digest().stem

    def read_index(self, stream: Stream) -> dict[int, IndexEntry]:
        """Return a stream's index by episode uid. It is empty until the stream is published."""
        return table_to_index(self.read_table(stream.index)) if stream.index else {}

    def unselected_names(self, manifest: Manifest) -> list[str]:
        """Return the names of the source's episodes that no command has asked to encode."""
        return list(unpack_json(self.read_table(manifest.unselected)["names"]))

    def read_table(self, digest: str) -> Table:
        """Read a whole table into memory. Raises `CacheError` if it is missing or damaged."""
        path = self.table_path(digest)
        if not atomic.is_intact(path):
            raise self.damaged(path, "its checksum fails" if path.exists() else "it is missing")
        file = TensorFile(path)
        return {name: file.read(name) for name in file.specs}

    def shard_path(self, lineage: str, digest: str) -> Path:
        return self.shards / lineage / f"{digest}{DATA_SUFFIX}"

    def shard_paths(self, stream: Stream) -> list[Path]:
        return [self.shard_path(stream.lineage, shard.digest) for shard in stream.shards]

    def open_shard(self, stream: Stream, shard: Shard) -> TensorFile:
        """Open a shard, and check its size and tensors against the manifest.

        This does not check any checksum, since that would read the whole file.
        """
        path = self.shard_path(stream.lineage, shard.digest)
        try:
            if (size := path.stat().st_size) != shard.nbytes:
                raise ValueError(f"it has {size:,} bytes, and should have {shard.nbytes:,}")
            file = TensorFile(path)
            for name, spec in stream.tensors.items():
                if file.specs.get(name) != (spec.dtype, (shard.rows, *spec.shape)):
                    raise ValueError("its tensors are not those in the manifest")
        except (FileNotFoundError, ValueError) as error:
            problem = "it is missing" if isinstance(error, OSError) else error
            raise CacheError(
                f"The shard {path} is truncated or damaged: {problem}. Copy it again, or mend "
                "it with `latentcache verify --repair`, or by a rerun of `encode`."
            ) from error
        return file

    def damaged(self, path: Path, problem: str) -> CacheError:
        """Return the error for a damaged file that `verify --repair` cannot restore."""
        return CacheError(
            f"{path} is damaged: {problem}. Copy it again from the original cache, or encode "
            "into a new folder."
        )

    def read_note(self, name: str) -> Json:
        """Read a JSON file in `notes/`. Notes only save time, so an unreadable one is empty."""
        try:
            return dict(json.loads((self.notes / f"{name}.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def partition_notes(self, prefix: str = "") -> dict[Path, Json]:
        """Return the notes of `--shard` partitions whose names continue with `prefix`."""
        paths = sorted(self.notes.glob(f"{PARTITION_NOTE}{prefix}*.json"))
        return {path: note for path in paths if (note := self.read_note(path.stem))}

    def write_note(self, name: str, note: Json) -> None:
        atomic.write(self.notes / f"{name}.json", json.dumps(note).encode())

    def _read_json(self, path: Path) -> Json:
        """Read the cache's marker file or a manifest, and refuse a newer format."""
        try:
            data = dict(json.loads(path.read_bytes()))
            newer = data["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise self.damaged(path, "it is not the JSON that latentcache writes") from error
        if newer:
            raise CacheError(
                f"{self.path} has cache format {data['format']}, and this latentcache reads "
                f"formats up to {FORMAT}. Upgrade latentcache to a newer release."
            )
        return data
