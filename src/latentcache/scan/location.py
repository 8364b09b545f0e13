"""Finds a source on this machine, fetches it from the Hub if necessary, and opens it."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from latentcache._util import text
from latentcache._util.paths import absolute, find_location
from latentcache._util.private_text import WITHHELD, texts_in
from latentcache._util.types import Json
from latentcache.errors import LatentCacheError, NotFoundError, UsageError, warn
from latentcache.layouts import Imported, read_layout
from latentcache.scan.selection import Selection
from latentcache.sources import Episode, open_source
from latentcache.sources.hub import HubAddress, HubCheckout, undownloaded
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.snapshot import Snapshot

SourceLike = str | os.PathLike[str]
TEXT_OPTIONS = {
    "align",
    "pattern",
    "task",
    "samples",
    "images",
    "video",
    "frames",
    "metadata",
    "root",
}
"""The options of the built-in readers that take a text. None of them can name code."""


class SourceLocation(NamedTuple):
    """Where a build's source is, and how to open it."""

    path: Path
    open: Callable[[], Imported]
    """Opens the source as it is at the time of the call."""
    args: Json
    """The options of the source's reader."""
    hub: str = ""
    """The address that the source was fetched from, if any."""
    defaults: Json | None = None
    """The options that apply unless `args` has them, as `reader_defaults` gives them."""


def resolve_source(
    source: SourceLike,
    selection: Selection,
    cameras: Collection[str] | None,
    *,
    cache: Snapshot | None = None,
    progress: bool,
) -> Path:
    """Return the path of a source, after fetching what is needed if it is on the Hub.

    That is the selected episodes of `cameras`, where None means all cameras. If `cache` is given,
    the episodes that it holds are fetched too, unless they are known to be unchanged.
    """
    if (address := HubAddress.parse(source)) is None:
        return absolute(source)
    checkout = HubCheckout(address, progress=progress)
    if cache:
        # Rows whose files are absent count as current, which at another commit they may not be.
        is_new_commit = checkout.commit not in Path(cache.manifest.source["path"]).parts
        if is_new_commit or undownloaded(checkout.path):
            _fetch_cached(checkout, cache)
    return checkout.fetch(selection.pick, cameras)


def source_path(
    folder: CacheDir, manifest: Manifest, given: SourceLike | None, *, progress: bool = False
) -> Path:
    """Return the path of a cache's source: `given`, or the recorded one, which may be gone."""
    if given is None:
        return find_location(manifest.source, folder.path)
    if address := HubAddress.parse(given):
        return _fetch_cached(HubCheckout(address, progress=progress), Snapshot(folder, manifest))
    path = absolute(given)
    if not path.exists():
        raise UsageError(f"There is no dataset at {path}. Check the path given as the source.")
    return path


def describe_absent_source(manifest: Manifest, path: Path) -> str:
    """Say in a sentence why there is no dataset at `path`, where the cache recorded it."""
    if not manifest.has_foreign_source:
        return f"The source is no longer at {path}."
    name = text.one_line(manifest.about("hub") or path.name)
    return f"The cache was pulled, so it does not know where its source, {name}, is."


def portable_source(source: SourceLike) -> str:
    """Write a source's address or path so that a command with it works in any folder."""
    return str(HubAddress.parse(source) or absolute(source))


def _fetch_cached(checkout: HubCheckout, cache: Snapshot) -> Path:
    """Fetch the episodes and cameras that a cache holds, and return the dataset's path."""
    numbers = set(cache.numbers.tolist())

    def pick(episodes: Sequence[Episode]) -> list[Episode]:
        return [episode for episode in episodes if episode.number in numbers]

    for camera in {camera for s in cache.manifest.streams.values() for camera in s.cameras}:
        with suppress(NotFoundError):  # The scan will report that the source has lost the camera.
            checkout.fetch(pick, [camera])
    return checkout.fetch(pick, ())


def source_options(
    folder: CacheDir, base: Manifest | None, path: Path, given: Mapping[str, Any], *, replace: bool
) -> Json:
    """Return the options for a source's reader: those given, and those that the cache remembers.

    Giving the value None forgets an option. A source in another format inherits none.
    """
    kept = remembered_args(base, without=given) if base else {}
    given = {key: value for key, value in given.items() if value is not None}
    new = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
    if base and kept and find_location(base.source, folder.path) != path:
        if _detect_format(path, kept | new) != base.source["format"]:
            kept = {}
        elif replace:
            warn(
                f"{path} is read with the {text.listing(kept)} that the cache remembers. If it is "
                "another dataset, give each a value, or forget it with --source-arg KEY=null."
            )
    return dict(sorted((kept | new).items()))


def remembered_args(manifest: Manifest, without: Collection[str] = ()) -> Json:
    """Return the reader's options that a cache remembers, except for the keys in `without`.

    Of a pulled cache's options, those that were withheld are left out with a warning. So is a text
    for a plugin's reader, since that may name code.
    """
    args = {key: value for key, value in manifest.about("args").items() if key not in without}
    if not manifest.has_foreign_source:
        return args
    texts = {key: list(texts_in(value)) for key, value in args.items()}
    unknown = [k for k in args if WITHHELD in texts[k] or (texts[k] and k not in TEXT_OPTIONS)]
    if unknown:
        warn(
            f"The dataset is read without the pulled cache's {text.listing(unknown)}, as a path, a "
            "secret or a text for a plugin is not taken from another machine. To set each, run "
            "`encode` once with --source-arg KEY=VALUE."
        )
    return {key: value for key, value in args.items() if key not in unknown}


def reader_defaults(base: Manifest | None, name: str, *, turns: bool, replace: bool) -> Json:
    """Return the reader's options that a cache uses unless its user has given them.

    A cache keeps those of its first build, so that an upgrade encodes nothing again. `turns` says
    that the encoder `name` has `--rotate` or `--flip`, which is meant for the stored pixels.
    """
    kept = dict(base.about("defaults")) if base else {}
    has_rows_to_keep = base and (base.encoders.keys() - {name} or not replace)
    return kept | {"upright": False} if turns and not has_rows_to_keep else kept


def _detect_format(path: Path, options: Json) -> str | None:
    try:
        with closing(open_source(path, options)) as source:
            return source.format
    except LatentCacheError:
        return None


def open_dataset(path: Path, args: Json) -> Imported:
    """Open a dataset in the form that an imported layout has, so that a build can take either."""
    return Imported(open_source(path, args), latents=(), stats={})


def reopen(manifest: Manifest, path: Path) -> Imported:
    """Open the source at `path` in the same way as the build that published `manifest` did."""
    if manifest.source["imported"]:
        return read_layout(manifest.source["format"], path)
    return open_dataset(path, manifest.about("defaults") | remembered_args(manifest))
