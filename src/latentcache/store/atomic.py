"""Files that appear whole or not at all, and stay after a power cut."""

import errno
import os
import shutil
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self

from latentcache._util.hashing import file_digest

if TYPE_CHECKING:
    from filelock import BaseFileLock

DRAFT_SUFFIX = ".tmp"
DATA_SUFFIX = ".safetensors"
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)


class AtomicFile:
    """A file under a temporary name. Leaving the `with` block removes an unplaced draft."""

    def __init__(self, folder: Path) -> None:
        make_folder(folder)
        self.path = folder / f".{os.urandom(8).hex()}{DRAFT_SUFFIX}"
        self.file = self.path.open("xb+")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        self.discard()

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        # Closing the raw file drops what is buffered, which a full disk would refuse again.
        self.file.raw.close()

    def place(self, target: Path) -> None:
        """Become `target`, in place of whatever had that name."""
        self._sync()
        self.path.replace(target)
        sync_folder(target.parent)

    def place_new(self, target: Path) -> None:
        """Become `target`, or raise `FileExistsError`. Of two racing drafts, one wins."""
        self._sync()
        if not _link(self.path, target):
            # Without hard links, a lock makes the look and the rename one step.
            with lock(target.with_name(".lock")):
                if target.exists():
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))
                self.path.replace(target)
        sync_folder(target.parent)

    def place_by_digest(self) -> Path:
        """Take the name of the bytes' digest. An intact file of that name is left as it is."""
        self.file.flush()
        target = self.path.with_name(file_digest(self.path) + DATA_SUFFIX)
        if not is_intact(target):
            self.place(target)
        return target

    def _sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        self.file.close()


def write(target: Path, content: bytes, *, new: bool = False) -> None:
    with AtomicFile(target.parent) as draft:
        draft.file.write(content)
        (draft.place_new if new else draft.place)(target)


def write_by_digest(folder: Path, content: bytes) -> Path:
    with AtomicFile(folder) as draft:
        draft.file.write(content)
        return draft.place_by_digest()


def is_intact(path: Path) -> bool:
    """Whether a file that is named by its digest exists and still has it."""
    return path.is_file() and file_digest(path) == path.stem


def share(source: Path, folder: Path) -> Path:
    """Give a file that is named by its digest a second home, without copying where possible."""
    target = folder / source.name
    if target.exists() and (target.samefile(source) or is_intact(target)):
        return target
    make_folder(folder)
    try:
        # A damaged file is replaced in one step, as its sound rows may be in use.
        if target.exists() or not _link(source, target):
            with AtomicFile(folder) as draft, source.open("rb") as original:
                shutil.copyfileobj(original, draft.file)
                draft.place(target)
    except FileExistsError:
        pass  # Another publisher has just put the same bytes there.
    sync_folder(folder)
    return target


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def lock(path: Path) -> "BaseFileLock":
    """The system releases it however its process ends."""
    from filelock import FileLock

    return FileLock(path)


def _link(source: Path, target: Path) -> bool:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        return False
    return True


def sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return  # A parent that may be entered but not listed, or Windows.
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(descriptor)
