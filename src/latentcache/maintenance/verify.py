"""`verify`: read every byte of a cache, and on request encode some episodes again."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentcache._util import text
from latentcache._util.paths import absolute
from latentcache._util.progress import track
from latentcache._util.types import Json
from latentcache.encoders.settings import Fit, Interpolation, Padding, Precision, Settings
from latentcache.encoders.spec import EncoderLike, EncoderSpec
from latentcache.errors import (
    CacheError,
    MismatchError,
    UsageError,
    explain_disk_errors,
    require_whole,
)
from latentcache.maintenance.status import encoder_names
from latentcache.scan.location import source_path
from latentcache.store import atomic
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.shards import is_sound
from latentcache.store.snapshot import Snapshot
from latentcache.store.tensorfile import TensorFile

if TYPE_CHECKING:
    import torch

    from latentcache.encoders.loaded import LoadedEncoder


@dataclass(kw_only=True)
class Verification:
    version: int | None
    """None without a cache."""
    files: int = 0
    bytes: int = 0
    reencoded: list[Json] = field(default_factory=list)
    """For each comparison: `key`, `episode`, `absolute_error`, `relative_error` and `ok`."""
    against: list[Json] = field(default_factory=list)
    """For the reference's text and video: `part`, both errors, `ok` and the `cause`, if found."""
    repaired: dict[str, list[int]] = field(default_factory=dict)
    """By mended stream, the episodes that were made again."""
    problems: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    cache: str | os.PathLike[str] | None = None,
    *,
    reencode: int = 0,
    repair: bool = False,
    against: str | os.PathLike[str] | None = None,
    name: str | None = None,
    source: str | os.PathLike[str] | None = None,
    encoder: EncoderLike | None = None,
    args: Mapping[str, Any] | None = None,
    fit: Fit = "stretch",
    interpolation: Interpolation | None = None,
    text_padding: Padding | None = None,
    precision: Precision = "float32",
    tolerance: float | None = None,
    device: "str | torch.device" = "auto",
    trust_code: bool = False,
    progress: bool = True,
) -> Verification:
    """Check every file's checksum.

    With `repair`, make the damaged episodes' rows again, and no others.
    With `reencode`, also run each encoder's canary, encode that many episodes again, and compare.
    With `against`, reproduce that lingbot-va latent file by the cache's recipe, to a relative
    error of `tolerance`. That needs no cache, given an `encoder`: `fit`, `interpolation`,
    `text_padding` and `precision` are then as for `encode`, and the reference decides the rest.
    `source`, `encoder` and `args` say where things are now, and `name` picks one encoder.
    """
    require_whole(0, reencode=reencode)
    given = Settings(
        fit=fit, interpolation=interpolation, text_padding=text_padding, precision=precision
    )
    if not (reencode or against or repair) and (name or source or encoder is not None or args):
        raise UsageError("--as, --source, --encoder and --arg apply to --reencode N or --repair.")
    if tolerance is not None and not (against and tolerance >= 0):
        raise UsageError("--tolerance is a relative error for --against FILE. Give both.")
    if cache is None:
        if not against or encoder is None or reencode or repair:
            raise UsageError("Name a cache, or give only --against FILE and --encoder WAN_FOLDER.")
        from latentcache.maintenance.wan_reference import check_settings

        spec, path = EncoderSpec.parse(encoder, args), absolute(source) if source else None
        parts, problems = check_settings(absolute(against), spec, given, path, device, tolerance)
        return Verification(version=None, against=parts, problems=problems)
    if given.non_default():
        raise UsageError(
            f"A cache has its own {text.listing(given.non_default())}. Leave out either."
        )
    folder = CacheDir(cache)
    with explain_disk_errors(folder.path):
        manifest = folder.published()
        report = Verification(version=manifest.version)
        damaged = _check_files(report, folder, manifest, progress=progress)

        @lru_cache(1)
        def load(each: str) -> "LoadedEncoder":
            from latentcache.pipeline.identity import load_verified_encoder

            is_meant = each in encoder_names(
                manifest, name, one=encoder is not None and not against
            )
            return load_verified_encoder(
                folder,
                manifest,
                each,
                encoder=encoder if is_meant else None,
                args=dict(args or {}) if is_meant else None,
                device=device,
                trust_code=trust_code,
            )

        if repair:
            from latentcache.maintenance.repair import repair as mend

            names = [
                n
                for n, stream in manifest.streams.items()
                if damaged & {*folder.shard_paths(stream)}
            ]
            where = source_path(folder, manifest, source)
            remade = mend(folder.path, damaged, where, load, progress=progress)
            if repaired := {each: remade.get(each, []) for each in names}:
                manifest = folder.published()
                report = Verification(version=manifest.version, repaired=repaired)
                _check_files(report, folder, manifest, progress=progress)
        if not (reencode or against) or report.problems:
            return report
        from latentcache.maintenance.reencode import compare
        from latentcache.maintenance.wan_reference import check_recipe

        path = source_path(folder, manifest, source)
        for each in _names(manifest, name, given=encoder is not None, only_wan=bool(against)):
            try:
                loaded = load(each)
            except MismatchError as error:
                report.problems.append(str(error))
                continue
            if reencode:
                snapshot = Snapshot(folder, manifest)
                compared, problems = compare(
                    snapshot, each, loaded, path, reencode, progress=progress
                )
                report.reencoded += compared
                report.problems += problems
            if against:
                report.against, problems = check_recipe(
                    absolute(against), manifest, each, loaded, path, tolerance
                )
                report.problems += problems
    return report


