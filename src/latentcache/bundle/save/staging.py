"""Builds a bundle in a hidden folder next to its destination, and then renames it into place.

An export that fails or is killed therefore leaves the earlier bundle whole.
"""

import ctypes
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latentcache._util import text
from latentcache.bundle import checksums
from latentcache.bundle.directory import backup_path, is_bundle
from latentcache.errors import BundleError, warn
from latentcache.store import atomic

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # These are the values in Linux's headers.


@contextmanager
def staged(out: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a folder that becomes `out` if the block succeeds, and one for temporary files."""
    try:
        require_replaceable(out)
        atomic.make_folder(out.parent)
        with atomic.lock(out.with_name(f".{out.name}.lock")):
            work, backup = out.with_name(f".{out.name}.building"), backup_path(out)
            # An export that was killed may have left these folders. If it was killed between two
            # renames, the backup is the only whole bundle.
            if backup.exists() and not out.exists():
                backup.rename(out)
            for leftover in (work, backup):
                shutil.rmtree(leftover, ignore_errors=True)
            new, scratch = work / "bundle", work / "scratch"
            try:
                new.mkdir(parents=True)
                scratch.mkdir()
                yield new, scratch
                require_replaceable(out)
                _sync(new)
                _swap(new, out)
            finally:
                shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        raise BundleError(
            f"Cannot export to {out}: {error}. Check the paths, their permissions and the free "
            "disk space, then export again. Any earlier bundle is kept."
        ) from error


def require_replaceable(out: Path) -> None:
    """Raise unless `out` is absent, empty or a bundle, and does not hold the working folder."""
    if out.exists() and not is_bundle(out) and (not out.is_dir() or any(out.iterdir())):
        raise BundleError(f"{out} exists, and is no bundle. Name a new or empty folder.")
    if Path.cwd().is_relative_to(out):
        raise BundleError(f"{out} would be replaced while it is the working folder. Name another.")


def _sync(root: Path) -> None:
    """Flush every file and folder to the disk."""
    for path in (*root.rglob("*"), root):
        if path.is_dir():
            atomic.sync_folder(path)
        else:
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _swap(new: Path, out: Path) -> None:
    """Move `new` to `out`. An earlier bundle ends up at `new`, where the caller deletes it.

    If the user has edited the earlier bundle or added files to it, it is kept beside `out`.
    """
    if out.exists():
        shutil.copymode(out, new)
    if not is_bundle(out):
        new.rename(out)
    else:
        try:
            audit = checksums.audit(out)
            edited = audit.changed + audit.unexpected
        except BundleError:
            edited = [checksums.CHECKSUMS]
        if not _exchange(new, out):
            backup = out.rename(backup_path(out))
            try:
                new.rename(out)
            except BaseException:
                backup.rename(out)
                raise
            backup.rename(new)
        if edited:
            kept = new.rename(out.with_name(f"{out.name}-until-{time.strftime('%Y%m%d-%H%M%S')}"))
            warn(
                f"{out} held {text.count(len(edited), 'file')} that its export did not "
                f"write, such as {edited[0]}, so it is kept as {kept}."
            )
    atomic.sync_folder(out.parent)


def _exchange(one: Path, other: Path) -> bool:
    """Try to swap two folders in one step, which Linux can do on local disks. Return success."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = _AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0
