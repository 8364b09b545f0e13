"""Finds the files in a cache's folder, and reads and publishes its versions."""

import itertools
import json
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import CACHE_MARKER, Hasher
from latentcache._util.paths import absolute, url_scheme
from latentcache._util.types import Json
from latentcache.errors import CacheError, UsageError
from latentcache.store import atomic, jobs, notes, tensorfile
from latentcache.store.atomic import DATA_SUFFIX, TEMPORARY_SUFFIX
from latentcache.store.manifest import FORMAT, Manifest, NewerFormat, Shard, Stream
from latentcache.store.spare import Spare
from latentcache.store.tables import IndexEntry, Table, table_to_index, unpack_json
from latentcache.store.tensorfile import TensorFile

STATS_NOTE = "stats-"
"""The prefix of the notes that hold a key's statistics."""
PARTITION_NOTE = "shard-"
"""The prefix of the notes in which the partitions of a `--shard` job report to each other."""
_IGNORED_NAMES = ("lost+found", ".DS_Store")
"""Operating systems create these, so a folder that holds nothing else counts as empty."""
_VERSIONS_TO_SUGGEST = 10


class CacheDir:
    """The folder of a cache, which need not exist yet. The constructor does not touch the disk."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):
            raise UsageError("The cache's path is empty. Name a folder.")
        if url_scheme(path):
            raise UsageError(
                f"{os.fspath(path)} is a URL, and a folder is needed here. Make a local copy with "
                "`latentcache pull URL FOLDER`, or upload one with `latentcache push FOLDER URL`."
            )
        self.path = absolute(path)
        self.versions = self.path / "versions"
        self.tables = self.path / "tables"
        self.shards = self.path / "shards"
        self.parts = self.path / "parts"
        self.notes = self.path / "notes"

    @property
    def marker(self) -> Path:
        return self.path / CACHE_MARKER

    def exists(self) -> bool:
        """Return True for a cache, and False for a missing or empty folder.

        Raises `CacheError` if the path holds anything else, or a cache of a newer format.
        """
        # List the folder first. A job that creates the cache meanwhile writes the marker before
        # any other file, so its files cannot be mistaken for someone else's.
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        # Each manifest states the format too, so a cache can be read without its marker.
        if self.has_intact_marker() or self.marker.is_file() or self.has_shards():
            return True
        names = [n for n in names if not (n.startswith(".") and n.endswith(TEMPORARY_SUFFIX))]
        names = sorted(name for name in names if name not in _IGNORED_NAMES)
        if names or self.path.is_file():
            found = f"it holds {text.listing(names[:5])}" if names else "it is a file"
            raise CacheError(
                f"{self.path} is not a cache: {found}. Name a cache, or a new or empty folder."
            )
        return False

    def has_intact_marker(self) -> bool:
        """Return whether the marker can be read. Raises `CacheError` for a newer format."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
            if (format := json.loads(self.marker.read_bytes())["format"]) > FORMAT:
                raise self._newer_format(format)
            return bool(format == FORMAT)
        return False

    def _newer_format(self, format: int) -> CacheError:
        return CacheError(
            f"{self.path} has cache format {format}, and this latentcache reads formats up to "
            f"{FORMAT}. Upgrade latentcache to a newer release."
        )

    def has_shards(self) -> bool:
        """Return whether the folder holds files with the names of shards."""
        digest = "[0-9a-f]" * 32
        return any(self.path.glob(f"shards/{digest}/{digest}{DATA_SUFFIX}"))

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
            self.write_marker()

    def write_marker(self) -> None:
        atomic.write(self.marker, json.dumps({"format": FORMAT}).encode())

    def version_path(self, version: int) -> Path:
        return self.versions / f"{version:08d}.json"

    def version_numbers(self) -> list[int]:
        """Return the numbers of the versions on disk, oldest first."""
        return _numbers(self.versions.glob("*.json"))

    def newest_number(self) -> int:
        """Return the newest version's number, or 0 if no version has been published.

        The spare counts too, so that an older version does not take a lost manifest's place.
        """
        return max([0, *self.spare_numbers(), *self.version_numbers()])

    def latest(self) -> Manifest | None:
        """Return the newest version's manifest, or None if no version has been published."""
        return self.manifest(number) if (number := self.newest_number()) else None

    def published(self, version: int | None = None) -> Manifest:
        """Return a version's manifest, by default the newest, or else raise `CacheError`."""
        self.require()
        if newest := self.newest_number():
            return self.manifest(version or newest)
        if commands := [job.command for job in jobs.unfinished(self.path)]:
            remedy = f"Finish it with:{text.bullets(commands)}"
        elif self.has_shards():
            remedy = f"If its manifests are lost, `{self.repair_command}` recovers its rows."
        else:
            remedy = "Finish it with the `latentcache encode` command that started it."
        raise CacheError(f"{self.path} is unfinished, and holds nothing to read yet. {remedy}")

    def manifest(self, version: int) -> Manifest:
        """Read one version's manifest. Raises `CacheError` if it is missing or damaged."""
        path = self.version_path(version)
        try:
            return self.parse_manifest(path.read_bytes(), version)
        except FileNotFoundError:
            if version != self.newest_number():
                self.require_version(version)
            raise self.damaged(path, "it is missing") from None
        except ValueError as error:
            raise self.damaged(path, str(error)) from error

    def parse_manifest(self, content: bytes, version: int) -> Manifest:
        """Parse the manifest of `version`. Raises `ValueError` with the reason if it is damaged."""
        try:
            manifest = Manifest.parse(content)
        except NewerFormat as newer:
            raise self._newer_format(newer.format) from None
        if manifest.version != version:
            raise ValueError(f"it is the manifest of version {manifest.version}")
        return manifest

    def readable_manifests(self) -> Iterator[Manifest]:
        """Yield the manifests that are not damaged, newest first.

        Raises `CacheError` if one has a newer format.
        """
        for version in reversed(self.version_numbers()):
            with suppress(FileNotFoundError, ValueError):
                yield self.parse_manifest(self.version_path(version).read_bytes(), version)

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
        content = manifest.to_json()
        # The spare is written first, so that a full disk stops the job before it has published.
        # It is named last, because its name says that the version exists.
        with atomic.AtomicFile(self.spare_path(version).parent) as spare:
            spare.file.write(self.make_spare(manifest, content).serialize())
            spare.file.flush()
            try:
                atomic.write(self.version_path(version), content, new=True)
            except FileExistsError:
                return None
            spare.save_as(self.spare_path(version), read_only=True)
        for older in self.spare_numbers():
            if older < version:
                self.spare_path(older).unlink(missing_ok=True)
        return manifest

    def spare_path(self, version: int) -> Path:
        return self.path / "spares" / f"{version:08d}{DATA_SUFFIX}"

    def spare_numbers(self) -> list[int]:
        """Return the numbers of the versions that have a spare, which is usually the newest."""
        return _numbers(self.path.glob(f"spares/*{DATA_SUFFIX}"))

    def make_spare(self, manifest: Manifest, content: bytes) -> Spare:
        """Copy a version's tables. A damaged one is taken from an earlier spare, or left out."""
        spare = Spare(content)
        for digest in set(manifest.tables()):
            path = self.table_path(digest)
            table = path.read_bytes() if path.exists() else b""
            if Hasher(table).hexdigest() == digest or (table := self.spare_table(digest)):
                spare.tables[digest] = table
        return spare

    def spare_table(self, digest: str) -> bytes:
        """Return the bytes of a table from a spare, or no bytes if none has an intact copy."""
        spares = (Spare.read(self.spare_path(version)) for version in self.spare_numbers())
        return next((spare.tables[digest] for spare in spares if digest in spare.tables), b"")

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

    def is_fetched(self, stream: Stream, shard: Shard) -> bool:
        """Return whether `open_shard` needs no download, which only a remote cache's folder may."""
        return True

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
                f"The shard {path} is truncated or damaged: {problem}. Copy it again, or run "
                f"`{self.repair_command}`."
            ) from error
        return file

    @property
    def repair_command(self) -> str:
        return f"latentcache verify --repair {shlex.quote(str(self.path))}"

    def damaged(self, path: Path, problem: str) -> CacheError:
        """Return the error for a damaged file. It names the newest version that can do without."""
        message = f"{path} is damaged: {problem}. Copy it again, or run `{self.repair_command}`."
        for manifest in itertools.islice(self.readable_manifests(), _VERSIONS_TO_SUGGEST):
            files = [self.shard_path(*shard) for shard in manifest.shards()]
            files += map(self.table_path, manifest.tables())
            if path not in files and all(map(Path.exists, files)):
                call = f"lc.open({str(self.path)!r}, version={manifest.version})"
                return CacheError(f"{message} `{call}` opens a version without that file.")
        return CacheError(message)

    def read_note(self, name: str) -> Json:
        """Read a JSON file in `notes/`. Notes only save time, so a damaged one is empty."""
        # The statistics that latentcache 0.1 saved were computed from unchecked rows.
        return notes.read(self.notes / f"{name}.json", needs_checksum=name.startswith(STATS_NOTE))

    def partition_notes(self, prefix: str = "") -> dict[Path, Json]:
        """Return the notes of `--shard` partitions whose names continue with `prefix`."""
        paths = sorted(self.notes.glob(f"{PARTITION_NOTE}{prefix}*.json"))
        return {path: note for path in paths if (note := self.read_note(path.stem))}

    def write_note(self, name: str, note: Json) -> None:
        notes.write(self.notes / f"{name}.json", note)


def _numbers(paths: Iterator[Path]) -> list[int]:
    return sorted(int(path.stem) for path in paths if path.stem.isdecimal())
