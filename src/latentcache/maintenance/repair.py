"""`verify --repair`: keep every block whose checksum holds, and make the others again."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from latentcache._util import text
from latentcache.errors import CacheError, SourceError
from latentcache.pipeline.tasks import Task
from latentcache.pipeline.worker.writer import RowWriter
from latentcache.scan.diff import SourceDiff
from latentcache.scan.freshness import diff_against_source
from latentcache.scan.scanner import SourceChanged
from latentcache.store import jobs, parts
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Shard, Stream
from latentcache.store.shards import ShardWriter, is_sound, read_block
from latentcache.store.tensorfile import TensorFile
from latentcache.store.texts import text_digest, texts_of

if TYPE_CHECKING:
    from latentcache.encoders.loaded import LoadedEncoder

JOB = ".repair"
"""Its name among the jobs, which no encoder can have."""


class _DirWithDamagedShards(CacheDir):
    """A cache in which some shards count as lost."""

    def __init__(self, path: Path, damaged: set[Path]) -> None:
        super().__init__(path)
        self.damaged_shards = damaged

    def open_shard(self, stream: Stream, shard: Shard) -> TensorFile:
        if (path := self.shard_path(stream.lineage, shard.digest)) in self.damaged_shards:
            raise CacheError(f"{path} is damaged. Mend it with `latentcache verify --repair`.")
        return super().open_shard(stream, shard)


def repair(
    cache: Path,
    damaged: set[Path],
    source: Path,
    load: Callable[[str], "LoadedEncoder"],
    *,
    progress: bool,
) -> dict[str, list[int]]:
    """Returns the episodes that were made again, by stream. `load` gives an encoder by name."""
    try:
        return (
            _repair(_DirWithDamagedShards(cache, damaged), source, load, progress=progress)
            if damaged
            else {}
        )
    finally:
        jobs.forget_dead(cache, JOB)  # It leaves nothing that has to be finished.


def _repair(
    folder: _DirWithDamagedShards,
    source: Path,
    load: Callable[[str], "LoadedEncoder"],
    *,
    progress: bool,
) -> dict[str, list[int]]:
    damaged, remade = folder.damaged_shards, dict[str, list[int]]()
    with jobs.running(folder.path, JOB, ["latentcache", "verify", None, "--repair"]):
        while name := _next_stream(folder, base := folder.published()):
            stream = base.streams[name]
            inputs = {uid: entry.block.input for uid, entry in folder.read_index(stream).items()}
            parts.discard_damaged_parts(folder, stream.encoder)
            _salvage(folder, stream)
            stock = parts.BlockCatalog(folder, stream)
            if lacking := {uid: own for uid, own in inputs.items() if own not in stock}:
                remade[name] = _remake(folder, base, name, lacking, source, load, progress=progress)
                stock = parts.BlockCatalog(folder, stream)
            with suppress(FileNotFoundError):  # Another job has packed these parts.
                # The same rows give the same file, which then takes the damaged one's place.
                mended = stock.publish(inputs)
                damaged -= {*folder.shard_paths(mended)}
                version = replace(base, streams=base.streams | {name: mended})
                if mended == stream or folder.publish(version, base):
                    stock.clear(inputs.values())
    return remade


def _next_stream(folder: _DirWithDamagedShards, base: Manifest) -> str | None:
    """Parents come before their heads."""
    for name, stream in sorted(base.streams.items(), key=lambda item: len(item[1].ancestors)):
        if folder.damaged_shards & {*folder.shard_paths(stream)}:
            return name
    return None


def _salvage(folder: _DirWithDamagedShards, stream: Stream) -> None:
    """Copy the sound blocks of its damaged shards into parts."""
    parts.write_label(folder, stream)
    entries = sorted(set(folder.read_index(stream).values()), key=lambda entry: entry.block.start)
    for position, path in enumerate(folder.shard_paths(stream)):
        if path not in folder.damaged_shards:
            continue
        sound = []
        with suppress(FileNotFoundError, ValueError, KeyError):  # Without a header, all is lost.
            file = TensorFile(path, whole=False)
            blocks = (block for shard, block in entries if shard == position)
            sound = [block for block in blocks if is_sound(file, block, stream.tensors)]
        if sound:
            writer = ShardWriter(folder.parts / stream.lineage, stream.tensors)
            for block in sound:
                writer.add(block, read_block(file, block, stream.tensors))
            writer.finish()


def _remake(
    folder: CacheDir,
    base: Manifest,
    name: str,
    lacking: dict[int, str],
    path: Path,
    load: Callable[[str], "LoadedEncoder"],
    *,
    progress: bool,
) -> list[int]:
    stream = base.streams[name]
    with diff_against_source(folder, base, path, progress=progress) as diff:
        tasks = {task.input: task for task in _tasks(diff, name, set(lacking.values()))}
        lost = [e.number for e in diff.cached if e.uid in lacking and lacking[e.uid] not in tasks]
        if len(tasks) == len(set(lacking.values())):
            sink = RowWriter(folder, diff.source, tasks.values(), finite=(), skip_bad=False)
            try:
                with closing(sink):
                    if stream.encoder:
                        from latentcache.pipeline.worker.task_loop import run_tasks

                        run_tasks(
                            load(stream.encoder), diff, [*tasks.values()], sink, progress=progress
                        )
                    else:
                        sink.copy_columns(tasks.values(), progress=progress)
            except SourceChanged as changed:
                raise SourceError(f"{changed} changed while it was read. Repair again.") from None
            if not (lost := [tasks[own].episode.number for _, own in sink.failures]):
                return sorted({task.episode.number for task in tasks.values()})
    raise SourceError(
        f"{name} cannot be mended, as the source no longer gives what it was made from"
        f"{f', in {text.episode_list(lost, base.unit)}' if lost else ''}. Restore the source, or "
        "delete the damaged shard and run `encode`. The shard's sound rows are kept."
    )


def _tasks(diff: SourceDiff, name: str, inputs: set[str]) -> Iterator[Task]:
    stream = diff.streams[name]
    for found in diff.scanner.found.values():
        if stream.kind == "texts":
            for words in ("", *texts_of(found.tasks, found.segments)):
                if text_digest(words) in inputs:
                    yield Task.for_text(name, stream, found.episode, words)
        elif (own := found.input_digest(stream)) and own in inputs:
            yield Task.for_episode(name, stream, found, own)
