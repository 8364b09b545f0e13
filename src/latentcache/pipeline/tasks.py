"""The unit of a build's work."""

from collections.abc import Sequence
from dataclasses import dataclass

from latentcache._util.kinds import StreamKind
from latentcache._util.types import Json
from latentcache.scan.clip_spans import ClipSpan, clip_spans
from latentcache.scan.parent_rows import ParentRows
from latentcache.scan.scanner import EpisodeScan, SourceScanner
from latentcache.sources import Episode
from latentcache.store.manifest import Stream
from latentcache.store.records import text_digest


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
            return cls(name, stream, episode, input, sum(len(c.frames) for c in clips), clips=clips)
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
