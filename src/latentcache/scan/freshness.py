"""Finds out how a cache's source has changed since a version was published."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache.errors import SourceError
from latentcache.scan.diff import SourceDiff, diff_source
from latentcache.scan.location import reopen
from latentcache.scan.scanner import Problem, SourceScanner, describe_input, describe_problems
from latentcache.sources import Episode, Source
from latentcache.sources.hub import undownloaded
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.snapshot import StoredKey


@contextmanager
def diff_against_source(
    folder: CacheDir, manifest: Manifest, path: Path, *, progress: bool
) -> Iterator[SourceDiff]:
    """Compare a version with its source, and keep the source open so that episodes can be read."""
    if not path.exists():
        raise SourceError(f"The source is no longer at {path}. Say where it is with --source.")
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

    unit, scans = source.unit, diff.scanner.scans
    stale = [f"The source differs in {line}." for line in text.by_reason(_changes(diff), unit)]
    problems = {n: list(dict.fromkeys(scans[n].problems.values())) for n in diff.matches.cached}
    faulty = {n: [p for p in found if not p.missing] for n, found in problems.items()}
    stale += [f"The source is faulty in {line}." for line in describe_problems(faulty, unit)]

    left_out = {*folder.unselected_names(manifest), *(skip["name"] for skip in manifest.skipped)}
    only_on_hub, cached_names = undownloaded(path), {episode.name for episode in diff.cached}
    uncached = [episode for episode in source.episodes if episode.number not in diff.matches.cached]
    uncached += [episode for episode in only_on_hub if episode.name not in cached_names]
    if new := [episode.number for episode in uncached if episode.name not in left_out]:
        stale.append(f"The source has gained {text.episode_list(new, unit)}.")
    not_here = {episode.number for episode in only_on_hub if episode.name in cached_names}
    if gone := {episode.number for episode in diff.departed() if not episode.departed} - not_here:
        stale.append(f"The source no longer has {text.episode_list(gone, unit)}.")
    if source.fps != manifest.source["fps"]:
        stale.append(f"The source's frame rate changed to {source.fps}.")
    for name, stream in manifest.streams.items():
        if opened.stats.get(name) != stream.stats:
            stale.append(f"The source's statistics of {name} changed.")

    absent = {n: [p for p in found if p.missing] for n, found in problems.items()}
    absent |= {n: [Problem(None, "its file has not been fetched")] for n in not_here}
    return stale, [f"The source's {line}." for line in describe_problems(absent, unit)]


def _changes(diff: SourceDiff) -> dict[int, str]:
    """Say what has changed in each cached episode, by the source's episode number."""
    changed: dict[int, list[str]] = {}
    for number, cached in diff.matches.cached.items():
        scan = diff.scanner.scans[number]
        for name, stream in diff.streams.items():
            old = diff.inputs[name].get(cached.uid)
            if old and not scan.gives(stream, old) and not scan.problem(stream):
                changed.setdefault(number, []).append(describe_input(stream))
        for what, old_value, new_value in (
            ("the task text", cached.tasks, scan.tasks),
            ("the splits", cached.splits, scan.episode.splits),
            ("the segments", cached.segments, scan.segments),
            ("the labels or image names", cached.labels, scan.labels),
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
    cameras = (key.stream.input for key in keys)
    scanner = SourceScanner(source, cameras, DigestCache(), threads=1, progress=False)
    scanner.scan([episode])
    scan = scanner.scans[episode.number]
    return scanner if all(scan.gives(k.stream, k.input_digest(position)) for k in keys) else None
