"""`verify --repair` replaces a damaged manifest and damaged tables, and then damaged shards.

The blocks that are still intact somewhere are salvaged, and the others are made again from the
source. Each damaged shard is then written anew, with its blocks in their old order.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from latentcache._util import text
from latentcache.errors import CacheError, SourceError
from latentcache.maintenance import restore, salvage
from latentcache.maintenance.rebuild import needs_rebuild, rebuild_version
from latentcache.pipeline.plan import Task
from latentcache.pipeline.worker.writer import RowWriter
from latentcache.scan.diff import SourceDiff
from latentcache.scan.freshness import diff_against_source
from latentcache.scan.location import SourceLike
from latentcache.scan.scanner import SourceChanged
from latentcache.store import jobs, parts
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Shard, Stream
from latentcache.store.shards import read_receipt
from latentcache.store.tables import IndexEntry, index_to_table, text_digest, texts_of
from latentcache.store.tensorfile import TensorFile

if TYPE_CHECKING:
    from latentcache.encoders.loaded import LoadedEncoder

_LoadEncoder = Callable[[Manifest, str], "LoadedEncoder"]
"""Loads one of the cache's encoders, given a manifest to check it against and its name."""
_JOB_NAME = ".repair"
"""Other jobs are named after their encoder, and no encoder can have this name."""
_MOST_ATTEMPTS = 5


@contextmanager
def repair_job(folder: CacheDir) -> Iterator[None]:
    """Record the repair as a job, so that `gc` deletes nothing meanwhile."""
    try:
        with jobs.running(folder.path, _JOB_NAME, ["latentcache", "verify", None, "--repair"]):
            yield
    finally:
        # A repair that failed or was killed leaves nothing to finish, so it needs no job record.
        jobs.forget_interrupted(folder.path, _JOB_NAME)


def repair_tables(
    folder: CacheDir, source: SourceLike | None, load: _LoadEncoder, *, progress: bool
) -> list[str]:
    """Repair the newest version's files other than its shards, and return a line for each."""
    restored = list(restore.restore_files(folder))
    if needs_rebuild(folder):
        restored.append(rebuild_version(folder, source, progress=progress))
    manifest = folder.published()
    restored += restore.restore_canaries(folder, manifest, load)
    if restore.spare_differs(folder, manifest):
        restored.append(f"Wrote the spare of version {manifest.version} again.")
    restore.write_spare(folder, manifest)
    return restored


def repair_shards(
    folder: CacheDir, damaged: dict[Path, str], source: Path, load: _LoadEncoder, *, progress: bool
) -> dict[str, list[int]]:
    """Repair the shards in `damaged`, which maps each one's path to the name of its stream.

    Return the numbers of the episodes that were rebuilt, for each of those streams.
    """
    remaining = set(damaged)
    rebuilt: dict[str, list[int]] = {name: [] for name in damaged.values()}
    salvage.salvage_version(folder, folder.published(), remaining)
    # Another job may publish first, or pack the salvaged parts. The repair is then tried again.
    for _ in range(_MOST_ATTEMPTS):
        if not (names := _damaged_streams(folder, remaining)):
            return rebuilt
        # The shards that have lost no block come first, since the source may be out of reach.
        lost = {name: _replace_shards(folder, name, remaining) for name in names}
        for name in filter(lost.get, names):
            base = folder.published()
            with diff_against_source(folder, base, source, progress=progress) as diff:
                rebuilt[name] = _rebuild_blocks(diff, name, lost[name], load, progress=progress)
            _replace_shards(folder, name, remaining)
    raise CacheError(f"Other jobs keep changing {folder.path}. Repair it when they have finished.")


def _damaged_streams(folder: CacheDir, damaged: set[Path]) -> list[str]:
    """Return the streams to repair: columns, which need no encoder, and parents before heads."""
    streams = folder.published().streams
    names = (name for name, s in streams.items() if damaged.intersection(folder.shard_paths(s)))
    return sorted(names, key=lambda n: (bool(streams[n].encoder), len(streams[n].ancestors)))


