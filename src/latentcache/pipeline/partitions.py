"""Divides a build among independent jobs (`--shard I/N`), of which the last to finish publishes.

The jobs communicate only through notes in the cache. Each job writes a note with its episodes'
digests, and marks it as done once their parts are written. The notes decide only who publishes, and
when. The publisher checks every episode, as any build does.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import digest
from latentcache._util.types import Json
from latentcache.errors import MismatchError, UsageError, warn
from latentcache.sources import Episode
from latentcache.store.atomic import DATA_SUFFIX
from latentcache.store.directory import PARTITION_NOTE, CacheDir


@dataclass(frozen=True)
class Partition:
    """One of `count` consecutive runs of episodes. `number` counts from 0."""

    number: int
    count: int

    @classmethod
    def parse(cls, shard: str | tuple[int, int]) -> "Partition":
        """Read `I/N`, a pair of numbers, or `auto` for the rank that torchrun gave this process."""
        written = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
        if written == "auto":
            if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
                raise UsageError("--shard auto needs torchrun's RANK and WORLD_SIZE. Give I/N.")
            written = f"{os.environ['RANK']}/{os.environ['WORLD_SIZE']}"
        match = re.fullmatch(r"([0-9]+)/([0-9]+)", written)
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(
                f"shard cannot be {written!r}. Give I/N with I from 0 to N-1, as in 0/8."
            )
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def pick(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Return this partition's episodes, which have about as many frames as any other's.

        They are consecutive, because neighbours tend to share files. All frames are divided into
        `count` equal ranges, and an episode belongs to the range that holds its middle frame.
        """
        ends = list(itertools.accumulate(max(1, episode.length) for episode in episodes))
        starts_and_ends = itertools.pairwise([0, *ends])
        owners = ((start + end) * self.count // (2 * ends[-1]) for start, end in starts_and_ends)
        return [e for e, owner in zip(episodes, owners, strict=True) if owner == self.number]


class PartitionNotes:
    """The notes of all the partitions that fill the same streams from the same selection."""

    def __init__(self, folder: CacheDir, streams: Iterable[str], selection: object) -> None:
        self._folder = folder
        self._prefix = f"{digest(sorted(streams), str(selection))[:12]}-"

    def read(self) -> dict[Path, Json]:
        return self._folder.partition_notes(self._prefix)

    def write(self, partition: Partition, note: Json) -> None:
        name = f"{PARTITION_NOTE}{self._prefix}{partition.number}of{partition.count}"
        self._folder.write_note(name, note | {"shard": str(partition)})

    def require_same_encoder(self, lineages: list[str], *, replace: bool) -> None:
        """Raise if another partition has other lineages, or with `replace`, delete its note."""
        others = {p: n for p, n in self.read().items() if n["lineages"] not in ([], lineages)}
        if not (others and lineages):
            return
        shards = text.listing(note["shard"] for note in others.values())
        cause = f"Other shards ({shards}) ran another encoder, by recipe or canary"
        if not replace:
            raise MismatchError(
                f"{cause}, so this one wrote nothing. Give every machine the same code, weights, "
                "libraries and options. To start afresh, run all shards with --replace."
            )
        warn(f"{cause}. Their work does not count, so run them again.")
        for path in others:
            path.unlink(missing_ok=True)

    def clear(self) -> None:
        for path in self.read():
            path.unlink(missing_ok=True)


def read_digests(folder: CacheDir) -> Json:
    """Return all the digests that earlier builds and partitions have saved."""
    digests = folder.read_note("digests")
    for note in folder.partition_notes().values():
        digests |= note.get("digests", {})
    return digests


def describe_unfinished(folder: CacheDir) -> Iterator[str]:
    """Yield a line for each encoder of which some partitions are done, but not published."""
    done: dict[str, list[str]] = {}
    for note in folder.partition_notes().values():
        patterns = (f"{lineage}/*{DATA_SUFFIX}" for lineage in note.get("lineages", ()))
        if note.get("done") and any(any(folder.parts.glob(pattern)) for pattern in patterns):
            done.setdefault(note["name"], []).append(note["shard"])
    for name, shards in done.items():
        numbers = text.spans(int(shard.partition("/")[0]) for shard in shards)
        counts = text.listing({shard.partition("/")[2] for shard in shards})
        yield (
            f"Shards {numbers} of {counts} have encoded {name}, and wait for the others. The last "
            "to finish publishes, and so does the command without --shard."
        )
