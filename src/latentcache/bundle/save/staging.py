"""A bundle is built beside its place, and then takes that place whole."""

import ctypes
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latentcache._util import text
from latentcache.bundle import checksums
from latentcache.bundle.directory import is_bundle, previous_of
from latentcache.errors import BundleError, warn
from latentcache.store import atomic

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged(out: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a folder that becomes `out` unless the block fails, and a folder for scratch."""
    try:
        require_replaceable(out)
        atomic.make_folder(out.parent)
        with atomic.lock(out.with_name(f".{out.name}.lock")):
            work, previous = out.with_name(f".{out.name}.building"), previous_of(out)
            if previous.exists() and not out.exists():
                previous.rename(out)
            for leftover in (work, previous):  # Of an export that was killed.
                shutil.rmtree(leftover, ignore_errors=True)
            try:
                for folder in (new := work / "bundle", work / "scratch"):
                    folder.mkdir(parents=True)
                yield new, work / "scratch"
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
    if out.exists() and not is_bundle(out) and (not out.is_dir() or any(out.iterdir())):
        raise BundleError(f"{out} exists, and is no bundle. Name a new or empty folder.")
    if Path.cwd().is_relative_to(out):
        raise BundleError(f"{out} would be replaced while it is the working folder. Name another.")


def _sync(root: Path) -> None:
    for path in (*root.rglob("*"), root):
        if path.is_dir():
            atomic.sync_folder(path)
        else:
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _swap(new: Path, out: Path) -> None:
    if out.exists():
        shutil.copymode(out, new)
    if not is_bundle(out):
        new.rename(out)
    else:
        try:
            audit = checksums.audit(out)
            strangers = audit.changed + audit.unexpected
        except BundleError:
            strangers = [checksums.SUMS]
        if not _exchange(new, out):
            previous = out.rename(previous_of(out))
            try:
                new.rename(out)
            except BaseException:
                previous.rename(out)
                raise
            previous.rename(new)
        if strangers:
            kept = new.rename(out.with_name(f"{out.name}-until-{time.strftime('%Y%m%d-%H%M%S')}"))
            warn(
                f"{out} held {text.count(len(strangers), 'file')} that its export did not "
                f"write, such as {strangers[0]}, so it is kept as {kept}."
            )
    atomic.sync_folder(out.parent)


def _exchange(one: Path, other: Path) -> bool:
    """In one step, which Linux can do on local disks."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    places = _AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other)
    return rename is not None and rename(*places, _RENAME_EXCHANGE) == 0
