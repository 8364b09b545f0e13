"""`verify`: read every byte of a cache, and on request encode some episodes again."""

import os
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from latentcache import text
from latentcache.encoders.origin import EncoderLike
from latentcache.errors import (
    CacheError,
    MismatchError,
    UsageError,
    explain_disk_errors,
    require_whole,
)
from latentcache.pipeline.status import encoder_names, source_path
from latentcache.progress import track
from latentcache.store import files
from latentcache.store.folder import Folder
from latentcache.store.manifest import Json, Manifest, Stream
from latentcache.store.shards import ChecksumError, read_block
from latentcache.store.snapshot import Snapshot
from latentcache.store.tensorfile import TensorFile

if TYPE_CHECKING:
    import torch


@dataclass(kw_only=True)
class Verification:
    version: int
    files: int = 0
    bytes: int = 0
    reencoded: list[Json] = field(default_factory=list)
    """For each comparison: `key`, `episode`, `absolute_error`, `relative_error` and `ok`."""
    problems: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    cache: str | os.PathLike[str],
    *,
    reencode: int = 0,
    name: str | None = None,
    source: str | os.PathLike[str] | None = None,
    encoder: EncoderLike | None = None,
    args: Mapping[str, Any] | None = None,
    device: "str | torch.device" = "auto",
    trust_code: bool = False,
    progress: bool = True,
) -> Verification:
    """Check every file's checksum.

    With `reencode`, also run each encoder's canary, encode that many episodes again, and compare.
    `source`, `encoder` and `args` say where things are now, and `name` picks one encoder.
    """
    require_whole(0, reencode=reencode)
    if not reencode and (name or source or encoder is not None or args):
        raise UsageError("--as, --source, --encoder and --arg apply to --reencode N. Add it.")
    folder = Folder(cache)
    with explain_disk_errors(folder.path):
        manifest = folder.published()
        report = Verification(version=manifest.version)
        _check_files(report, folder, manifest, show=progress)
        if not reencode or report.problems:
            return report
        if not manifest.encoders:
            raise UsageError(f"{folder.path} has no encoder to run. Leave out --reencode.")
        from latentcache.pipeline.identity import restore_kit
        from latentcache.pipeline.reencode import compare

        path = source_path(folder, manifest, source)
        for each in encoder_names(manifest, name, one=encoder is not None):
            try:
                loaded = restore_kit(
                    folder,
                    manifest,
                    each,
                    encoder=encoder,
                    args=dict(args or {}),
                    device=device,
                    trust_code=trust_code,
                )
            except MismatchError as error:
                report.problems.append(str(error))
                continue
            snapshot = Snapshot(folder, manifest)
            compared, problems = compare(snapshot, each, loaded, path, reencode, show=progress)
            report.reencoded += compared
            report.problems += problems
    return report


def _check_files(report: Verification, folder: Folder, manifest: Manifest, *, show: bool) -> None:
    for table in dict.fromkeys(manifest.tables()):
        report.files += 1
        try:
            report.bytes += sum(column.nbytes for column in folder.read_table(table).values())
        except CacheError as error:
            report.problems.append(str(error))
    tables_whole = report.ok
    shards = [(n, s, at) for n, s in manifest.streams.items() for at in range(len(s.shards))]
    with track("Verifying", len(shards), "shards", show=show) as advance:
        for name, stream, position in shards:
            report.files += 1
            report.bytes += stream.shards[position].nbytes
            try:
                file = folder.open_shard(stream, stream.shards[position])
            except CacheError as error:
                report.problems.append(f"{name}: {error}")
            else:
                if not files.is_intact(file.path):
                    where = (
                        _locate(folder, manifest, stream, position, file) if tables_whole else ""
                    )
                    report.problems.append(
                        f"{name}: the checksum of {file.path} fails{where}. Copy it again, or "
                        "delete that file and rerun the command that made the cache."
                    )
            advance(1)


def _locate(
    folder: Folder, manifest: Manifest, stream: Stream, position: int, file: TensorFile
) -> str:
    """Name the episodes whose rows are damaged."""
    snapshot = Snapshot(folder, manifest)
    numbers = dict(zip(snapshot.uids.tolist(), snapshot.numbers.tolist(), strict=True))
    damaged = []
    for uid, (shard, block) in folder.read_index(stream).items():
        try:
            if shard == position and uid in numbers:
                deque(read_block(file, block, stream.tensors), maxlen=0)
        except ChecksumError:
            damaged.append(numbers[uid])
    return f", in {text.episode_list(damaged, manifest.unit)}" if damaged else ""
