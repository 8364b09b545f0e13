"""Writes and reads shards, the files that hold a stream's rows.

A shard is a sequence of blocks. A block is all the rows that came from one input, such as one
camera in one episode. After the rows comes the shard's receipt, which lists its blocks. A part has
the same format as a shard, so this module handles both.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from latentcache._util.hashing import Hasher, array_bytes
from latentcache._util.types import Array
from latentcache.store import tensorfile
from latentcache.store.atomic import AtomicFile
from latentcache.store.tensorfile import TensorFile, numpy_dtype

ROWS = "rows"
"""The name of the tensor that holds a stream's only output. A named output is in `rows/NAME`."""

_PAGE_BYTES = 4096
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
"""The type and shape of one row, for each tensor of a stream."""


def tensor_name(output: str) -> str:
    """Return the name of the tensor for an output. The name of an unnamed one is empty."""
    return f"{ROWS}/{output}" if output else ROWS


def variants_of(tensor: str) -> str:
    """Return the name of the tensor that holds the variants of `tensor`.

    Each of its rows has the shape `[variants, ...]`.
    """
    return "variants" + tensor.removeprefix(ROWS)


def row_bytes(specs: Specs) -> int:
    """Return the size of one row in all of a stream's tensors together."""
    return sum(spec.nbytes for spec in specs.values())


class Block(NamedTuple):
    """The description of one block, as a shard's receipt and a stream's index list it."""

    input: str
    """The digest of the input that the rows were computed from."""
    checksum: str
    """The digest of the block's bytes in all tensors."""
    start: int
    """The position of the block's first row in its shard."""
    rows: int
    nonfinite: int
    """The number of rows that hold NaN or infinity."""


def blocks_to_table(blocks: list[Block]) -> dict[str, Array]:
    """Return an array for each field of `Block`, in the order in which a receipt stores them."""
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
    """Convert hexadecimal digests to a uint8 array of shape `[len(digests), 16]`."""
    return np.frombuffer(bytes.fromhex("".join(digests)), np.uint8).reshape(-1, 16)


def array_to_digests(array: Array) -> list[str]:
    joined = array.tobytes().hex()
    return [joined[start : start + 32] for start in range(0, len(joined), 32)]


def read_receipt(shard: TensorFile) -> list[Block]:
    """Return the blocks that a shard or a part says it holds."""
    return table_to_blocks({name: shard.read(f"receipt/{name}") for name in Block._fields})


class ChecksumError(Exception):
    """A block's bytes differ from those that were written."""


def read_block(shard: TensorFile, block: Block, specs: Specs) -> Iterator[tuple[str, bytes]]:
    """Yield a block's bytes in pieces, each with the name of its tensor.

    If the block is damaged, `ChecksumError` is raised only after the last piece.
    """
    hashers = {name: Hasher() for name in specs}
    with shard.path.open("rb") as file:
        for name, spec in specs.items():
            file.seek(shard.offsets[name] + block.start * spec.nbytes)
            for remaining in range(block.rows * spec.nbytes, 0, -_COPY_BYTES):
                piece = file.read(min(remaining, _COPY_BYTES))
                hashers[name].update(piece)
                yield name, piece
    if _checksum(hashers) != block.checksum:
        raise ChecksumError


def load_block(
    shard: TensorFile, block: Block, specs: Specs, tensors: Iterable[str]
) -> dict[str, Array]:
    """Read some of a block's tensors into memory. Raises `ChecksumError` if it is damaged."""
    contents = {name: bytearray() for name in tensors}
    for name, piece in read_block(shard, block, specs):
        if name in contents:
            contents[name] += piece
    return {
        name: np.frombuffer(content, numpy_dtype(specs[name].dtype)).reshape(-1, *specs[name].shape)
        for name, content in contents.items()
    }


def block_is_intact(shard: TensorFile, block: Block, specs: Specs) -> bool:
    """Read a block, and return whether it matches its checksum."""
    try:
        for _ in read_block(shard, block, specs):
            pass
    except ChecksumError:
        return False
    return True


def compute_checksums(tensors: Mapping[str, Array], starts: list[int], stops: list[int]) -> Array:
    """Return the checksums, uint8 `[blocks, 16]`, of the blocks in these ranges of rows."""
    digests = []
    for _, rows in sorted(tensors.items()):
        data, size = array_bytes(rows), rows[:1].nbytes
        ranges = zip(starts, stops, strict=True)
        digests.append([Hasher(data[a * size : b * size]).hexdigest() for a, b in ranges])
    template = _checksum_template(*sorted(tensors))
    checksums = [Hasher((template % each).encode()).digest() for each in zip(*digests, strict=True)]
    return np.frombuffer(b"".join(checksums), np.uint8).reshape(-1, 16)


def _checksum(hashers: Mapping[str, Hasher]) -> str:
    names = sorted(hashers)
    text = _checksum_template(*names) % tuple(hashers[name].hexdigest() for name in names)
    return Hasher(text.encode()).hexdigest()


