"""Writes files so that they appear complete or not at all, and survive a power failure."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from latentcache._util.hashing import file_digest

if TYPE_CHECKING:
    from filelock import BaseFileLock

TEMPORARY_SUFFIX = ".tmp"
"""The suffix of a temporary file that is still being written."""
DATA_SUFFIX = ".safetensors"
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)


class AtomicFile:
    """An open temporary file, which gets its final name only when it is complete.

    Write to `file`, then call one of the `save_` methods. If you leave the `with` block without
    doing so, the temporary file is deleted.
    """

    def __init__(self, folder: Path) -> None:
        make_folder(folder)
        self.path = folder / f".{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
        self.file = self.path.open("xb+")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.path.unlink(missing_ok=True)
        # Closing the raw file discards the buffer. Flushing it would fail again on a full disk.
        self.file.raw.close()

    def save_as(self, target: Path, *, read_only: bool = False) -> None:
        """Rename the file to `target`, replacing any file of that name."""
        self._sync(read_only=read_only)
        self.path.replace(target)
        sync_folder(target.parent)

    def save_as_new(self, target: Path) -> None:
        """Make the file read-only and name it `target`, or raise `FileExistsError` if that exists.

        If two processes try this at once, exactly one succeeds.
        """
        self._sync(read_only=True)
        if not _link(self.path, target):
            # Without hard links, a lock keeps others out between the check and the rename.
            with lock(target.with_name(".lock")):
                if target.exists():
                    raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))
                self.path.replace(target)
        sync_folder(target.parent)

    def save_by_digest(self) -> Path:
        """Make the file read-only, name it after the digest of its bytes, and return its path.

        If an intact file of that name exists, it is left untouched.
        """
        self.file.flush()
        target = self.path.with_name(file_digest(self.path) + DATA_SUFFIX)
        if not is_intact(target):
            self.save_as(target, read_only=True)
        return target

    def _sync(self, *, read_only: bool) -> None:
        self.file.flush()
        if read_only:
            _make_read_only(self.path)
        os.fsync(self.file.fileno())
        self.file.close()


def write(target: Path, content: bytes, *, new: bool = False) -> None:
    """Write a file atomically. With `new`, raise `FileExistsError` if it exists already."""
    with AtomicFile(target.parent) as temporary:
        temporary.file.write(content)
        if new:
            temporary.save_as_new(target)
        else:
            temporary.save_as(target)


def adopt(finished: Path, target: Path) -> Path:
    """Sync a complete temporary file to disk, make it read-only, and rename it to `target`."""
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    _make_read_only(finished)
    finished.replace(target)
    sync_folder(target.parent)
    return target


def is_intact(path: Path) -> bool:
    """Return whether a file exists, and its bytes still have the digest that it is named after."""
    return path.is_file() and file_digest(path) == path.stem


def link_or_copy(source: Path, folder: Path) -> Path:
    """Put a file that is named after its digest into `folder` too, and return its path there.

    This makes a hard link if the file system allows it, and otherwise a copy.
    """
    target = folder / source.name
    if target.exists() and (target.samefile(source) or is_intact(target)):
        return target
    make_folder(folder)
    try:
        # If the target exists here, it is damaged. Readers may be using its undamaged rows, so it
        # is replaced in one step, and not deleted first.
        if target.exists() or not _link(source, target):
            with AtomicFile(folder) as temporary, source.open("rb") as original:
                shutil.copyfileobj(original, temporary.file)
                temporary.save_as(target, read_only=True)
    except FileExistsError:
        pass  # Another job has just published the same bytes.
    sync_folder(folder)
    return target


def make_folder(folder: Path) -> None:
    """Create a folder and its missing parents, and sync each new name to disk."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def lock(path: Path) -> "BaseFileLock":
    """Return a file lock, which the operating system releases even if the process is killed."""
    from filelock import FileLock

    return FileLock(path)


def _make_read_only(path: Path) -> None:
    """Keep programs such as `cp` from writing into a file, which would kill those that map it.

    The file can still be deleted or replaced. On Windows it could not, and there a mapped file is
    protected anyway.
    """
    if os.name != "nt":
        with suppress(OSError):  # Some file systems have no permissions.
            path.chmod(path.stat().st_mode & 0o444)


def _link(source: Path, target: Path) -> bool:
    """Make a hard link. Return False if the file system cannot make one here."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        return False
    return True


def sync_folder(folder: Path) -> None:
    """Write a folder's entries to disk, so that a rename in it survives a power failure."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return  # This happens on Windows, and for a folder that may be entered but not listed.
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(descriptor)
