"""Shards: the rows of one stream, in blocks, with a receipt that says where each came from.

A block is all that one input gave, such as one camera in one episode. Unpublished parts and
published shards are the same kind of file.
"""

import shutil
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from latentcache._util.hashing import Hasher, digest, raw
from latentcache._util.types import Array
from latentcache.store import tensorfile
from latentcache.store.atomic import AtomicFile
from latentcache.store.tensorfile import TensorFile

ROWS = "rows"
"""The tensor of a stream's only output. A named output is `rows/NAME`."""

_PAGE = 4096
_COPY_BYTES = 1 << 20
_SPOOL_BYTES = 1 << 20


@dataclass(frozen=True)
class RowSpec:
    """The type and shape of one row."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return tensorfile.nbytes(self.dtype, self.shape)

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


Specs = Mapping[str, RowSpec]


def tensor_name(output: str) -> str:
    return f"{ROWS}/{output}" if output else ROWS


def variants_of(tensor: str) -> str:
    """The tensor that holds an output's rows for a frame's variants, as `[variants, ...]`."""
    return "variants" + tensor.removeprefix(ROWS)


def row_bytes(specs: Specs) -> int:
    return sum(spec.nbytes for spec in specs.values())


class Block(NamedTuple):
    """One line of a receipt."""

    input: str
    """Digest of all that went into these rows."""
    checksum: str
    start: int
    rows: int
    nonfinite: int
    """How many of the rows hold NaN or infinity."""


def blocks_to_table(blocks: list[Block]) -> dict[str, Array]:
    table: dict[str, Array] = {}
    for name in ("start", "rows", "nonfinite"):
        table[name] = np.array([getattr(block, name) for block in blocks], np.int64)
    for name in ("input", "checksum"):
        table[name] = digests_to_array([getattr(block, name) for block in blocks])
    return table


def table_to_blocks(table: Mapping[str, Array]) -> list[Block]:
    digests = [array_to_digests(table[name]) for name in ("input", "checksum")]
    counts = [table[name].tolist() for name in ("start", "rows", "nonfinite")]
    return [Block(*line) for line in zip(*digests, *counts, strict=True)]


def digests_to_array(digests: list[str]) -> Array:
    return np.frombuffer(bytes.fromhex("".join(digests)), np.uint8).reshape(-1, 16)


def array_to_digests(array: Array) -> list[str]:
    joined = array.tobytes().hex()
    return [joined[at : at + 32] for at in range(0, len(joined), 32)]


def read_receipt(shard: TensorFile) -> list[Block]:
    return table_to_blocks({name: shard.read(f"receipt/{name}") for name in Block._fields})


class ChecksumError(Exception):
    """A block's bytes are not those that were written."""


def read_block(shard: TensorFile, block: Block, specs: Specs) -> Iterator[tuple[str, bytes]]:
    """Yield a block's bytes, tensor by tensor. Raises `ChecksumError` at the end if wrong."""
    hashers = {name: Hasher() for name in specs}
    with shard.path.open("rb") as file:
        for name, spec in specs.items():
            file.seek(shard.offsets[name] + block.start * spec.nbytes)
            for left in range(block.rows * spec.nbytes, 0, -_COPY_BYTES):
                piece = file.read(min(left, _COPY_BYTES))
                hashers[name].update(piece)
                yield name, piece
    if _checksum(hashers) != block.checksum:
        raise ChecksumError


def is_sound(shard: TensorFile, block: Block, specs: Specs) -> bool:
    try:
        deque(read_block(shard, block, specs), maxlen=0)
    except ChecksumError:
        return False
    return True


def _checksum(hashers: Mapping[str, Hasher]) -> str:
    return digest({name: hasher.hexdigest() for name, hasher in hashers.items()})


class BlockBuffer:
    """The rows of an unfinished block. Beyond a megabyte they wait on disk, not in memory."""

    def __init__(self, folder: Path, specs: Specs, input_digest: str) -> None:
        self.rows = 0
        self._input = input_digest
        self._nonfinite = 0
        self._hashers = {name: Hasher() for name in specs}
        self._spools = {
            name: tempfile.SpooledTemporaryFile(_SPOOL_BYTES, dir=str(folder))  # noqa: SIM115
            for name in specs
        }

    def append(self, tensors: Mapping[str, Array], nonfinite: int = 0) -> None:
        for name, array in tensors.items():
            data = raw(array)
            self._hashers[name].update(data)
            self._spools[name].write(data)
        self.rows += len(array)
        self._nonfinite += nonfinite

    def block(self) -> Block:
        return Block(self._input, _checksum(self._hashers), 0, self.rows, self._nonfinite)

    def pieces(self) -> Iterator[tuple[str, bytes]]:
        for name, spool in self._spools.items():
            spool.seek(0)
            while piece := spool.read(_COPY_BYTES):
                yield name, piece

    def close(self) -> None:
        for spool in self._spools.values():
            spool.close()


class ShardWriter:
    """Appends whole blocks to a draft. Nothing is visible until `finish`."""

    def __init__(self, folder: Path, specs: Specs) -> None:
        # Wide types first, so that every tensor is aligned.
        width = {name: tensorfile.nbytes(spec.dtype, ()) for name, spec in specs.items()}
        self._specs = dict(sorted(specs.items(), key=lambda item: (-width[item[0]], item[0])))
        self._metadata = {"lineage": folder.name}
        self._blocks: list[Block] = []
        self._rows = 0
        self._open = ExitStack()
        self._draft = self._open.enter_context(AtomicFile(folder))
        # The first tensor goes straight to its place, after room for the largest header that
        # any counts can need. Further tensors follow it, so they wait until its size is known.
        self._room = len(self._header(10**12, 10**12, _PAGE))
        self._draft.file.seek(self._room)
        first, *others = self._specs
        self._waiting: dict[str, IO[bytes]] = {
            name: self._open.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            for name in others
        }
        self._files: dict[str, IO[bytes]] = {first: self._draft.file, **self._waiting}

    @property
    def nbytes(self) -> int:
        return self._rows * row_bytes(self._specs)

    def add(self, block: Block, pieces: Iterator[tuple[str, bytes]]) -> None:
        """Append a block. If this raises, the writer is closed and its draft is gone."""
        try:
            for name, piece in pieces:
                self._files[name].write(piece)
        except BaseException:
            self.close()
            raise
        self._blocks.append(block._replace(start=self._rows))
        self._rows += block.rows

    def finish(self) -> Path:
        with self._open:
            file = self._draft.file
            for waiting in self._waiting.values():
                waiting.seek(0)
                shutil.copyfileobj(waiting, file)
            for column in blocks_to_table(self._blocks).values():
                file.write(raw(column))
            file.seek(0)
            file.write(self._header(self._rows, len(self._blocks), self._room))
            return self._draft.place_by_digest()

    def close(self) -> None:
        self._open.close()

    def _header(self, rows: int, blocks: int, multiple_of: int) -> bytes:
        layout = {name: (spec.dtype, (rows, *spec.shape)) for name, spec in self._specs.items()}
        for name, column in blocks_to_table([]).items():
            layout[f"receipt/{name}"] = (column.dtype.name, (blocks, *column.shape[1:]))
        return tensorfile.header(layout, self._metadata, multiple_of=multiple_of)
