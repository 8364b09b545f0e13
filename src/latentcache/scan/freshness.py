"""Finds out how a cache's source has changed since a version was published."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.types import Array, Json
from latentcache.errors import SourceError
from latentcache.scan.diff import SourceDiff, diff_source
from latentcache.scan.location import describe_absent_source, reopen
from latentcache.scan.scanner import (
    Problem,
    SourceScanner,
    decode,
    describe_input,
    describe_problems,
)
from latentcache.sources import Episode, Source
from latentcache.sources.hub import undownloaded
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.snapshot import Snapshot, StoredKey


@dataclass
class SourceChanges:
    """How a source differs from a version of its cache. Each list holds whole sentences."""

    stale: list[str] = field(default_factory=list)
    """What the cache holds that the source no longer gives."""
    gained: list[str] = field(default_factory=list)
    """What the source has that the cache should hold too."""
    faults: list[str] = field(default_factory=list)
    """Faults of the source that do not show a row to be stale, such as a locked file."""
    unchecked: list[str] = field(default_factory=list)
    """What could not be compared, because its files are absent."""
    gone: set[int] = field(default_factory=set)
    """The numbers of the cached episodes that the source has lost."""
    episodes: set[int] = field(default_factory=set)
    """The source's numbers of all episodes that the cache should hold."""
    is_partial: bool = False
    """Whether some episodes whose files were touched have not been read."""
    repaired: list[str] = field(default_factory=list)
    """What `--skip-bad` left out, and could be encoded now."""

    @property
    def problems(self) -> list[str]:
        return [*self.stale, *self.faults, *self.gained]

    @property
    def needs_encoding(self) -> bool:
        """Whether anything has happened besides the loss of episodes, which takes one sentence."""
        return len(self.stale) + len(self.gained) > bool(self.gone)


@contextmanager
def diff_against_source(
    folder: CacheDir, manifest: Manifest, path: Path, *, progress: bool
) -> Iterator[SourceDiff]:
    """Compare a version with its source, and keep the source open so that episodes can be read."""
    if not path.exists():
        raise SourceError(
            f"{describe_absent_source(manifest, path)} Say where it is with --source."
        )
    with closing(reopen(manifest, path).source) as source:
        digest_cache = DigestCache(folder.read_note("digests"))
        yield diff_source(folder, manifest, source, digest_cache, progress=progress)


def source_changes(
    folder: CacheDir, manifest: Manifest, path: Path, digest_cache: DigestCache, *, progress: bool
) -> tuple[list[str], list[str]]:
    """Return two lists of sentences: what is out of date, and what could not be checked."""
    opened = reopen(manifest, path)
    with closing(opened.source) as source:
        diff = diff_source(folder, manifest, source, digest_cache, progress=progress)
    changes = describe_changes(diff, opened.stats)
    return changes.problems, changes.unchecked


def describe_changes(diff: SourceDiff, stats: Mapping[str, Json]) -> SourceChanges:
    """Describe the differences that a diff shows. `stats` are those of an imported source."""
    assert diff.base
    folder, manifest, source = diff.folder, diff.base, diff.source
    unit, scans = source.unit, diff.scanner.scans
    stale = [f"The source differs in {line}." for line in text.by_reason(_changes(diff), unit)]
    scanned = diff.matches.cached.keys() & scans.keys()
    problems = {n: list(dict.fromkeys(scans[n].problems.values())) for n in scanned}
    faulty = {n: [p for p in found if not p.missing] for n, found in problems.items()}
    outdating = {n: [p for p in found if _outdates(diff, n, p)] for n, found in faulty.items()}
    others = {n: [p for p in found if p not in outdating[n]] for n, found in faulty.items()}
    stale += [f"The source is faulty in {line}." for line in describe_problems(outdating, unit)]
    faults = [f"The source is faulty in {line}." for line in describe_problems(others, unit)]

    left_out = {*folder.unselected_names(manifest), *(skip["name"] for skip in manifest.skipped)}
    only_on_hub, cached_names = undownloaded(source.path), {e.name for e in diff.cached}
    uncached = [episode for episode in source.episodes if episode.number not in diff.matches.cached]
    uncached += [episode for episode in only_on_hub if episode.name not in cached_names]
    new = [episode.number for episode in uncached if episode.name not in left_out]
    gained = [f"The source has gained {text.episode_list(new, unit)}."] if new else []
    not_here = {episode.number for episode in only_on_hub if episode.name in cached_names}
    if gone := {episode.number for episode in diff.departed() if not episode.departed} - not_here:
        stale.append(f"The source no longer has {text.episode_list(gone, unit)}.")
    if source.fps != manifest.source["fps"]:
        stale.append(f"The source's frame rate changed to {source.fps}.")
    for name, stream in manifest.streams.items():
        if stats.get(name) != stream.stats:
            stale.append(f"The source's statistics of {name} changed.")

    absent = {n: [p for p in found if p.missing] for n, found in problems.items()}
    absent |= {n: [Problem(None, "its file has not been fetched")] for n in not_here}
    unchecked = [f"The source's {line}." for line in describe_problems(absent, unit)]
    return SourceChanges(stale, gained, faults, unchecked, gone, {*diff.matches.cached, *new})


