"""The next version of a cache, and the work that stands before it."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from latentcache import text
from latentcache.hashing import digest
from latentcache.pipeline.census import Census
from latentcache.pipeline.matching import new_uids
from latentcache.pipeline.survey import NUMBERING, Findings
from latentcache.sources import Episode
from latentcache.store.manifest import Encoder, Json, Stream
from latentcache.store.parts import SHARD_BYTES, Stock
from latentcache.store.shards import ROWS, RowSpec, row_bytes
from latentcache.store.tables import CachedEpisode


@dataclass(frozen=True, kw_only=True)
class Binding:
    """An encoder under its name, with the streams that it is to fill."""

    name: str
    encoder: Encoder
    streams: dict[str, Stream]
    differences: list[str] = field(default_factory=list)
    """How it differs from the encoder that it replaces."""


class Task(NamedTuple):
    """One block to make."""

    stream: str
    episode: Episode
    input: str
    rows: int


class Plan:
    """Decides, for every stream and episode, which input's rows the next version holds."""

    def __init__(
        self,
        census: Census,
        binding: Binding | None,
        *,
        bad: Collection[int],
        prune: bool,
        stats: Mapping[str, Json],
    ) -> None:
        self.census, self.binding = census, binding
        self.episodes: list[CachedEpisode] = []
        self.streams = self._encoder_streams()
        self.tasks: list[Task] = []
        self.reasons: dict[int, str] = {}
        """Why an episode needs work, by number."""
        self.copied: set[int] = set()
        """The cached episodes whose columns have changed, beside an encoder."""
        self.users: dict[tuple[str, str], list[int]] = {}
        """The episodes that wait for a block, by stream and input. Identical inputs share one."""
        self.warnings: list[str] = []
        self.active = census.selected - set(bad)
        self.stocks: dict[str, Stock] = {}
        """Of the streams that this plan fills."""
        self.inputs: dict[str, dict[int, str]] = {name: {} for name in self.streams}
        """By stream, then by uid."""
        self._held = {name: set(inputs.values()) for name, inputs in census.inputs.items()}

        for name in binding.streams if binding else ():
            self.stocks[name] = Stock(census.folder, self.streams[name])
        cached = census.matches.cached
        kept = [f for n, f in census.survey.found.items() if n in self.active or n in cached]
        newcomers = [found for found in kept if found.episode.number not in cached]
        uids = {number: episode.uid for number, episode in cached.items()}
        uids |= new_uids(census.survey, newcomers, census.cached)
        staying = []
        for found in kept:
            number = found.episode.number
            has_latents = [self._place(name, found, uids[number]) for name in self.streams]
            if any(has_latents) or number in self.active or not (found.problems or number in bad):
                staying.append(found)
        for name, stream in self._column_streams(staying, stats).items():
            self.streams[name], self.inputs[name] = stream, {}
            self.stocks[name] = Stock(census.folder, stream)
            for found in staying:
                self._place(name, found, uids[found.episode.number])
        self.episodes = [self._entry(found, uids[found.episode.number]) for found in staying]
        self.departed = census.departed()
        if not prune:
            self._keep_departed()
        self.episodes.sort(key=lambda episode: episode.number)

    def losses(self) -> dict[str, list[int]]:
        """The episodes that have rows now and will have none, pruned ones aside, by stream."""
        numbers = {episode.uid: number for number, episode in self.census.matches.cached.items()}
        staying = {episode.uid: episode.number for episode in self.episodes}
        lost = {}
        for name, stream in self.census.streams.items():
            # An episode that leaves altogether is reported for its latents alone.
            known = numbers | staying if stream.encoder else staying
            uids = self.census.inputs[name].keys() - self.inputs.get(name, {}).keys()
            lost[name] = sorted(known[uid] for uid in uids if uid in known)
        return {name: episodes for name, episodes in lost.items() if episodes}

    def encoder_tasks(self) -> list[Task]:
        return [task for task in self.tasks if self.streams[task.stream].encoder]

    def new_bytes(self) -> int:
        return sum(self._bytes_by_stream().values())

    def bytes_needed(self) -> int:
        """The new rows, each stream's repacked last shard, and the shard being packed."""
        new = self._bytes_by_stream()
        repacked = sum(self.stocks[name].repack_bytes() for name in new)
        return sum(new.values()) + repacked + min(max(new.values(), default=0), 2 * SHARD_BYTES)

    def _bytes_by_stream(self) -> dict[str, int]:
        rows: Counter[str] = Counter()
        for task in self.tasks:
            rows[task.stream] += task.rows
        return {name: count * row_bytes(self.streams[name].tensors) for name, count in rows.items()}

    def _encoder_streams(self) -> dict[str, Stream]:
        binding = self.binding
        replaced = binding.name if binding and binding.differences else None
        streams = {
            name: stream
            for name, stream in self.census.streams.items()
            if stream.encoder not in (None, replaced)
        }
        return streams | (binding.streams if binding else {})

    def _column_streams(
        self, found: list[Findings], stats: Mapping[str, Json]
    ) -> dict[str, Stream]:
        streams = {name: s for name, s in self.census.streams.items() if s.encoder is None}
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
                    f"{name} is left out of {text.episode_list(odd)}, where it is absent or its "
                    f"rows are not of shape {list(usual)}."
                )
        return streams

    def _place(self, name: str, found: Findings, uid: int) -> bool:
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
        elif old and self._is_unknown(found, stream) and self.census.is_intact(found):
            self._keep(name, uid, old)
        return uid in self.inputs[name]

    def _is_unknown(self, found: Findings, stream: Stream) -> bool:
        problem = found.problem(stream)
        return problem.inconclusive if problem else stream.input in self.census.source.left_out

    def _keep(self, name: str, uid: int, input_digest: str | None) -> None:
        """Keep rows that this build cannot make again, unless their shard is lost."""
        if input_digest and (name not in self.stocks or input_digest in self.stocks[name]):
            self.inputs[name][uid] = input_digest

    def _old_input(self, name: str, uid: int) -> str | None:
        published = self.census.streams.get(name)
        if published is None or published.lineage != self.streams[name].lineage:
            return None
        return self.census.inputs[name].get(uid)

    def _queue(self, name: str, found: Findings, new: str, old: str | None) -> None:
        stream, episode = self.streams[name], found.episode
        self.users.setdefault((name, new), []).append(episode.number)
        if len(self.users[name, new]) == 1:
            rows = episode.length if stream.encoder else found.columns[name].rows
            self.tasks.append(Task(name, episode, new, rows))
        if self.binding and not stream.encoder:
            if old and name not in NUMBERING:
                self.copied.add(episode.number)
            return
        if old:
            reason = "its stored rows are damaged" if old == new else f"{stream.input} changed"
        else:
            reason = "the recipe changed" if self.binding and self.binding.differences else "new"
        self.reasons.setdefault(episode.number, reason)

    def _entry(self, found: Findings, uid: int) -> CachedEpisode:
        episode = found.episode
        if found.content is None:
            cached = self.census.matches.cached[episode.number]
            content, tasks = cached.content, cached.tasks
        else:
            content, tasks = found.content, found.tasks
        return CachedEpisode(
            uid=uid,
            number=episode.number,
            name=episode.name,
            length=episode.length,
            content=content,
            tasks=tasks,
        )

    def _keep_departed(self) -> None:
        in_source = {episode.number for episode in self.census.source.episodes}
        taken = in_source | {episode.number for episode in self.departed}
        # A number that the source has given to another episode is replaced by a negative one,
        # which no source can ever claim.
        spare = (number for number in itertools.count(-1, -1) if number not in taken)
        for episode in self.departed:
            number = next(spare) if episode.number in in_source else episode.number
            self.episodes.append(replace(episode, number=number, departed=True))
            for name in self.streams:
                self._keep(name, episode.uid, self._old_input(name, episode.uid))


def _has_column(found: Findings, stream: Stream) -> bool:
    column = found.columns.get(stream.input)
    return column is not None and column.spec.shape == stream.tensors[ROWS].shape
