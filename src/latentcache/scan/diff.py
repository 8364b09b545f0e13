"""A source and a cache's version, side by side."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from latentcache._util.hashing import DigestCache, digest
from latentcache._util.kinds import StreamKind
from latentcache.scan.parent_rows import ParentRows
from latentcache.scan.scanner import NUMBERING, EpisodeScan, Problem, SourceScanner
from latentcache.sources import Episode, FramesInfo, Source
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.tables import CachedEpisode, table_to_episodes
from latentcache.store.texts import read_sample


class SourceDiff:
    """Surveys the episodes and streams that were asked for, and all that the cache holds."""

    def __init__(
        self,
        folder: CacheDir,
        base: Manifest | None,
        source: Source,
        digest_cache: DigestCache,
        *,
        selected: Sequence[Episode] = (),
        requested: Mapping[str, Stream] | None = None,
        threads: int,
        progress: bool,
        only_selected: bool = False,
    ) -> None:
        """With `only_selected`, all other episodes seem to have left, so do not publish."""
        self.folder, self.base, self.source, self.requested = folder, base, source, requested or {}
        self.selected = {episode.number for episode in selected}
        self.cached = table_to_episodes(folder.read_table(base.episodes)) if base else []
        self.streams = base.streams if base else {}
        self.inputs = {
            name: {uid: entry.block.input for uid, entry in folder.read_index(stream).items()}
            for name, stream in self.streams.items()
        }
        """For each published stream, the input digest behind each episode's rows."""
        self.parents = ParentRows(folder, base)

        cameras = (stream.camera for stream in (*self.requested.values(), *self.streams.values()))
        self.scanner = SourceScanner(
            source, filter(None, cameras), digest_cache, threads=threads, progress=progress
        )
        present = [episode for episode in self.cached if not (episode.departed or only_selected)]
        names = {episode.name for episode in present}
        self.scanner.scan(
            e for e in source.episodes if e.number in self.selected or e.name in names
        )
        self.matches = match(self.scanner, self.cached, self.streams, self.inputs)
        recognised = all(episode.uid in self.matches.by_content for episode in present)
        if not recognised and len(self.scanner.found) < len(source.episodes):
            # The others may have been renumbered out of the selection.
            self.scanner.scan(source.episodes)
            self.matches = match(self.scanner, self.cached, self.streams, self.inputs)
        for draft in self.requested.values():
            if draft.parent:
                self._inherit(draft.parent["stream"])

    def _inherit(self, parent: str) -> None:
        """A head needs no frames, as long as nothing says that its parent's have changed."""
        stream = self.streams[parent]
        for number, cached in self.matches.cached.items():
            found, old = self.scanner.found[number], self.inputs[parent].get(cached.uid)
            problem = found.problem(stream)
            if old and problem and problem.inconclusive and self.is_intact(found, stream.kind):
                found.inherited[parent] = old

    def blocking_problems(self) -> dict[int, list[Problem]]:
        """The selected episodes that cannot be encoded, by number."""
        bad = {}
        for number in sorted(self.selected):
            found = self.scanner.found[number]
            problems = (self.blocking_problem(found, draft) for draft in self.requested.values())
            if needed := [problem for problem in (found.problems.get(None), *problems) if problem]:
                bad[number] = list(dict.fromkeys(needed))
        return bad

    def blocking_problem(self, found: EpisodeScan, stream: Stream) -> Problem | None:
        if (problem := found.problem(stream)) or not stream.parent:
            return problem
        if not self.parents.hold(stream, found.input_digest(stream)):
            name = stream.parent["stream"]
            return Problem(
                None, f"its rows in {name} are missing or out of date; encode that first"
            )
        return None

    def departed(self) -> list[CachedEpisode]:
        """The cached episodes that the source does not have."""
        matched = {episode.uid for episode in self.matches.cached.values()}
        return [episode for episode in self.cached if episode.uid not in matched]

    def is_intact(self, found: EpisodeScan, kind: StreamKind) -> bool:
        """Whether an episode's rows still hold for an input that cannot be read now."""
        cached = self.matches.cached.get(found.episode.number)
        if cached is None or cached.length != found.episode.length:
            return False
        recut = [each[:2] for each in found.segments] != [each[:2] for each in cached.segments]
        if found.content and kind != "frames" and (recut or found.labels != cached.labels):
            return False
        cameras: list[bool] = []
        columns: list[bool] = []
        for name, stream in self.streams.items():
            old, new = self.inputs[name].get(cached.uid), found.input_digest(stream)
            if old and new and stream.input not in NUMBERING:
                (cameras if stream.encoder else columns).append(old == new)
        if cameras:
            return all(cameras)
        return all(columns) and (cached.uid in self.matches.by_content or self._names_hold)

    @cached_property
    def _names_hold(self) -> bool:
        """Whether nothing suggests that names have passed from one episode to another."""
        return all(episode.departed for episode in self.departed()) and all(
            cached.name == self.scanner.found[number].episode.name
            for number, cached in self.matches.cached.items()
        )


