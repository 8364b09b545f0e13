"""The commands that move a cache between machines: `push` and `pull`."""

from collections.abc import Iterator
from pathlib import Path

import latentcache as lc
from latentcache._util import text
from latentcache.cli.app import SHARE, command


def _describe(result: "lc.TransferResult", verb: str, destination: str) -> Iterator[str]:
    if result.published or result.bytes:
        yield f"{verb} {text.size(result.bytes)} in {text.duration(result.seconds)}."
    state = "Published" if result.published else "Nothing new to publish. Still"
    episodes = text.count(result.episodes, "episode")
    yield f"{state} version {result.version} at {destination}, with {episodes}."
    yield f"Keys: {text.listing(result.keys)}"
    if result.removed:
        yield f"Only earlier versions have: {text.listing(result.removed)}"


@command(lambda result: _describe(result, "Sent", result.url), SHARE)
def push(cache: Path, url: str, /, *, public: bool = False, replace: bool = False) -> object:
    """Upload a cache to the Hugging Face Hub, to S3 or to a shared folder.

    Only the rows that the destination lacks are sent. Local paths, user names and secrets are
    withheld.

    Args:
        cache: The cache's folder.
        url: hf://OWNER/NAME, s3://BUCKET/PREFIX or file:///FOLDER.
        public: Make a new repository on the Hub public. By default it is private.
        replace: Send every file again, and publish this cache whatever the destination holds.

    Example:
        latentcache push cache hf://me/pick-latents
    """
    return lc.push(cache, url, public=public, replace=replace)


@command(lambda result: _describe(result, "Received", result.cache), SHARE)
def pull(
    url: str,
    cache: Path,
    /,
    *,
    stream: list[str] | None = None,
    episodes: str | None = None,
    at_version: int | None = None,
    replace: bool = False,
) -> object:
    """Download a cache, or some of its streams and episodes, and check every byte.

    Only the rows that the local cache lacks are fetched. Run it again to widen the cache, or to
    bring it up to date.

    Args:
        url: hf://OWNER/NAME, hf://OWNER/NAME@REVISION, s3://BUCKET/PREFIX or file:///FOLDER.
        cache: The local cache's folder, which is created if it does not exist.
        stream: An encoder or a stream to fetch, such as dino or dino/top. Repeat the flag for each.
            The columns come with them. The default is all.
        episodes: The episodes to fetch, such as 0:50 or 3,7,20:. The default is all.
        at_version: The number of the remote version to fetch. The default is the newest.
        replace: Publish just what was asked for, whatever the local cache holds.

    Example:
        latentcache pull hf://me/pick-latents cache --stream dino --episodes 0:50
    """
    return lc.pull(
        url, cache, streams=stream, episodes=episodes, version=at_version, replace=replace
    )
