"""`status` lists what a cache holds, and checks that it is complete and current.

Nothing here loads a model or imports torch.
"""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.types import Json
from latentcache.encoders.recipes import recipe_differences
from latentcache.encoders.spec import EncoderLike, EncoderSpec
from latentcache.errors import CacheError, LatentCacheError, UsageError, explain_disk_errors
from latentcache.pipeline import partitions
from latentcache.scan import source_state
from latentcache.scan.location import source_path
from latentcache.store import jobs
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest
from latentcache.store.snapshot import Snapshot

_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Status:
    """What `status` found: the contents of a cache's latest version, and what is wrong with it.

    Example:
        status = lc.status("cache")
        for key, stream in status.streams.items():
            print(key, stream["dtype"], stream["shape"], stream["bytes"])
    """

    path: str
    """The absolute path of the cache's folder."""
    version: int | None = None
    """The number of the latest version, or None until the first job has finished."""
    source: Json = field(default_factory=dict)
    """What the cache records about its dataset, including the `format`, `fps` and `path`."""
    episodes: int = 0
    """The number of episodes in the cache."""
    frames: int = 0
    """The total number of frames in those episodes."""
    streams: dict[str, Json] = field(default_factory=dict)
    """For each key: its `encoder` (None for a column), its `kind`, the `dtype` and `shape` of one
    row, the number of `episodes` that have it, its number of `rows`, and its size in `bytes`."""
    encoders: dict[str, Json] = field(default_factory=dict)
    """Each encoder's recipe, by the encoder's name."""
    skipped: list[Json] = field(default_factory=list)
    """For each episode that `skip_bad` left out: its `episode` number, its `name`, the `reason`,
    and the `encoder` whose job skipped it."""
    running: list[Json] = field(default_factory=list)
    """For each running job: its encoder's `name`, and its latest line of `progress`."""
    problems: list[str] = field(default_factory=list)
    """A message for everything that is unfinished, partial, stale or damaged."""
    unchecked: list[str] = field(default_factory=list)
    """A message for everything that could not be checked, such as a dataset that has moved."""
    notes: list[str] = field(default_factory=list)
    """A message for everything that was left out or kept on purpose, and so is no problem."""

    @property
    def ok(self) -> bool:
        """Whether there are no `problems`. What is `unchecked` does not count as one."""
        return not self.problems


def status(
    cache: str | os.PathLike[str],
    *,
    source: str | os.PathLike[str] | None = None,
    encoder: str | os.PathLike[str] | None = None,
    name: str | None = None,
    progress: bool = True,
) -> Status:
    """List what a cache holds, and check whether its dataset or its encoders' files have changed.

    This also finds unfinished jobs, and shards that are missing or truncated. It loads no model
    and does not check the shards' checksums, so use `verify` to find damaged rows, or changes in
    what an encoder's code computes. What is wrong is reported in the result, and is not raised.

    Args:
        cache: The cache's folder.
        source: The dataset's path or Hub address, if it has moved. By default, the path that the
            cache remembers is used.
        encoder: The encoder's folder, Hub name or `file.py:factory`, if it has moved. By default,
            the location that the cache remembers is used. If the cache has several encoders, say
            which one this is with `name`.
        name: The name of the one encoder whose files to check. By default, all are checked.
        progress: Whether to show progress on stderr while the dataset is read.

    Returns:
        The contents of the latest version, the problems, and what could not be checked.

    Raises:
        CacheError: If there is no cache at that path, or its manifest or a table is damaged.
        NotFoundError: If the cache has no encoder called `name`.
        UsageError: If `source` does not exist, or `encoder` needs a `name`.
        EncoderError: If `encoder` names no encoder.

    Example:
        status = lc.status("cache")
        if not status.ok:
            print(status.problems)
    """
    folder = CacheDir(cache)
    result = Status(path=str(folder.path))
    with explain_disk_errors(folder.path):
        folder.require()
        _check_jobs(result, folder)
        if (manifest := folder.latest()) is None:
            result.problems.append("Nothing is published yet, so the cache cannot be opened.")
            return result
        snapshot = Snapshot(folder, manifest)
        _describe_version(result, snapshot)
        names = select_encoders(manifest, name, exactly_one=encoder is not None)
        path = source_path(folder, manifest, source, progress=progress)
        if (hub := manifest.about("hub")) and source is None:
            result.unchecked.append(f"Later commits on the Hub: give --source {hub}.")
        unchanged = source_state.source_unchanged(folder, manifest, path)
        # The saved digests can be large, so they are read only if one of the checks needs them.
        digests = DigestCache(folder.read_note("digests") if names or not unchanged else {})
        for encoder_name in names:
            _check_encoder(result, snapshot, encoder_name, encoder, digests)
        if not path.exists():
            result.unchecked.append(f"The source: it is not at {path}. Give --source.")
        elif not unchanged:
            _check_source(result, snapshot, path, digests, progress=progress)
    return result