class Matches(NamedTuple):
    cached: dict[int, CachedEpisode]
    """By the source's number."""
    by_content: set[int]
    """The uids that were matched by more than a name."""


class _MatchKeys(NamedTuple):
    name: str | None
    content: str | None
    labels: str
    inputs: Mapping[str, str | None]
    """By stream."""


def match(
    scanner: SourceScanner,
    cached: Sequence[CachedEpisode],
    streams: Mapping[str, Stream],
    inputs: Mapping[str, Mapping[int, str]],
) -> Matches:
    """Match by content, then by name. `inputs` has each stream's input digests, by uid."""
    filmed = sorted(name for name, stream in streams.items() if stream.camera)
    old = {
        episode: _MatchKeys(
            None if episode.departed else episode.name,
            episode.content,
            episode.labels,
            {name: inputs[name].get(episode.uid) for name in filmed},
        )
        for episode in cached
    }
    new = {
        number: _MatchKeys(
            found.episode.name,
            found.content,
            found.labels,
            {name: found.input_digest(streams[name]) for name in filmed},
        )
        for number, found in scanner.found.items()
    }
    matched: dict[int, CachedEpisode] = {}

    def pair(key: Callable[[_MatchKeys], tuple[Hashable, ...]], *, unique: bool = False) -> None:
        waiting: dict[tuple[Hashable, ...], list[CachedEpisode]] = {}
        for episode, traits in old.items():
            waiting.setdefault(key(traits), []).append(episode)
        rivals = Counter(map(key, new.values()))
        for number, traits in list(new.items()):
            found = key(traits)
            candidates = waiting.get(found) if None not in found else None
            if candidates and not (unique and (len(candidates) > 1 or rivals[found] > 1)):
                matched[number] = candidates.pop(0)
                del old[matched[number]], new[number]

    def pair_by_input(name: str) -> None:
        pair(lambda t: (t.content, t.inputs[name], t.name))
        pair(lambda t: (t.content, t.inputs[name]))
        pair(lambda t: (t.inputs[name],), unique=True)

    for name in filmed:
        pair_by_input(name)
    for number, traits in new.items():
        if not scanner.found[number].distinctive:
            new[number] = traits._replace(content=None)
    pair(lambda t: (t.content,), unique=True)
    by_content = {episode.uid for episode in matched.values()}
    pair(lambda t: (digest(read_sample(t.labels).pictures) if t.labels else None,), unique=True)
    pair(lambda t: (t.name,))
    return Matches(matched, by_content)


def new_uids(
    scanner: SourceScanner, newcomers: Sequence[EpisodeScan], cached: Iterable[CachedEpisode]
) -> dict[int, int]:
    """Give uids, by the source's number, that depend on no choice of cameras or encoder."""
    taken = {episode.uid for episode in cached}
    contents = Counter(found.content for found in scanner.found.values())
    uids = {}
    for found in newcomers:
        traits = [found.content]
        if scanner.source.cameras and (not found.distinctive or contents[found.content] > 1):
            frames_info = scanner.frames_info(found.episode, min(scanner.source.cameras))
            traits.append(frames_info.digest if isinstance(frames_info, FramesInfo) else None)
        copy = 0
        while (uid := int(digest(traits, copy)[:16], 16)) in taken:
            copy += 1
        taken.add(uid)
        uids[found.episode.number] = uid
    return uids
