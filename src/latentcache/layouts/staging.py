"""Puts an export's files into the output folder without harming what is there.

`Stage` writes all files to a temporary folder first, and then moves them into place together.
`Ownership` decides which existing files they may overwrite. It relies on the export record, a file
in the output folder that lists what each export wrote.
"""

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
from latentcache._util.export_records import EXPORT_RECORD, exported_files, read_export_record
from latentcache._util.hashing import CACHE_MARKER
from latentcache.errors import LatentCacheError, UsageError, warn
from latentcache.sources import Source, open_source
from latentcache.store import atomic

_STAGING = ".latentcache-staging"
_LOCK = ".latentcache-exports.lock"
_Record = dict[str, list[str]]
"""The files that each export wrote into a folder, by the export's name."""


@dataclass
class ExportResult:
    """What `export` did. The file names in its lists are relative to `folder`.

    Example:
        result = lc.export("cache", "exported", format="flat-npy", streams="dino/top")
        print(result.folder, result.written, result.bytes)
    """

    folder: str = ""
    """The absolute path of the folder that holds the exported files."""
    episodes: int = 0
    """The number of episodes, or labelled samples, that were exported."""
    written: list[str] = field(default_factory=list)
    """The files that are new, or whose content changed."""
    unchanged: list[str] = field(default_factory=list)
    """The files that already had the right content, and were left untouched."""
    removed: list[str] = field(default_factory=list)
    """The files that were deleted, because an earlier export wrote them and this one did not, or
    because `replace` allowed the removal of another script's latents."""
    bytes: int = 0
    """The total size in bytes of the files in `written` and `unchanged`."""


class Ownership:
    """Decides which files in the output folder an export may overwrite.

    File names are relative to that folder. `exported` names those that earlier exports wrote.
    """

    def __init__(
        self, folder: Path, exported: set[str], source: Source | None, *, replace: bool
    ) -> None:
        self._folder, self._exported, self._source = folder, exported, source
        self.replace = replace

    def is_foreign(self, name: str) -> bool:
        """Return whether this file exists, and no export wrote it."""
        return name not in self._exported and (self._folder / name).exists()

    def is_source(self, name: str) -> bool:
        """Return whether this file belongs to the dataset that the cache was made from."""
        return (self._folder / name).resolve() in self._source_files

    def require_replaceable(self, name: str, *, is_latent: bool) -> None:
        """Raise `UsageError` if a file must not be overwritten. See `Stage.file` for the rules."""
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
        """Return whether a file is a dataset itself, or part of one in the output folder."""
        return file.resolve() in self._folder_files or file.resolve() in _dataset_files(file)

    @cached_property
    def _source_files(self) -> set[Path]:
        return source_files(self._source) if self._source else set()

    @cached_property
    def _folder_files(self) -> set[Path]:
        return _dataset_files(self._folder)


def source_files(source: Source) -> set[Path]:
    """Return the resolved paths of the files that a source reads its episodes from."""
    found: set[Path] = set()
    for episode in source.episodes:
        for camera in (None, *source.cameras):
            with suppress(LatentCacheError):
                found.update(source.locate(episode, camera).files)
    return {file.resolve() for file in found}


def _dataset_files(path: Path) -> set[Path]:
    """Return the files of the dataset at `path`, or an empty set if there is no dataset."""
    with suppress(LatentCacheError), closing(open_source(path)) as source:
        return source_files(source)
    return set()


@contextmanager
def open_stage(
    folder: Path, name: str, source: Source | None, result: ExportResult, *, replace: bool
) -> Iterator["Stage"]:
    """Lock the output folder and yield a `Stage`, which is committed unless the block raises."""
    if folder.is_file() or (folder / CACHE_MARKER).exists():
        raise UsageError(f"{folder} is a file or a cache. Name another folder to export to.")
    atomic.make_folder(folder)
    with atomic.lock(folder / _LOCK):
        ownership = Ownership(folder, exported_files(folder), source, replace=replace)
        stage = Stage(folder, name, read_export_record(folder), ownership, result)
        try:
            yield stage
            stage.commit()
        finally:
            stage.delete_temporary_files()


