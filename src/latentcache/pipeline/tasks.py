"""The unit of work: one block of one stream."""

from collections.abc import Sequence
from dataclasses import dataclass

from latentcache._util.kinds import StreamKind
from latentcache._util.types import Json
from latentcache.scan.clip_spans import ClipSpan
from latentcache.scan.scanner import EpisodeScan
from latentcache.sources import Episode
from latentcache.store.manifest import Stream
from latentcache.store.texts import text_digest


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Task:
    name: str
    stream: Stream
    episode: Episode
    """The first that needs the block."""
    input: str
    items: int
    """How many frames, texts, samples or rows go into it."""
    cuts: Sequence[ClipSpan] = ()
    text: str = ""
    labels: Json | None = None
    """Those of a sample that the model sees."""

    @classmethod
    def for_episode(cls, name: str, stream: Stream, found: EpisodeScan, input: str) -> "Task":
        episode, cuts = found.episode, found.cuts(stream) if stream.kind == "clips" else []
        items = episode.length if stream.encoder else found.columns[name].rows
        items = sum(len(cut.frames) for cut in cuts) or items
        sees_labels = stream.kind == "samples" and stream.encoder and not stream.parent
        labels = found.visible_labels(stream.reads) if sees_labels else None
        return cls(
            name=name,
            stream=stream,
            episode=episode,
            input=input,
            items=items,
            cuts=cuts,
            labels=labels,
        )

    @classmethod
    def for_text(cls, name: str, stream: Stream, episode: Episode, text: str) -> "Task":
        input = text_digest(text)
        return cls(name=name, stream=stream, episode=episode, input=input, items=1, text=text)


def by_kind(tasks: Sequence[Task]) -> dict[StreamKind, list[Task]]:
    """Texts come first, as their model is the one that the canaries left in memory."""
    kinds = sorted({task.stream.kind for task in tasks}, key=lambda kind: kind != "texts")
    return {kind: [task for task in tasks if task.stream.kind == kind] for kind in kinds}
