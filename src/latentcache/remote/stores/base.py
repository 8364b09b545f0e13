"""What `push` and `pull` need of a store.

A store holds the same files as a cache's folder. A *name* is a file's path within that folder.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path

from latentcache._util.hub import is_commit
from latentcache._util.progress import Advance
from latentcache.errors import CacheError, LatentCacheError
from latentcache.store.atomic import DATA_SUFFIX
from latentcache.store.manifest import Manifest

THREADS = 8
"""The number of requests that run at once."""
CHUNK_BYTES = 1 << 20
"""Larger reads are slower, because each gets new pages of memory from the operating system."""
MOST_FILES = 1_000_000
KEPT = "What has been transferred is kept."
_MANIFEST_NAME = re.compile(r"versions/([0-9]{8})\.json")


class Unreachable(CacheError):
    """A store does not answer, is out of order or is empty. A local copy may stand in for it."""


def manifest_name(version: int) -> str:
    return f"versions/{version:08d}.json"


def table_name(digest: str) -> str:
    return f"tables/{digest}{DATA_SUFFIX}"


def shard_name(lineage: str, digest: str) -> str:
    return f"shards/{lineage}/{digest}{DATA_SUFFIX}"


def data_names(manifest: Manifest) -> set[str]:
    """Return the names of a version's tables and shards."""
    return {*map(table_name, manifest.tables()), *(shard_name(*each) for each in manifest.shards())}


def version_numbers(names: Iterable[str]) -> list[int]:
    """Return the versions whose manifests are among these files, oldest first."""
    return sorted(int(found[1]) for found in map(_MANIFEST_NAME.fullmatch, names) if found)


class Store(ABC):
    """One cache's place. Every method raises `CacheError` if a request fails."""

    url: str
    """The URL, without any revision."""
    endpoint = ""
    """The server that the URL refers to, which the environment chooses."""
    revision: str | None = None
    """The branch, tag or commit that the user asked for."""

    @property
    def is_pinned(self) -> bool:
        """Whether the revision is a commit, which never changes."""
        return is_commit(self.revision)

    @property
    def pinned_url(self) -> str:
        """The URL of the state that `files` lists, if the store has revisions."""
        return self.url

    @cached_property
    def files(self) -> dict[str, int]:
        """Each file's size by its name, at the time of the first use."""
        with self._explaining():
            files = dict(islice(self._list(), MOST_FILES + 1))
        if len(files) > MOST_FILES:
            raise CacheError(
                f"{self.url} holds over {MOST_FILES:,} files, which is the limit. Name the folder "
                "of a cache."
            )
        return files

    def read(self, name: str, start: int, size: int) -> bytes:
        """Return `size` bytes of a file."""
        return b"".join(self.chunks(name, start, size))

    def chunks(self, name: str, start: int, size: int) -> Iterator[bytes]:
        """Yield `size` bytes of a file, a part at a time. Several threads may do this at once."""
        received = 0
        with self._explaining():
            for chunk in self._chunks(name, start, size) if size else ():
                if (received := received + len(chunk)) > size:
                    break
                yield chunk
        if received != size:
            raise CacheError(
                f"{self.url} gave {received:,} bytes of {name} in place of {size:,}. Run the "
                "command again. If that does not help, ask its owner to push it with --replace."
            )

    def upload(self, files: Mapping[str, Path], advance: Advance) -> None:
        """Copy files to these names. Each appears whole or not at all. `advance` counts bytes."""
        with self._explaining():
            self._upload(files, advance)

    def publish(self, manifest: Manifest, card: str) -> bool:
        """Make an uploaded version visible. Return False if another push has taken its number."""
        with self._explaining():
            return self._publish(manifest, card)

    def require_room(self, names: set[str]) -> None:  # noqa: B027
        """Raise `CacheError` if the store cannot hold a version with these files."""

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (LatentCacheError, Warning):
            raise
        except Exception as error:
            raise self._explain(error) from error

    @abstractmethod
    def _list(self) -> Iterable[tuple[str, int]]: ...

    @abstractmethod
    def _chunks(self, name: str, start: int, size: int) -> Iterator[bytes]: ...

    @abstractmethod
    def _upload(self, files: Mapping[str, Path], advance: Advance) -> None: ...

    @abstractmethod
    def _publish(self, manifest: Manifest, card: str) -> bool: ...

    @abstractmethod
    def _explain(self, error: Exception) -> CacheError:
        """Return the error to raise for an exception of the store's library."""
