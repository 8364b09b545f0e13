"""From a source as someone names it, to its place on this machine."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from latentcache._util import text
from latentcache._util.paths import absolute, find_location
from latentcache._util.types import Json
from latentcache.errors import LatentCacheError, NotFoundError, UsageError, warn
from latentcache.layouts import Imported, read_layout
from latentcache.scan.selection import Selection
from latentcache.sources import Episode, open_source
from latentcache.sources.hub import Address, Checkout, unfetched
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.snapshot import Snapshot

SourceLike = str | os.PathLike[str]


def resolve_source(
    source: SourceLike,
    selection: Selection,
    cameras: Collection[str] | None,
    *,
    cache: Snapshot | None = None,
    progress: bool,
) -> Path:
    """From the Hub, fetches these episodes of these cameras, or with None, of all."""
    if (address := Address.parse(source)) is None:
        return absolute(source)
    checkout = Checkout(address, progress=progress)
    if cache:
        # Rows whose files are absent are taken to be current. At another commit they may not be.
        is_new = checkout.commit not in Path(cache.manifest.source["path"]).parts
        if is_new or unfetched(checkout.path):
            _fetch_cached(checkout, cache)
    return checkout.fetch(selection.pick, cameras)


def source_path(
    folder: CacheDir, manifest: Manifest, given: SourceLike | None, *, progress: bool = False
) -> Path:
    """Where a cache's source is: as given, or else where it was, which may be gone."""
    if given is None:
        return find_location(manifest.source, folder.path)
    if address := Address.parse(given):
        return _fetch_cached(Checkout(address, progress=progress), Snapshot(folder, manifest))
    path = absolute(given)
    if not path.exists():
        raise UsageError(f"There is no dataset at {path}. Check the path given as the source.")
    return path


def as_written(source: SourceLike) -> str:
    """For a command that holds in any working folder."""
    return str(Address.parse(source) or absolute(source))


def _fetch_cached(checkout: Checkout, cache: Snapshot) -> Path:
    numbers = set(cache.numbers.tolist())

    def pick(episodes: Sequence[Episode]) -> list[Episode]:
        return [episode for episode in episodes if episode.number in numbers]

    for camera in {stream.camera for stream in cache.manifest.streams.values() if stream.camera}:
        with suppress(NotFoundError):  # The survey will find that the source has lost it.
            checkout.fetch(pick, [camera])
    return checkout.fetch(pick, ())


def source_options(
    folder: CacheDir, base: Manifest | None, path: Path, given: Mapping[str, Any], *, replace: bool
) -> Json:
    """A given None forgets its key. A source in another format inherits nothing."""
    own = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
    kept = {k: v for k, v in base.about("args").items() if k not in own} if base else {}
    own = {key: value for key, value in own.items() if value is not None}
    if base and kept and find_location(base.source, folder.path) != path:
        if _format(path, kept | own) != base.source["format"]:
            kept = {}
        elif replace:
            warn(
                f"{path} is read with the {text.listing(kept)} that the cache remembers. If it is "
                "another dataset, give each a value, or forget it with --source-arg KEY=null."
            )
    return dict(sorted((kept | own).items()))


def _format(path: Path, options: Json) -> str | None:
    try:
        with closing(open_source(path, options)) as source:
            return source.format
    except LatentCacheError:
        return None


def reopen(manifest: Manifest, path: Path) -> Imported:
    if manifest.source["imported"]:
        return read_layout(manifest.source["format"], path)
    return Imported(open_source(path, manifest.about("args")), (), {})
