"""Records the state of a source's files, so that an untouched source need not be scanned again.

A job saves the state from before its scan as a note of the cache. For as long as the files are in
that state, the results of that scan hold.
"""

import itertools
import os
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

import numpy as np

from latentcache._util.hashing import (
    ABSENT,
    Hasher,
    array_bytes,
    digest,
    file_names_under,
    file_states,
)
from latentcache._util.types import Array, Json
from latentcache.scan.scanner import SourceScanner
from latentcache.sources.adjustments import is_built_in
from latentcache.sources.hub import undownloaded
from latentcache.sources.names import companion_patterns
from latentcache.store import atomic, tensorfile
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.tables import pack_json, unpack_json

_NOTE = f"source-files{atomic.DATA_SUFFIX}"
_SOURCE_MARK = "\1"
"""In the note, this stands for the source's folder, so that the source can be moved."""
_MOST_FILES = 2_000_000
_FILES_PER_STEP = 256
_MANY_FILES = 1000
_SIZE, _MODIFIED, _STATUS_CHANGED = 0, 2, 3
"""The places of these values in a `FileState`."""


class Change(IntEnum):
    """What has happened to a file. The higher the value, the more likely its content is new."""

    NONE = 0
    OTHER = 1
    """It has appeared or disappeared, or only its status change time is new."""
    MODIFIED = 2
    """Its modification time is new, as after a write, but also after `touch` or a plain `cp`."""
    RESIZED = 3


@dataclass(frozen=True)
class SourceState:
    """The files of a source, each with its size, inode number and timestamps at one moment."""

    source: Path
    files: list[str]
    """The files' absolute paths."""
    states: Array
    """Each file's `FileState`, as int64 `[files, 4]`."""
    listed: int
    """The number of files at the start of `files` that `list_files` gave. The others are files
    that episodes name, such as the images of a label file, and may be absent."""
    replaces_scan: bool = False
    """Whether a scan of these very files is known to have nothing to report."""

    @classmethod
    def take(cls, source: Path) -> "SourceState | None":
        """Return the present state of a source, or None if it has too many files."""
        files = list(itertools.islice(list_files(source), _MOST_FILES + 1))
        if len(files) > _MOST_FILES:
            return None
        states = [_as_array(file_states(files[step])) for step in _steps(files)]
        return cls(source, files, np.concatenate([_as_array([]), *states]), len(files))

    @classmethod
    def load(cls, folder: CacheDir, manifest: Manifest, source: Path) -> "SourceState | None":
        """Return the state for which a version is up to date, or None if there is no such note.

        `source` is the source's present path, which may differ from that of the time.
        """
        try:
            note = tensorfile.TensorFile(folder.notes / _NOTE)
            about, states = unpack_json(note.read("about")), note.read("states")
            joined = os.fsdecode(note.read("files").tobytes())
            files = joined.replace(f"\0{_SOURCE_MARK}", f"\0{_prefix(source)}").split("\0")[1:]
            # A version that has only lost streams, as after `drop`, is up to date too.
            if set(manifest.tables()) <= set(about["tables"]) and states.shape == (len(files), 4):
                return cls(source, files, states, about["listed"], about["replaces_scan"])
        except (OSError, ValueError, LookupError, TypeError):
            pass
        return None

    def save(self, folder: CacheDir, manifest: Manifest) -> None:
        """Record that a version is up to date for the source in this state."""
        joined = "\0".join(["", *self.files])
        joined = joined.replace(f"\0{_prefix(self.source)}", f"\0{_SOURCE_MARK}")
        about = {"listed": self.listed, "replaces_scan": self.replaces_scan}
        note = {
            "states": self.states,
            "files": np.frombuffer(os.fsencode(joined), np.uint8),
            "about": pack_json(about | {"tables": list(manifest.tables())}),
        }
        atomic.write(folder.notes / _NOTE, tensorfile.serialize(note))

    def after_scan(self, scanner: SourceScanner, *, clean: bool) -> "SourceState":
        """Add the other files that a scan has used. `clean` says that it has nothing to report."""
        used = {str(file): state for file, state in scanner.states.items()}
        others = sorted(used.keys() - self.files)
        states = np.concatenate([self.states, _as_array([used[file] for file in others])])
        # A plugin's selectors may change with its code or its settings, while its files do not.
        replaces_scan = clean and is_built_in(scanner.source)
        files = [*self.files, *others]
        return replace(self, files=files, states=states, replaces_scan=replaces_scan)

    def holds(self) -> bool:
        """Return whether the source has exactly these files, and none has been touched."""
        same = (np.array_equal(self._present(s), self.states[s]) for s in _steps(self.files))
        listing = itertools.islice(list_files(self.source), self.listed + 1)
        return all(same) and list(listing) == self.files[: self.listed]

    def changes(self, seconds: float) -> dict[str, Change]:
        """Return the files that have changed, as far as `seconds` suffice to find them."""
        deadline, steps = time.monotonic() + seconds, _steps(self.files)
        random.Random().shuffle(steps)  # On a slow file system, each run then examines other files.
        present, examined = self.states.copy(), 0
        for step in itertools.takewhile(lambda _: time.monotonic() < deadline, steps):
            present[step] = self._present(step)
            examined += len(present[step])
        found = _compare(self.states, present)
        if np.count_nonzero(found) == examined >= _MANY_FILES:
            # The source is a copy, and files that have kept their size and time are trusted.
            found[(present == self.states)[:, [_SIZE, _MODIFIED]].all(1)] = Change.NONE
        changes = {self.files[at]: Change(found[at]) for at in np.flatnonzero(found)}
        listing = list(until(deadline, list_files(self.source)))
        new = set() if listing == self.files[: self.listed] else set(listing) - set(self.files)
        return dict.fromkeys(new, Change.OTHER) | changes

    def _present(self, step: slice) -> Array:
        return _as_array(file_states(self.files[step]))


