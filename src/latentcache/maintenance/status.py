"""`status` lists what a cache holds, and checks that it is complete and current.

Nothing here loads a model, imports torch or writes to a local cache.
"""

import logging
import os
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.paths import url_scheme
from latentcache._util.types import Json
from latentcache.encoders.code_files import edited_files
from latentcache.encoders.spec import EncoderLike, EncoderSpec, describe_encoder
from latentcache.errors import CacheError, LatentCacheError, UsageError, explain_disk_errors
from latentcache.maintenance.garbage import describe_garbage
from latentcache.pipeline import partitions
from latentcache.pipeline.update_commands import update_commands
from latentcache.remote import find_folder
from latentcache.scan import encoder_files, freshness
from latentcache.scan.diff import diff_source
from latentcache.scan.freshness import SourceChanges
from latentcache.scan.location import reopen, source_path
from latentcache.scan.source_state import source_unchanged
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
    """The absolute path of the cache's folder, or the URL that was given."""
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
    commands: list[str] = field(default_factory=list)
    """The commands that bring partial or stale latents up to date, in the order to run them. For
    an encoder that was a Python object, a phrase names the call to repeat."""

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
        cache: The cache's folder, or the URL of a cache that was pushed.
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
    folder, is_remote = find_folder(cache), bool(url_scheme(cache))
    result = Status(path=os.fspath(cache) if is_remote else str(folder.path))
    with explain_disk_errors(folder.path):
        folder.require()
        _check_jobs(result, folder)
        if (manifest := folder.latest()) is None:
            result.problems.append("Nothing is published yet, so the cache cannot be opened.")
            return result
        path = source_path(folder, manifest, source, progress=progress)
        # This comes first, so that the list of files and the tables are not in memory at once.
        is_unchanged = path.exists() and source_unchanged(folder, manifest, path)
        snapshot = Snapshot(folder, manifest)
        partial = _describe_version(result, snapshot)
        result.notes += (
            _describe_mirror(folder, manifest) if is_remote else describe_garbage(folder)
        )
        names = select_encoders(manifest, name, exactly_one=encoder is not None)
        if (hub := manifest.about("hub")) and source is None:
            result.unchecked.append(f"Later commits on the Hub: give --source {hub}.")
        replaced = [n for n in names if _check_encoder(result, snapshot, n, encoder)]
        changes = SourceChanges()
        if not is_unchanged:
            changes = _check_source(snapshot, path, progress=progress)
        departed = freshness.describe_departed(snapshot, np.arange(len(snapshot.uids)))
        result.problems += [*changes.problems, *departed]
        result.unchecked += changes.unchecked
        result.notes += changes.repaired
        stale = list(manifest.encoders) if changes.needs_encoding or changes.repaired else partial
        if not is_remote and (stale or replaced or departed or changes.stale or changes.gained):
            result.commands = update_commands(
                snapshot,
                path,
                stale=stale,
                replaced=replaced,
                prune=bool(changes.gone or departed),
                episodes=changes.episodes,
            )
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


def _describe_version(result: Status, snapshot: Snapshot) -> list[str]:
    """Report what a version holds, which rows it lacks, and which shards cannot be opened.

    Returns the names of the encoders that lack rows.
    """
    folder, manifest, partial = snapshot.folder, snapshot.manifest, []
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
                partial.append(stream.encoder)
                result.problems.append(
                    f"{stored.key} is partial: its rows for {snapshot.name_episodes(missing)} were "
                    "never made, or were withdrawn."
                )
            else:
                result.notes.append(
                    f"The column {name} has no rows for {snapshot.name_episodes(missing)}."
                )
        for shard in stream.shards:
            try:
                if folder.is_fetched(stream, shard):
                    folder.open_shard(stream, shard)
            except CacheError as error:
                result.problems.append(str(error))
    if skipped := {skip["episode"] for skip in manifest.skipped}:
        result.notes.append(
            f"--skip-bad left out {text.episode_list(skipped, manifest.unit)}; the first because "
            f"{text.one_line(manifest.skipped[0]['reason'])}."
        )
    if unselected := len(folder.unselected_names(manifest)):
        by_trainer = any("command" in entry.hint for entry in manifest.encoders.values())
        cause = "The training runs" if by_trainer else "--episodes"
        result.notes.append(f"{cause} left out {text.count(unselected, manifest.unit)}.")
    return partial


