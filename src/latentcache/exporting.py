"""`export`: write a cache's latents as the files that another trainer reads."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.paths import absolute
from latentcache.cache import whole_cache
from latentcache.errors import MismatchError, UsageError, explain_disk_errors
from latentcache.layouts import writer
from latentcache.layouts.context import ExportContext
from latentcache.layouts.staging import ExportResult
from latentcache.scan import source_state
from latentcache.scan.freshness import source_drift
from latentcache.scan.location import reopen, source_path
from latentcache.store.directory import CacheDir
from latentcache.store.snapshot import Snapshot, StoredKey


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
    """Write the latest version in a trainer's layout, in place of the last such export to `out`.

    `streams` names encoders, streams or keys. A cache that is behind its source is refused, and
    `source` says where that is now. `skip_bad` leaves out segments that LingBot-VA cannot take.
    `replace` lets the export overwrite or remove files in its way that latentcache did not write.
    """
    write, folder = writer(format), CacheDir(cache)
    if not re.fullmatch(r"[\w.+-]*", suffix):
        raise UsageError(f"suffix cannot be {suffix!r}. Use letters, digits, dots and dashes.")
    with explain_disk_errors(out), ExitStack() as stack:
        manifest = folder.published()
        snapshot, path = Snapshot(folder, manifest), source_path(folder, manifest, source)
        named = _named_keys(snapshot, [streams] if isinstance(streams, str) else streams)
        latents, columns = _choose(snapshot, named)
        opened = None
        if path.exists():
            _require_current(snapshot, path, progress=progress)
            opened = stack.enter_context(closing(reopen(manifest, path).source))
        whole = whole_cache(snapshot)
        contents = ExportContext(
            format=format,
            snapshot=snapshot,
            latents=latents,
            columns=columns,
            named=named,
            suffix=f"_{suffix.removeprefix('_')}" if suffix else "",
            skip_bad=skip_bad,
            replace=replace,
            source=opened,
            stats=lambda key: (whole.stats(key).mean, whole.stats(key).std),
            progress=progress,
        )
        write(contents, absolute(out))
    return contents.outcome


def _require_current(snapshot: Snapshot, source: Path, *, progress: bool) -> None:
    folder, manifest = snapshot.folder, snapshot.manifest
    if source_state.source_unchanged(folder, manifest, source):
        return
    stale, _ = source_drift(
        folder, manifest, source, DigestCache(folder.read_note("digests")), progress=progress
    )
    if stale:
        raise MismatchError(
            f"{folder.path} is behind its source:{text.bullets(stale)}\n"
            "Bring it up to date with the command that made it, then export."
        )


def _named_keys(snapshot: Snapshot, names: Sequence[str]) -> set[str]:
    groups: dict[str, set[str]] = {}
    for key, (stream, _) in snapshot.keys.items():
        for name in (key, stream, snapshot.manifest.streams[stream].encoder or key):
            groups.setdefault(name, set()).add(key)
    return {key for name in names for key in groups[text.resolve(name, groups, "stream")]}


def _choose(snapshot: Snapshot, named: set[str]) -> tuple[list[StoredKey], list[StoredKey]]:
    """The latents and the columns. Of either, those that are named, or else all."""
    every = [snapshot.rows(key) for key in snapshot.keys]
    latents = [rows for rows in every if snapshot.is_latent(rows.key)]
    columns = [rows for rows in every if rows not in latents]
    return (
        [rows for rows in latents if rows.key in named] or latents,
        [rows for rows in columns if rows.key in named] or columns,
    )
