"""Remembers in a cache's notes what it and a store held when they were last brought together.

This tells a copy that is merely behind from one that has changes of its own. Without the note, a
push or a pull only adds rows, and refuses to replace any.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, field

from latentcache._util.hashing import digest
from latentcache.remote import merging
from latentcache.remote.contents import Contents
from latentcache.remote.stores.base import Store
from latentcache.store.directory import CacheDir


@dataclass(frozen=True, kw_only=True)
class LastTransfer:
    remote: str = ""
    """The fingerprint of what the store held, or nothing if no transfer is known."""
    local: str = ""
    """The fingerprint of what the cache held, if the store had all of that."""
    whole: bool = False
    """Whether the cache had everything that the store held."""
    streams: dict[str, str] = field(default_factory=dict)
    """The digest of each of the cache's streams of which the store had every row."""
    uids: list[int] = field(default_factory=list)
    """The episodes that both held."""

    def without_removals(self, local: Contents, remote: Contents) -> Contents:
        """Return `local` without what the store once had, and has removed on purpose.

        A stream stays if the cache has changed it since.
        """
        unchanged = {name for name, _ in local.stream_digests.items() & self.streams.items()}
        return local.select(
            local.blocks.keys() - (unchanged - remote.blocks.keys()),
            local.uids - (set(self.uids) - remote.uids),
        )

    @classmethod
    def read(cls, folder: CacheDir, store: Store) -> "LastTransfer":
        return cls(**folder.read_note(_note(store)))


def remember(
    folder: CacheDir, store: Store, local: Contents, remote: Contents, *, has_own_rows: bool
) -> None:
    """Note the state after a transfer. `has_own_rows` says that the store lacks some of `local`."""
    shared = local.blocks.keys() - merging.lacks(remote, local)
    last = LastTransfer(
        remote=remote.fingerprint,
        local="" if has_own_rows else local.fingerprint,
        whole=local.uids >= remote.uids and not merging.lacks(local, remote),
        streams={name: each for name, each in local.stream_digests.items() if name in shared},
        uids=sorted(local.uids & remote.uids),
    )
    with suppress(OSError):  # A read-only cache can be pushed.
        folder.write_note(_note(store), asdict(last))


def _note(store: Store) -> str:
    branch = "main" if store.is_pinned else store.revision or "main"
    return f"transfer-{digest(store.endpoint, store.url, branch)}"