class Stage:
    """Collects the files of one export, and then moves them into the output folder together.

    File names are relative to `folder`, and use `/`. Write last the file that a trainer opens
    first, such as the metadata. The last file is absent while the others are being replaced, so a
    trainer cannot start on half an export.
    """

    def __init__(
        self, folder: Path, name: str, record: _Record, ownership: Ownership, result: ExportResult
    ) -> None:
        self.folder, self.ownership = folder, ownership
        self._name, self._record, self._result = name, record, result
        self._previous = set(record.get(name, ()))
        """The files to remove unless this export writes them again."""
        self._staged: dict[str, Path | None] = {}
        """Each file's temporary path, or None if the existing file has the same content."""
        self._edits: set[str] = set()
        self._temporary_folders: dict[int, Path] = {}
        """One folder for each file system, by device number."""
        self._numbers = itertools.count()

    def __contains__(self, name: str) -> bool:
        """Return whether this export has written the file."""
        return name in self._staged

    def temporary_path(self, name: str = "") -> Path:
        """Return an unused path for a file that is deleted when the export ends.

        The path is on the file system where `name` belongs, so the file can be renamed to it. With
        symbolic links, that need not be the file system of `folder`.
        """
        parents = (self.folder / parent for parent in (Path(), *Path(name).parents[::-1]))
        existing = [parent for parent in parents if parent.exists()]
        device = existing[-1].stat().st_dev
        if device not in self._temporary_folders:
            staging = next(path for path in existing if path.stat().st_dev == device) / _STAGING
            self._temporary_folders[device] = staging
            shutil.rmtree(staging, ignore_errors=True)  # A killed export may have left files.
            staging.mkdir()
        # The name has no suffix, so that a program that scans the folder does not take it for data.
        return self._temporary_folders[device] / str(next(self._numbers))

    @contextmanager
    def file(self, name: str, *, is_latent: bool = False, edit: bool = False) -> Iterator[Path]:
        """Add a file to the export. Use this in a `with` statement, and write to the path it gives.

        Args:
            name: The file's final name.
            is_latent: Whether an existing file with this name must be the same output from another
                script. If so, it is overwritten with a warning, even without `--replace`.
            edit: Whether this deliberately changes one of a dataset's own files. Such a file is
                always overwritten, and no later export removes it.

        Yields:
            A temporary path. It has no suffix, so give `np.save` an open file and not this path.

        Raises:
            UsageError: An existing file with this name belongs to a dataset. Or latentcache did not
                write it, and neither `is_latent` nor `--replace` is given.
        """
        if edit:
            self._edits.add(name)
        else:
            self.ownership.require_replaceable(name, is_latent=is_latent)
        path, target = self.temporary_path(name), self.folder / name
        yield path
        self._result.bytes += path.stat().st_size
        if target.is_file() and filecmp.cmp(path, target, shallow=False):
            path.unlink()
            self._staged[name] = None
        else:
            with path.open("rb+") as written:
                os.fsync(written.fileno())
            self._staged[name] = path

    def write_json(self, name: str, *values: object, **options: bool) -> None:
        """Add a JSON file to the export.

        Args:
            name: The file's final name.
            *values: One value or, if the name ends in `.jsonl`, one value for each line.
            **options: `is_latent` and `edit`, as for `file`.
        """
        indent = None if name.endswith(".jsonl") else 4
        with self.file(name, **options) as path:
            path.write_text("".join(json.dumps(value, indent=indent) + "\n" for value in values))

    def disown(self, test: Callable[[str], bool]) -> None:
        """Keep the previous export's files whose names pass `test`, and stop recording them."""
        self._previous = {name for name in self._previous if not test(name)}

    def remove(self, names: Iterable[str]) -> None:
        """Have these files removed when the export is committed."""
        self._previous.update(names)

    def commit(self) -> None:
        """Move the new files into place, remove the obsolete ones, and fill in the result."""
        owned = self._staged.keys() - self._edits
        changed = {name: path for name, path in self._staged.items() if path}
        obsolete = sorted(self._previous - self._staged.keys())
        obsolete = [name for name in obsolete if not self.ownership.is_source(name)]
        self._result.folder = str(self.folder)
        self._result.written, self._result.removed = list(changed), obsolete
        self._result.unchanged = [name for name in self._staged if name not in changed]
        if foreign := sorted(filter(self.ownership.is_foreign, owned & changed.keys())):
            warn(
                f"Replacing {text.count(len(foreign), 'file')} that latentcache did not write, "
                f"such as {self.folder / foreign[0]}."
            )
        # Record both old and new files first, so that all are recognised as ours after a kill.
        self._save_record(owned | self._previous)
        self._move_all(self._plan_moves(changed, obsolete))
        parents = {parent for name in obsolete for parent in Path(name).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):  # Only folders that have become empty are removed.
                (self.folder / parent).rmdir()
        self._save_record(owned)

    def delete_temporary_files(self) -> None:
        for staging in self._temporary_folders.values():
            shutil.rmtree(staging, ignore_errors=True)

    def _plan_moves(self, changed: dict[str, Path], obsolete: list[str]) -> list[tuple[Path, Path]]:
        """Return the renames that commit the export, in order, as pairs of origin and target."""
        moves_in = [(path, self.folder / name) for name, path in changed.items()]
        if len(changed) <= 1 and not obsolete:
            return moves_in
        # All old files move out before any new one moves in, so a kill never leaves a mixture. The
        # file that was written last is the first to go and the last to arrive, even if unchanged.
        last = next(reversed(self._staged))
        old = (name for name in (last, *changed, *obsolete) if name not in self._edits)
        backups = {self.folder / name: self.temporary_path(name) for name in old}
        if last not in changed:
            moves_in.append((backups[self.folder / last], self.folder / last))
        return [(file, backup) for file, backup in backups.items() if file.exists()] + moves_in

    def _move_all(self, moves: list[tuple[Path, Path]]) -> None:
        """Do the renames. After an error or Ctrl-C, undo them to restore the previous export."""
        edits = {self.folder / name for name in self._edits}
        with ExitStack() as undo:
            for origin, target in moves:
                atomic.make_folder(target.parent)
                origin.replace(target)
                # A single move or an edit has no backup, so undoing it would lose the file.
                if len(moves) > 1 and target not in edits:
                    undo.callback(target.replace, origin)
            undo.pop_all()
        for parent in {target.parent for _, target in moves}:
            atomic.sync_folder(parent)

    def _save_record(self, names: set[str]) -> None:
        """List these files as this export's in the export record, unless it says so already."""
        if self._record.get(self._name) != sorted(names):
            self._record[self._name] = sorted(names)
            atomic.write(self.folder / EXPORT_RECORD, json.dumps(self._record, indent=1).encode())
