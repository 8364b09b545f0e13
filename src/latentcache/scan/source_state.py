"""Lets `status` and a repeated command skip the scan if no file of the source has been touched.

The state of a source is a digest of its files' paths and stat signatures. After a build, the
cache's note "source" records the state for which the published version is up to date.
"""

import itertools
from pathlib import Path

from latentcache._util.hashing import digest, files_under, stat_signature
from latentcache._util.types import Json
from latentcache.sources.names import companion_patterns
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest

_MOST_FILES = 200_000


def source_state(path: Path) -> tuple[str, set[Path]] | None:
    """Return a source's state and the files that it covers, or None if there are too many."""
    beside = {
        other for pattern in companion_patterns(path.name) for other in path.parent.glob(pattern)
    }
    all_files = (file for root in sorted({path} | beside) for file in files_under(root))
    files = list(itertools.islice(all_files, _MOST_FILES + 1))
    if len(files) > _MOST_FILES:
        return None
    return digest([str(file) for file in files], stat_signature(files)), set(files)


def record_source_state(folder: CacheDir, manifest: Manifest, state: str, results: Json) -> None:
    """Record that a version is up to date with the source in `state`.

    `results` has what each command reports while it has nothing to do, by the command's digest.
    """
    note = {"state": state, "manifest": _tables_digest(manifest), "version": manifest.version}
    results = cached_results(folder, manifest, state) | results
    folder.write_note("source", note | {"settled": results})


def cached_results(folder: CacheDir, manifest: Manifest, state: str) -> Json:
    """Return the `results` that were recorded for this very version and state."""
    note = folder.read_note("source")
    recorded = [note.get(name) for name in ("state", "manifest", "version")]
    is_current = recorded == [state, _tables_digest(manifest), manifest.version]
    return dict(note["settled"]) if is_current else {}


def source_unchanged(folder: CacheDir, manifest: Manifest, source: Path) -> bool:
    """Return whether the source is in the state for which a version is known to be up to date."""
    note = folder.read_note("source")
    if note.get("manifest") != _tables_digest(manifest):
        return False
    state = source_state(source)
    return state is not None and state[0] == note.get("state")


def _tables_digest(manifest: Manifest) -> str:
    return digest(sorted(manifest.tables()))
