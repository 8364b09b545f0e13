"""The published rows that heads are given."""

from latentcache._util.types import Array
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.shards import array_to_digests
from latentcache.store.snapshot import Snapshot, StoredKey


class ParentRows:
    def __init__(self, folder: CacheDir, base: Manifest | None) -> None:
        self._folder, self._base = folder, base
        self._found: dict[str, tuple[StoredKey, dict[str, int]]] = {}

    def __reduce__(self) -> tuple[type["ParentRows"], tuple[CacheDir, Manifest | None]]:
        return ParentRows, (self._folder, self._base)

    def hold(self, head: Stream, input_digest: str | None) -> bool:
        assert head.parent and self._base
        return head.parent["stream"] in self._base.streams and input_digest in self._of(head)[1]

    def rows(self, head: Stream, input_digest: str) -> Array:
        assert head.parent
        rows, lines = self._of(head)
        return rows.line(lines[input_digest], head.parent["tensor"])

    def _of(self, head: Stream) -> tuple[StoredKey, dict[str, int]]:
        """A parent's rows, and the line of its index for each input digest."""
        assert head.parent and self._base
        if (name := head.parent["stream"]) not in self._found:
            key = next(iter(self._base.streams[name].keys(name)))
            rows = Snapshot(self._folder, self._base).rows(key)
            digests = array_to_digests(rows.index["input"])
            self._found[name] = rows, {digest: line for line, digest in enumerate(digests)}
        return self._found[name]
