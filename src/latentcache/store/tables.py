"""Converts the episode table and the streams' indexes between Python objects and stored arrays.

docs/format.md describes the columns of both kinds of table.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.store import shards
from latentcache.store.records import Segments, Tasks

Table = Mapping[str, Array]
"""A table's columns by name."""


@dataclass(frozen=True, slots=True)
class CachedEpisode:
    """One line of the episode table."""

    uid: int
    """The episode's permanent id, derived from its content when it was first seen."""
    number: int
    name: str
    length: int
    content: str
    """A digest of the length, the labels and the columns. Columns that only number episodes, rows
    or tasks are left out."""
    tasks: Tasks
    segments: Segments = ()
    labels: str = ""
    """For a labelled sample, the result of `SampleLabels.line`."""
    splits: tuple[str, ...] = ()
    """The names of the source's splits that contain the episode."""
    departed: bool = False
    """Whether the episode has been removed from the source."""


def episodes_to_table(episodes: Sequence[CachedEpisode]) -> Table:
    """Build the episode table. An optional column is stored only if some episode needs it."""
    # Many episodes have the same tasks, so each distinct list is stored once, and given a number.
    distinct: dict[Tasks, int] = {}
    tasks = [distinct.setdefault(episode.tasks, len(distinct)) for episode in episodes]
    table: dict[str, Array] = {
        "uid": np.array([episode.uid for episode in episodes], np.uint64),
        "number": np.array([episode.number for episode in episodes], np.int64),
        "length": np.array([episode.length for episode in episodes], np.int64),
        "departed": np.array([episode.departed for episode in episodes], np.bool_),
        "content": shards.digests_to_array([episode.content for episode in episodes]),
        "names": pack_json([episode.name for episode in episodes]),
        "tasks": np.array(tasks, np.int64),
        "task_lists": pack_json(list(distinct)),
    }
    if any(episode.segments for episode in episodes):
        table["segments"] = pack_json([episode.segments for episode in episodes])
    if any(episode.splits for episode in episodes):
        table["splits"] = pack_json([episode.splits for episode in episodes])
    if any(episode.labels for episode in episodes):
        lines = "\n".join(episode.labels for episode in episodes)
        table["labels"] = np.frombuffer(lines.encode(), np.uint8)
    return table


def table_to_episodes(table: Table) -> list[CachedEpisode]:
    distinct_tasks = task_lists(table)
    # These are in the order of the fields of `CachedEpisode`.
    columns = (
        table["uid"].tolist(),
        table["number"].tolist(),
        unpack_json(table["names"]),
        table["length"].tolist(),
        shards.array_to_digests(table["content"]),
        [distinct_tasks[number] for number in table["tasks"].tolist()],
        segment_lists(table),
        label_lines(table),
        split_lists(table),
        table["departed"].tolist(),
    )
    return [CachedEpisode(*line) for line in zip(*columns, strict=True)]


def task_lists(table: Table) -> list[Tasks]:
    """Return the distinct task lists. The column `tasks` gives each episode's index into them."""
    return [tuple(map(tuple, tasks)) for tasks in unpack_json(table["task_lists"])]


def segment_lists(table: Table) -> list[Segments]:
    """Return each episode's segments."""
    if "segments" not in table:
        return [()] * len(table["uid"])
    return [tuple(map(tuple, segments)) for segments in unpack_json(table["segments"])]


def split_lists(table: Table) -> list[tuple[str, ...]]:
    """Return, for each episode, the names of the source's splits that contain it."""
    if "splits" not in table:
        return [()] * len(table["uid"])
    return list(map(tuple, unpack_json(table["splits"])))


def label_lines(table: Table) -> list[str]:
    """Return each labelled sample's line of JSON. An ordinary episode's line is empty."""
    if "labels" not in table:
        return [""] * len(table["uid"])
    return table["labels"].tobytes().decode().split("\n")


class IndexEntry(NamedTuple):
    """One line of a stream's index."""

    shard: int
    """The position of the block's shard in `Stream.shards`."""
    block: shards.Block


def index_to_table(index: Mapping[int, IndexEntry]) -> Table:
    """Build a stream's index from its entries by uid. It is sorted to allow a binary search."""
    uids = sorted(index)
    return {
        "episode": np.array(uids, np.uint64),
        "shard": np.array([index[uid].shard for uid in uids], np.int64),
        **shards.blocks_to_table([index[uid].block for uid in uids]),
    }


def table_to_index(table: Table) -> dict[int, IndexEntry]:
    entries = map(IndexEntry, table["shard"].tolist(), shards.table_to_blocks(table))
    return dict(zip(table["episode"].tolist(), entries, strict=True))


def pack_json(value: object) -> Array:
    """Return a value's JSON as a uint8 array, so that a table can hold it."""
    return np.frombuffer(json.dumps(value, separators=(",", ":")).encode(), np.uint8)


def unpack_json(array: Array) -> Any:
    return json.loads(array.tobytes())
