"""How a cache's source has moved on since a version was published."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.parallel import default_threads
from latentcache.errors import SourceError
from latentcache.scan.diff import SourceDiff
from latentcache.scan.location import reopen
from latentcache.scan.scanner import Problem, SourceScanner, describe_input, describe_problems
from latentcache.sources import Episode, Source
from latentcache.sources.hub import unfetched
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.snapshot import StoredKey


@contextmanager
def diff_against_source(
    folder: CacheDir, manifest: Manifest, path: Path, *, progress: bool
) -> Iterator[SourceDiff]:
    """A version beside its source, which stays open so that episodes can be read again."""
    if not path.exists():
        raise SourceError(f"The source is no longer at {path}. Say where it is with --source.")
    with closing(reopen(manifest, path).source) as source:
        digest_cache = DigestCache(folder.read_note("digests"))
        yield SourceDiff(
            folder, manifest, source, digest_cache, threads=default_threads(), progress=progress
        )


def source_drift(
    folder: CacheDir, manifest: Manifest, path: Path, digest_cache: DigestCache, *, progress: bool
) -> tuple[list[str], list[str]]:
    """Return what is out of date, and what could not be checked."""
    opened = reopen(manifest, path)
    with closing(opened.source) as source:
        diff = SourceDiff(
            folder, manifest, source, digest_cache, threads=default_threads(), progress=progress
        )

    changed: dict[int, list[str]] = {}
    problems, unit = {}, source.unit
    for number, cached in diff.matches.cached.items():
        found = diff.scanner.found[number]
        for name, stream in manifest.streams.items():
            old = diff.inputs[name].get(cached.uid)
            if old and not found.gives(stream, old) and not found.problem(stream):
                changed.setdefault(number, []).append(describe_input(stream))
        for what, old_value, new_value in (
            ("the task text", cached.tasks, found.tasks),
            ("the splits", cached.splits, found.episode.splits),
            ("the segments", cached.segments, found.segments),
            ("the labels or image names", cached.labels, found.labels),
        ):
            if found.content and old_value != new_value:
                changed.setdefault(number, []).append(what)
        if cached.number != number or cached.departed:
            changed.setdefault(number, []).append(f"the {unit}'s number")
        problems[number] = list(dict.fromkeys(found.problems.values()))
    reasons = {n: f"{', '.join(dict.fromkeys(inputs))} changed" for n, inputs in changed.items()}
    stale = [f"The source differs in {line}." for line in text.by_reason(reasons, unit)]
    broken = {n: [p for p in found if not p.missing] for n, found in problems.items()}
    stale += [f"The source is faulty in {line}." for line in describe_problems(broken, unit)]

    on_purpose = {*folder.unselected_names(manifest), *(skip["name"] for skip in manifest.skipped)}
    away, held = unfetched(path), {episode.name for episode in diff.cached}
    others = [episode for episode in source.episodes if episode.number not in problems]
    others += [episode for episode in away if episode.name not in held]
    if new := [episode.number for episode in others if episode.name not in on_purpose]:
        stale.append(f"The source has gained {text.episode_list(new, unit)}.")
    not_here = {episode.number for episode in away if episode.name in held}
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


def scan_if_unchanged(
    source: Source, episode: Episode, keys: Sequence[StoredKey], position: int
) -> SourceScanner | None:
    """Scan one episode, and return the scanner if the episode is still what was encoded.

    The episode is compared with the rows of all `keys` at `position` in the episode table.
    """
    cameras = (key.stream.input for key in keys)
    scanner = SourceScanner(source, cameras, DigestCache(), threads=1, progress=False)
    scanner.scan([episode])
    found = scanner.found[episode.number]
    return scanner if all(found.gives(k.stream, k.input_digest(position)) for k in keys) else None