def current_state(folder: CacheDir, manifest: Manifest, source: Path) -> SourceState | None:
    """Return the recorded state of a version's source if it still holds, and replaces a scan."""
    # The Hub's commits share their files, and another may have episodes that were not fetched.
    if source != Path(manifest.source["path"]) and undownloaded(source):
        return None
    state = SourceState.load(folder, manifest, source)
    return state if state and state.replaces_scan and state.holds() else None


def source_unchanged(folder: CacheDir, manifest: Manifest, source: Path) -> bool:
    """Return whether the source is in a state for which a version is known to be up to date."""
    return current_state(folder, manifest, source) is not None


def save_result(
    folder: CacheDir, manifest: Manifest, state: SourceState, command: str, result: Json
) -> None:
    """Record what a command reports while it has nothing to do. `command` is its digest."""
    results = saved_results(folder, manifest, state) | {command: result}
    folder.write_note("results", {"for": _results_key(manifest, state), "results": results})


def saved_results(folder: CacheDir, manifest: Manifest, state: SourceState) -> Json:
    """Return what `save_result` recorded for this very version and state, by command."""
    note = folder.read_note("results")
    return dict(note["results"]) if note.get("for") == _results_key(manifest, state) else {}


def list_files(source: Path) -> Iterator[str]:
    """Yield the files in a source's folder, and those beside the source that are read with it."""
    patterns = companion_patterns(source.name)
    beside = {other for pattern in patterns for other in source.parent.glob(pattern)}
    for root in sorted({source} | beside):
        yield from file_names_under(root)


def until(deadline: float, files: Iterable[str]) -> Iterator[str]:
    """Yield files until `time.monotonic` passes the deadline."""
    return itertools.takewhile(lambda _: time.monotonic() < deadline, files)


def _results_key(manifest: Manifest, state: SourceState) -> str:
    files = Hasher(array_bytes(state.states)).hexdigest()
    return digest(manifest.version, sorted(manifest.tables()), files)


def _steps(files: Sequence[str]) -> list[slice]:
    return [slice(at, at + _FILES_PER_STEP) for at in range(0, len(files), _FILES_PER_STEP)]


def _prefix(source: Path) -> str:
    """Return the start of the paths of the files in the source's folder."""
    return str(source if source.is_dir() else source.parent).rstrip(os.sep) + os.sep


def _as_array(states: Sequence[tuple[int, ...]]) -> Array:
    return np.array(states, np.int64).reshape(-1, len(ABSENT))


def _compare(old: Array, new: Array) -> Array:
    """Return the `Change` of each file. An inode number may differ by mount, and is no sign."""
    differs = old != new
    is_absent = (old == ABSENT).all(1) | (new == ABSENT).all(1)
    found = np.zeros(len(old), np.int8)
    found[differs[:, _STATUS_CHANGED]] = Change.OTHER
    found[differs[:, _MODIFIED] & ~is_absent] = Change.MODIFIED
    found[differs[:, _SIZE] & ~is_absent] = Change.RESIZED
    return found
