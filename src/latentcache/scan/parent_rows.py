"""Reads the published rows that a head takes as its input."""

from latentcache._util.types import Array
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.shards import array_to_digests
from latentcache.store.snapshot import Snapshot, StoredKey


class ParentRows:
    """Looks up the blocks of heads' parents in one version of a cache, by their input digest."""

    def __init__(self, folder: CacheDir, base: Manifest | None) -> None:
        self._folder, self._base = folder, base
        self._opened: dict[str, tuple[StoredKey, dict[str, int]]] = {}

    def __reduce__(self) -> tuple[type["ParentRows"], tuple[CacheDir, Manifest | None]]:
        """Leave the open files behind when this is sent to a worker."""
        return ParentRows, (self._folder, self._base)

    def has_rows(self, head: Stream, input_digest: str | None) -> bool:
        """Return whether the parent of `head` has a block that was made from this input."""
        assert head.parent and self._base
        return head.parent["stream"] in self._base.streams and input_digest in self._open(head)[1]

    def rows(self, head: Stream, input_digest: str) -> Array:
        """Return the rows that the parent of `head` made from this input."""
        assert head.parent
        stored, lines = self._open(head)
        return stored.block_at(lines[input_digest], head.parent["tensor"])

    def _open(self, head: Stream) -> tuple[StoredKey, dict[str, int]]:
        """Return a parent's rows, and the line of its index for each input digest."""
        assert head.parent and self._base
        if (name := head.parent["stream"]) not in self._opened:
            key = next(iter(self._base.streams[name].keys(name)))
            stored = Snapshot(self._folder, self._base).stored_key(key)
            digests = array_to_digests(stored.index["input"])
            self._opened[name] = stored, {digest: line for line, digest in enumerate(digests)}
        return self._opened[name]
