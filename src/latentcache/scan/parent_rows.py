"""The published rows that heads are given."""

from latentcache._util.types import Array
from latentcache.store.directory import Folder
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.shards import array_to_digests
from latentcache.store.snapshot import Rows, Snapshot


class Parents:
    def __init__(self, folder: Folder, base: Manifest | None) -> None:
        self._folder, self._base = folder, base
        self._found: dict[str, tuple[Rows, dict[str, int]]] = {}

    def __reduce__(self) -> tuple[type["Parents"], tuple[Folder, Manifest | None]]:
        return Parents, (self._folder, self._base)

    def hold(self, head: Stream, input_digest: str | None) -> bool:
        assert head.parent and self._base
        return head.parent["stream"] in self._base.streams and input_digest in self._of(head)[1]

    def rows(self, head: Stream, input_digest: str) -> Array:
        assert head.parent
        rows, lines = self._of(head)
        return rows.line(lines[input_digest], head.parent["tensor"])

    def _of(self, head: Stream) -> tuple[Rows, dict[str, int]]:
        """A parent's rows, and the line of its index for each input digest."""
        assert head.parent and self._base
        if (name := head.parent["stream"]) not in self._found:
            key = next(iter(self._base.streams[name].keys(name)))
            rows = Snapshot(self._folder, self._base).rows(key)
            digests = array_to_digests(rows.index["input"])
            self._found[name] = rows, {digest: line for line, digest in enumerate(digests)}
        return self._found[name]
