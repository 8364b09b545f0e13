"""An export's files: all are written aside, and only then take their places."""

import filecmp
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from latentcache.errors import LatentCacheError, UsageError
from latentcache.hashing import CACHE_MARKER
from latentcache.receipts import RECEIPT, exported_files, read_receipt
from latentcache.sources import Source, open_source
from latentcache.store import files

_STAGING = ".latentcache-staging"
_LOCK = ".latentcache-exports.lock"


@dataclass
class Outcome:
    """What `export` did."""

    folder: str = ""
    episodes: int = 0
    written: list[str] = field(default_factory=list)
    """Relative to the folder, as are the other lists."""
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    """Files of an earlier export that this one has no successor for."""
    bytes: int = 0


class Stage:
    """Write the file that a trainer opens first, last: it is absent while the others change."""

    def __init__(self, folder: Path, name: str, source: Source | None, outcome: Outcome) -> None:
        self.folder, self.scratch = folder, folder / _STAGING
        self._name, self._source, self._outcome = name, source, outcome
        self._receipt, self._exported = read_receipt(folder), exported_files(folder)
        self._earlier = set(self._receipt.get(name, ()))
        self._drafts: dict[str, Path | None] = {}
        """None for a file that is already right."""
        self._edits: set[str] = set()

    @classmethod
    @contextmanager
    def open(
        cls, folder: Path, name: str, source: Source | None, outcome: Outcome
    ) -> Iterator["Stage"]:
        if folder.is_file() or (folder / CACHE_MARKER).exists():
            raise UsageError(f"{folder} is a file or a cache. Name another folder to export to.")
        files.make_folder(folder)
        with files.lock(folder / _LOCK):
            stage = cls(folder, name, source, outcome)
            shutil.rmtree(stage.scratch, ignore_errors=True)  # A killed export's.
            stage.scratch.mkdir()
            try:
                yield stage
                stage._commit()
            finally:
                shutil.rmtree(stage.scratch, ignore_errors=True)

    @contextmanager
    def file(self, name: str, *, edit: bool = False) -> Iterator[Path]:
        """Yield where to write. An `edit` is a dataset's own file, which is never removed."""
        target = self.folder / name
        if edit:
            self._edits.add(name)
        elif target.exists():
            self._require_replaceable(name, target)
        # Drafts have bare numbers for names, so nothing that scans the folder takes them for data.
        yield (draft := self.scratch / str(len(self._drafts)))
        self._outcome.bytes += draft.stat().st_size
        if target.is_file() and filecmp.cmp(draft, target, shallow=False):
            draft.unlink()
            self._drafts[name] = None
        else:
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            self._drafts[name] = draft

    def write_json(self, name: str, *values: object, edit: bool = False) -> None:
        """One value, or for `.jsonl`, one on each line."""
        indent = None if name.endswith(".jsonl") else 4
        with self.file(name, edit=edit) as draft:
            draft.write_text("".join(json.dumps(value, indent=indent) + "\n" for value in values))

    def disown(self, test: Callable[[str], bool]) -> None:
        """Leave alone, from now on, these files of the earlier export."""
        self._earlier = {name for name in self._earlier if not test(name)}

    def _require_replaceable(self, name: str, target: Path) -> None:
        is_foreign = name not in self._exported
        if target.resolve() in self._source_files or (
            is_foreign and target.resolve() in self._folder_files | _dataset_files(target)
        ):
            raise UsageError(
                f"The export would overwrite {target}, which belongs to a dataset. Export into "
                "another folder."
            )

    @cached_property
    def _source_files(self) -> set[Path]:
        return _located(self._source) if self._source else set()

    @cached_property
    def _folder_files(self) -> set[Path]:
        return _dataset_files(self.folder)

    def _commit(self) -> None:
        own, outcome = self._drafts.keys() - self._edits, self._outcome
        changed = {name: draft for name, draft in self._drafts.items() if draft}
        stale = sorted(self._earlier - self._drafts.keys())
        stale = [name for name in stale if (self.folder / name).resolve() not in self._source_files]
        outcome.folder, outcome.written, outcome.removed = str(self.folder), list(changed), stale
        outcome.unchanged = [name for name in self._drafts if name not in changed]
        self._record(own | self._earlier)
        last = next(reversed(self._drafts))
        moves = [(draft, self.folder / name) for name, draft in changed.items()]
        # Old files go before new ones come, so a kill never leaves the two side by side.
        if len(changed) + len(stale) > 1 or stale:
            old = [
                name for name in dict.fromkeys([last, *changed, *stale]) if name not in self._edits
            ]
            aside = {self.folder / name: self.scratch / f"old-{at}" for at, name in enumerate(old)}
            moves[:0] = [(file, place) for file, place in aside.items() if file.exists()]
            if last not in changed:
                moves.append((aside[self.folder / last], self.folder / last))
        self._move_all(moves)
        for parent in sorted({p for name in stale for p in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (self.folder / parent).rmdir()
        self._record(own)

    def _move_all(self, moves: list[tuple[Path, Path]]) -> None:
        """An error or Ctrl-C puts back what has been set aside."""
        edits = {self.folder / name for name in self._edits}
        with ExitStack() as undo:
            for origin, target in moves:
                files.make_folder(target.parent)
                origin.replace(target)
                if len(moves) > 1 and target not in edits:
                    undo.callback(target.replace, origin)
            undo.pop_all()
        for parent in {target.parent for _, target in moves}:
            files.sync_folder(parent)

    def _record(self, names: set[str]) -> None:
        if self._receipt.get(self._name) != sorted(names):
            self._receipt[self._name] = sorted(names)
            files.write(self.folder / RECEIPT, json.dumps(self._receipt, indent=1).encode())


def _dataset_files(path: Path) -> set[Path]:
    """Empty unless `path` is a dataset."""
    with suppress(LatentCacheError), closing(open_source(path)) as source:
        return _located(source)
    return set()


def _located(source: Source) -> set[Path]:
    found: set[Path] = set()
    for episode in source.episodes:
        for camera in (None, *source.cameras):
            with suppress(LatentCacheError):
                found.update(source.locate(episode, camera).files)
    return {file.resolve() for file in found}
