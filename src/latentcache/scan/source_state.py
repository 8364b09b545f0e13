"""Records the state of a source's files, so that an untouched source need not be scanned again.

A job saves the state from before its scan as a note of the cache, and so does a `status` that finds
nothing stale. For as long as the files are in that state, the results of that scan hold.
"""

import itertools
import os
import random
import time
from collections.abc import Iterator, Sequence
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
from latentcache.sources.names import companion_patterns
from latentcache.store import atomic, tensorfile
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.tables import pack_json, unpack_json

_NOTE = f"source-files{atomic.DATA_SUFFIX}"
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

    names: list[str]
    """The files' paths, relative to the source's folder if they are in it."""
    states: Array
    """Each file's `FileState`, as int64 `[files, 4]`."""
    listed: int
    """The number of files at the start of `names` that `list_files` gave. The others are files
    that episodes name, such as the images of a label file, and may be absent."""
    replaces_scan: bool = False
    """Whether a scan of these very files is known to have nothing to report."""

    @classmethod
    def take(cls, source: Path) -> "SourceState | None":
        """Return the present state of a source, or None if it has too many files."""
        if len(names := _listed_names(source)) > _MOST_FILES:
            return None
        steps = (names[at : at + _FILES_PER_STEP] for at in range(0, len(names), _FILES_PER_STEP))
        states = [_states(_prefix(source), step) for step in steps]
        return cls(names, np.concatenate([_as_array([]), *states]), len(names))

    @classmethod
    def load(cls, folder: CacheDir, manifest: Manifest) -> "SourceState | None":
        """Return the state for which a version is up to date, or None if there is no such note."""
        try:
            note = tensorfile.TensorFile(folder.notes / _NOTE)
            about, names = unpack_json(note.read("about")), unpack_json(note.read("names"))
            state = cls(names, note.read("states"), about["listed"], about["replaces_scan"])
            # A version that has only lost streams, as after `drop`, is up to date too.
            fits = set(manifest.tables()) <= set(about["tables"])
            return state if fits and state.states.shape == (len(names), 4) else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def after_scan(self, source: Path, scanner: SourceScanner, *, clean: bool) -> "SourceState":
        """Add the other files that a scan has used. `clean` says that it has nothing to report."""
        prefix, listed = _prefix(source), set(self.names)
        used = ((str(file).removeprefix(prefix), state) for file, state in scanner.states.items())
        others = dict(sorted((name, state) for name, state in used if name not in listed))
        states = np.concatenate([self.states, _as_array(list(others.values()))])
        # A plugin's selectors may change with its code or its settings, while its files do not.
        is_built_in = type(scanner.source).__module__.startswith("latentcache.")
        names = [*self.names, *others]
        return replace(self, names=names, states=states, replaces_scan=clean and is_built_in)

    def save(self, folder: CacheDir, manifest: Manifest) -> None:
        """Record that a version is up to date for the source in this state."""
        about = {"listed": self.listed, "replaces_scan": self.replaces_scan}
        about_table = pack_json(about | {"tables": list(manifest.tables())})
        note = {"states": self.states, "names": pack_json(self.names), "about": about_table}
        atomic.write(folder.notes / _NOTE, tensorfile.serialize(note))

    def holds(self, source: Path) -> bool:
        """Return whether the source has exactly these files, and none has been touched."""
        prefix = _prefix(source)
        steps = (slice(at, at + _FILES_PER_STEP) for at in self._step_starts())
        same = (np.array_equal(_states(prefix, self.names[s]), self.states[s]) for s in steps)
        return all(same) and _listed_names(source) == self.names[: self.listed]

    def changes(self, source: Path, seconds: float) -> dict[str, Change]:
        """Return the files that have changed, by path, as far as `seconds` suffice to find them."""
        deadline, prefix = time.monotonic() + seconds, _prefix(source)
        found, examined = np.zeros(len(self.names), np.int8), 0
        # On a slow file system, each run then examines other files.
        for at in random.Random().sample(self._step_starts(), len(self._step_starts())):
            step = slice(at, at + _FILES_PER_STEP)
            found[step] = _compare(self.states[step], _states(prefix, self.names[step]))
            examined += len(found[step])
            if time.monotonic() > deadline:
                break
        if np.count_nonzero(found) == examined >= _MANY_FILES:
            # The source is a copy, and files that have kept their size and time are trusted.
            found[found == Change.OTHER] = Change.NONE
        changes = {_path(prefix, self.names[n]): Change(found[n]) for n in np.flatnonzero(found)}
        present = set(
            itertools.takewhile(lambda _: time.monotonic() < deadline, list_files(source))
        )
        known = {_path(prefix, name) for name in self.names[: self.listed]}
        is_whole = time.monotonic() < deadline
        moved = present ^ known if is_whole else present - known
        return dict.fromkeys(moved, Change.OTHER) | changes

    def _step_starts(self) -> range:
        return range(0, len(self.names), _FILES_PER_STEP)


def current_state(folder: CacheDir, manifest: Manifest, source: Path) -> SourceState | None:
    """Return the recorded state of a version's source if it still holds, and replaces a scan."""
    state = SourceState.load(folder, manifest)
    return state if state and state.replaces_scan and state.holds(source) else None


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


def _results_key(manifest: Manifest, state: SourceState) -> str:
    files = Hasher(array_bytes(state.states)).hexdigest()
    return digest(manifest.version, sorted(manifest.tables()), files)


def _listed_names(source: Path) -> list[str]:
    prefix, files = _prefix(source), itertools.islice(list_files(source), _MOST_FILES + 1)
    return [file.removeprefix(prefix) for file in files]


def _prefix(source: Path) -> str:
    """Return the start of the paths of the files in the source's folder."""
    return str(source if source.is_dir() else source.parent).rstrip(os.sep) + os.sep


def _states(prefix: str, names: Sequence[str]) -> Array:
    return _as_array(file_states(_path(prefix, name) for name in names))


def _path(prefix: str, name: str) -> str:
    is_absolute = name.startswith(prefix[:1]) and os.path.isabs(name)  # noqa: PTH117
    return name if is_absolute else prefix + name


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