def _describe_mirror(folder: CacheDir, manifest: Manifest) -> list[str]:
    """Return a sentence on how much of a remote cache is on this machine."""
    shards = [(stream, shard) for stream in manifest.streams.values() for shard in stream.shards]
    fetched = text.size(sum(s.nbytes for stream, s in shards if folder.is_fetched(stream, s)))
    total = text.size(sum(shard.nbytes for _, shard in shards))
    return [f"{fetched} of its {total} have been downloaded to {folder.path}."]


def _check_encoder(
    result: Status, snapshot: Snapshot, name: str, given: EncoderLike | None
) -> bool:
    """Compare an encoder's files with its recipe, and return whether they differ.

    `given` replaces the encoder's recorded location.
    """
    folder, entry = snapshot.folder, snapshot.manifest.encoders[name]
    for precision in sorted(set(entry.hint.get("precision", {}).values())):
        result.notes.append(f"The model of {name} computes in {precision} by itself.")
    # Only running the encoder can show whether edited code still computes the same latents.
    edited = [file.name for file in edited_files(entry.hint, folder.path, DigestCache())]
    edits = f", whose file has been edited ({text.listing(edited)})" if edited else ""
    if given is None:
        spec = EncoderSpec.from_location(entry.hint, folder.path, fetch=False)
    else:
        spec = EncoderSpec.parse_with_stored_args(entry.hint, folder.path, given)
    if spec is None or spec.lacks_files(entry.hint):
        reason = "was a Python object" if "object" in entry.hint else "is not where it was"
        if entry.is_foreign:
            reason = f"was {describe_encoder(entry.hint)} on another machine. "
            reason += "`latentcache verify --reencode 1` tests your copy"
        if command := entry.hint.get("command"):
            reason = f"belongs to a training run, and `latentcache {command}` checks it each time"
        result.unchecked.append(f"The encoder of {name}{edits}: it {reason}.")
        return False
    digests = DigestCache(encoder_files.known_digests(folder, name))
    if changes := encoder_files.encoder_changes(spec, entry.recipe, digests):
        result.problems.append(freshness.describe_stale_encoder(name, changes))
        return True
    what = "code" if spec.checkpoint else "code and weights"
    trust_flag = "" if spec.checkpoint else " --trust-code"
    result.unchecked.append(
        f"The {what} of {name}{edits}: `latentcache verify --reencode 1{trust_flag}` runs it."
    )
    return False


def _check_source(snapshot: Snapshot, path: Path, *, progress: bool) -> SourceChanges:
    """Find out how the dataset at `path` differs from what was encoded."""
    folder, manifest = snapshot.folder, snapshot.manifest
    if not path.exists():
        cause = (
            "it was on another machine" if manifest.has_foreign_source else f"it is not at {path}"
        )
        return SourceChanges(unchecked=[f"The source: {cause}. Give --source."])
    _log.info("The files of %s may have changed, so its episodes are scanned", path)
    digests = DigestCache(folder.read_note("digests"))
    try:
        opened = reopen(manifest, path)
        with closing(opened.source) as source:
            diff = diff_source(folder, manifest, source, digests, progress=progress)
            changes = freshness.describe_changes(diff, opened.stats)
            repaired = freshness.repaired_episodes(diff)
    except CacheError:
        raise  # This is a fault of the cache, and must not be blamed on the source.
    except LatentCacheError as error:
        return SourceChanges(faults=[f"The source cannot be read. {error}"])
    if repaired:
        which = text.episode_list(repaired, manifest.unit)
        changes.repaired.append(f"The source can now give {which}, which --skip-bad left out.")
        changes.episodes |= repaired
    return changes
