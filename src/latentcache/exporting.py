"""`export`, which writes a cache's latents as the files that another trainer reads."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.paths import absolute
from latentcache._util.types import to_builtin
from latentcache.cache import whole_cache
from latentcache.errors import MismatchError, UsageError, explain_disk_errors
from latentcache.layouts import writer
from latentcache.layouts.context import ExportContext
from latentcache.layouts.staging import ExportResult
from latentcache.scan import source_state
from latentcache.scan.freshness import source_changes
from latentcache.scan.location import reopen, source_path
from latentcache.store.directory import CacheDir
from latentcache.store.snapshot import Snapshot

_log = logging.getLogger(__name__)


def export(
    cache: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str,
    streams: str | Sequence[str] = (),
    suffix: str = "",
    source: str | os.PathLike[str] | None = None,
    skip_bad: bool = False,
    replace: bool = False,
    progress: bool = True,
) -> ExportResult:
    """Write a cache's latents as the files that another trainer reads.

    This exports the cache's latest version, and replaces the previous export of the same format
    and suffix in `out`. Files whose content is unchanged are left untouched. After an error, the
    previous export is as it was.

    Args:
        cache: The cache's folder.
        out: The folder to write into, which is created if necessary. For `"belief-pt"` and
            `"swm-hdf5"`, it may instead be the path of the `.pt` or `.h5` file.
        format: The layout to write: `"flat-npy"`, `"episode-npy"`, `"belief-pt"`, `"swm-hdf5"`,
            `"lingbot-va"`, or one that a plugin adds.
        streams: One or more names that choose what to export. Each is an encoder (`"vae"`), a
            stream (`"vae/top"`), a key (`"vae/top/mu"`) or a column. By default the layout chooses
            from all of them, and raises an error if several fit where it needs one.
        suffix: Text to append to the file names, so that one folder can hold several exports.
            With `"v1"`, `mu.npy` becomes `mu_v1.npy`. The layouts `"flat-npy"` and `"lingbot-va"`
            have fixed names, and take no suffix.
        source: The path of the cache's dataset, if it has moved. By default, it is looked for
            where it was encoded. If it is not found, the cache is not compared with it. Only
            `"lingbot-va"` cannot be written without it.
        skip_bad: Leave out the segments that LingBot-VA cannot train on, with a warning, instead
            of raising an error.
        replace: Allow the export to overwrite or remove files that latentcache did not write. A
            dataset's own files are protected even then.
        progress: Show progress while working.

    Returns:
        An `ExportResult`, which lists the files that were written, unchanged or removed.

    Raises:
        UsageError: The format or suffix is invalid, no key or several keys fit the layout, or a
            file that may not be overwritten is in the way.
        NotFoundError: A name in `streams` is unknown, or a chosen key lacks some episodes.
        MismatchError: The dataset has changed since the cache was encoded.
        CacheError: The cache is missing, unfinished or damaged, or the layout cannot hold its data.
        SourceError: The layout needs the dataset, and cannot read it.

    Example:
        result = lc.export("cache", "exported", format="flat-npy", streams="dino/top")
        latents = np.load("exported/latents.npy")
        print(result.episodes, latents.shape)
    """
    write, folder = writer(format), CacheDir(cache)
    if not re.fullmatch(r"[\w.+-]*", suffix):
        raise UsageError(f"suffix cannot be {suffix!r}. Use letters, digits, dots and dashes.")
    with explain_disk_errors(out), ExitStack() as stack:
        manifest = folder.published()
        snapshot, path = Snapshot(folder, manifest), source_path(folder, manifest, source)
        named = _named_keys(snapshot, to_builtin(streams))
        keys = [snapshot.stored_key(key) for key in snapshot.keys]
        latents = [stored for stored in keys if snapshot.is_latent(stored.key)]
        columns = [stored for stored in keys if stored not in latents]
        dataset = None
        if path.exists():
            _require_up_to_date(snapshot, path, progress=progress)
            dataset = stack.enter_context(closing(reopen(manifest, path).source))
        else:
            _log.info("There is no dataset at %s, so the cache is not compared with it", path)
        whole = whole_cache(snapshot)
        context = ExportContext(
            format=format,
            snapshot=snapshot,
            latents=[stored for stored in latents if stored.key in named] or latents,
            columns=[stored for stored in columns if stored.key in named] or columns,
            named=named,
            suffix=f"_{suffix.removeprefix('_')}" if suffix else "",
            skip_bad=skip_bad,
            replace=replace,
            source=dataset,
            stats=lambda key: (whole.stats(key).mean, whole.stats(key).std),
            progress=progress,
        )
        write(context, absolute(out))
    return context.outcome


def _require_up_to_date(snapshot: Snapshot, source: Path, *, progress: bool) -> None:
    """Raise `MismatchError` if the dataset has changed since the cache was encoded."""
    folder, manifest = snapshot.folder, snapshot.manifest
    if source_state.source_unchanged(folder, manifest, source):
        return
    digest_cache = DigestCache(folder.read_note("digests"))
    stale, _ = source_changes(folder, manifest, source, digest_cache, progress=progress)
    if stale:
        raise MismatchError(
            f"{folder.path} is behind its source:{text.bullets(stale)}\n"
            "Bring it up to date with the command that made it, then export."
        )


def _named_keys(snapshot: Snapshot, streams: str | Sequence[str]) -> set[str]:
    """Return the keys that these names of encoders, streams or keys stand for."""
    names = [streams] if isinstance(streams, str) else streams
    groups: dict[str, set[str]] = {}
    for key, (stream, _) in snapshot.keys.items():
        for name in (key, stream, snapshot.manifest.streams[stream].encoder or key):
            groups.setdefault(name, set()).add(key)
    return {key for name in names for key in groups[text.resolve(name, groups, "stream")]}
