"""An export's files: all are written aside, and only then take their places."""

import filecmp
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from latentcache._util import text
from latentcache._util.export_records import RECEIPT, exported_files, read_receipt
from latentcache._util.hashing import CACHE_MARKER
from latentcache.errors import LatentCacheError, UsageError, warn
from latentcache.sources import Source, open_source
from latentcache.store import atomic

_STAGING = ".latentcache-staging"
_LOCK = ".latentcache-exports.lock"


@dataclass
class ExportResult:
    """What `export` did."""

    folder: str = ""
    episodes: int = 0
    written: list[str] = field(default_factory=list)
    """Relative to the folder, as are the other lists."""
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    """Files of an earlier export that this one has no successor for."""
    bytes: int = 0


class Ownership:
    def __init__(self, folder: Path, source: Source | None, *, replace: bool) -> None:
        self._folder, self._source, self.replace = folder, source, replace
        self._exported = exported_files(folder)

    def is_foreign(self, name: str) -> bool:
        """Whether a file exists that no export wrote."""
        return name not in self._exported and (self._folder / name).exists()

    def is_source(self, name: str) -> bool:
        return (self._folder / name).resolve() in self._source_files

    def require_replaceable(self, name: str, *, is_latent: bool) -> None:
        """`is_latent` says that a file of this name is the same output of another script."""
        target, is_foreign = self._folder / name, self.is_foreign(name)
        if target.exists() and (self.is_source(name) or (is_foreign and self._is_data(target))):
            raise UsageError(
                f"The export would overwrite {target}, which belongs to a dataset. Export into "
                "another folder."
            )
        if is_foreign and not (is_latent or self.replace):
            raise UsageError(
                f"The export would overwrite {target}, which latentcache did not write. Export "
                "into another folder, or pass --replace."
            )

    def _is_data(self, file: Path) -> bool:
        return file.resolve() in self._folder_files or file.resolve() in _dataset_files(file)

    @cached_property
    def _source_files(self) -> set[Path]:
        return {file.resolve() for file in located_files(self._source)} if self._source else set()

    @cached_property
    def _folder_files(self) -> set[Path]:
        return _dataset_files(self._folder)


def located_files(source: Source) -> set[Path]:
    found: set[Path] = set()
    for episode in source.episodes:
        for camera in (None, *source.cameras):
            with suppress(LatentCacheError):
                found.update(source.locate(episode, camera).files)
    return found


def _dataset_files(path: Path) -> set[Path]:
    """Empty unless `path` is a dataset."""
    with suppress(LatentCacheError), closing(open_source(path)) as source:
        return {file.resolve() for file in located_files(source)}
    return set()


@contextmanager
def open_stage(
    folder: Path, name: str, source: Source | None, outcome: ExportResult, *, replace: bool
) -> Iterator["Stage"]:
    """Leaving the block without an error puts the files in place."""
    if folder.is_file() or (folder / CACHE_MARKER).exists():
        raise UsageError(f"{folder} is a file or a cache. Name another folder to export to.")
    atomic.make_folder(folder)
    with atomic.lock(folder / _LOCK):
        stage = Stage(folder, name, Ownership(folder, source, replace=replace), outcome)
        try:
            yield stage
            stage.commit()
        finally:
            stage.clear()


