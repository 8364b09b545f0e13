"""Finished blocks that wait to be published, and their packing into shards."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from latentcache.errors import CacheError
from latentcache.store import atomic
from latentcache.store.atomic import DATA_SUFFIX
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Shard, Stream
from latentcache.store.shards import (
    Block,
    BlockBuffer,
    ChecksumError,
    ShardWriter,
    read_block,
    read_receipt,
    row_bytes,
)
from latentcache.store.tables import IndexEntry, index_to_table
from latentcache.store.tensorfile import TensorFile

SHARD_BYTES = 1 << 30
_LABEL = "label.json"


class PartWriter:
    """Collects a stream's finished blocks into parts."""

    def __init__(self, folder: CacheDir, stream: Stream) -> None:
        self._folder = folder.parts / stream.lineage
        self._specs = stream.tensors
        self._writer: ShardWriter | None = None
        atomic.make_folder(self._folder)

    def begin(self, input_digest: str) -> BlockBuffer:
        return BlockBuffer(self._folder, self._specs, input_digest)

    def add(self, buffer: BlockBuffer) -> None:
        writer, self._writer = self._writer or ShardWriter(self._folder, self._specs), None
        with closing(buffer):
            writer.add(buffer.block(), buffer.pieces())
        self._writer = writer
        if writer.nbytes >= SHARD_BYTES:
            self.commit()

    def commit(self) -> None:
        """Make the blocks added so far durable."""
        writer, self._writer = self._writer, None
        if writer:
            writer.finish()


class Located(NamedTuple):
    file: TensorFile
    block: Block