def _outdates(diff: SourceDiff, number: int, problem: Problem) -> bool:
    """Return whether a problem shows that an input has changed, of which the cache has rows."""
    uid = diff.matches.cached[number].uid
    names = (n for n, s in diff.streams.items() if (problem.camera or "") in (s.cameras or [""]))
    return not problem.inconclusive and any(uid in diff.inputs[name] for name in names)


def repaired_episodes(diff: SourceDiff) -> set[int]:
    """Scan the episodes that `--skip-bad` left out, and return those that have been repaired."""
    skips = diff.base.skipped if diff.base else []
    episodes = {episode.name: episode for episode in diff.source.episodes}
    skips = [skip for skip in skips if skip["name"] in episodes]
    diff.scanner.scan(dict.fromkeys(episodes[skip["name"]] for skip in skips))
    return {episodes[s["name"]].number for s in skips if _is_repaired(diff, episodes[s["name"]], s)}


def _is_repaired(diff: SourceDiff, episode: Episode, skip: Json) -> bool:
    """Return whether a skipped episode can be read, and is not what failed when it was encoded."""
    streams = (stream for stream in diff.streams.values() if stream.encoder == skip["encoder"])
    cameras = {camera for stream in streams for camera in stream.cameras}
    found = diff.scanner.scans[episode.number].digests(cameras)
    if None in found.values():
        return False
    if "inputs" in skip:
        return any(skip["inputs"].get(name, now) != now for name, now in found.items())
    # latentcache 0.1 recorded no inputs, so only decoding shows whether the fault is still there.
    try:
        counts = [sum(map(len, decode(diff.source, episode, camera))) for camera in cameras]
    except SourceError:
        return False
    is_whole = diff.source.unit == "sample" or set(counts) <= {episode.length}
    return is_whole and not re.search("NaN or infinity|encode that first", skip["reason"])


def describe_departed(snapshot: Snapshot, positions: Array) -> list[str]:
    """Return a sentence on those of these episodes that have left the source, if there are any."""
    if not len(departed := positions[snapshot.table["departed"][positions]]):
        return []
    which = text.some_episodes(snapshot.numbers[departed].tolist(), snapshot.manifest.unit)
    return [f"The cache serves {which}, which the source no longer has, until you pass --prune."]


def describe_stale_encoder(name: str, differences: Sequence[str]) -> str:
    return f"{name} is stale, as its encoder changed: {'; '.join(differences)}."


def _changes(diff: SourceDiff) -> dict[int, str]:
    """Say what has changed in each cached episode, by the source's episode number."""
    changed: dict[int, list[str]] = {}
    for number, scan in diff.scanner.scans.items():
        if (cached := diff.matches.cached.get(number)) is None:
            continue
        for name, stream in diff.streams.items():
            old = diff.inputs[name].get(cached.uid)
            if old and not scan.gives(stream, old) and not scan.problem(stream):
                changed.setdefault(number, []).append(describe_input(stream))
        for what, old_value, new_value in (
            ("the task text", cached.tasks, scan.tasks),
            ("the splits", cached.splits, scan.episode.splits),
            ("the segments", cached.segments, scan.segments),
            ("the labels or image names", cached.labels, scan.labels_like(cached.labels)),
        ):
            if scan.content and old_value != new_value:
                changed.setdefault(number, []).append(what)
        if cached.number != number or cached.departed:
            changed.setdefault(number, []).append(f"the {diff.source.unit}'s number")
    return {n: f"{', '.join(dict.fromkeys(inputs))} changed" for n, inputs in changed.items()}


def scan_if_unchanged(
    source: Source, episode: Episode, keys: Sequence[StoredKey], position: int
) -> SourceScanner | None:
    """Scan one episode, and return the scanner if the episode is still what was encoded.

    The episode is compared with the rows of all `keys` at `position` in the episode table.
    """
    cameras = (camera for key in keys for camera in key.stream.cameras)
    scanner = SourceScanner(source, cameras, DigestCache(), threads=1, progress=False)
    scanner.scan([episode])
    scan = scanner.scans[episode.number]
    return scanner if all(scan.gives(k.stream, k.input_digest(position)) for k in keys) else None