def _replace_shards(folder: CacheDir, name: str, damaged: set[Path]) -> dict[int, str]:
    """Replace each damaged shard of a stream whose blocks are all among the parts.

    The same rows give the same file, which then takes the damaged one's place and leaves `damaged`.
    Otherwise a new version is published. Returns the input digest of each block that is lost, by
    the uid of its episode.
    """
    base = folder.published()
    stream = base.streams[name]
    index, shards, lost = folder.read_index(stream), list(stream.shards), set()
    moved: dict[str, IndexEntry] = {}
    waiting = salvage.damaged_blocks(folder, stream, damaged)
    for position, blocks in waiting.items():
        inputs = dict.fromkeys(block.input for block in blocks)
        with suppress(FileNotFoundError):  # Another job has packed these parts.
            found = salvage.find_blocks(_parts(folder, stream), stream, inputs)
            if missing := inputs.keys() - found.keys():
                lost |= missing
                continue
            ordered = [found[digest] for digest in inputs]
            path = salvage.write_blocks(folder.shards / stream.lineage, stream.tensors, ordered)
            damaged.discard(path)
            rows = sum(block.rows for _, block in ordered)
            shards[position] = Shard(digest=path.stem, nbytes=path.stat().st_size, rows=rows)
            moved |= {b.input: IndexEntry(position, b) for b in read_receipt(TensorFile(path))}
    if tuple(shards) != stream.shards:
        table = index_to_table({uid: moved.get(e.block.input, e) for uid, e in index.items()})
        stream = replace(stream, shards=tuple(shards), index=folder.write_table(table))
        if not folder.publish(replace(base, streams=base.streams | {name: stream}), base):
            moved = {}
    if moved:
        unsaved = {block.input for blocks in waiting.values() for block in blocks} - moved.keys()
        parts.BlockCatalog(folder, stream).clear({e.block.input for e in index.values()} - unsaved)
    return {uid: entry.block.input for uid, entry in index.items() if entry.block.input in lost}


def _parts(folder: CacheDir, stream: Stream) -> list[Path]:
    return salvage.data_files(folder.parts / stream.lineage)


def _rebuild_blocks(
    diff: SourceDiff, name: str, lost: dict[int, str], load: _LoadEncoder, *, progress: bool
) -> list[int]:
    """Encode or copy a stream's lost blocks again, into parts, and return the episodes' numbers.

    `lost` has the input digest of each lost block, by the uid of its episode.
    """
    assert diff.base
    parts.write_owner(diff.folder, diff.streams[name])
    digests = set(lost.values())
    tasks = {task.input: task for task in _tasks_for_inputs(diff, name, digests)}
    if len(tasks) != len(digests):
        changed = [e.number for e in diff.cached if e.uid in lost and lost[e.uid] not in tasks]
        raise _cannot_repair(diff, name, changed)
    writer = RowWriter(diff.folder, diff.source, tasks.values(), finite=(), skip_bad=False)
    try:
        with closing(writer):
            if encoder := diff.streams[name].encoder:
                # This imports torch, which the repair of a column does not need.
                from latentcache.pipeline.worker.task_loop import run_tasks

                loaded = load(diff.base, encoder)
                run_tasks(loaded, diff, list(tasks.values()), writer, progress=progress)
            else:
                writer.copy_columns(tasks.values(), progress=progress)
    except SourceChanged as file:
        raise SourceError(f"{file} changed while it was read. Repair again.") from None
    if failed := [tasks[digest].episode.number for _, digest in writer.failures]:
        raise _cannot_repair(diff, name, failed)
    return sorted({task.episode.number for task in tasks.values()})


def _tasks_for_inputs(diff: SourceDiff, name: str, digests: set[str]) -> Iterator[Task]:
    """Yield a task for each episode or text in the source that has one of these input digests."""
    stream = diff.streams[name]
    for scan in diff.scanner.scans.values():
        if stream.kind == "texts":
            for words in ("", *texts_of(scan.tasks, scan.segments)):
                if text_digest(words) in digests:
                    yield Task.for_text(name, stream, scan.episode, words)
        elif (digest := scan.input_digest(stream)) and digest in digests:
            yield Task.for_episode(name, stream, scan, digest)


def _cannot_repair(diff: SourceDiff, name: str, episodes: list[int]) -> SourceError:
    assert diff.base
    where = f", in {text.episode_list(episodes, diff.base.unit)}" if episodes else ""
    return SourceError(
        f"{name} cannot be mended, as the source no longer gives what it was made from{where}. "
        "Restore the source, or delete the damaged shard and run `encode`. The shard's sound rows "
        "are kept."
    )
