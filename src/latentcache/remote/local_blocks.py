"""Finds the blocks that a pull need not fetch, because they are on this disk and intact."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from latentcache.errors import CacheError
from latentcache.remote.contents import Placed
from latentcache.remote.placement import BlockId, block_id
from latentcache.store import atomic, memory_map, shards
from latentcache.store.checks import BlockChecks
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Shard, Stream
from latentcache.store.tensorfile import TensorFile


def intact_blocks(
    folder: CacheDir, base: Manifest | None, stream: Stream, wanted: Iterable[Placed]
) -> list[Placed]:
    """Return the blocks of a stream's lineage. Those of the version `base` come last."""
    current = [s for s in base.streams.values() if s.lineage == stream.lineage] if base else []
    listed = {path for each in current for path in folder.shard_paths(each)}
    # An interrupted pull, or an earlier version, may have left shards that no index lists.
    others = set(folder.shards.glob(f"{stream.lineage}/*{atomic.DATA_SUFFIX}")) - listed
    ids = {block_id(placed.block) for placed in wanted}
    found = [placed for path in sorted(others) for placed in _in_unlisted_shard(path, ids)]
    return found + [placed for each in current for placed in _in_listed_shards(folder, each)]


def _in_unlisted_shard(path: Path, wanted: set[BlockId]) -> Iterator[Placed]:
    with suppress(ValueError, KeyError):
        blocks = shards.read_receipt(TensorFile(path))
        if not wanted.isdisjoint(map(block_id, blocks)) and atomic.is_intact(path):
            rows = sum(block.rows for block in blocks)
            shard = Shard(digest=path.stem, nbytes=path.stat().st_size, rows=rows)
            yield from (Placed(shard, block) for block in blocks)


def _in_listed_shards(folder: CacheDir, stream: Stream) -> Iterator[Placed]:
    """Yield the blocks of the undamaged shards. Blocks that have passed before are not read."""
    index = folder.read_table(stream.index)
    blocks, checks = shards.table_to_blocks(index), BlockChecks(folder, stream, index, verify=True)
    for position, shard in enumerate(stream.shards):
        lines = np.flatnonzero(index["shard"] == position)
        with suppress(CacheError):
            if not len(checks.find_damaged(lines)):
                yield from (Placed(shard, blocks[line]) for line in lines.tolist())
            memory_map.release_pages(checks.unchecked_file(position).mapping.memory)
