"""`encode`: run a frozen encoder over a dataset, into a cache."""

import inspect
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, Protocol

from latentcache._util.parallel import default_threads
from latentcache._util.paths import absolute
from latentcache._util.text import flags
from latentcache._util.types import Json, to_builtin
from latentcache.encoders.settings import (
    parse_sizes,
    write_sizes,
)
from latentcache.encoders.spec import EncoderLike, EncoderSpec, write_value
from latentcache.errors import UsageError, explain_disk_errors, require_whole
from latentcache.layouts import Imported, read_layout
from latentcache.pipeline.build import Build
from latentcache.pipeline.encoder_client import EncoderClient
from latentcache.pipeline.executors import ExecutorConfig
from latentcache.pipeline.options import EncodeOptions, option_docs
from latentcache.pipeline.partitioned_build import PartitionedBuild
from latentcache.pipeline.partitions import Partition
from latentcache.pipeline.request import Request
from latentcache.pipeline.result import BuildResult
from latentcache.scan.location import SourceLike, as_written, resolve_source, source_options
from latentcache.scan.selection import Selection, parse_cameras
from latentcache.sources import open_source
from latentcache.sources.hub import Address
from latentcache.store.directory import CacheDir
from latentcache.store.snapshot import Snapshot

_Options = ParamSpec("_Options")


class _Encode(Protocol[_Options]):
    def __call__(
        self,
        source: SourceLike,
        cache: str | os.PathLike[str],
        encoder: EncoderLike,
        *args: _Options.args,
        **kwargs: _Options.kwargs,
    ) -> BuildResult: ...


def _with_keywords(_: Callable[_Options, EncodeOptions]) -> Callable[[Any], _Encode[_Options]]:
    """Show the fields of `EncodeOptions` in place of `**options`, to type checkers and `help`."""

    def decorate(function: Any) -> Any:
        signature, docs = inspect.signature(function), option_docs()
        keywords = inspect.signature(EncodeOptions).parameters.values()
        positional = list(signature.parameters.values())[:-1]
        function.__signature__ = signature.replace(parameters=[*positional, *keywords])
        lines = "\n        ".join(f"{name}: {doc}" for name, doc in docs.items())
        function.__doc__ = function.__doc__ and function.__doc__.replace("**options", lines)
        return function

    return decorate


@_with_keywords(EncodeOptions)
def encode(
    source: SourceLike, cache: str | os.PathLike[str], encoder: EncoderLike, **options: Any
) -> BuildResult:
    """Encode whatever the cache lacks of a dataset, and publish the result as a new version.

    Call it again to resume after an interruption, or to bring the cache up to date after the
    dataset has changed.

    Your own encoder returns a tensor or a dict of tensors. Pixels are float RGB in 0..1, and
    `kind` decides what it is called with:

    - "frames": frames `[N, 3, H, W]`. It returns `[N, ...]`.
    - "clips": one clip `[T, 3, H, W]`. It returns `[latents, ...]`.
    - "texts": a list of N texts. It returns `[N, ...]`, or a list of N `[tokens, ...]`.
    - "samples": a list of N `[images, 3, H, W]` and a list of N dicts of metadata. It returns
      `[N, ...]`.
    - "rows": the rows `[N, ...]` of the key `parent`, in float32. It returns `[N, ...]`.

    Args:
        source: The dataset's file or folder, or `"hf://owner/name"` for one on the Hub.
        cache: The cache's folder, which is created if it does not exist.
        encoder: A Hugging Face model's name or folder, `"file.py:factory"`,
            `"package.module:factory"`, or a module or other callable.
        **options

    Returns:
        What was encoded, reused and skipped, and the keys that the cache now holds.

    Raises:
        UsageError: An option has a value that cannot be used, or does not apply to the encoder.
        NotFoundError: A camera, episode or parent key does not exist.
        SourceError: The dataset cannot be read, or has bad episodes and `skip_bad` is false.
        EncoderError: The encoder cannot be loaded, fails, or gives different results each time.
        MismatchError: The cache holds this name with another recipe, or holds another dataset,
            and `replace` is false.
        CacheError: The folder is not a cache, or cannot be written.

    Example:
        result = lc.encode("data", "new-cache", "facebook/dinov2-small", size=112, name="dino")
        print(result.encoded, result.keys)
    """
    given = EncodeOptions(**to_builtin(options))
    sizes, settings = parse_sizes(given.size), given.settings()
    require_whole(1, batch_size=given.batch_size, threads=given.threads, workers=given.workers)
    if sum(option is not None for option in (given.workers, given.shard, given.ray)) > 1:
        raise UsageError("--workers, --shard and --ray are three ways to share the work. Give one.")
    share = None if given.shard is None else Partition.parse(given.shard)
    staffing = ExecutorConfig(
        workers=given.workers,
        ray=given.ray,
        threads=given.threads,
        is_shard=bool(share),
        is_dry_run=given.dry_run,
    )
    folder, selection = CacheDir(cache), Selection.parse(given.episodes)
    spec = EncoderSpec.parse(encoder, given.args)
    name = spec.default_name if given.name is None else given.name
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UsageError(
            f"An encoder cannot be named {name!r}. Give --as a name of letters, digits, dots, "
            "dashes and underscores."
        )
    cameras = parse_cameras(given.cameras)
    with explain_disk_errors(folder.path):
        base = folder.latest() if folder.exists() else None
        hub = Address.parse(source)
        held = Snapshot(folder, base) if hub and base else None
    filmed = () if given.kind == "texts" or given.parent else cameras
    path = resolve_source(source, selection, filmed, cache=held, progress=given.progress)
    command: list[str | None] = ["latentcache", "encode", as_written(source), None]
    command += flags({"encoder": spec.label, "as": name, "cameras": ",".join(cameras or ())})
    options = source_options(folder, base, path, given.source_args or {}, replace=given.replace)
    for flag, pairs in (("--arg", spec.portable_args()), ("--source-arg", options)):
        for key, value in pairs.items():
            command += [flag, f"{key}={write_value(value)}"]
    command += flags(
        settings.non_default()
        | {"kind": given.kind, "size": write_sizes(sizes), "fps": given.fps}
        | {"episodes": None if given.episodes is None else selection}
        | {"skip_bad": given.skip_bad, "replace": given.replace, "prune": given.prune}
    )
    means: Json = {
        "batch_size": given.batch_size,
        "device": None if given.device == "auto" else given.device,
    }
    means |= {"threads": given.threads, "workers": given.workers, "ray": given.ray}
    request = Request(
        name=name,
        spec=spec,
        given=settings,
        kind=given.kind,
        cameras=cameras,
        sizes={camera: own for camera, own in sizes.items() if camera},
        fps=given.fps,
    )
    opener = partial(_open, path, options)
    producer = EncoderClient(
        request=request,
        open=opener,
        staffing=staffing,
        device=str(given.device),
        batch_size=given.batch_size,
        replace=given.replace,
        skip_bad=given.skip_bad,
        progress=given.progress,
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
        threads=given.threads or default_threads(shared=bool(share)),
        skip_bad=given.skip_bad,
        replace=given.replace,
        prune=given.prune,
        dry_run=given.dry_run,
        progress=given.progress,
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
