"""Lets `status` and a rerun skip the survey, if no file of the source has been touched."""

import itertools
from pathlib import Path

from latentcache._util.hashing import digest, files_under, stat_signature
from latentcache._util.types import Json
from latentcache.sources.names import companions
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest

_MOST_FILES = 200_000


def source_state(path: Path) -> tuple[str, set[Path]] | None:
    """A stamp of all files of a source, and those files. None if there are too many."""
    beside = {place for pattern in companions(path.name) for place in path.parent.glob(pattern)}
    every = (file for place in sorted({path} | beside) for file in files_under(place))
    files = list(itertools.islice(every, _MOST_FILES + 1))
    if len(files) > _MOST_FILES:
        return None
    return digest([str(file) for file in files], stat_signature(files)), set(files)


def record_source_state(folder: CacheDir, manifest: Manifest, state: str, settled: Json) -> None:
    """`settled` has the commands that this leaves with nothing to do, and what they report."""
    note = {"state": state, "manifest": _identify(manifest), "version": manifest.version}
    folder.write_note(
        "source", note | {"settled": cached_results(folder, manifest, state) | settled}
    )


def cached_results(folder: CacheDir, manifest: Manifest, state: str) -> Json:
    note = folder.read_note("source")
    holds = [note.get(name) for name in ("state", "manifest", "version")]
    return dict(note["settled"]) if holds == [state, _identify(manifest), manifest.version] else {}


def source_unchanged(folder: CacheDir, manifest: Manifest, source: Path) -> bool:
    note = folder.read_note("source")
    if note.get("manifest") != _identify(manifest):
        return False
    state = source_state(source)
    return state is not None and state[0] == note.get("state")


def _identify(manifest: Manifest) -> str:
    return digest(sorted(manifest.tables()))
