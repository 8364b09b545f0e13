"""`status`: what a cache holds, and whether it is whole and current. It loads no model."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.types import Json
from latentcache.encoders.recipes import recipe_differences
from latentcache.encoders.spec import EncoderSpec
from latentcache.errors import CacheError, LatentCacheError, UsageError, explain_disk_errors
from latentcache.pipeline import partitions
from latentcache.scan import source_state
from latentcache.scan.location import source_path
from latentcache.store import jobs
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.snapshot import Snapshot


@dataclass(kw_only=True)
class Status:
    path: str
    version: int | None = None
    """None until a first build has finished."""
    source: Json = field(default_factory=dict)
    episodes: int = 0
    frames: int = 0
    streams: dict[str, Json] = field(default_factory=dict)
    """By key: `kind`, `dtype`, `shape`, `episodes`, `rows`, `bytes` and `encoder`."""
    encoders: dict[str, Json] = field(default_factory=dict)
    """Each recipe, by name."""
    skipped: list[Json] = field(default_factory=list)
    running: list[Json] = field(default_factory=list)
    """Each running build's encoder `name`, and its latest line of `progress`."""
    problems: list[str] = field(default_factory=list)
    """All that is partial, stale or damaged."""
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was left out or kept on purpose."""

    @property
    def ok(self) -> bool:
        return not self.problems


def status(
    cache: str | os.PathLike[str],
    *,
    source: str | os.PathLike[str] | None = None,
    encoder: str | os.PathLike[str] | None = None,
    name: str | None = None,
    progress: bool = True,
) -> Status:
    """Compare a cache with its source and its encoders' files.

    `source` and `encoder` say where those are now. `name` limits the check to one encoder.
    """
    folder = CacheDir(cache)
    report = Status(path=str(folder.path))
    with explain_disk_errors(folder.path):
        folder.require()
        for job in jobs.unfinished(folder.path):
            if job.is_running():
                progress_line = f"\n    {job.progress}" if job.progress else ""
                report.problems.append(f"A build is running: {job.command}{progress_line}")
                report.running.append({"name": job.name, "progress": job.progress})
            else:
                way_out = f" (`latentcache drop CACHE {job.name}` abandons it)" if job.name else ""
                report.problems.append(f"A build is unfinished{way_out}. Run: {job.command}")
        report.problems += partitions.describe_unfinished(folder)
        if (manifest := folder.latest()) is None:
            report.problems.append("Nothing is published yet, so the cache cannot be opened.")
            return report
        _describe(report, Snapshot(folder, manifest))
        names = encoder_names(manifest, name, one=encoder is not None)
        path = source_path(folder, manifest, source, progress=progress)
        if (hub := manifest.about("hub")) and source is None:
            report.unchecked.append(f"Later commits on the Hub: give --source {hub}.")
        untouched = source_state.source_unchanged(folder, manifest, path)
        digest_cache = DigestCache(folder.read_note("digests") if names or not untouched else {})
        for each in names:
            _check_encoder(report, folder, manifest, each, encoder, digest_cache)
        if not path.exists():
            report.unchecked.append(f"The source: it is not at {path}. Give --source.")
        elif not untouched:
            _check_source(report, folder, manifest, path, digest_cache, progress=progress)
    return report


def encoder_names(manifest: Manifest, name: str | None, *, one: bool) -> list[str]:
    if name is not None:
        return [text.resolve(name, manifest.encoders, "encoder")]
    if one and len(manifest.encoders) != 1:
        raise UsageError(
            f"Say which encoder --encoder stands for, with --as: {text.listing(manifest.encoders)}."
        )
    return list(manifest.encoders)


def _describe(report: Status, snapshot: Snapshot) -> None:
    manifest, folder = snapshot.manifest, snapshot.folder
    report.version, report.source, report.skipped = (
        manifest.version,
        manifest.source,
        manifest.skipped,
    )
    report.episodes, report.frames = len(snapshot.uids), int(snapshot.lengths.sum())
    report.encoders = {name: entry.recipe for name, entry in manifest.encoders.items()}
    for name, stream in manifest.streams.items():
        for key in stream.keys(name):
            rows = snapshot.rows(key)
            report.streams[key] = {
                "encoder": stream.encoder,
                "kind": stream.kind,
                "dtype": rows.spec.dtype,
                "shape": list(rows.spec.shape),
                "episodes": int(rows.present.sum()),
                "rows": rows.count,
                "bytes": rows.nbytes,
            }
        if len(lacking := np.flatnonzero(~rows.present)):
            if stream.encoder:
                report.problems.append(rows.describe_lack(lacking) + ".")
            else:
                report.notes.append(f"The column {name} has no rows for {snapshot.name(lacking)}.")
        for shard in stream.shards:
            try:
                folder.open_shard(stream, shard)
            except CacheError as error:
                report.problems.append(str(error))
    if skipped := {skip["episode"] for skip in manifest.skipped}:
        report.notes.append(
            f"--skip-bad left out {text.episode_list(skipped, manifest.unit)}; the first because "
            f"{manifest.skipped[0]['reason']}."
        )
    if unselected := len(folder.unselected_names(manifest)):
        report.notes.append(f"--episodes left out {text.count(unselected, manifest.unit)}.")
    if len(departed := np.flatnonzero(snapshot.table["departed"])):
        report.notes.append(
            f"The source no longer has {snapshot.name(departed)}, kept until --prune."
        )


def _check_encoder(
    report: Status,
    folder: CacheDir,
    manifest: Manifest,
    name: str,
    given: str | os.PathLike[str] | None,
    digest_cache: DigestCache,
) -> None:
    entry = manifest.encoders[name]
    if given is None:
        spec = EncoderSpec.from_location(entry.hint, folder.path, fetch=False)
    else:
        spec = EncoderSpec.like(entry.hint, folder.path, given)
    if spec is None or spec.lacks_files(entry.hint):
        where = "was a Python object" if "object" in entry.hint else "is not where it was"
        report.unchecked.append(f"The encoder of {name}: it {where}.")
        return
    now = spec.identity(entry.recipe.get("kind", "frames"), digest_cache)
    if differences := recipe_differences({key: entry.recipe.get(key) for key in now}, now):
        report.problems.append(
            f"{name} is stale, as its encoder changed: {'; '.join(differences)}."
        )
        return
    edited = spec.location(folder.path, digest_cache).get("code") != entry.hint.get("code")
    what = "code" if spec.checkpoint else "code and weights"
    trust = "" if spec.checkpoint else " --trust-code"
    report.unchecked.append(
        f"The {what} of {name}{', whose file has been edited' if edited else ''}: "
        f"`latentcache verify --reencode 1{trust}` runs it."
    )


def _check_source(
    report: Status,
    folder: CacheDir,
    manifest: Manifest,
    path: Path,
    digest_cache: DigestCache,
    *,
    progress: bool,
) -> None:
    from latentcache.scan.freshness import source_drift

    try:
        stale, unchecked = source_drift(folder, manifest, path, digest_cache, progress=progress)
    except CacheError:
        raise
    except LatentCacheError as error:
        stale, unchecked = [f"The source cannot be read. {error}"], []
    report.problems += stale
    report.unchecked += unchecked
