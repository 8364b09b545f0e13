"""Saves finished blocks as parts, and packs the parts into shards when a version is published.

A job saves a part every few seconds, so that an interruption loses little work. A stream's parts
are in the folder `parts/LINEAGE/`.
"""

import json
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from latentcache._util.types import Array
from latentcache.errors import CacheError
from latentcache.store import atomic, shards
from latentcache.store.atomic import DATA_SUFFIX
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Shard, Stream
from latentcache.store.tables import IndexEntry, index_to_table
from latentcache.store.tensorfile import TensorFile

SHARD_BYTES = 1 << 30
"""A shard is full once its rows take this many bytes. A block is never split between shards."""
MERGE_COUNT = 32
"""Once a stream has this many small shards of similar size, its next append merges them."""
SMALL_BYTES = 32 << 20
"""Only smaller shards are merged, so that one merge copies at most about a full shard."""
_OWNER_FILE = "label.json"
_log = logging.getLogger(__name__)


class PartWriter:
    """Writes one stream's finished blocks into parts."""

    def __init__(self, folder: CacheDir, stream: Stream) -> None:
        self._folder = folder.parts / stream.lineage
        self._specs = stream.tensors
        self._writer: shards.ShardWriter | None = None
        atomic.make_folder(self._folder)

    def begin(self, input_digest: str) -> shards.BlockBuffer:
        """Return an empty buffer for one input's rows. Pass it to `add` once it has them all."""
        return shards.BlockBuffer(self._folder, self._specs, input_digest)

    def add(self, buffer: shards.BlockBuffer) -> None:
        """Append a finished block to the current part, and close its buffer."""
        writer = self._writer or shards.ShardWriter(self._folder, self._specs)
        self._writer = None  # A writer that fails closes itself, and must not be committed later.
        with closing(buffer):
            writer.add(buffer.block(), buffer.pieces())
        self._writer = writer
        if writer.nbytes >= SHARD_BYTES:
            self.commit()

    def commit(self) -> None:
        """Save the current part to disk, so that its blocks survive an interruption."""
        writer, self._writer = self._writer, None
        if writer:
            writer.finish()


class _LocatedBlock(NamedTuple):
    """A block, and the part or shard that holds it."""

    file: TensorFile
    block: shards.Block


