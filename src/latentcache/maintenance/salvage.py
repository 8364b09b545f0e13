"""Finds the intact blocks that a damaged cache still has, and saves them as parts.

Every job looks among the parts before it encodes a block, so whatever is saved here is reused.
"""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from latentcache._util.hashing import file_digest
from latentcache.store import atomic, parts, shards
from latentcache.store.atomic import DATA_SUFFIX
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.shards import Block, RowSpec, Specs
from latentcache.store.tensorfile import TensorFile

_log = logging.getLogger(__name__)

Found = dict[str, tuple[TensorFile, Block]]
"""Intact blocks by their input digest, each with the file that holds it."""


class _HeaderlessShard(TensorFile):
    """A shard whose header may be damaged, and whose tensors are located from the manifest."""

    def __init__(self, path: Path, stream: Stream, rows: int) -> None:
        self.path, self.offsets = path, shards.tensor_offsets(stream.lineage, stream.tensors, rows)


def salvage_version(folder: CacheDir, manifest: Manifest, damaged: Collection[Path]) -> None:
    """Save as parts those blocks of a version's damaged shards that are intact anywhere.

    A block may be in the damaged file itself, in a file with the wrong name, or in the shard of
    another version.
    """
    by_content = {file_digest(path): path for path in damaged if path.exists()}
    for stream in manifest.streams.values():
        paths = folder.shard_paths(stream)
        others = set(data_files(folder.shards / stream.lineage)) - set(paths)
        for position, blocks in damaged_blocks(folder, stream, damaged).items():
            shard = stream.shards[position]
            path = by_content.get(shard.digest, paths[position])
            file = _HeaderlessShard(path, stream, shard.rows)
            found = _intact(file, blocks, stream.tensors) if path.exists() else {}
            found |= find_blocks(others, stream, {block.input for block in blocks} - found.keys())
            _log.info("Salvaging %d of the %d blocks of %s", len(found), len(blocks), path)
            if found:
                parts.write_owner(folder, stream)
                write_blocks(folder.parts / stream.lineage, stream.tensors, found.values())


def damaged_blocks(
    folder: CacheDir, stream: Stream, damaged: Collection[Path]
) -> dict[int, list[Block]]:
    """Return the blocks in use in each damaged shard, in order, by the shard's position."""
    paths = folder.shard_paths(stream)
    blocks: dict[int, list[Block]] = {at: [] for at, path in enumerate(paths) if path in damaged}
    entries = set(folder.read_index(stream).values()) if blocks else set()
    for position, block in sorted(entries, key=lambda entry: entry.block.start):
        if position in blocks:
            blocks[position].append(block)
    return blocks


def salvage_shard(folder: CacheDir, path: Path) -> None:
    """Save the intact blocks of a shard that no manifest describes, by its own receipt."""
    lineage = path.parent.name
    if atomic.is_intact(path):
        # Without a new timestamp, `gc` would take the part for work that was abandoned long ago.
        os.utime(atomic.link_or_copy(path, folder.parts / lineage))
        return
    for file, receipt in _receipts([path], lineage):
        tensors = {n: spec for n, spec in file.specs.items() if not n.startswith("receipt/")}
        specs = {name: RowSpec(dtype, shape[1:]) for name, (dtype, shape) in tensors.items()}
        if found := _intact(file, receipt, specs):
            write_blocks(folder.parts / lineage, specs, found.values())


def find_blocks(paths: Iterable[Path], stream: Stream, inputs: Collection[str]) -> Found:
    """Look for intact blocks with these input digests in the receipts of shards or parts."""
    found: Found = {}
    for file, receipt in _receipts(sorted(paths) if inputs else [], stream.lineage):
        wanted = [block for block in receipt if block.input in inputs and block.input not in found]
        found |= _intact(file, wanted, stream.tensors)
    return found


def write_blocks(folder: Path, specs: Specs, blocks: Iterable[tuple[TensorFile, Block]]) -> Path:
    """Copy blocks into one new shard or part in `folder`, and return its path."""
    writer = shards.ShardWriter(folder, specs)
    for file, block in blocks:
        writer.add(block, shards.read_block(file, block, specs))
    return writer.finish()


def data_files(folder: Path) -> list[Path]:
    """Return the shards or parts in the folder of one lineage."""
    return sorted(folder.glob(f"*{DATA_SUFFIX}"))


def _receipts(paths: Iterable[Path], lineage: str) -> Iterator[tuple[TensorFile, list[Block]]]:
    """Yield each file of this lineage whose header and receipt can be read, with the receipt."""
    for path in paths:
        with suppress(FileNotFoundError, ValueError, KeyError):
            # Two encoders' blocks of one camera have the same input digests.
            if (file := TensorFile(path)).metadata["lineage"] == lineage:
                yield file, shards.read_receipt(file)


def _intact(file: TensorFile, blocks: Iterable[Block], specs: Specs) -> Found:
    """Return those of a file's blocks that pass their checksums."""
    # A damaged header or receipt may lack a tensor, or place a block far outside the file.
    most_rows = file.path.stat().st_size // shards.row_bytes(specs)
    return {
        block.input: (file, block)
        for block in blocks
        if specs.keys() <= file.offsets.keys()
        and 0 <= block.start <= block.start + block.rows <= most_rows
        and shards.block_is_intact(file, block, specs)
    }
