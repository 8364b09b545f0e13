"""What a push or a pull reports."""

from dataclasses import dataclass

from latentcache.remote.contents import Contents


@dataclass(frozen=True, kw_only=True)
class TransferResult:
    """What `push` or `pull` did, and what its destination now holds.

    Example:
        from pathlib import Path

        result = lc.push("cache", Path("shared").absolute().as_uri())
        print(f"Sent {result.bytes} bytes. {result.url} is at version {result.version}.")
    """

    url: str
    """The remote cache's URL. On the Hub, it names the commit, so it always gives these rows."""
    cache: str
    """The absolute path of the local cache."""
    version: int
    """The number of the destination's newest version. Each side counts its own versions."""
    published: bool
    """Whether that version is new. It is not if the destination had everything already."""
    episodes: int
    """The number of episodes at the destination."""
    keys: list[str]
    """The keys at the destination."""
    removed: list[str]
    """The keys that the destination's previous version had, and this one has not."""
    bytes: int
    """The number of bytes of tables and shards that were sent or received."""
    seconds: float
    """The time that the transfer took."""


def keys_of(contents: Contents | None) -> set[str]:
    streams = contents.manifest.streams if contents else {}
    return {key for name, stream in streams.items() for key in stream.keys(name)}
