"""Compares a source with a version of its cache, and finds out which episode is which.

Rows are looked up by their input's digest, so a wrong match could never pair a frame with another
frame's latent. A match decides only which uid an episode has, and so which split it falls into.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from latentcache._util.hashing import DigestCache, digest
from latentcache._util.kinds import StreamKind
from latentcache._util.parallel import default_threads
from latentcache.scan.findings import describe_turned, time_warnings
from latentcache.scan.parent_rows import ParentRows
from latentcache.scan.scanner import NUMBERING, Checks, EpisodeScan, Problem, SourceScanner
from latentcache.sources import Episode, FramesInfo, Source
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.tables import CachedEpisode, parse_labels, table_to_episodes


class Matches(NamedTuple):
    """Which of the source's episodes are which of the cache's."""

    cached: dict[int, CachedEpisode]
    """The cached episode for each of the source's episode numbers that has one."""
    by_content: set[int]
    """The uids of the episodes that were matched by their content, and not only by a name."""


@dataclass
class SourceDiff:
    """A scanned source, side by side with one version of its cache. `diff_source` makes it."""

    folder: CacheDir
    base: Manifest | None
    """The version that the source is compared with, or None if none has been published."""
    source: Source
    scanner: SourceScanner
    cached: list[CachedEpisode]
    """The episodes of `base`."""
    streams: dict[str, Stream]
    """The streams of `base`."""
    inputs: dict[str, dict[int, str]]
    """The input digest behind each block of `base`, by stream and then by uid."""
    selected: set[int]
    """The numbers of the episodes that the command asks for."""
    requested_streams: Mapping[str, Stream]
    """The streams that the command asks for, by name."""
    matches: Matches = field(init=False)

    @cached_property
    def stored_inputs(self) -> dict[str, set[str]]:
        """The input digests for which each stream of `base` has a block."""
        return {name: set(inputs.values()) for name, inputs in self.inputs.items()}

    @cached_property
    def parents(self) -> ParentRows:
        """The rows of `base` that heads take as input."""
        return ParentRows(self.folder, self.base)

    def blocking_problems(self) -> dict[int, list[Problem]]:
        """Return the problems of each selected episode that cannot be encoded, by number."""
        bad = {}
        for number in sorted(self.selected):
            scan = self.scanner.scans[number]
            of_streams = (self.blocking_problem(scan, s) for s in self.requested_streams.values())
            if problems := list(filter(None, [scan.problems.get(None), *of_streams])):
                bad[number] = list(dict.fromkeys(problems))
        return bad

    def blocking_problem(self, scan: EpisodeScan, stream: Stream) -> Problem | None:
        """Return the reason why an episode cannot be encoded for `stream`, if there is one."""
        if (problem := scan.problem(stream)) or not stream.parent:
            return problem
        if self.parents.has_rows(stream, scan.input_digest(stream)):
            return None
        name = stream.parent["stream"]
        return Problem(None, f"its rows in {name} are missing or out of date; encode that first")

    def warnings(self) -> list[str]:
        """Return the warnings about what the scanner's checks found in the selected episodes."""
        findings = {number: self.scanner.scans[number].findings for number in self.selected}
        return [*time_warnings(findings), *describe_turned(findings, self.source)]

    def skip_inputs(self, number: int) -> dict[str, str | None]:
        """Return what to record of a skipped episode, so that a later repair of it shows."""
        cameras = (camera for s in self.requested_streams.values() for camera in s.cameras)
        return self.scanner.scans[number].digests(cameras)

    def departed(self) -> list[CachedEpisode]:
        """Return the cached episodes that the source does not have."""
        matched = {episode.uid for episode in self.matches.cached.values()}
        return [episode for episode in self.cached if episode.uid not in matched]

    def seems_unchanged(self, scan: EpisodeScan, kind: StreamKind) -> bool:
        """Return whether an input that cannot be read at present may be taken as unchanged.

        The evidence is the rest of the episode: its length, its segments and labels, its other
        cameras, and if none of those can be read, its columns.
        """
        cached = self.matches.cached.get(scan.episode.number)
        if cached is None or cached.length != scan.episode.length:
            return False
        resegmented = [s[:2] for s in scan.segments] != [s[:2] for s in cached.segments]
        relabelled = scan.labels_like(cached.labels) != cached.labels
        if scan.content and kind != "frames" and (resegmented or relabelled):
            return False
        cameras: list[bool] = []
        columns: list[bool] = []
        for name, stream in self.streams.items():
            old, new = self.inputs[name].get(cached.uid), scan.input_digest(stream)
            if old and new and stream.input not in NUMBERING:
                (cameras if stream.encoder else columns).append(old == new)
        if cameras:
            return all(cameras)
        return all(columns) and (cached.uid in self.matches.by_content or self._names_are_stable)

    def new_uids(self, new_episodes: Sequence[EpisodeScan]) -> dict[int, int]:
        """Choose a uid for each new episode, and return them by the source's episode number.

        A uid depends on no choice of cameras or encoder, so that all caches of a dataset agree.
        """
        taken = {episode.uid for episode in self.cached}
        contents = Counter(scan.content for scan in self.scanner.scans.values())
        uids = {}
        for scan in new_episodes:
            identity = [scan.content]
            if self.source.cameras and (not scan.distinctive or contents[scan.content] > 1):
                frames_info = self.scanner.frames_info(scan.episode, min(self.source.cameras))
                identity.append(frames_info.digest if isinstance(frames_info, FramesInfo) else None)
            copy = 0
            while (uid := int(digest(identity, copy)[:16], 16)) in taken:
                copy += 1
            taken.add(uid)
            uids[scan.episode.number] = uid
        return uids

    @cached_property
    def _names_are_stable(self) -> bool:
        """Whether nothing suggests that a name has passed from one episode to another."""
        scans = self.scanner.scans
        same_names = all(scans[n].episode.name == e.name for n, e in self.matches.cached.items())
        return same_names and all(episode.departed for episode in self.departed())


