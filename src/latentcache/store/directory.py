"""The cache's folder: what lies where, and how a version is read and published."""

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
from latentcache.store.atomic import DATA_SUFFIX, DRAFT_SUFFIX
from latentcache.store.manifest import FORMAT, Manifest, Shard, Stream
from latentcache.store.tables import IndexEntry, Table, table_to_index, unpack_json
from latentcache.store.tensorfile import TensorFile

STATS_NOTE = "stats-"
"""Begins the names of the notes that hold statistics."""
SHARD_NOTE = "shard-"
"""And those that the jobs of `--shard` leave for each other."""
_HARMLESS = ("lost+found", ".DS_Store")


class CacheDir:
    """Making one touches nothing on disk."""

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
        """True for a cache, False for nothing or an empty folder. Anything else is refused."""
        marker = self.path / CACHE_MARKER
        names = [entry.name for entry in self.path.iterdir()] if self.path.is_dir() else []
        if marker.is_file():
            self._read_json(marker)
            return True
        names = [n for n in names if not n.endswith(DRAFT_SUFFIX) or not n.startswith(".")]
        names = sorted(name for name in names if name not in _HARMLESS)
        if names or self.path.is_file():
            found = f"it holds {text.listing(names[:5])}" if names else "it is a file"
            raise CacheError(
                f"{self.path} is not a cache: {found}. Name a cache, or a new or empty folder."
            )
        return False

    def require(self) -> None:
        if not self.exists():
            raise CacheError(
                f"There is no cache at {self.path}. Make one with "
                "`latentcache encode SOURCE CACHE --encoder ENCODER`."
            )

    def create(self) -> None:
        if not self.exists():
            atomic.write(self.path / CACHE_MARKER, json.dumps({"format": FORMAT}).encode())

    def version_path(self, version: int) -> Path:
        return self.versions / f"{version:08d}.json"

    def version_numbers(self) -> list[int]:
        stems = (path.stem for path in self.versions.glob("*.json"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def latest(self) -> Manifest | None:
        numbers = self.version_numbers()
        return self.manifest(numbers[-1]) if numbers else None

    def published(self) -> Manifest:
        """The latest version. An unfinished first build is refused."""
        self.require()
        if manifest := self.latest():
            return manifest
        commands = [job.command for job in jobs.unfinished(self.path)]
        raise CacheError(
            f"{self.path} is unfinished, and holds nothing to read yet. Finish it with:"
            + text.bullets(commands or ["the `latentcache encode` command that started it"])
        )

    def manifest(self, version: int) -> Manifest:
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
        """Make `manifest` the version after `base`. None if someone else has made one first."""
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
        return atomic.write_by_digest(self.tables, tensorfile.serialize(table)).stem

    def read_index(self, stream: Stream) -> dict[int, IndexEntry]:
        """By episode uid. Empty for a stream that is not published yet."""
        return table_to_index(self.read_table(stream.index)) if stream.index else {}

    def unselected_names(self, manifest: Manifest) -> list[str]:
        return list(unpack_json(self.read_table(manifest.unselected)["names"]))

    def read_table(self, digest: str) -> Table:
        path = self.table_path(digest)
        if not atomic.is_intact(path):
            raise self.damaged(path, "its checksum fails" if path.exists() else "it is missing")
        file = TensorFile(path)
        return {name: file.read(name) for name in file.layout}

    def shard_path(self, lineage: str, digest: str) -> Path:
        return self.shards / lineage / f"{digest}{DATA_SUFFIX}"

    def shard_paths(self, stream: Stream) -> list[Path]:
        return [self.shard_path(stream.lineage, shard.digest) for shard in stream.shards]

    def open_shard(self, stream: Stream, shard: Shard) -> TensorFile:
        """Open a shard that has the size and tensors on record. Its bytes are not summed."""
        path = self.shard_path(stream.lineage, shard.digest)
        try:
            if (size := path.stat().st_size) != shard.nbytes:
                raise ValueError(f"it has {size:,} bytes, and should have {shard.nbytes:,}")
            file = TensorFile(path)
            for name, spec in stream.tensors.items():
                if file.layout.get(name) != (spec.dtype, (shard.rows, *spec.shape)):
                    raise ValueError("its tensors are not those in the manifest")
        except (FileNotFoundError, ValueError) as error:
            fault = "it is missing" if isinstance(error, OSError) else error
            raise CacheError(
                f"The shard {path} is truncated or damaged: {fault}. Copy it again, or mend "
                "it with `latentcache verify --repair`, or by a rerun of `encode`."
            ) from error
        return file

    def damaged(self, path: Path, fault: str) -> CacheError:
        return CacheError(
            f"{path} is damaged: {fault}. Copy it again from the original cache, or encode "
            "into a new folder."
        )

    def read_note(self, name: str) -> Json:
        """Notes only save time, so one that cannot be read counts as empty."""
        try:
            return dict(json.loads((self.notes / f"{name}.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def shard_notes(self, prefix: str = "") -> dict[Path, Json]:
        paths = sorted(self.notes.glob(f"{SHARD_NOTE}{prefix}*.json"))
        return {path: note for path in paths if (note := self.read_note(path.stem))}

    def write_note(self, name: str, note: Json) -> None:
        atomic.write(self.notes / f"{name}.json", json.dumps(note).encode())

    def _read_json(self, path: Path) -> Json:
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
