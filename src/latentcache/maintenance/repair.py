"""`verify --repair` replaces damaged shards.

The blocks whose checksums are still right are copied out of a damaged shard. The others are
rebuilt from the source, and all are then packed into a new shard.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from latentcache._util import text
from latentcache.errors import CacheError, SourceError
from latentcache.pipeline.plan import Task
from latentcache.pipeline.worker.writer import RowWriter
from latentcache.scan.diff import SourceDiff
from latentcache.scan.freshness import diff_against_source
from latentcache.scan.scanner import SourceChanged
from latentcache.store import jobs, parts
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Shard, Stream
from latentcache.store.shards import ShardWriter, block_is_intact, read_block
from latentcache.store.tables import text_digest, texts_of
from latentcache.store.tensorfile import TensorFile

if TYPE_CHECKING:
    from latentcache.encoders.loaded import LoadedEncoder

_log = logging.getLogger(__name__)

_LoadEncoder = Callable[[str], "LoadedEncoder"]
"""Loads one of the cache's encoders, given its name."""
_JOB_NAME = ".repair"
"""Other jobs are named after their encoder, and no encoder can have this name."""


class _DirWithDamagedShards(CacheDir):
    """A cache that refuses to open the shards known to be damaged, so that none is reused."""

    def __init__(self, path: Path, damaged: set[Path]) -> None:
        super().__init__(path)
        self.damaged_shards = damaged

    def open_shard(self, stream: Stream, shard: Shard) -> TensorFile:
        if (path := self.shard_path(stream.lineage, shard.digest)) in self.damaged_shards:
            raise CacheError(f"{path} is damaged. Mend it with `latentcache verify --repair`.")
        return super().open_shard(stream, shard)


def repair_shards(
    cache: Path, damaged: dict[Path, str], source: Path, load: _LoadEncoder, *, progress: bool
) -> dict[str, list[int]]:
    """Repair the shards in `damaged`, which maps each one's path to the name of its stream.

    Return the numbers of the episodes that were rebuilt, for each of those streams.
    """
    folder = _DirWithDamagedShards(cache, set(damaged))
    rebuilt: dict[str, list[int]] = {name: [] for name in damaged.values()}
    try:
        if not damaged:
            return {}
        with jobs.running(cache, _JOB_NAME, ["latentcache", "verify", None, "--repair"]):
            # If another job gets in the way, the stream stays damaged and is tried again.
            while name := _next_damaged_stream(folder, base := folder.published()):
                stream = base.streams[name]
                inputs = {uid: e.block.input for uid, e in folder.read_index(stream).items()}
                _salvage_blocks(folder, stream)
                catalog = parts.BlockCatalog(folder, stream)
                if lost := {uid: digest for uid, digest in inputs.items() if digest not in catalog}:
                    with diff_against_source(folder, base, source, progress=progress) as diff:
                        rebuilt[name] = _rebuild_blocks(diff, name, lost, load, progress=progress)
                    catalog = parts.BlockCatalog(folder, stream)
                with suppress(FileNotFoundError):  # Another job has packed these parts.
                    # The same rows give the same file name, so the new shard may simply replace
                    # the damaged one. The manifest is then still right, and is not published again.
                    repaired = catalog.publish(inputs)
                    folder.damaged_shards -= set(folder.shard_paths(repaired))
                    manifest = replace(base, streams=base.streams | {name: repaired})
                    if repaired == stream or folder.publish(manifest, base):
                        catalog.clear(inputs.values())
        return rebuilt
    finally:
        # A repair that failed or was killed leaves nothing to finish, so it needs no job record.
        jobs.forget_interrupted(cache, _JOB_NAME)


def _next_damaged_stream(folder: _DirWithDamagedShards, base: Manifest) -> str | None:
    """Return the name of a stream to repair. A head reads its parent, so parents come first."""
    for name, stream in sorted(base.streams.items(), key=lambda item: len(item[1].ancestors)):
        if folder.damaged_shards.intersection(folder.shard_paths(stream)):
            return name
    return None


def _salvage_blocks(folder: _DirWithDamagedShards, stream: Stream) -> None:
    """Copy the intact blocks of a stream's damaged shards into parts."""
    parts.discard_damaged_parts(folder, stream.encoder)
    parts.write_owner(folder, stream)
    entries = sorted(set(folder.read_index(stream).values()), key=lambda entry: entry.block.start)
    for position, path in enumerate(folder.shard_paths(stream)):
        if path not in folder.damaged_shards:
            continue
        intact = []
        # If the file is missing or its header is damaged, all of its blocks are lost.
        with suppress(FileNotFoundError, ValueError, KeyError):
            file = TensorFile(path, whole=False)
            blocks = (block for shard, block in entries if shard == position)
            intact = [block for block in blocks if block_is_intact(file, block, stream.tensors)]
        _log.info("Salvaging %d intact blocks from %s", len(intact), path)
        if intact:
            writer = ShardWriter(folder.parts / stream.lineage, stream.tensors)
            for block in intact:
                writer.add(block, read_block(file, block, stream.tensors))
            writer.finish()


def _rebuild_blocks(
    diff: SourceDiff, name: str, lost: dict[int, str], load: _LoadEncoder, *, progress: bool
) -> list[int]:
    """Encode or copy a stream's lost blocks again, into parts, and return the episodes' numbers.

    `lost` has the input digest of each lost block, by the uid of its episode.
    """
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

                run_tasks(load(encoder), diff, list(tasks.values()), writer, progress=progress)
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