def diff_source(
    folder: CacheDir,
    base: Manifest | None,
    source: Source,
    digest_cache: DigestCache,
    *,
    selected: Sequence[Episode] = (),
    only_selected: bool = False,
    requested_streams: Mapping[str, Stream] | None = None,
    threads: int | None = None,
    progress: bool,
    checks: Checks | None = None,
) -> SourceDiff:
    """Scan the selected episodes and all that the cache holds, and match the two.

    With `only_selected`, the cache's other episodes are not scanned. They then seem to have left
    the source, so nothing may be published from such a diff.
    """
    streams, requested = base.streams if base else {}, requested_streams or {}
    cached = table_to_episodes(folder.read_table(base.episodes)) if base else []
    inputs = {}
    for name, stream in streams.items():
        inputs[name] = {uid: entry.block.input for uid, entry in folder.read_index(stream).items()}

    cameras = [camera for s in (*requested.values(), *streams.values()) for camera in s.cameras]
    threads = threads or default_threads()
    scanner = SourceScanner(
        source, cameras, digest_cache, threads=threads, progress=progress, checks=checks
    )
    expected = [] if only_selected else [episode for episode in cached if not episode.departed]
    numbers, names = {e.number for e in selected}, {e.name for e in expected}
    scanner.scan(e for e in source.episodes if e.number in numbers or e.name in names)
    diff = SourceDiff(folder, base, source, scanner, cached, streams, inputs, numbers, requested)
    diff.matches = match_episodes(diff)
    all_found = all(episode.uid in diff.matches.by_content for episode in expected)
    if not all_found and len(scanner.scans) < len(source.episodes):
        # The missing episodes may have been renumbered, and so lie outside the selection.
        scanner.scan(source.episodes)
        diff.matches = match_episodes(diff)
    for stream in requested.values():
        if stream.parent:
            _inherit_inputs(diff, stream.parent["stream"])
    return diff


def _inherit_inputs(diff: SourceDiff, parent: str) -> None:
    """Let the heads of `parent` run without the frames, unless those seem to have changed."""
    stream = diff.streams[parent]
    for number, cached in diff.matches.cached.items():
        scan, old = diff.scanner.scans[number], diff.inputs[parent].get(cached.uid)
        problem = scan.problem(stream)
        if old and problem and problem.inconclusive and diff.seems_unchanged(scan, stream.kind):
            scan.inherited[parent] = old


class _MatchKeys(NamedTuple):
    """The values by which an episode can be recognised. A value that is None matches nothing."""

    name: str | None
    content: str | None
    labels: str
    inputs: Mapping[str, str | None]
    """The input digest for each stream that reads a camera."""


def match_episodes(diff: SourceDiff) -> Matches:
    """Match the scanned episodes with the cached ones, by the strongest evidence first."""
    camera_streams = sorted(name for name, stream in diff.streams.items() if stream.camera)
    old: dict[CachedEpisode, _MatchKeys] = {}
    for episode in diff.cached:
        stored = {name: diff.inputs[name].get(episode.uid) for name in camera_streams}
        episode_name = None if episode.departed else episode.name
        old[episode] = _MatchKeys(episode_name, episode.content, episode.labels, stored)
    new: dict[int, _MatchKeys] = {}
    for number, scan in diff.scanner.scans.items():
        scanned = {name: scan.input_digest(diff.streams[name]) for name in camera_streams}
        new[number] = _MatchKeys(scan.episode.name, scan.content, scan.labels, scanned)
    matched: dict[int, CachedEpisode] = {}

    def pair(key: Callable[[_MatchKeys], tuple[Hashable, ...]], *, unique: bool = False) -> None:
        """Match the remaining episodes whose `key` agrees. `unique` leaves out ambiguous ones."""
        old_by_value: dict[tuple[Hashable, ...], list[CachedEpisode]] = {}
        for episode, keys in old.items():
            old_by_value.setdefault(key(keys), []).append(episode)
        new_counts = Counter(map(key, new.values()))
        for number, keys in list(new.items()):
            value = key(keys)
            candidates = old_by_value.get(value) if None not in value else None
            if candidates and not (unique and (len(candidates) > 1 or new_counts[value] > 1)):
                matched[number] = candidates.pop(0)
                del old[matched[number]], new[number]

    def pair_by_input(name: str) -> None:
        pair(lambda keys: (keys.content, keys.inputs[name], keys.name))
        pair(lambda keys: (keys.content, keys.inputs[name]))
        pair(lambda keys: (keys.inputs[name],), unique=True)

    for name in camera_streams:
        pair_by_input(name)
    for number, keys in new.items():
        if not diff.scanner.scans[number].distinctive:
            new[number] = keys._replace(content=None)
    pair(lambda keys: (keys.content,), unique=True)
    by_content = {episode.uid for episode in matched.values()}
    # Only names are left: those of a labelled sample's images, and then the episode's own.
    pair(lambda k: (digest(parse_labels(k.labels).pictures) if k.labels else None,), unique=True)
    pair(lambda keys: (keys.name,))
    return Matches(matched, by_content)
