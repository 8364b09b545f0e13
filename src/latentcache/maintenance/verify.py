"""`verify` checks every byte of a cache, and can also repair it and test its encoders.

The modules that run an encoder are imported only when they are needed, so that checking the
checksums does not import torch.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentcache._util import text
from latentcache._util.paths import absolute
from latentcache._util.progress import track
from latentcache._util.types import Json, to_builtin
from latentcache.encoders.settings import Fit, Interpolation, Padding, Precision, Settings
from latentcache.encoders.spec import EncoderLike, EncoderSpec
from latentcache.errors import (
    CacheError,
    MismatchError,
    UsageError,
    explain_disk_errors,
    require_whole,
)
from latentcache.maintenance import restore
from latentcache.maintenance.status import select_encoders
from latentcache.scan.location import source_path
from latentcache.store import atomic, check_log
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Shard, Stream
from latentcache.store.shards import block_is_intact
from latentcache.store.snapshot import Snapshot
from latentcache.store.tensorfile import TensorFile

if TYPE_CHECKING:
    import torch

    from latentcache.encoders.loaded import LoadedEncoder


@dataclass(kw_only=True)
class Verification:
    """What `verify` checked and repaired, and the problems that it found.

    Example:
        result = lc.verify("cache")
        print(f"Checked {result.files} files of version {result.version}: {result.problems}")
    """

    version: int | None
    """The number of the version that was checked, or None if no cache was given."""
    files: int = 0
    """The number of tables and shards that were checked."""
    bytes: int = 0
    """The size of the data in those files."""
    reencoded: list[Json] = field(default_factory=list)
    """With `reencode`, an entry for each key and episode that was compared. It has the `key`, the
    `episode`, the `absolute_error`, the `relative_error`, and whether that is `ok`."""
    against: list[Json] = field(default_factory=list)
    """With `against`, an entry for each `part` of the reference that was compared, "text" or
    "video". It has the `absolute_error`, the `relative_error`, whether the part is `ok`, and the
    `cause` of the error, or None if none was found."""
    repaired: dict[str, list[int]] = field(default_factory=dict)
    """With `repair`, the numbers of the episodes that were encoded or copied again, for each
    stream that was repaired. The list is empty if the damage touched no episode's rows."""
    restored: list[str] = field(default_factory=list)
    """With `repair`, a message for each manifest, table or other file without rows that was
    restored or rebuilt."""
    problems: list[str] = field(default_factory=list)
    """A message for each damaged file and each failed comparison. Repaired damage is not listed."""

    @property
    def ok(self) -> bool:
        """Whether there are no `problems`."""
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
    """Check the checksum of every file in a cache's latest version, and name the damaged episodes.

    Three options add further steps, in this order: `repair`, `reencode` and `against`. The last
    two are skipped while any file is damaged. A failed check is reported in the result, and is
    not raised.

    Args:
        cache: The cache's folder. You can leave it out if you give `against` and `encoder`, to
            check your settings before you encode anything.
        reencode: How many evenly spaced episodes of each stream to encode again and compare with
            the cached rows. They may differ only by as much as rounding explains. Each encoder's
            canary is checked first. The default, 0, skips this step.
        repair: Whether to replace damaged files. The manifest and the tables are restored from the
            cache's spare copy of them, or rebuilt from the shards and the dataset. Only episodes
            whose rows are intact nowhere are encoded again, which needs the unchanged dataset.
        against: A LingBot-VA latent file, or `empty_emb.pt`, to reproduce with a Wan encoder. If
            the latents differ, the likely cause is named. The settings are the cache's recipe.
            Without a cache, the file decides the size, the stride and the text length.
        name: The name of the encoder in the cache that `encoder` and `args` apply to, and the only
            one that `reencode` or `against` runs. By default, `reencode` runs every encoder, and
            `against` runs the cache's only Wan encoder.
        source: The dataset's path or Hub address, if it has moved. By default, the path that the
            cache remembers is used. Without a cache, give a path: the default is the dataset that
            contains the file `against`.
        encoder: The encoder, in any form that `encode` takes. By default, it is loaded from the
            location that the cache remembers. Give it if it has moved or was a Python object.
            Without a cache, this is the Wan folder.
        args: Arguments for the encoder's factory, which replace the recorded ones of the same
            names. Use this for a file that has moved.
        fit: How a frame is fitted to the size, as for `encode`. Give it only without a cache.
        interpolation: How frames are resized, as for `encode`. The default is Wan's own. Give it
            only without a cache.
        text_padding: Whether the rows after a text's tokens are "zero", which is the default, or
            the output of the "model". Give it only without a cache.
        precision: The type that the model computes in. Give it only without a cache.
        tolerance: The largest relative error that `against` accepts. By default, it is 0.02 for
            video and 0.05 for text. An error above 0.005 fails anyway if its cause is found.
        device: The device that encoders run on, such as "cpu" or "cuda:1". The default, "auto",
            takes the fastest one.
        trust_code: Whether to run the encoder's Python code from the location that the cache
            records. This is not needed for a pretrained model, or if you give `encoder`.
        progress: Whether to show progress on stderr.

    Returns:
        What was checked, compared and repaired, and the problems.

    Raises:
        UsageError: If the options do not go together, such as `tolerance` without `against`.
        CacheError: If there is no published cache at that path, or if its manifest is damaged and
            is not repaired.
        NotFoundError: If the cache has no encoder called `name`.
        EncoderError: If an encoder cannot be found or loaded, or its code is not trusted.
        SourceError: If the dataset or the file `against` cannot be read, or if `repair` needs an
            episode that has changed.
        MismatchError: If `repair` needs an encoder that has changed.

    Example:
        result = lc.verify("cache", reencode=1)
        for entry in result.reencoded:
            print(entry["key"], entry["episode"], entry["relative_error"])
        assert result.ok, result.problems
    """
    require_whole(0, reencode=reencode)
    args = to_builtin(args or {})
    settings = Settings(
        fit=fit, interpolation=interpolation, text_padding=text_padding, precision=precision
    )
    if not (reencode or against or repair) and (name or source or encoder is not None or args):
        raise UsageError("--as, --source, --encoder and --arg apply to --reencode N or --repair.")
    if tolerance is not None and not (against and tolerance >= 0):
        raise UsageError("--tolerance is a relative error for --against FILE. Give both.")

    if cache is None:  # Only a reference is checked, with the settings that were given.
        if not against or encoder is None or reencode or repair:
            raise UsageError("Name a cache, or give only --against FILE and --encoder WAN_FOLDER.")
        from latentcache.maintenance.wan_reference import check_for_settings

        spec = EncoderSpec.parse(encoder, args)
        path = absolute(source) if source else None
        check = check_for_settings(absolute(against), spec, settings, path, device)
        comparisons, problems = check.run(tolerance)
        return Verification(version=None, against=comparisons, problems=problems)

    if changed := settings.non_default():
        raise UsageError(f"A cache has its own {text.listing(changed)}. Leave out either.")
    folder = CacheDir(cache)
    verifier = _Verifier(folder, against, name, source, encoder, args, device, trust_code, progress)
    with explain_disk_errors(folder.path):
        result = verifier.repair() if repair else verifier.check_files()
        if result.ok and (reencode or against):
            verifier.run_encoders(result, reencode, tolerance)
    return result


