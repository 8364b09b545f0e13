"""The records that describe rows: episodes with their texts and labels, clips, and indexes.

This module converts them between Python objects and the arrays that docs/format.md specifies.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.hashing import digest
from latentcache._util.private_text import labels_without_addresses
from latentcache._util.types import Array
from latentcache.store import shards
from latentcache.store.shards import RowSpec

Tasks = tuple[tuple[int, str], ...]
"""Each task text of an episode, with the frame at which it starts."""
Segments = tuple[tuple[int, int, str], ...]
"""Each segment of an episode, as its first frame, its end (exclusive) and its text."""


def task_at(tasks: Tasks, frame: int) -> str | None:
    """Return the task that applies at a frame, or None if no task has started by then."""
    return next((task for start, task in tasks[::-1] if start <= frame), None)


def texts_of(tasks: Tasks, segments: Segments) -> list[str]:
    """Return an episode's distinct texts, starting with the task at frame 0.

    If there is no task at frame 0, the list starts with the empty text.
    """
    texts = [*(task for _, task in tasks), *(text for _, _, text in segments)]
    return list(dict.fromkeys([task_at(tasks, 0) or "", *texts]))


def text_digest(text: str) -> str:
    """Return the input digest of a text's block."""
    return digest("text", text)


def text_uid(text: str) -> int:
    """Return a text's id. A text stream's index uses it where others use an episode's uid."""
    return int(text_digest(text)[:16], 16)


class SampleLabels(NamedTuple):
    """What the episode table stores about one labelled sample."""

    labels: dict[str, Any]
    metadata: Sequence[str]
    """The names of the labels that are meant for a model."""
    pictures: object
    """The sample's images, as the label file lists them."""

    def line(self) -> str:
        """Return the line of JSON that the episode table stores."""
        return json.dumps(self._asdict(), sort_keys=True, separators=(",", ":"))


def parse_labels(line: str) -> SampleLabels:
    """Parse the result of `SampleLabels.line`. An ordinary episode's empty line gives no labels."""
    return SampleLabels(**json.loads(line)) if line else SampleLabels({}, (), None)


def redact_labels(line: str) -> str:
    """Return a sample's line as a push uploads it, with each path cut to its last component."""
    if not ("/" in line or "\\" in line):
        return line
    return SampleLabels(*labels_without_addresses(parse_labels(line))).line()


RECORD = "frames"
"""The name of the tensor that records which frames each latent was made from."""
RECORD_SPEC = RowSpec("int64", (5,))
"""A latent's record holds its clip's segment index, start and end, followed by the first and the
last frame that this latent adds to the latents before it."""


@dataclass(frozen=True, kw_only=True)
class ClipInfo:
    """One clip of an episode: frames that a video encoder encoded together.

    `Cache.clips` returns these. A latent depends on the frames before it in its clip, so use a
    clip's latents together, or only its first few. All frames are counted from the start of the
    episode.

    Example:
        cache = lc.open("video-cache")
        clip = cache.clips("wan/top", episode=0)[0]
        latents = cache.read("wan/top", episode=0)[clip.rows]
        print(clip.text, clip.frames, latents.shape)
    """

    start: int
    """The first frame of the range that the clip was taken from."""
    end: int
    """The end of that range, which is one more than its last frame."""
    text: str
    """The text of the clip's segment. If the episode has no segments, it is the task at `start`,
    or empty if there is no task."""
    frames: range
    """The frames that the encoder saw. The step of this range is the stride."""
    rows: slice
    """The clip's latents, as a slice of the array that `Cache.read` returns for the episode."""
    latent_frames: tuple[range, ...]
    """For each latent, the frames that it covers and the latents before it do not."""


def read_clips(record: Array, stride: int, tasks: Tasks, segments: Segments) -> list[ClipInfo]:
    """Return an episode's clips, given the `[latents, 5]` record of its latents."""
    # A new clip begins at each row whose segment or start differs from the previous row's.
    first_rows = np.flatnonzero(np.r_[True, (record[1:, :2] != record[:-1, :2]).any(1)]).tolist()
    clips = []
    for first, stop in zip(first_rows, [*first_rows[1:], len(record)], strict=True):
        segment, start, end = record[first, :3].tolist()
        added = tuple(range(low, high + 1, stride) for low, high in record[first:stop, 3:].tolist())
        has_segment = segments and segment >= 0
        clip = ClipInfo(
            start=start,
            end=end,
            text=segments[segment][2] if has_segment else task_at(tasks, start) or "",
            frames=range(start, added[-1].stop, stride),
            rows=slice(first, stop),
            latent_frames=added,
        )
        clips.append(clip)
    return clips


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
    copy_of: int = 0
    """The uid of the episode of which this one was an exact copy when it was first seen, or 0."""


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
    if any(episode.copy_of for episode in episodes):
        table["copy_of"] = np.array([episode.copy_of for episode in episodes], np.uint64)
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
        table.get("copy_of", np.zeros_like(table["uid"])).tolist(),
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
