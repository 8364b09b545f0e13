"""The small tables beside the shards: episodes, and where each one's rows lie."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.store.shards import (
    Block,
    array_to_digests,
    blocks_to_table,
    digests_to_array,
    table_to_blocks,
)
from latentcache.store.texts import Segments, Tasks

Table = Mapping[str, Array]


@dataclass(frozen=True, kw_only=True, slots=True)
class CachedEpisode:
    uid: int
    """Permanent, and taken from the content when the episode was first seen."""
    number: int
    name: str
    length: int
    content: str
    """Digest of the length, the labels and the columns, less those that only number things."""
    tasks: Tasks
    segments: Segments = ()
    labels: str = ""
    """A sample's `Labelled.line`."""
    splits: tuple[str, ...] = ()
    departed: bool = False
    """Whether the episode has left the source."""


def episodes_to_table(episodes: Sequence[CachedEpisode]) -> Table:
    distinct: dict[Tasks, int] = {}
    tasks = [distinct.setdefault(episode.tasks, len(distinct)) for episode in episodes]
    optional = {}
    if any(episode.segments for episode in episodes):
        optional["segments"] = pack_json([episode.segments for episode in episodes])
    if any(episode.splits for episode in episodes):
        optional["splits"] = pack_json([episode.splits for episode in episodes])
    if any(episode.labels for episode in episodes):
        lines = "\n".join(episode.labels for episode in episodes)
        optional["labels"] = np.frombuffer(lines.encode(), np.uint8)
    return {
        "uid": np.array([episode.uid for episode in episodes], np.uint64),
        "number": np.array([episode.number for episode in episodes], np.int64),
        "length": np.array([episode.length for episode in episodes], np.int64),
        "departed": np.array([episode.departed for episode in episodes], np.bool_),
        "content": digests_to_array([episode.content for episode in episodes]),
        "names": pack_json([episode.name for episode in episodes]),
        "tasks": np.array(tasks, np.int64),
        "task_lists": pack_json(list(distinct)),
        **optional,
    }


def table_to_episodes(table: Table) -> list[CachedEpisode]:
    lists = task_lists(table)
    numbers = [table[name].tolist() for name in ("uid", "number", "length", "tasks", "departed")]
    texts = unpack_json(table["names"]), array_to_digests(table["content"])
    return [
        CachedEpisode(
            uid=uid,
            number=number,
            name=name,
            length=length,
            content=content,
            tasks=lists[tasks],
            segments=segments,
            labels=labels,
            splits=splits,
            departed=departed,
        )
        for uid, number, length, tasks, departed, name, content, segments, labels, splits in zip(
            *numbers,
            *texts,
            segment_lists(table),
            label_lines(table),
            split_lists(table),
            strict=True,
        )
    ]


def task_lists(table: Table) -> list[Tasks]:
    return [tuple((at, task) for at, task in tasks) for tasks in unpack_json(table["task_lists"])]


def segment_lists(table: Table) -> list[Segments]:
    if "segments" not in table:
        return [()] * len(table["uid"])
    return [tuple(map(tuple, segments)) for segments in unpack_json(table["segments"])]


def split_lists(table: Table) -> list[tuple[str, ...]]:
    if "splits" not in table:
        return [()] * len(table["uid"])
    return list(map(tuple, unpack_json(table["splits"])))


def label_lines(table: Table) -> list[str]:
    if "labels" not in table:
        return [""] * len(table["uid"])
    return table["labels"].tobytes().decode().split("\n")


class IndexEntry(NamedTuple):
    """One line of a stream's index."""

    shard: int
    """A position in the stream's list of shards."""
    block: Block


def index_to_table(index: Mapping[int, IndexEntry]) -> Table:
    uids = sorted(index)
    return {
        "episode": np.array(uids, np.uint64),
        "shard": np.array([index[uid].shard for uid in uids], np.int64),
        **blocks_to_table([index[uid].block for uid in uids]),
    }


def table_to_index(table: Table) -> dict[int, IndexEntry]:
    entries = map(IndexEntry, table["shard"].tolist(), table_to_blocks(table))
    return dict(zip(table["episode"].tolist(), entries, strict=True))


def pack_json(value: object) -> Array:
    return np.frombuffer(json.dumps(value, separators=(",", ":")).encode(), np.uint8)


def unpack_json(array: Array) -> Any:
    return json.loads(array.tobytes())