class BlockCatalog:
    """Finds the usable blocks of one stream in its parts and shards, and publishes them.

    `input_digest in catalog` tells whether an input has been encoded already. The constructor opens
    the stream's files, so the catalog does not see parts that are written later.
    """

    def __init__(self, folder: CacheDir, stream: Stream) -> None:
        self._folder, self._stream = folder, stream
        self._shard_paths: set[Path] = set()
        """The stream's published files. Every other file in the catalog is a part."""
        self._packed_inputs: set[str] = set()
        self._receipts: dict[Path, list[shards.Block]] = {}
        self._row_counts: dict[Path, int] = {}
        self._blocks: dict[str, _LocatedBlock] = {}
        """The blocks by input digest. If several files hold a block, the last one read is used."""
        self._open_parts()
        self._open_shards()

    def __contains__(self, input_digest: object) -> bool:
        return input_digest in self._blocks

    def read(self, input_digest: str) -> dict[str, Array]:
        """Read a block into memory, by tensor. Raises `shards.ChecksumError` if it is damaged."""
        specs = self._stream.tensors
        return shards.load_block(*self._blocks[input_digest], specs, specs.keys())

    def _open_parts(self) -> None:
        for path in sorted((self._folder.parts / self._stream.lineage).glob(f"*{DATA_SUFFIX}")):
            # Skip a part that is damaged, or that another job has just packed and deleted.
            with suppress(FileNotFoundError, ValueError, KeyError):
                self._register(TensorFile(path))

    def _open_shards(self) -> None:
        indexed: dict[int, set[shards.Block]] = {}
        for entry in self._folder.read_index(self._stream).values():
            indexed.setdefault(entry.shard, set()).add(entry.block)
        for position, shard in enumerate(self._stream.shards):
            with suppress(CacheError):  # The blocks of a truncated shard are encoded again.
                file = self._folder.open_shard(self._stream, shard)
                self._shard_paths.add(file.path)
                self._register(file)
                # The index overrides the receipt, because only the index was read with a checksum.
                for block in indexed.get(position, ()):
                    self._blocks[block.input] = _LocatedBlock(file, block)

    def _register(self, file: TensorFile) -> None:
        """Add the blocks that a file's receipt lists."""
        _, shape = file.specs[next(iter(self._stream.tensors))]
        self._row_counts[file.path] = shape[0]
        self._receipts[file.path] = receipt = shards.read_receipt(file)
        self._blocks.update({block.input: _LocatedBlock(file, block) for block in receipt})

    def repack_bytes(self) -> int:
        """Return the size of the small shards that are merged if the stream grows."""
        return sum(shard.nbytes for shard in self._shards_to_merge())

    def publish(self, inputs: Mapping[int, str]) -> Stream:
        """Put the episodes' blocks into shards, and return the stream's entry for the manifest.

        `inputs` maps each episode's uid to its input digest. The blocks also stay in the parts
        until `clear` is called, so no work is lost if the process is killed before the manifest is
        written.

        Raises `FileNotFoundError` if a part has disappeared, or was found damaged and deleted.
        """
        wanted = list(dict.fromkeys(inputs.values()))
        for group in self._group_into_shards(self._inputs_to_pack(wanted)):
            self._pack(group)
        paths = list(dict.fromkeys(self._blocks[digest].file.path for digest in wanted))
        positions = {path: position for position, path in enumerate(paths)}
        located = {uid: self._blocks[digest] for uid, digest in inputs.items()}
        index = {uid: IndexEntry(positions[f.path], block) for uid, (f, block) in located.items()}
        return replace(
            self._stream,
            shards=tuple(self._publish_file(path) for path in paths),
            index=self._folder.write_table(index_to_table(index)),
        )

    def clear(self, published: Iterable[str]) -> None:
        """Delete each part whose blocks are all among the `published` input digests."""
        self._delete_parts(set(self._receipts), set(published))

    def _delete_parts(self, paths: set[Path], saved: set[str]) -> None:
        """Delete the parts among `paths` whose blocks all have their input digest in `saved`."""
        for path in paths - self._shard_paths:
            if all(block.input in saved for block in self._receipts[path]):
                path.unlink(missing_ok=True)

    def _inputs_to_pack(self, wanted: list[str]) -> list[str]:
        """Return the wanted inputs whose blocks need a new shard.

        A block needs one if it is in a part, or in a shard with more than half of its rows unused.
        If the stream gains blocks, so do the blocks of the shards that are due to be merged.
        """
        used_rows: Counter[Path] = Counter()
        for digest in wanted:
            used_rows[self._blocks[digest].file.path] += self._blocks[digest].block.rows
        kept = {path for path, rows in used_rows.items() if 2 * rows >= self._row_counts[path]}
        kept &= self._shard_paths
        if not used_rows.keys() <= self._shard_paths:
            lineage = self._stream.lineage
            kept -= {self._folder.shard_path(lineage, s.digest) for s in self._shards_to_merge()}
        return [digest for digest in wanted if self._blocks[digest].file.path not in kept]

    def _shards_to_merge(self) -> list[Shard]:
        """Return the small shards of each size class that has `MERGE_COUNT` or more.

        Each class spans a factor of `MERGE_COUNT` in size, so a merge moves its rows to a higher
        class. A row is therefore copied only a few times, however many appends follow.
        """
        classes: dict[int, list[Shard]] = {}
        for shard in self._stream.shards:
            if shard.nbytes < min(SMALL_BYTES, SHARD_BYTES):
                classes.setdefault(int(math.log(shard.nbytes + 1, MERGE_COUNT)), []).append(shard)
        return [shard for alike in classes.values() if len(alike) >= MERGE_COUNT for shard in alike]

    def _group_into_shards(self, inputs: list[str]) -> Iterator[list[str]]:
        """Divide input digests into groups whose blocks fill a shard. The last may be smaller."""
        row_bytes = shards.row_bytes(self._stream.tensors)
        group: list[str] = []
        rows = 0
        for digest in inputs:
            group.append(digest)
            rows += self._blocks[digest].block.rows
            if rows * row_bytes >= SHARD_BYTES:
                yield group
                group, rows = [], 0
        if group:
            yield group

    def _pack(self, group: list[str]) -> None:
        """Copy a group's blocks into one new part, and delete the parts that become redundant."""
        located = [self._blocks[digest] for digest in group]
        origins = {file.path for file, _ in located}
        first = located[0].file.path
        is_packed = len(origins) == 1 and self._receipts[first] == [block for _, block in located]
        if is_packed and (first in self._shard_paths or atomic.is_intact(first)):
            return
        _log.info("Packing %d blocks of %s into a shard", len(group), self._stream.input)
        specs = self._stream.tensors
        writer = shards.ShardWriter(self._folder.parts / self._stream.lineage, specs)
        for file, block in located:
            try:
                writer.add(block, shards.read_block(file, block, specs))
            except shards.ChecksumError:
                if file.path not in self._shard_paths:
                    file.path.unlink(missing_ok=True)
                    raise FileNotFoundError(file.path) from None
                raise self._folder.damaged(file.path, "a checksum fails") from None
        packed = writer.finish()
        self._register(TensorFile(packed))
        self._packed_inputs.update(group)
        self._delete_parts(origins - {packed}, self._packed_inputs)

    def _publish_file(self, path: Path) -> Shard:
        """Return a file's entry for the manifest. A part is first linked into `shards/`."""
        rows = self._row_counts[path]
        if path not in self._shard_paths:
            path = atomic.link_or_copy(path, self._folder.shards / self._stream.lineage)
        return Shard(digest=path.stem, nbytes=path.stat().st_size, rows=rows)