def _names(manifest: Manifest, name: str | None, *, given: bool, only_wan: bool) -> list[str]:
    if not manifest.encoders:
        raise UsageError("This cache has no encoder to run. Leave out --reencode and --against.")
    names = encoder_names(manifest, name, one=given and not only_wan)
    if not only_wan:
        return names
    wan = {s.encoder for s in manifest.streams.values() if s.reads.get("step")}.intersection(names)
    if len(wan) != 1:
        raise UsageError(
            f"--against takes one Wan encoder, and {text.listing(names)} has {len(wan)}. Encode "
            "with a Wan folder, or choose one with --as."
        )
    return [str(wan.pop())]


def _check_files(
    report: Verification, folder: CacheDir, manifest: Manifest, *, progress: bool
) -> set[Path]:
    """Returns the damaged shards, if the tables that mending them needs are whole."""
    for table in dict.fromkeys(manifest.tables()):
        report.files += 1
        try:
            report.bytes += sum(column.nbytes for column in folder.read_table(table).values())
        except CacheError as error:
            report.problems.append(str(error))
    tables_whole, damaged = report.ok, set[Path]()
    shards = [(n, s, at) for n, s in manifest.streams.items() for at in range(len(s.shards))]
    with track("Verifying", len(shards), "shards", progress=progress) as advance:
        for name, stream, position in shards:
            before = len(report.problems)
            report.files += 1
            report.bytes += stream.shards[position].nbytes
            try:
                file = folder.open_shard(stream, stream.shards[position])
            except CacheError as error:
                report.problems.append(f"{name}: {error}")
            else:
                if not atomic.is_intact(file.path):
                    where = (
                        _locate(folder, manifest, stream, position, file) if tables_whole else ""
                    )
                    report.problems.append(
                        f"{name}: the checksum of {file.path} fails{where}. Copy it again, or "
                        "mend it with --repair."
                    )
            if tables_whole and len(report.problems) > before:
                damaged.add(folder.shard_path(stream.lineage, stream.shards[position].digest))
            advance(1)
    return damaged


def _locate(
    folder: CacheDir, manifest: Manifest, stream: Stream, position: int, file: TensorFile
) -> str:
    """Name the episodes whose rows are damaged."""
    snapshot = Snapshot(folder, manifest)
    numbers = dict(zip(snapshot.uids.tolist(), snapshot.numbers.tolist(), strict=True))
    damaged = [
        numbers[uid]
        for uid, (shard, block) in folder.read_index(stream).items()
        if shard == position and uid in numbers and not is_sound(file, block, stream.tensors)
    ]
    return f", in {text.episode_list(damaged, manifest.unit)}" if damaged else ""