@cache
def _checksum_template(*tensors: str) -> str:
    """Return the JSON whose digest is a block's checksum, with `%s` for each tensor's digest.

    Filling this in is faster than `json.dumps`, which takes longer than hashing a small block.
    """
    return json.dumps([{name.replace("%", "%%"): "%s" for name in tensors}], separators=(",", ":"))


class BlockBuffer:
    """Collects the rows of an unfinished block, and computes its checksum as they arrive.

    A tensor that grows beyond a megabyte moves from memory to a temporary file in `folder`.
    """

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
        """Add the same number of rows to each tensor. `nonfinite` of them hold NaN or infinity."""
        for name, array in tensors.items():
            data = array_bytes(array)
            self._hashers[name].update(data)
            self._spools[name].write(data)
        self.rows += len(array)
        self._nonfinite += nonfinite

    def block(self) -> Block:
        """Describe the rows added so far. `start` is 0 until a `ShardWriter` assigns it."""
        return Block(self._input, _checksum(self._hashers), 0, self.rows, self._nonfinite)

    def pieces(self) -> Iterator[tuple[str, bytes]]:
        """Yield the block's bytes in pieces, as `read_block` does."""
        for name, spool in self._spools.items():
            spool.seek(0)
            while piece := spool.read(_COPY_BYTES):
                yield name, piece

    def close(self) -> None:
        for spool in self._spools.values():
            spool.close()


class ShardWriter:
    """An open file of blocks, which readers cannot see until `finish` is called.

    `folder` must be named after the stream's lineage, which is copied into the file's header.
    """

    def __init__(self, folder: Path, specs: Specs) -> None:
        self._specs, self._lineage = _in_file_order(specs), folder.name
        self._blocks: list[Block] = []
        self._rows = 0
        self._cleanup = ExitStack()
        self._temporary = self._cleanup.enter_context(AtomicFile(folder))
        # The header is written last, and the first tensor directly after its space. The offsets of
        # the other tensors depend on that one's final size, so they wait in side files.
        self._temporary.file.seek(_header_bytes(self._lineage, specs))
        first, *others = self._specs
        self._side_files: dict[str, IO[bytes]] = {
            name: self._cleanup.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            for name in others
        }
        self._files: dict[str, IO[bytes]] = {first: self._temporary.file, **self._side_files}

    @property
    def nbytes(self) -> int:
        """The size of the rows added so far."""
        return self._rows * row_bytes(self._specs)

    def add(self, block: Block, pieces: Iterator[tuple[str, bytes]]) -> None:
        """Append a block. On any error, the writer is closed and its temporary file is deleted."""
        try:
            for name, piece in pieces:
                self._files[name].write(piece)
        except BaseException:
            self._cleanup.close()
            raise
        self._blocks.append(block._replace(start=self._rows))
        self._rows += block.rows

    def finish(self) -> Path:
        """Complete the file, name it after its digest, and return its path."""
        with self._cleanup:
            file = self._temporary.file
            for side_file in self._side_files.values():
                side_file.seek(0)
                shutil.copyfileobj(side_file, file)
            for position, content in framing(self._lineage, self._specs, self._blocks):
                file.seek(position)
                file.write(content)
            return self._temporary.save_by_digest()


def framing(lineage: str, specs: Specs, blocks: list[Block]) -> list[tuple[int, bytes]]:
    """Return the header and the receipt of a shard of these blocks, each after its position."""
    rows, header_bytes = sum(block.rows for block in blocks), _header_bytes(lineage, specs)
    receipt = b"".join(map(array_bytes, blocks_to_table(blocks).values()))
    header = _header(lineage, specs, rows, len(blocks), header_bytes)
    return [(0, header), (header_bytes + rows * row_bytes(specs), receipt)]


def tensor_offsets(lineage: str, specs: Specs, rows: int) -> dict[str, int]:
    """Return where each tensor begins in a shard of this many rows, without reading its header."""
    offsets, offset = {}, _header_bytes(lineage, specs)
    for name, spec in _in_file_order(specs).items():
        offsets[name], offset = offset, offset + rows * spec.nbytes
    return offsets


def _in_file_order(specs: Specs) -> Specs:
    """Put tensors with wider types first, so that each starts at a multiple of its item size."""
    width = {name: tensorfile.nbytes(spec.dtype, ()) for name, spec in specs.items()}
    return dict(sorted(specs.items(), key=lambda item: (-width[item[0]], item[0])))


def _header_bytes(lineage: str, specs: Specs) -> int:
    """Return the size of a shard's header, which has space for any number of rows and blocks."""
    return len(_header(lineage, specs, 10**12, 10**12, _PAGE_BYTES))


def _header(lineage: str, specs: Specs, rows: int, blocks: int, multiple_of: int) -> bytes:
    layout = {
        name: (spec.dtype, (rows, *spec.shape)) for name, spec in _in_file_order(specs).items()
    }
    for name, column in blocks_to_table([]).items():
        layout[f"receipt/{name}"] = (column.dtype.name, (blocks, *column.shape[1:]))
    return tensorfile.header(layout, {"lineage": lineage}, multiple_of=multiple_of)