def select_encoders(manifest: Manifest, name: str | None, *, exactly_one: bool) -> list[str]:
    """Return the full name of the encoder called `name`, or else the names of all encoders.

    Pass `exactly_one` if the user gave an encoder's location, which can stand for only one.
    """
    if name is not None:
        return [text.resolve(name, manifest.encoders, "encoder")]
    if exactly_one and len(manifest.encoders) != 1:
        raise UsageError(
            f"Say which encoder --encoder stands for, with --as: {text.listing(manifest.encoders)}."
        )
    return list(manifest.encoders)


def _check_jobs(result: Status, folder: CacheDir) -> None:
    """Report the jobs and partitions that are running or were interrupted."""
    for job in jobs.unfinished(folder.path):
        if job.is_running():
            progress_line = f"\n    {job.progress}" if job.progress else ""
            result.problems.append(f"A build is running: {job.command}{progress_line}")
            result.running.append({"name": job.name, "progress": job.progress})
        else:
            remedy = f" (`latentcache drop CACHE {job.name}` abandons it)" if job.name else ""
            result.problems.append(f"A build is unfinished{remedy}. Run: {job.command}")
    result.problems += partitions.describe_unfinished(folder)


def _describe_version(result: Status, snapshot: Snapshot) -> None:
    """Report what a version holds, which rows it lacks, and which shards cannot be opened."""
    folder, manifest = snapshot.folder, snapshot.manifest
    result.version = manifest.version
    result.source = manifest.source
    result.skipped = manifest.skipped
    result.episodes, result.frames = len(snapshot.uids), int(snapshot.lengths.sum())
    result.encoders = {name: entry.recipe for name, entry in manifest.encoders.items()}
    for name, stream in manifest.streams.items():
        for key in stream.keys(name):
            stored = snapshot.stored_key(key)
            result.streams[key] = {
                "encoder": stream.encoder,
                "kind": stream.kind,
                "dtype": stored.spec.dtype,
                "shape": list(stored.spec.shape),
                "episodes": int(stored.present.sum()),
                "rows": stored.count,
                "bytes": stored.nbytes,
            }
        # All keys of a stream have rows for the same episodes, so the last key stands for all.
        if len(missing := np.flatnonzero(~stored.present)):
            if stream.encoder:
                result.problems.append(stored.describe_missing(missing) + ".")
            else:
                result.notes.append(
                    f"The column {name} has no rows for {snapshot.name_episodes(missing)}."
                )
        for shard in stream.shards:
            try:
                folder.open_shard(stream, shard)
            except CacheError as error:
                result.problems.append(str(error))
    if skipped := {skip["episode"] for skip in manifest.skipped}:
        result.notes.append(
            f"--skip-bad left out {text.episode_list(skipped, manifest.unit)}; the first because "
            f"{manifest.skipped[0]['reason']}."
        )
    if unselected := len(folder.unselected_names(manifest)):
        result.notes.append(f"--episodes left out {text.count(unselected, manifest.unit)}.")
    if len(gone := np.flatnonzero(snapshot.table["departed"])):
        result.notes.append(
            f"The source no longer has {snapshot.name_episodes(gone)}, kept until --prune."
        )


def _check_encoder(
    result: Status, snapshot: Snapshot, name: str, given: EncoderLike | None, digests: DigestCache
) -> None:
    """Compare an encoder's files with its recipe. `given` replaces its recorded location."""
    cache, entry = snapshot.folder.path, snapshot.manifest.encoders[name]
    if given is None:
        spec = EncoderSpec.from_location(entry.hint, cache, fetch=False)
    else:
        spec = EncoderSpec.parse_with_stored_args(entry.hint, cache, given)
    if spec is None or spec.lacks_files(entry.hint):
        reason = "was a Python object" if "object" in entry.hint else "is not where it was"
        result.unchecked.append(f"The encoder of {name}: it {reason}.")
        return
    current = spec.identity(entry.recipe.get("kind", "frames"), digests)
    if changes := recipe_differences({key: entry.recipe.get(key) for key in current}, current):
        result.problems.append(f"{name} is stale, as its encoder changed: {'; '.join(changes)}.")
        return
    # Only running the canary can show whether the code still computes the same latents.
    is_edited = spec.location(cache, digests).get("code") != entry.hint.get("code")
    what = "code" if spec.checkpoint else "code and weights"
    trust_flag = "" if spec.checkpoint else " --trust-code"
    result.unchecked.append(
        f"The {what} of {name}{', whose file has been edited' if is_edited else ''}: "
        f"`latentcache verify --reencode 1{trust_flag}` runs it."
    )


def _check_source(
    result: Status, snapshot: Snapshot, path: Path, digests: DigestCache, *, progress: bool
) -> None:
    """Scan the dataset at `path`, and report how it differs from what was encoded."""
    from latentcache.scan.freshness import source_changes

    _log.info("The files of %s may have changed, so its episodes are scanned", path)
    folder, manifest = snapshot.folder, snapshot.manifest
    try:
        stale, unchecked = source_changes(folder, manifest, path, digests, progress=progress)
    except CacheError:
        raise  # This is a fault of the cache, and must not be blamed on the source.
    except LatentCacheError as error:
        stale, unchecked = [f"The source cannot be read. {error}"], []
    result.problems += stale
    result.unchecked += unchecked
