"""Downloads tables, shards and parts of shards in parallel pieces, and checks them.

A file grows under a temporary name, beside a log with a byte for each piece that has arrived. A
download that was killed therefore fetches only the other pieces.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from latentcache._util.hashing import digest, file_digest
from latentcache._util.progress import Advance
from latentcache.errors import CacheError
from latentcache.remote import untrusted
from latentcache.remote.placement import ShardCopy
from latentcache.remote.stores.base import THREADS, Store, shard_name, table_name
from latentcache.store import atomic, shards
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Shard
from latentcache.store.tensorfile import TensorFile

PIECE_BYTES = 8 << 20
_GAP_BYTES = 16 << 10
"""A shorter gap between two wanted blocks is downloaded with them, which saves a request."""

_Span = tuple[int, int, int]
"""The position of some bytes in the store's file, their number, and their position in the copy."""


@dataclass
class _Piece:
    """The bytes from `start` to `end` of the store's file, which one request fetches."""

    start: int
    end: int
    spans: list[_Span] = field(default_factory=list)

    def place(self, chunks: Iterable[bytes]) -> Iterator[tuple[int, memoryview]]:
        """Yield the wanted parts of the piece's bytes, each with its position in the copy."""
        first = self.start
        for chunk in chunks:
            for start, size, target in self.spans:
                low, high = max(start, first), min(start + size, first + len(chunk))
                if low < high:
                    yield target + low - start, memoryview(chunk)[low - first : high - first]
            first += len(chunk)


class _Download:
    """A file in `folder` that is made of spans of the store's file `name`."""

    def __init__(self, store: Store, name: str, folder: Path, spans: list[_Span]) -> None:
        self._store, self.name, self.pieces = store, name, _cut_into_pieces(spans)
        stem = f".{digest(name, spans, PIECE_BYTES)}"
        self.path = folder / f"{stem}{atomic.TEMPORARY_SUFFIX}"
        self._log = folder / f"{stem}.log{atomic.TEMPORARY_SUFFIX}"
        atomic.make_folder(folder)
        self._arrived = self._log.read_bytes() if self._log.exists() and self.path.exists() else b""
        if not self._arrived:
            self._log.write_bytes(b"")
            self.path.unlink(missing_ok=True)
            self.path.touch()

    def fetch(self, number: int) -> int:
        """Fetch a piece unless it is there, and return how many bytes that has moved."""
        piece = self.pieces[number]
        if self._arrived[number : number + 1] == b"\1":
            return 0
        chunks = self._store.chunks(self.name, piece.start, piece.end - piece.start)
        # Syncing each piece lets the disk work while the next pieces arrive.
        _write(self.path, piece.place(chunks), sync=True)
        _write(self._log, [(number, b"\1")])
        return piece.end - piece.start

    def finish(self, *, is_intact: bool, new_digest: str) -> Path:
        """Name the file after its digest, or else delete it and raise `CacheError`."""
        self._log.unlink()
        if not is_intact:
            self.path.unlink()
            raise CacheError(
                f"{self.name} of {self._store.url} fails its checksum. Run the command again. If "
                "it fails again, ask the owner to run `latentcache verify`, and to push with "
                "--replace."
            )
        return atomic.adopt(self.path, self.path.with_name(new_digest + atomic.DATA_SUFFIX))


class Downloader:
    """Downloads from one store into one cache's folder. The caller keeps other downloads out."""

    def __init__(self, store: Store, folder: CacheDir) -> None:
        self._store, self._folder = store, folder
        self.nbytes = 0
        """The number of bytes that have been downloaded."""

    def tables(self, digests: Sequence[str]) -> None:
        names = list(map(table_name, digests))
        spans = [[(0, self._store.files[name], 0)] for name in names]
        downloads = [
            _Download(self._store, name, self._folder.tables, span)
            for name, span in zip(names, spans, strict=True)
        ]
        for download, wanted in zip(self._run(downloads, lambda _: None), digests, strict=True):
            download.finish(is_intact=file_digest(download.path) == wanted, new_digest=wanted)

    def shards(self, copies: Sequence[ShardCopy], advance: Advance) -> Iterator[Shard]:
        """Yield the shard that each copy has become, once its bytes have passed their checks."""
        downloads = [
            _Download(
                self._store,
                shard_name(copy.stream.lineage, copy.shard.digest),
                self._folder.shards / copy.stream.lineage,
                _spans(copy),
            )
            for copy in copies
        ]
        for download, copy in zip(self._run(downloads, advance), copies, strict=True):
            stream, blocks = copy.stream, copy.new_blocks()
            if copy.is_whole:
                found = file_digest(download.path)
                if is_intact := found == copy.shard.digest:
                    untrusted.check_shard(download.path, stream, copy.shard, self._store.url)
            else:
                _write(download.path, shards.framing(stream.lineage, stream.tensors, blocks))
                file, found = TensorFile(download.path), file_digest(download.path)
                is_intact = all(shards.block_is_intact(file, b, stream.tensors) for b in blocks)
            path = download.finish(is_intact=is_intact, new_digest=found)
            yield Shard(digest=found, nbytes=path.stat().st_size, rows=copy.rows)

    def _run(self, downloads: Sequence[_Download], advance: Advance) -> Iterator[_Download]:
        """Yield each download once its pieces have arrived. The later ones go on meanwhile."""
        pool = ThreadPoolExecutor(THREADS, "latentcache-download")
        try:
            futures = [[pool.submit(d.fetch, n) for n in range(len(d.pieces))] for d in downloads]
            for download, fetches in zip(downloads, futures, strict=True):
                for piece, fetch in zip(download.pieces, fetches, strict=True):
                    self.nbytes += fetch.result()
                    advance(sum(size for _, size, _ in piece.spans))
                yield download
        finally:
            pool.shutdown(cancel_futures=True)


def _spans(copy: ShardCopy) -> list[_Span]:
    if copy.is_whole:
        return [(0, copy.shard.nbytes, 0)]
    lineage, specs = copy.stream.lineage, copy.stream.tensors
    old, new = (
        shards.tensor_offsets(lineage, specs, rows) for rows in (copy.shard.rows, copy.rows)
    )
    pairs = list(zip(copy.blocks, copy.new_blocks(), strict=True))
    return [
        (old[name] + block.start * size, block.rows * size, new[name] + moved.start * size)
        for name, size in ((name, specs[name].nbytes) for name in old)
        for block, moved in pairs
    ]


def _cut_into_pieces(spans: list[_Span]) -> list[_Piece]:
    """Split long spans, and join near ones, into pieces of at most `PIECE_BYTES`."""
    pieces: list[_Piece] = []
    for first, total, target in spans:
        for done in range(0, total, PIECE_BYTES):
            start, size = first + done, min(total - done, PIECE_BYTES)
            is_near = pieces and 0 <= start - pieces[-1].end <= _GAP_BYTES
            if not (is_near and start + size - pieces[-1].start <= PIECE_BYTES):
                pieces.append(_Piece(start, start))
            pieces[-1].end = start + size
            pieces[-1].spans.append((start, size, target + done))
    return pieces


def _write(
    path: Path, contents: Iterable[tuple[int, bytes | memoryview]], *, sync: bool = False
) -> None:
    """Write bytes at positions in an existing file."""
    with path.open("r+b") as file:
        for position, content in contents:
            file.seek(position)
            file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())