@dataclass
class _Verifier:
    """The steps of `verify` on a cache. The public attributes are the arguments of `verify`."""

    folder: CacheDir
    against: str | os.PathLike[str] | None
    name: str | None
    source: str | os.PathLike[str] | None
    encoder: EncoderLike | None
    args: Json
    device: "str | torch.device"
    trust_code: bool
    progress: bool
    _manifest: Manifest = field(init=False)
    """The version that `check_files` checked last, which the other steps work on."""
    _damaged: dict[Path, str] = field(default_factory=dict)
    """The damaged shards of that version, each with the name of its stream."""
    _intact: set[Path] = field(default_factory=set)
    """The shards that have passed, and are not read again after a repair."""
    _last_loaded: dict[str, "LoadedEncoder"] = field(default_factory=dict)
    """At most one encoder, by name, as each may need most of the device's memory."""

    def check_files(self) -> Verification:
        """Check the checksums of the latest version."""
        folder = self.folder
        manifest = self._manifest = folder.published()
        tables = dict.fromkeys(manifest.tables())
        shards = [(n, s, shard) for n, s in manifest.streams.items() for shard in s.shards]
        result = Verification(version=manifest.version, files=len(tables) + len(shards))
        for table in tables:
            try:
                result.bytes += sum(column.nbytes for column in folder.read_table(table).values())
            except CacheError as error:
                result.problems.append(str(error))
        tables_ok, self._damaged = result.ok, {}
        if not folder.has_intact_marker():
            result.problems.append(f"{folder.marker} is missing or damaged. Mend it with --repair.")
        if tables_ok and restore.spare_differs(folder, manifest):
            spare = folder.spare_path(manifest.version)
            result.problems.append(f"{spare} or its manifest is damaged. Mend it with --repair.")
        with track("Verifying", len(shards), "shards", progress=self.progress) as advance:
            for name, stream, shard in shards:
                result.bytes += shard.nbytes
                if problem := self._shard_problem(stream, shard, name_episodes=tables_ok):
                    result.problems.append(f"{name}: {problem}")
                    self._damaged[folder.shard_path(stream.lineage, shard.digest)] = name
                advance(1)
        return result

    def repair(self) -> Verification:
        """Check the latest version, and if anything is damaged, repair it and check it again."""
        folder = self.folder
        folder.require()
        try:
            if (result := self.check_files()).ok:
                if not folder.spare_path(self._manifest.version).exists():
                    with suppress(OSError):  # The cache may be read-only.
                        restore.write_spare(folder, self._manifest)
                return result
        except CacheError:
            if not (folder.newest_number() or folder.has_shards()):
                raise

        from latentcache.maintenance.repair import repair_job, repair_shards, repair_tables

        with repair_job(folder):
            if restored := repair_tables(folder, self.source, self._load, progress=self.progress):
                self.check_files()
            path = source_path(folder, self._manifest, self.source)
            repaired = repair_shards(
                folder, self._damaged, path, self._load, progress=self.progress
            )
        return replace(self.check_files(), restored=restored, repaired=repaired)

    def run_encoders(self, result: Verification, count: int, tolerance: float | None) -> None:
        """Encode `count` episodes again and reproduce the reference, and add both to `result`."""
        from latentcache.maintenance.reencode import compare_episodes
        from latentcache.maintenance.wan_reference import check_for_cache

        snapshot = Snapshot(self.folder, self._manifest)
        path = source_path(self.folder, self._manifest, self.source)
        for name in self._encoders_to_run():
            try:
                loaded = self._load(self._manifest, name)
            except MismatchError as error:
                result.problems.append(str(error))
                continue
            if count:
                comparisons, problems = compare_episodes(
                    snapshot, name, loaded, path, count, progress=self.progress
                )
                result.reencoded += comparisons
                result.problems += problems
            if self.against:
                check = check_for_cache(absolute(self.against), self._manifest, name, loaded, path)
                result.against, problems = check.run(tolerance)
                result.problems += problems

    def _shard_problem(self, stream: Stream, shard: Shard, *, name_episodes: bool) -> str | None:
        """Return what is wrong with a shard, or None if it is intact."""
        try:
            file = self.folder.open_shard(stream, shard)
        except CacheError as error:
            return str(error)
        if file.path in self._intact or atomic.is_intact(file.path):
            self._intact.add(file.path)
            return None
        check_log.forget(file.path)  # A failing disk changes no timestamp.
        episodes = self._damaged_episodes(stream, shard, file) if name_episodes else []
        where = f", in {text.episode_list(episodes, self._manifest.unit)}" if episodes else ""
        return f"the checksum of {file.path} fails{where}. Copy it again, or mend it with --repair."

    def _damaged_episodes(self, stream: Stream, shard: Shard, file: TensorFile) -> list[int]:
        """Return the numbers of the episodes whose blocks in a shard fail their own checksums."""
        snapshot = Snapshot(self.folder, self._manifest)
        numbers = dict(zip(snapshot.uids.tolist(), snapshot.numbers.tolist(), strict=True))
        position = stream.shards.index(shard)
        return [
            numbers[uid]
            for uid, (at, block) in self.folder.read_index(stream).items()
            if at == position
            and uid in numbers
            and not block_is_intact(file, block, stream.tensors)
        ]

    def _selected_encoders(self, manifest: Manifest) -> list[str]:
        """Return the names of the encoders that `encoder` and `args` apply to."""
        # With `against`, `encoder` stands for the cache's Wan encoder, so it needs no `name`.
        exactly_one = self.encoder is not None and not self.against
        return select_encoders(manifest, self.name, exactly_one=exactly_one)

    def _encoders_to_run(self) -> list[str]:
        """Return the selected encoders, or with `against`, the one of them that is a Wan."""
        if not self._manifest.encoders:
            raise UsageError(
                "This cache has no encoder to run. Leave out --reencode and --against."
            )
        names = self._selected_encoders(self._manifest)
        if not self.against:
            return names
        # Only the streams of a causal video encoder, such as Wan, have a `step`.
        causal = {s.encoder for s in self._manifest.streams.values() if s.reads.get("step")}
        if len(wan := [name for name in names if name in causal]) != 1:
            raise UsageError(
                f"--against takes one Wan encoder, and {text.listing(names)} has {len(wan)}. "
                "Encode with a Wan folder, or choose one with --as."
            )
        return wan

    def _load(self, manifest: Manifest, name: str) -> "LoadedEncoder":
        """Load an encoder, and raise `MismatchError` unless it is the one that made the cache."""
        from latentcache.pipeline.identity import load_verified_encoder

        if name not in self._last_loaded:
            is_selected = name in self._selected_encoders(manifest)
            loaded = load_verified_encoder(
                self.folder,
                manifest,
                name,
                encoder=self.encoder if is_selected else None,
                args=self.args if is_selected else None,
                device=self.device,
                trust_code=self.trust_code,
                source=source_path(self.folder, manifest, self.source),
            )
            self._last_loaded = {name: loaded}
        return self._last_loaded[name]