class Stage:
    """Write the file that a trainer opens first, last: it is absent while the others change."""

    def __init__(
        self, folder: Path, name: str, ownership: Ownership, outcome: ExportResult
    ) -> None:
        self.folder, self.ownership = folder, ownership
        self._name, self._outcome = name, outcome
        self._receipt = read_receipt(folder)
        self._earlier = set(self._receipt.get(name, ()))
        self._drafts: dict[str, Path | None] = {}
        """None for a file that is already right."""
        self._edits: set[str] = set()
        self._scratch: dict[int, Path] = {}
        self._numbers = itertools.count()

    def __contains__(self, name: str) -> bool:
        return name in self._drafts

    def aside(self, name: str = "") -> Path:
        """A temporary path on the disk where `name` belongs, which a link may make another."""
        parents = (self.folder / parent for parent in (Path(), *Path(name).parents[::-1]))
        present = [parent for parent in parents if parent.exists()]
        disk = present[-1].stat().st_dev
        if disk not in self._scratch:
            self._scratch[disk] = next(p for p in present if p.stat().st_dev == disk) / _STAGING
            shutil.rmtree(self._scratch[disk], ignore_errors=True)  # A killed export's.
            self._scratch[disk].mkdir()
        # A bare number, so that nothing that scans the folder takes it for data.
        return self._scratch[disk] / str(next(self._numbers))

    @contextmanager
    def file(self, name: str, *, is_latent: bool = False, edit: bool = False) -> Iterator[Path]:
        """Yield where to write. An `edit` is a dataset's own file, which is never removed."""
        if edit:
            self._edits.add(name)
        else:
            self.ownership.require_replaceable(name, is_latent=is_latent)
        yield (draft := self.aside(name))
        self._outcome.bytes += draft.stat().st_size
        if (target := self.folder / name).is_file() and filecmp.cmp(draft, target, shallow=False):
            draft.unlink()
            self._drafts[name] = None
        else:
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            self._drafts[name] = draft

    def write_json(self, name: str, *values: object, **options: bool) -> None:
        """One value, or for `.jsonl`, one on each line."""
        indent = None if name.endswith(".jsonl") else 4
        with self.file(name, **options) as draft:
            draft.write_text("".join(json.dumps(value, indent=indent) + "\n" for value in values))

    def disown(self, test: Callable[[str], bool]) -> None:
        """Leave alone, from now on, these files of the earlier export."""
        self._earlier = {name for name in self._earlier if not test(name)}

    def remove(self, names: Iterable[str]) -> None:
        self._earlier.update(names)

    def commit(self) -> None:
        own, outcome = self._drafts.keys() - self._edits, self._outcome
        changed = {name: draft for name, draft in self._drafts.items() if draft}
        stale = sorted(self._earlier - self._drafts.keys())
        stale = [name for name in stale if not self.ownership.is_source(name)]
        outcome.folder, outcome.written, outcome.removed = str(self.folder), list(changed), stale
        outcome.unchanged = [name for name in self._drafts if name not in changed]
        if others := sorted(filter(self.ownership.is_foreign, own & changed.keys())):
            warn(
                f"Replacing {text.count(len(others), 'file')} that latentcache did not write, "
                f"such as {self.folder / others[0]}."
            )
        self._record(own | self._earlier)
        moves = [(draft, self.folder / name) for name, draft in changed.items()]
        # Old files go before new ones come, so a kill never leaves the two side by side.
        if len(changed) > 1 or stale:
            last = next(reversed(self._drafts))
            old = (name for name in (last, *changed, *stale) if name not in self._edits)
            aside = {self.folder / name: self.aside(name) for name in old}
            moves[:0] = [(file, place) for file, place in aside.items() if file.exists()]
            if last not in changed:
                moves.append((aside[self.folder / last], self.folder / last))
        self._move_all(moves)
        for parent in sorted({p for name in stale for p in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (self.folder / parent).rmdir()
        self._record(own)

    def clear(self) -> None:
        for scratch in self._scratch.values():
            shutil.rmtree(scratch, ignore_errors=True)

    def _move_all(self, moves: list[tuple[Path, Path]]) -> None:
        """An error or Ctrl-C puts back what has been set aside."""
        edits = {self.folder / name for name in self._edits}
        with ExitStack() as undo:
            for origin, target in moves:
                atomic.make_folder(target.parent)
                origin.replace(target)
                if len(moves) > 1 and target not in edits:
                    undo.callback(target.replace, origin)
            undo.pop_all()
        for parent in {target.parent for _, target in moves}:
            atomic.sync_folder(parent)

    def _record(self, names: set[str]) -> None:
        if self._receipt.get(self._name) != sorted(names):
            self._receipt[self._name] = sorted(names)
            atomic.write(self.folder / RECEIPT, json.dumps(self._receipt, indent=1).encode())
