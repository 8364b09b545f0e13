"""Remembers in a cache's notes what it and a store held when they were last brought together.

This tells a copy that is merely behind from one that has changes of its own. Without the note, a
push or a pull only adds rows, and refuses to replace any.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, field

from latentcache._util.hashing import digest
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
    streams: list[str] = field(default_factory=list)
    uids: list[int] = field(default_factory=list)
    """The episodes that both held. `streams` has the streams that both held."""

    @classmethod
    def read(cls, folder: CacheDir, store: Store) -> "LastTransfer":
        return cls(**folder.read_note(_note(store)))


def remember(
    folder: CacheDir, store: Store, local: Contents, remote: Contents, *, has_own_rows: bool
) -> None:
    """Note the state after a transfer. `has_own_rows` says that the store lacks some of `local`."""
    streams, uids = local.blocks.keys() & remote.blocks.keys(), local.uids & remote.uids
    last = LastTransfer(
        remote=remote.fingerprint,
        local="" if has_own_rows else local.fingerprint,
        whole=(streams, uids) == (set(remote.blocks), remote.uids),
        streams=sorted(streams),
        uids=sorted(uids),
    )
    with suppress(OSError):  # A read-only cache can be pushed.
        folder.write_note(_note(store), asdict(last))


def _note(store: Store) -> str:
    return f"transfer-{digest(store.endpoint, store.url)}"