class PartOwner(NamedTuple):
    """The encoder that made a folder's parts, so that a later job can recognise its own.

    The fields are those of the `Stream`. Both are None for a column.
    """

    encoder: str | None
    canary: str | None


def owner_path(folder: CacheDir, lineage: str) -> Path:
    """Return the path of the file that holds a lineage's `PartOwner`."""
    return folder.parts / lineage / _OWNER_FILE


def write_owner(folder: CacheDir, stream: Stream) -> None:
    """Record the owner of a stream's parts, unless that has been done."""
    owner = PartOwner(stream.encoder, stream.canary)
    if not (path := owner_path(folder, stream.lineage)).exists():
        atomic.write(path, json.dumps(owner._asdict()).encode())


def read_owners(folder: CacheDir) -> dict[str, PartOwner]:
    """Return the owner of each folder of parts, by lineage."""
    owners = {}
    for path in sorted(folder.parts.glob(f"*/{_OWNER_FILE}")):
        with suppress(FileNotFoundError, ValueError, TypeError):
            owners[path.parent.name] = PartOwner(**json.loads(path.read_bytes()))
    return owners


def discard_damaged_parts(folder: CacheDir, encoder: str | None) -> None:
    """Check the parts of the columns and of one encoder, and delete those that are damaged.

    A job calls this before it relies on the parts that earlier jobs left.
    """
    for lineage, owner in read_owners(folder).items():
        if owner.encoder in (None, encoder):
            for path in (folder.parts / lineage).glob(f"*{DATA_SUFFIX}"):
                with suppress(FileNotFoundError):
                    if not atomic.is_intact(path):
                        _log.info("Deleting the damaged part %s", path)
                        path.unlink()
