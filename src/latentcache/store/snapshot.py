"""Mapped reads from one version of a cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentcache import text
from latentcache.errors import CacheError, NotFoundError
from latentcache.store.folder import Folder
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.shards import RowSpec
from latentcache.store.tables import Tasks, task_lists
from latentcache.store.tensorfile import Array


class Snapshot:
    """One version, whatever is published later. Episodes are addressed by table position."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.table = folder.read_table(manifest.episodes)
        self.uids: Array = self.table["uid"]
        self.numbers: Array = self.table["number"]
        self.lengths: Array = self.table["length"]
        self.keys = {
            key: (name, tensor)
            for name, stream in manifest.streams.items()
            for key, tensor in stream.keys(name).items()
        }
        self._rows: dict[str, Rows] = {}

    def __reduce__(self) -> tuple[type["Snapshot"], tuple[Folder, Manifest]]:
        # A worker process gets the manifest and makes its own maps.
        return Snapshot, (self.folder, self.manifest)

    def require_current(self) -> None:
        self.folder.require_version(self.manifest.version)

    def rows(self, key: str) -> "Rows":
        """Look up a key, which may be abbreviated."""
        self.require_current()
        key = text.resolve(key, self.keys, "key")
        if key not in self._rows:
            name, tensor = self.keys[key]
            self._rows[key] = self._locate(key, self.manifest.streams[name], tensor)
        return self._rows[key]

    def tasks(self, position: int) -> Tasks:
        return self._task_lists[int(self.table["tasks"][position])]

    @cached_property
    def _task_lists(self) -> list[Tasks]:
        return task_lists(self.table)

    def _locate(self, key: str, stream: Stream, tensor: str) -> "Rows":
        if stream.kind != "frames":
            raise CacheError(
                f"The rows of {key} follow {stream.kind}, which this latentcache cannot read. "
                "Upgrade it to a newer release."
            )
        index = self.folder.read_table(stream.index)
        line = np.searchsorted(index["episode"], self.uids)
        present = line < len(index["episode"])
        present[present] = index["episode"][line[present]] == self.uids[present]

        def spread(name: str) -> Array:
            column = np.zeros(len(present), np.int64)
            column[present] = index[name][line[present]]
            return column

        return Rows(
            key=key,
            snapshot=self,
            stream=stream,
            tensor=tensor,
            present=present,
            shard=spread("shard"),
            start=spread("start"),
            counts=spread("rows"),
            nonfinite=spread("nonfinite"),
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Rows:
    """Where one key's rows lie. Each array has an element for every episode of the version."""

    key: str
    snapshot: Snapshot
    stream: Stream
    tensor: str
    present: Array
    shard: Array
    start: Array
    counts: Array
    nonfinite: Array

    def __reduce__(self) -> tuple[Callable[..., "Rows"], tuple[Snapshot, str]]:
        return Snapshot.rows, (self.snapshot, self.key)

    @property
    def spec(self) -> RowSpec:
        return self.stream.tensors[self.tensor]

    @cached_property
    def _maps(self) -> dict[int, Array]:
        return {}

    def array(self, shard: int) -> Array:
        """All rows of one shard, mapped."""
        if shard not in self._maps:
            file = self.snapshot.folder.open_shard(self.stream, self.stream.shards[shard])
            self._maps[shard] = file.map(self.tensor)
        return self._maps[shard]

    def episode(self, position: int) -> Array:
        self.require(np.array([position]))
        start = self.start[position]
        return self.array(int(self.shard[position]))[start : start + self.counts[position]]

    def require(self, positions: Array, alternative: str = "") -> None:
        if len(lacking := positions[~self.present[positions]]):
            raise NotFoundError(f"{self.describe_lack(lacking)}{alternative}.")

    def describe_lack(self, positions: Array) -> str:
        numbers = text.episode_list(self.snapshot.numbers[positions].tolist())
        departed = self.snapshot.table["departed"][positions].any()
        return (
            f"{self.key} is partial: its rows for {numbers} were never made, or were withdrawn. "
            f"Run `latentcache encode` for it again"
            + (", with --prune, as the source has lost episodes" if departed else "")
        )
