"""Decides which blocks a destination lacks, and in which shards it will hold them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from latentcache.remote.contents import Contents, Placed
from latentcache.store import parts, shards
from latentcache.store.manifest import Shard, Stream
from latentcache.store.shards import Block

BlockId = tuple[str, str]
"""A block's input digest and checksum, which are the same in every copy of it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ShardCopy:
    """A shard of the origin, and the blocks of it that the destination lacks, in their order."""

    stream: Stream
    shard: Shard
    blocks: list[Block]

    @classmethod
    def whole(cls, stream: Stream, shard: Shard) -> "ShardCopy":
        """Return the copy of a whole file, for which one block can stand for all."""
        return cls(stream=stream, shard=shard, blocks=[Block("", "", 0, shard.rows, 0)])

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    @property
    def is_whole(self) -> bool:
        """Whether the file is copied as it is. Otherwise, the blocks form a new shard."""
        return self.rows == self.shard.rows

    @property
    def nbytes(self) -> int:
        row_bytes = shards.row_bytes(self.stream.tensors)
        return self.shard.nbytes if self.is_whole else self.rows * row_bytes

    def new_blocks(self) -> list[Block]:
        """Return the blocks with their positions in the destination's shard."""
        moved, start = [], 0
        for block in self.blocks:
            moved.append(block if self.is_whole else block._replace(start=start))
            start += block.rows
        return moved


class Placement:
    """Finds a place at the destination for each block of `wanted`.

    `held` has the destination's usable blocks by lineage. Every other block comes from `origin`,
    through one of `copies`. Pass the shard that each has become to `arrived`, then call `result`.
    """

    def __init__(
        self, wanted: Contents, origin: Contents, held: Mapping[str, list[Placed]]
    ) -> None:
        self._wanted = wanted
        self._places: dict[str, dict[BlockId, Placed]] = {}
        self.copies: list[ShardCopy] = []
        for name, stream in wanted.manifest.streams.items():
            offered = _by_id(origin.blocks.get(name, {}).values())
            places = _by_id(_worth_keeping(held.get(stream.lineage, []), offered))
            missing: dict[Shard, list[Block]] = {}
            for each in _by_id(wanted.blocks[name].values()).keys() - places.keys():
                if placed := offered.get(each):
                    missing.setdefault(placed.shard, []).append(placed.block)
            for shard in sorted(missing, key=lambda shard: shard.digest):
                blocks = sorted(missing[shard], key=lambda block: (block.start, block.input))
                self.copies.append(ShardCopy(stream=stream, shard=shard, blocks=blocks))
            self._places[stream.lineage] = places

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    def arrived(self, copy: ShardCopy, shard: Shard) -> None:
        self._places[copy.stream.lineage] |= _by_id(Placed(shard, b) for b in copy.new_blocks())

    def result(self) -> Contents:
        blocks = {}
        for name, stream in self._wanted.manifest.streams.items():
            places, wanted = self._places[stream.lineage], self._wanted.blocks[name]
            blocks[name] = {uid: places.get(block_id(p.block), p) for uid, p in wanted.items()}
        return replace(self._wanted, blocks=blocks)


def block_id(block: Block) -> BlockId:
    return block.input, block.checksum


def _by_id(blocks: Iterable[Placed]) -> dict[BlockId, Placed]:
    return {block_id(placed.block): placed for placed in blocks}


def _worth_keeping(held: list[Placed], offered: Mapping[BlockId, Placed]) -> list[Placed]:
    """Leave out the small shards that the origin has merged, once there are many of them.

    Their blocks are then sent again in the merged shard, so that appends do not pile up files.
    """
    current = {placed.shard for placed in offered.values()}
    merged = {p.shard for p in held if p.shard.nbytes < parts.SMALL_BYTES} - current
    if len(merged) < parts.MERGE_COUNT:
        return held
    return [p for p in held if p.shard not in merged or block_id(p.block) not in offered]
