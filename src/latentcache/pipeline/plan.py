"""The next version of a cache, and the work that stands before it."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import digest
from latentcache._util.types import Json
from latentcache.pipeline.tasks import Task
from latentcache.scan.diff import SourceDiff, new_uids
from latentcache.scan.scanner import NUMBERING, EpisodeScan, describe_input
from latentcache.store.manifest import EncoderEntry, Stream
from latentcache.store.parts import SHARD_BYTES, BlockCatalog
from latentcache.store.shards import ROWS, RowSpec, row_bytes
from latentcache.store.tables import CachedEpisode, Table
from latentcache.store.texts import text_digest, text_uid, texts_of


@dataclass(frozen=True, kw_only=True)
class Binding:
    """An encoder under its name, with the streams that it is to fill."""

    name: str
    encoder: EncoderEntry
    streams: dict[str, Stream]
    differences: list[str]
    """How it differs from the encoder that it replaces."""
    canaries: list[Table]
    """Those that may not be in the cache yet."""


class Plan:
    """Decides, for every stream and episode, which input's rows the next version holds."""

    def __init__(
        self,
        diff: SourceDiff,
        binding: Binding | None,
        *,
        bad: Collection[int],
        prune: bool,
        stats: Mapping[str, Json],
        count_rows: Callable[[Sequence[Task]], list[int]] | None,
    ) -> None:
        self.diff, self.binding, self._count_rows = diff, binding, count_rows
        self.episodes: list[CachedEpisode] = []
        self.warnings: list[str] = []
        self.streams = self._encoder_streams()
        self.tasks: list[Task] = []
        self.reasons: dict[int, str] = {}
        """Why an episode needs work, by number."""
        self.copied: set[int] = set()
        """The cached episodes whose columns have changed, beside an encoder."""
        self.users: dict[tuple[str, str], list[int]] = {}
        """The episodes that wait for a block, by stream and input. Identical inputs share one."""
        self.active = diff.selected - set(bad)
        self.stocks: dict[str, BlockCatalog] = {}
        """Of the streams that this plan fills."""
        self.inputs: dict[str, dict[int, str]] = {name: {} for name in self.streams}
        """By stream, then by uid."""
        self._held = {name: set(inputs.values()) for name, inputs in diff.inputs.items()}

        for name in binding.streams if binding else ():
            self.stocks[name] = BlockCatalog(diff.folder, self.streams[name])
        cached = diff.matches.cached
        kept = [f for n, f in diff.scanner.found.items() if n in self.active or n in cached]
        newcomers = [found for found in kept if found.episode.number not in cached]
        uids = {number: episode.uid for number, episode in cached.items()}
        uids |= new_uids(diff.scanner, newcomers, diff.cached)
        staying, filmed = [], [name for name, stream in self.streams.items() if stream.camera]
        for found in kept:
            number = found.episode.number
            has_latents = [self._place(name, found, uids[number]) for name in filmed]
            if any(has_latents) or number in self.active or not (found.problems or number in bad):
                staying.append(found)
        for name, stream in self._column_streams(staying, stats).items():
            self.streams[name], self.inputs[name] = stream, {}
            self.stocks[name] = BlockCatalog(diff.folder, stream)
            for found in staying:
                self._place(name, found, uids[found.episode.number])
        self.episodes = [self._entry(found, uids[found.episode.number]) for found in staying]
        self.departed = diff.departed()
        if not prune:
            self._keep_departed()
        self.episodes.sort(key=lambda episode: episode.number)
        for name, stream in self.streams.items():
            if stream.kind == "texts":
                self._place_texts(name)

    def losses(self) -> dict[str, list[int]]:
        """The episodes that have rows now and will have none, pruned ones aside, by stream."""
        numbers = {episode.uid: number for number, episode in self.diff.matches.cached.items()}
        staying = {episode.uid: episode.number for episode in self.episodes}
        lost = {}
        for name, stream in self.diff.streams.items():
            if stream.parent and name not in self.streams:
                continue
            # An episode that leaves altogether is reported for its latents alone.
            known = numbers | staying if stream.encoder else staying
            had, has = self.diff.inputs[name].keys(), self.inputs.get(name, {}).keys()
            if stream.kind == "texts":
                uids = _with_texts(self.diff.cached, had) - _with_texts(self.episodes, has)
            else:
                uids = had - has
            lost[name] = sorted(known[uid] for uid in uids if uid in known)
        return {name: episodes for name, episodes in lost.items() if episodes}

    def encoder_tasks(self) -> list[Task]:
        return [task for task in self.tasks if task.stream.encoder]

    def new_bytes(self) -> int:
        return sum(self._bytes_by_stream.values())

    def bytes_needed(self) -> int:
        """The new rows, each stream's repacked last shard, and the shard being packed."""
        new = self._bytes_by_stream
        repacked = sum(self.stocks[name].repack_bytes() for name in new)
        return sum(new.values()) + repacked + min(max(new.values(), default=0), 2 * SHARD_BYTES)

    @cached_property
    def _bytes_by_stream(self) -> dict[str, int]:
        rows: Counter[str] = Counter()
        # Only the encoder knows how many rows a text or a clip gives.
        unknown = [task for task in self.tasks if task.cuts or task.stream.kind == "texts"]
        counts = self._count_rows(unknown) if unknown and self._count_rows else []
        counted = dict(zip(unknown, counts, strict=True))
        for task in self.tasks:
            rows[task.name] += counted.get(task, task.items)
        return {name: count * row_bytes(self.streams[name].tensors) for name, count in rows.items()}

    def _encoder_streams(self) -> dict[str, Stream]:
        binding = self.binding
        replaced = binding.name if binding and binding.differences else None
        streams = {
            name: stream
            for name, stream in self.diff.streams.items()
            if stream.encoder not in (None, replaced)
        }
        streams |= binding.streams if binding else {}
        # A head outlives an ancestor that was dropped, but never stands beside another one.
        lineages = dict.fromkeys(self.diff.streams, "") | {n: s.lineage for n, s in streams.items()}
        for name, stream in list(streams.items()):
            if odd := [n for n, own in stream.ancestors.items() if lineages.get(n, own) != own]:
                del streams[name]
                self.warnings.append(
                    f"{name} is withdrawn, as its parent {odd[0]} has another recipe. Encode it "
                    "again."
                )
        return streams

    def _column_streams(
        self, found: list[EpisodeScan], stats: Mapping[str, Json]
    ) -> dict[str, Stream]:
        streams = {name: s for name, s in self.diff.streams.items() if s.encoder is None}
        specs: dict[str, Counter[RowSpec]] = {}
        for findings in found:
            for name, column in findings.columns.items():
                specs.setdefault(name, Counter())[column.spec] += 1
        for name, counts in sorted(specs.items()):
            usual = next((spec.shape for spec, _ in counts.most_common() if all(spec.shape)), None)
            if usual is None:
                self.warnings.append(f"{name} is left out: its rows are empty or differ in length.")
                continue
            # Files of one dataset may disagree on a type. The wider one loses nothing.
            dtype = np.result_type(*(spec.dtype for spec in counts if spec.shape == usual)).name
            lineage = digest("column", name, dtype, usual)
            if name not in streams or streams[name].lineage != lineage:
                tensors = {ROWS: RowSpec(dtype, usual)}
                streams[name] = Stream(encoder=None, input=name, lineage=lineage, tensors=tensors)
            streams[name] = replace(streams[name], stats=stats.get(name))
            readable = (f for f in found if f.content)
            if odd := [f.episode.number for f in readable if not _has_column(f, streams[name])]:
                self.warnings.append(
                    f"{name} is left out of {text.episode_list(odd, self.diff.source.unit)}, "
                    f"where it is absent or its rows are not of shape {list(usual)}."
                )
        return streams

    def _place(self, name: str, found: EpisodeScan, uid: int) -> bool:
        """Decide one stream's rows for one episode. True if it gets any."""
        stream, number = self.streams[name], found.episode.number
        old = self._old_input(name, uid)
        new = found.input_digest(stream) if stream.encoder or _has_column(found, stream) else None
        if new and name in self.stocks and (number in self.active or not stream.encoder):
            if new not in self.stocks[name]:
                self._queue(name, found, new, old)
            self.inputs[name][uid] = new
        elif old and new in self._held[name]:
            self._keep(name, uid, new)
        elif old and self._is_unknown(found, stream) and self.diff.is_intact(found, stream.kind):
            self._keep(name, uid, old)
        return uid in self.inputs[name]

    def _place_texts(self, name: str) -> None:
        """A text stream holds each text that any episode has, and the empty one."""
        if name in self.stocks:
            self._place_text(name, "", min(self.active))
        else:
            self._keep(name, text_uid(""), self._old_input(name, text_uid("")))
        for episode in self.episodes:
            for words in texts_of(episode.tasks, episode.segments):
                if name not in self.stocks or episode.number not in self.active:
                    self._keep(name, text_uid(words), self._old_input(name, text_uid(words)))
                elif self._place_text(name, words, episode.number):
                    known = self.streams[name].index and episode.number in self.diff.matches.cached
                    self._give_reason(episode.number, "its text changed" if known else None)

    def _place_text(self, name: str, words: str, number: int) -> bool:
        """True if it must be encoded."""
        new = self.inputs[name][text_uid(words)] = text_digest(words)
        if new in self.stocks[name]:
            return False
        episode = self.diff.scanner.found[number].episode
        self._add(Task.for_text(name, self.streams[name], episode, words))
        return True

    def _is_unknown(self, found: EpisodeScan, stream: Stream) -> bool:
        problem = found.problem(stream)
        return problem.inconclusive if problem else stream.input in self.diff.source.left_out

    def _keep(self, name: str, uid: int, input_digest: str | None) -> None:
        """Keep rows that this build cannot make again, unless their shard is lost."""
        if input_digest and (name not in self.stocks or input_digest in self.stocks[name]):
            self.inputs[name][uid] = input_digest

    def _old_input(self, name: str, uid: int) -> str | None:
        published = self.diff.streams.get(name)
        if published is None or published.lineage != self.streams[name].lineage:
            return None
        return self.diff.inputs[name].get(uid)

    def _queue(self, name: str, found: EpisodeScan, new: str, old: str | None) -> None:
        stream, episode = self.streams[name], found.episode
        self._add(Task.for_episode(name, stream, found, new))
        if self.binding and not stream.encoder:
            if old and name not in NUMBERING:
                self.copied.add(episode.number)
        elif old == new:
            self._give_reason(episode.number, "its stored rows are damaged")
        else:
            self._give_reason(episode.number, old and f"{describe_input(stream)} changed")

    def _add(self, task: Task) -> None:
        users = self.users.setdefault((task.name, task.input), [])
        if not users:
            self.tasks.append(task)
        users.append(task.episode.number)

    def _give_reason(self, number: int, change: str | None) -> None:
        replaces = self.binding and self.binding.differences
        self.reasons.setdefault(number, change or ("the recipe changed" if replaces else "new"))

    def _entry(self, found: EpisodeScan, uid: int) -> CachedEpisode:
        episode = found.episode
        known = found if found.content else self.diff.matches.cached[episode.number]
        return CachedEpisode(
            uid=uid,
            number=episode.number,
            name=episode.name,
            length=episode.length,
            content=str(known.content),
            tasks=known.tasks,
            segments=known.segments,
            labels=known.labels,
            splits=episode.splits,
        )

    def _keep_departed(self) -> None:
        in_source = {episode.number for episode in self.diff.source.episodes}
        taken = in_source | {episode.number for episode in self.departed}
        # A number that the source has given to another episode is replaced by a negative one,
        # which no source can ever claim.
        spare = (number for number in itertools.count(-1, -1) if number not in taken)
        for episode in self.departed:
            number = next(spare) if episode.number in in_source else episode.number
            self.episodes.append(replace(episode, number=number, departed=True))
            for name in self.streams:
                self._keep(name, episode.uid, self._old_input(name, episode.uid))


def _with_texts(episodes: Iterable[CachedEpisode], held: Collection[int]) -> set[int]:
    """The uids of the episodes whose texts are all held."""
    texts = {episode.uid: texts_of(episode.tasks, episode.segments) for episode in episodes}
    return {uid for uid, own in texts.items() if all(text_uid(each) in held for each in own)}


def _has_column(found: EpisodeScan, stream: Stream) -> bool:
    column = found.columns.get(stream.input)
    return column is not None and column.spec.shape == stream.tensors[ROWS].shape
