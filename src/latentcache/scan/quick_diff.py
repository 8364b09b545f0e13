"""Compares a source with its cache in about a second, however large the source is.

No file is opened unless some file's size or timestamps have changed. If one has, episodes are
scanned for as long as the time lasts, beginning with those whose files most likely changed.
"""

import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import DigestCache, file_states
from latentcache.errors import SourceError
from latentcache.scan.diff import Matches, SourceDiff, match_episodes
from latentcache.scan.freshness import SourceChanges, describe_changes
from latentcache.scan.location import reopen
from latentcache.scan.scanner import SourceScanner
from latentcache.scan.source_state import Change, SourceState, list_files, until
from latentcache.sources import Episode, Source
from latentcache.sources.base import explain_read_errors
from latentcache.store.snapshot import Snapshot
from latentcache.store.tables import CachedEpisode, table_to_episodes

_log = logging.getLogger(__name__)
_SECONDS_FOR_TIMESTAMPS = 1.0
_SECONDS_FOR_SCANNING = 1.0


def quick_source_changes(snapshot: Snapshot, path: Path) -> SourceChanges:
    """Return those differences between a version and the source at `path` that show quickly."""
    folder, manifest = snapshot.folder, snapshot.manifest
    state = SourceState.load(folder, manifest, path)
    files = state.changes(_SECONDS_FOR_TIMESTAMPS) if state else _newer_files(snapshot, path)
    if not files:
        return SourceChanges()

    opened = reopen(manifest, path)
    with closing(opened.source) as source:
        left_out = set(folder.unselected_names(manifest))
        episodes = [episode for episode in source.episodes if episode.name not in left_out]
        cameras = _cameras(snapshot)
        signs = _suspects(files, {e: _files_of(source, e, cameras) for e in episodes})
        scanner = SourceScanner(source, cameras, DigestCache(), threads=1, progress=False)
        scanner.scan(sorted(signs, key=lambda e: -signs[e]), seconds=_SECONDS_FOR_SCANNING)
        changes = describe_changes(_diff(snapshot, scanner), opened.stats)

    unread = [episode for episode in signs if episode.number not in scanner.scans]
    _log.info("Of %d episodes that may have changed, %d were not read.", len(signs), len(unread))
    if resized := [episode.number for episode in unread if signs[episode] == Change.RESIZED]:
        which = text.some_episodes(resized, source.unit)
        changes.stale.append(f"The files of {which} have changed in size, and were not read.")
    changes.is_partial = any(signs[episode] for episode in unread)
    return changes


def _newer_files(snapshot: Snapshot, path: Path) -> dict[str, Change]:
    """Return the files that are newer than the version. This needs no recorded state."""
    created = snapshot.manifest.created * 1e9
    names = list(until(time.monotonic() + _SECONDS_FOR_TIMESTAMPS, list_files(path)))
    if snapshot.manifest.unit == "sample":  # A label file's images may be anywhere.
        with closing(reopen(snapshot.manifest, path).source) as source:
            cameras = _cameras(snapshot)
            names += {file for e in source.episodes for file in _files_of(source, e, cameras)}
    if path.is_dir():  # Only its folder shows that a file was deleted.
        names[:0] = {name.rpartition(os.sep)[0] for name in names}
    states = file_states(until(time.monotonic() + _SECONDS_FOR_TIMESTAMPS, names))
    return {
        name: Change.MODIFIED if modified > created else Change.OTHER
        for name, (_, _, modified, changed) in zip(names, states, strict=False)
        if changed > created
    }


def _cameras(snapshot: Snapshot) -> set[str]:
    return {camera for stream in snapshot.manifest.streams.values() for camera in stream.cameras}


def _files_of(source: Source, episode: Episode, cameras: Iterable[str]) -> list[str]:
    """Return the files that hold an episode's columns and cameras, as far as the source knows."""
    files: list[str] = []
    with suppress(SourceError), explain_read_errors():
        for camera in (None, *(camera for camera in cameras if camera in source.cameras)):
            files += map(str, source.locate(episode, camera).files)
    return files


def _suspects(
    changes: Mapping[str, Change], files: Mapping[Episode, list[str]]
) -> dict[Episode, Change]:
    """Return the episodes that may have changed, each with the strongest change of its files."""
    signs = {
        episode: max((changes.get(file, Change.NONE) for file in own), default=Change.NONE)
        for episode, own in files.items()
    }
    if changes.keys() - {file for own in files.values() for file in own}:
        return signs  # Any other file may be metadata, which concerns all episodes.
    return {episode: sign for episode, sign in signs.items() if sign}


def _diff(snapshot: Snapshot, scanner: SourceScanner) -> SourceDiff:
    """Match the source's episodes with the cache's: by content if all were scanned, or by name."""
    folder, manifest, source = snapshot.folder, snapshot.manifest, scanner.source
    cached = table_to_episodes(snapshot.table)
    is_whole = len(scanner.scans) == len(source.episodes)
    scanned = {scan.episode.name for scan in scanner.scans.values()}
    positions = [at for at, episode in enumerate(cached) if is_whole or episode.name in scanned]
    inputs = {name: _inputs(snapshot, name, positions) for name in manifest.streams}
    streams = manifest.streams
    diff = SourceDiff(folder, manifest, source, scanner, cached, streams, inputs, set(), {})
    diff.matches = match_episodes(diff) if is_whole else _match_names(source.episodes, cached)
    return diff


def _inputs(snapshot: Snapshot, name: str, positions: Sequence[int]) -> dict[int, str]:
    """Return the input digests behind some episodes' blocks in one stream, by uid."""
    stream = snapshot.manifest.streams[name]
    stored = snapshot.stored_key(next(iter(stream.keys(name))))
    found = {int(snapshot.uids[at]): stored.input_digest(at) for at in positions}
    return {uid: input_digest for uid, input_digest in found.items() if input_digest}


def _match_names(episodes: Sequence[Episode], cached: Sequence[CachedEpisode]) -> Matches:
    by_name = {episode.name: episode for episode in cached if not episode.departed}
    return Matches({e.number: by_name[e.name] for e in episodes if e.name in by_name}, set())
