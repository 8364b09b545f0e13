"""The plan for a cache's next version. `planner.py` makes it, and `publish.py` carries it out."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from latentcache._util.kinds import StreamKind
from latentcache._util.types import Json
from latentcache.scan.clip_spans import ClipSpan, clip_spans
from latentcache.scan.diff import SourceDiff
from latentcache.scan.parent_rows import ParentRows
from latentcache.scan.scanner import EpisodeScan, Problem, SourceScanner
from latentcache.sources import Episode
from latentcache.store.manifest import EncoderEntry, Stream
from latentcache.store.parts import SHARD_BYTES, BlockCatalog
from latentcache.store.tables import CachedEpisode, Table, text_digest, text_uid, texts_of


@dataclass(frozen=True, eq=False, slots=True)
class Task:
    """One block of one stream that has to be encoded or copied.

    This has nothing to do with a dataset's task texts. Tasks compare by identity, so that they are
    cheap keys of a dict.
    """

    name: str
    """The stream's name."""
    stream: Stream
    episode: Episode
    """The first episode that needs the block."""
    input: str
    """The digest of the block's input, by which the block is found."""
    items: int
    """The number of frames, texts, samples or rows that go into the block."""
    clips: Sequence[ClipSpan] = ()
    """The episode's clips, for a stream of clips."""
    labels: Json | None = None
    """The labels that the model sees, for a labelled sample."""
    text: str = ""
    """The text to encode, for a stream of texts."""

    @classmethod
    def for_episode(cls, name: str, stream: Stream, scan: EpisodeScan, input: str) -> "Task":
        """Make the task for one episode's camera, column or parent rows."""
        episode = scan.episode
        if stream.kind == "clips":
            clips = clip_spans(episode.length, scan.segments, stream.reads)
            return cls(name, stream, episode, input, sum(c.length for c in clips), clips=clips)
        items = episode.length if stream.encoder else scan.columns[name].rows
        sees_labels = stream.kind == "samples" and stream.encoder and not stream.parent
        labels = scan.visible_labels(stream.reads) if sees_labels else None
        return cls(name, stream, episode, input, items, labels=labels)

    @classmethod
    def for_text(cls, name: str, stream: Stream, episode: Episode, text: str) -> "Task":
        """Make the task for one text, which `episode` needs."""
        return cls(name, stream, episode, text_digest(text), items=1, text=text)


@dataclass
class TaskInputs:
    """Where tasks read their inputs: in the scanned source, or for a head, in the cache."""

    scanner: SourceScanner
    parents: ParentRows


def by_kind(tasks: Sequence[Task]) -> dict[StreamKind, list[Task]]:
    """Group tasks by kind. Texts come first, as their model is still loaded after the canaries."""
    kinds = sorted({task.stream.kind for task in tasks}, key=lambda kind: kind != "texts")
    return {kind: [task for task in tasks if task.stream.kind == kind] for kind in kinds}


BadEpisodes = dict[int, list[Problem]]
"""The problems of each episode that cannot be encoded, by the source's episode number."""


@dataclass(frozen=True)
class Binding:
    """A loaded encoder's place in a cache: its name, its recipe and the streams that it fills."""

    name: str
    encoder: EncoderEntry
    streams: dict[str, Stream]
    differences: list[str]
    """How the encoder differs from the one that it replaces. Empty if it replaces none."""
    canaries: list[Table]
    """The canaries of those streams that may not be registered in the cache yet."""


@dataclass
class Plan:
    """What the cache's next version holds, and the tasks that must run before it is published."""

    diff: SourceDiff
    binding: Binding | None
    """The encoder of this build. It is None for an import, or if there is no episode to encode."""
    bad: BadEpisodes
    active: set[int]
    """The numbers of the episodes that this build is to fill in: those selected and not bad."""

    episodes: list[CachedEpisode] = field(default_factory=list)
    streams: dict[str, Stream] = field(default_factory=dict)
    inputs: dict[str, dict[int, str]] = field(default_factory=dict)
    """The input digest of each block of the next version, by stream and then by uid."""
    catalogs: dict[str, BlockCatalog] = field(default_factory=dict)
    """The blocks that are on disk, for each stream that this build writes to."""

    tasks: list[Task] = field(default_factory=list)
    needed_by: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    """The episodes that need each task's block, by stream and input digest. Episodes with identical
    inputs share one block."""
    bytes_by_stream: Counter[str] = field(default_factory=Counter)
    """The size of the rows that the tasks will write."""

    reasons: dict[int, str] = field(default_factory=dict)
    """Why an episode needs work, by its number."""
    copied: set[int] = field(default_factory=set)
    """The cached episodes whose columns have changed, and are copied again by an `encode`."""
    warnings: list[str] = field(default_factory=list)

    def encoder_tasks(self) -> list[Task]:
        """Return the tasks that run the encoder. The others only copy columns."""
        return [task for task in self.tasks if task.stream.encoder]

    def new_bytes(self) -> int:
        return sum(self.bytes_by_stream.values())

    def bytes_needed(self) -> int:
        """Add up the new rows, the small shards that are merged, and the shard being packed."""
        repacked = sum(self.catalogs[name].repack_bytes() for name in self.bytes_by_stream)
        being_packed = min(max(self.bytes_by_stream.values(), default=0), 2 * SHARD_BYTES)
        return self.new_bytes() + repacked + being_packed

    def losses(self) -> dict[str, list[int]]:
        """Return the episodes that have rows now and will have none, by stream.

        Pruned episodes are left out, and so are heads that are withdrawn as a whole.
        """
        in_source = {episode.uid: number for number, episode in self.diff.matches.cached.items()}
        staying = {episode.uid: episode.number for episode in self.episodes}
        lost = {}
        for name, stream in self.diff.streams.items():
            if stream.parent and name not in self.streams:
                continue
            # An episode that leaves the cache is reported for its latents, and not for its columns.
            numbers = in_source | staying if stream.encoder else staying
            had, has = self.diff.inputs[name].keys(), self.inputs.get(name, {}).keys()
            if stream.kind == "texts":
                uids = _with_all_texts(self.diff.cached, had) - _with_all_texts(self.episodes, has)
            else:
                uids = had - has
            lost[name] = sorted(numbers[uid] for uid in uids if uid in numbers)
        return {name: episodes for name, episodes in lost.items() if episodes}


def _with_all_texts(episodes: Iterable[CachedEpisode], text_uids: Collection[int]) -> set[int]:
    """Return the uids of the episodes whose texts are all among `text_uids`."""
    texts = {episode.uid: texts_of(episode.tasks, episode.segments) for episode in episodes}
    return {uid for uid, own in texts.items() if all(text_uid(each) in text_uids for each in own)}
