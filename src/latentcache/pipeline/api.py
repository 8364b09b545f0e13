"""`encode`: run a frozen encoder over a dataset, into a cache."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentcache._util.kinds import Kind
from latentcache._util.parallel import default_threads
from latentcache._util.paths import absolute
from latentcache._util.text import flags
from latentcache._util.types import Json
from latentcache.encoders.settings import (
    Fit,
    Flip,
    Interpolation,
    Padding,
    Precision,
    Settings,
    SizeLike,
    parse_sizes,
    write_sizes,
)
from latentcache.encoders.spec import EncoderLike, EncoderSpec, write_value
from latentcache.errors import UsageError, explain_disk_errors, require_whole
from latentcache.layouts import Imported, read_layout
from latentcache.pipeline.build import Build
from latentcache.pipeline.encoder_client import EncoderClient
from latentcache.pipeline.executors import ExecutorConfig
from latentcache.pipeline.partitioned_build import PartitionedBuild
from latentcache.pipeline.partitions import Partition, PartitionLike
from latentcache.pipeline.request import Request
from latentcache.pipeline.result import BuildResult
from latentcache.scan.location import as_written, resolve_source, source_options
from latentcache.scan.selection import EpisodesLike, Selection, parse_cameras
from latentcache.sources import open_source
from latentcache.sources.hub import Address
from latentcache.store.directory import CacheDir
from latentcache.store.snapshot import Snapshot

if TYPE_CHECKING:
    import torch


def encode(
    source: str | os.PathLike[str],
    cache: str | os.PathLike[str],
    encoder: EncoderLike,
    *,
    name: str | None = None,
    args: Mapping[str, Any] | None = None,
    kind: Kind | None = None,
    source_args: Mapping[str, Any] | None = None,
    cameras: str | Sequence[str] | None = None,
    episodes: EpisodesLike | None = None,
    size: SizeLike | Mapping[str, SizeLike] | None = None,
    fit: Fit = "stretch",
    interpolation: Interpolation | None = None,
    flip: Flip | None = None,
    rotate: int | None = None,
    pool: str | None = None,
    stride: int | None = None,
    fps: float | None = None,
    clip_frames: int | None = None,
    max_tokens: int | None = None,
    text_padding: Padding | None = None,
    prompt: str | None = None,
    parent: str | None = None,
    variants: int | None = None,
    variant_crop: float | None = None,
    variant_color: float | None = None,
    precision: Precision = "float32",
    dtype: Precision | None = None,
    device: "str | torch.device" = "auto",
    batch_size: int | None = None,
    threads: int | None = None,
    workers: int | None = None,
    shard: PartitionLike | None = None,
    ray: str | None = None,
    dry_run: bool = False,
    skip_bad: bool = False,
    replace: bool = False,
    prune: bool = False,
    progress: bool = True,
) -> BuildResult:
    """Encode whatever the cache lacks of a dataset, and publish it as a new version.

    Calling it again resumes, or brings the cache up to date. The options are those of
    `latentcache encode`, with `name` for `--as`, and dicts for `--arg` and `--source-arg`.
    `source` is a path, or `"hf://owner/name"`.

    `encoder` is a Hugging Face name or folder, `"file.py:factory"`, `"package.module:factory"`,
    or a module or callable. The user's own returns a tensor or a dict of tensors. By `kind`, it is
    called with, all pixels being float RGB in 0..1:

    - "frames": `[N, 3, H, W]`, for `[N, ...]`
    - "clips": one clip's `[T, 3, H, W]`, for `[latents, ...]`
    - "texts": a list of N texts, for `[N, ...]` or a list of each text's `[tokens, ...]`
    - "samples": a list of N `[images, 3, H, W]` and a list of N metadata dicts, for `[N, ...]`
    - "rows", with `parent`: that key's `[N, ...]` in float32, for `[N, ...]`
    """
    sizes = parse_sizes(size)
    settings = Settings(
        kind=kind or "frames",
        size=sizes.get(""),
        fit=fit,
        interpolation=interpolation,
        flip=flip,
        rotate=rotate or None,
        pool=pool,
        precision=precision,
        dtype=dtype,
        stride=stride,
        clip_frames=clip_frames,
        max_tokens=max_tokens,
        text_padding=text_padding,
        prompt=prompt,
        parent=parent,
        variants=variants or None,
        variant_crop=variant_crop,
        variant_color=variant_color,
    )
    require_whole(1, batch_size=batch_size, threads=threads, workers=workers)
    if sum(option is not None for option in (workers, shard, ray)) > 1:
        raise UsageError("--workers, --shard and --ray are three ways to share the work. Give one.")
    share = None if shard is None else Partition.parse(shard)
    staffing = ExecutorConfig(
        workers=workers, ray=ray, threads=threads, is_shard=bool(share), is_dry_run=dry_run
    )
    folder, selection = CacheDir(cache), Selection.parse(episodes)
    spec = EncoderSpec.parse(encoder, args)
    name = spec.default_name if name is None else name
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UsageError(
            f"An encoder cannot be named {name!r}. Give --as a name of letters, digits, dots, "
            "dashes and underscores."
        )
    cameras = parse_cameras(cameras)
    with explain_disk_errors(folder.path):
        base = folder.latest() if folder.exists() else None
        hub = Address.parse(source)
        held = Snapshot(folder, base) if hub and base else None
    filmed = () if kind == "texts" or parent else cameras
    path = resolve_source(source, selection, filmed, cache=held, progress=progress)
    command: list[str | None] = ["latentcache", "encode", as_written(source), None]
    command += flags({"encoder": spec.label, "as": name, "cameras": ",".join(cameras or ())})
    options = source_options(folder, base, path, source_args or {}, replace=replace)
    for flag, pairs in (("--arg", spec.portable_args()), ("--source-arg", options)):
        for key, value in pairs.items():
            command += [flag, f"{key}={write_value(value)}"]
    command += flags(
        settings.non_default()
        | {"kind": kind, "size": write_sizes(sizes), "fps": fps}
        | {"episodes": None if episodes is None else selection}
        | {"skip_bad": skip_bad, "replace": replace, "prune": prune}
    )
    means: Json = {"batch_size": batch_size, "device": None if device == "auto" else device}
    means |= {"threads": threads, "workers": workers, "ray": ray}
    request = Request(
        name=name,
        spec=spec,
        given=settings,
        kind=kind,
        cameras=cameras,
        sizes={camera: own for camera, own in sizes.items() if camera},
        fps=fps,
    )
    opener = partial(_open, path, options)
    producer = EncoderClient(
        request=request,
        open=opener,
        staffing=staffing,
        device=str(device),
        batch_size=batch_size,
        replace=replace,
        skip_bad=skip_bad,
        progress=progress,
    )
    remarks = ["the encoder was an object: repeat the lc.encode call"] * bool(spec.model)
    build: Callable[..., Build] = partial(PartitionedBuild, shard=share) if share else Build
    return build(
        folder=folder,
        path=path,
        open=opener,
        source_args=options,
        hub=str(hub or ""),
        producer=producer,
        selection=selection,
        command=command,
        means=flags(means),
        remark="; ".join(remarks + [f"it ran as shard {share}"] * bool(share)),
        threads=threads or default_threads(shared=bool(share)),
        skip_bad=skip_bad,
        replace=replace,
        prune=prune,
        dry_run=dry_run,
        progress=progress,
    ).run()


def _open(path: Path, options: Json) -> Imported:
    return Imported(open_source(path, options), (), {})


def import_latents(
    path: str | os.PathLike[str],
    cache: str | os.PathLike[str],
    *,
    format: str,
    skip_bad: bool = False,
    replace: bool = False,
    prune: bool = False,
    progress: bool = True,
) -> BuildResult:
    """Copy latent files into a cache, or bring the copy up to date. Values keep their type."""
    source = absolute(path)
    options = flags({"format": format, "skip_bad": skip_bad, "replace": replace, "prune": prune})
    return Build(
        folder=CacheDir(cache),
        path=source,
        open=lambda: read_layout(format, source),
        producer=None,
        selection=Selection.parse(None),
        command=["latentcache", "import", str(source), None, *options],
        threads=1,  # Nothing is decoded, so more would only contend for the interpreter.
        skip_bad=skip_bad,
        replace=replace,
        prune=prune,
        dry_run=False,
        progress=progress,
    ).run()
