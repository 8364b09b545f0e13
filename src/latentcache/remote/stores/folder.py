"""A store in a folder, such as one on a shared file system."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import url2pathname

from latentcache._util.paths import absolute
from latentcache._util.progress import Advance
from latentcache.errors import DISK_FULL, CacheError, UsageError
from latentcache.remote.stores.base import CHUNK_BYTES, KEPT, THREADS, Store, manifest_name
from latentcache.store import atomic
from latentcache.store.manifest import Manifest

_READ_FOLDERS = ("versions", "tables", "shards")


class FolderStore(Store):
    def __init__(self, path: Path) -> None:
        self._path, self.url = path, path.as_uri()

    @classmethod
    def from_url(cls, url: str) -> "FolderStore":
        # One slash is accepted, because `Path` removes the others.
        if not (found := re.fullmatch(r"file:(?://(?:localhost)?)?(/(?!/).*)", url, re.DOTALL)):
            raise UsageError(
                f"{url!r} names no folder. Write file:// and an absolute path, as in "
                "file:///mnt/shared/cache."
            )
        return cls(absolute(url2pathname(found[1])))

    def _list(self) -> Iterator[tuple[str, int]]:
        if not os.path.exists(self._path):
            return
        for entry in self._path.iterdir():
            if entry.name in _READ_FOLDERS:
                yield from self._walk(entry)
            elif not entry.name.startswith(".") and entry.name != "lost+found":
                yield entry.name, 0

    def _walk(self, path: Path) -> Iterator[tuple[str, int]]:
        name = path.relative_to(self._path).as_posix()
        if path.is_symlink() or not (path.is_dir() or path.is_file()):
            raise CacheError(
                f"{self.url} is refused, because {name!r} is a link or a special file, which may "
                "lead out of the cache. Put a copy of the file in its place."
            )
        if path.is_file():
            yield name, path.stat().st_size
        else:
            for entry in path.iterdir():
                if not entry.name.startswith("."):  # It is another writer's temporary file.
                    yield from self._walk(entry)

    def _chunks(self, name: str, start: int, size: int) -> Iterator[bytes]:
        with (self._path / name).open("rb") as file:
            file.seek(start)
            for done in range(0, size, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, size - done))

    def _upload(self, files: Mapping[str, Path], advance: Advance) -> None:
        def copy(name: str) -> None:
            target = self._path / name
            with atomic.AtomicFile(target.parent) as temporary:
                shutil.copyfile(files[name], temporary.path)
                temporary.save_as(target, read_only=True)
            advance(target.stat().st_size)

        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(copy, files))

    def _publish(self, manifest: Manifest, card: str) -> bool:
        try:
            atomic.write(self._path / manifest_name(manifest.version), manifest.to_json(), new=True)
        except FileExistsError:
            return False
        return True

    def _explain(self, error: Exception) -> CacheError:
        is_full = getattr(error, "errno", None) in DISK_FULL
        remedy = "Free some space there" if is_full else "Check the path and its permissions"
        return CacheError(f"Cannot use {self.url}: {error}. {remedy}. {KEPT}")