class BlockCatalog:
    """Every usable block of one stream, published or not, by input digest."""

    def __init__(self, folder: CacheDir, stream: Stream) -> None:
        self._folder, self._stream = folder, stream
        self._published: set[Path] = set()
        self._packed: set[str] = set()
        self._receipts: dict[Path, list[Block]] = {}
        self._rows: dict[Path, int] = {}
        self._blocks: dict[str, Located] = {}
        for path in sorted((folder.parts / stream.lineage).glob(f"*{DATA_SUFFIX}")):
            with suppress(FileNotFoundError, ValueError, KeyError):  # Packed since, or damaged.
                self._register(TensorFile(path))
        listed: dict[int, set[Block]] = {}
        for entry in folder.read_index(stream).values():
            listed.setdefault(entry.shard, set()).add(entry.block)
        for position, shard in enumerate(stream.shards):
            with suppress(CacheError):  # A truncated shard's blocks are made again.
                file = folder.open_shard(stream, shard)
                self._published.add(file.path)
                # The index is checksummed and the receipt is not, so the index has the last word.
                self._register(file)
                self._blocks.update({b.input: Located(file, b) for b in listed.get(position, ())})

    def __contains__(self, input_digest: object) -> bool:
        return input_digest in self._blocks

    def _register(self, file: TensorFile) -> None:
        self._rows[file.path] = file.layout[next(iter(self._stream.tensors))][1][0]
        self._receipts[file.path] = receipt = read_receipt(file)
        self._blocks.update({block.input: Located(file, block) for block in receipt})

    def repack_bytes(self) -> int:
        """How many published bytes are copied when the stream grows."""
        return sum(shard.nbytes for shard in self._stream.shards if shard.nbytes < SHARD_BYTES)

    def publish(self, inputs: Mapping[int, str]) -> Stream:
        """Put the blocks of these episodes, by uid, into shards, and return the stream's entry.

        The parts stay until `clear`, so a kill before the manifest is written loses no work.
        Raises `FileNotFoundError` if a part has gone, or proves damaged and is deleted.
        """
        wanted = list(dict.fromkeys(inputs.values()))
        for group in self._groups(self._loose(wanted)):
            self._pack(group)
        paths = list(dict.fromkeys(self._blocks[digest].file.path for digest in wanted))
        positions = {path: position for position, path in enumerate(paths)}
        located = {uid: self._blocks[digest] for uid, digest in inputs.items()}
        index = {uid: IndexEntry(positions[at.file.path], at.block) for uid, at in located.items()}
        return replace(
            self._stream,
            shards=tuple(self._shard(path) for path in paths),
            index=self._folder.write_table(index_to_table(index)),
        )

    def clear(self, published: Iterable[str]) -> None:
        """Delete the parts that hold nothing but blocks that are now published."""
        self._delete_parts(set(self._receipts), set(published))

    def _delete_parts(self, paths: set[Path], saved: set[str]) -> None:
        for path in paths - self._published:
            if all(block.input in saved for block in self._receipts[path]):
                path.unlink(missing_ok=True)

    def _loose(self, wanted: list[str]) -> list[str]:
        """The blocks to pack: those in parts, in half-dead shards, and in the last, open shard."""
        live: Counter[Path] = Counter()
        for digest in wanted:
            live[self._blocks[digest].file.path] += self._blocks[digest].block.rows
        growing = not live.keys() <= self._published
        width = row_bytes(self._stream.tensors)

        def stays(path: Path) -> bool:
            rows = self._rows[path]
            if rows * width >= SHARD_BYTES:
                return 2 * live[path] >= rows and path in self._published
            return 2 * live[path] >= rows and not growing

        staying = set(filter(stays, live))
        return [digest for digest in wanted if self._blocks[digest].file.path not in staying]

    def _groups(self, loose: list[str]) -> Iterator[list[str]]:
        group: list[str] = []
        rows, width = 0, row_bytes(self._stream.tensors)
        for digest in loose:
            group.append(digest)
            rows += self._blocks[digest].block.rows
            if rows * width >= SHARD_BYTES:
                yield group
                group, rows = [], 0
        if group:
            yield group

    def _pack(self, group: list[str]) -> None:
        """Write a group as one new part, and free the parts that it makes redundant."""
        located = [self._blocks[digest] for digest in group]
        origins = {at.file.path for at in located}
        only = located[0].file.path
        is_packed = len(origins) == 1 and self._receipts[only] == [block for _, block in located]
        if is_packed and (only in self._published or atomic.is_intact(only)):
            return
        specs = self._stream.tensors
        writer = ShardWriter(self._folder.parts / self._stream.lineage, specs)
        for file, block in located:
            try:
                writer.add(block, read_block(file, block, specs))
            except ChecksumError:
                if file.path not in self._published:
                    file.path.unlink(missing_ok=True)
                    raise FileNotFoundError(file.path) from None
                raise CacheError(
                    f"{file.path} is damaged: a checksum fails. Copy it again, or mend it with "
                    "`latentcache verify --repair`."
                ) from None
        packed = writer.finish()
        self._register(TensorFile(packed))
        self._packed.update(group)
        self._delete_parts(origins - {packed}, self._packed)

    def _shard(self, path: Path) -> Shard:
        rows = self._rows[path]
        if path not in self._published:
            path = atomic.share(path, self._folder.shards / self._stream.lineage)
        return Shard(digest=path.stem, nbytes=path.stat().st_size, rows=rows)


class PartOwner(NamedTuple):
    """Whose parts a folder holds, so that a later run can tell whether they are its own."""

    encoder: str | None
    canary: str | None


def label_path(folder: CacheDir, lineage: str) -> Path:
    return folder.parts / lineage / _LABEL


def write_label(folder: CacheDir, stream: Stream) -> None:
    label = PartOwner(stream.encoder, stream.canary)._asdict()
    if not (path := label_path(folder, stream.lineage)).exists():
        atomic.write(path, json.dumps(label).encode())


def read_labels(folder: CacheDir) -> dict[str, PartOwner]:
    """By lineage."""
    labels = {}
    for path in sorted(folder.parts.glob(f"*/{_LABEL}")):
        with suppress(FileNotFoundError, ValueError, TypeError):
            labels[path.parent.name] = PartOwner(**json.loads(path.read_bytes()))
    return labels


def discard_damaged_parts(folder: CacheDir, encoder: str | None) -> None:
    """Sum what earlier runs left of the columns and of one encoder, before it is trusted."""
    for lineage, label in read_labels(folder).items():
        if label.encoder in (None, encoder):
            for path in (folder.parts / lineage).glob(f"*{DATA_SUFFIX}"):
                with suppress(FileNotFoundError):
                    if not atomic.is_intact(path):
                        path.unlink()
