"""The two public functions that fill a cache: `encode` and `import_latents`."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, Protocol

from latentcache._util.paths import absolute
from latentcache._util.text import flags
from latentcache._util.types import to_builtin
from latentcache.encoders.settings import parse_tile
from latentcache.encoders.spec import EncoderLike
from latentcache.errors import explain_disk_errors
from latentcache.layouts import read_layout
from latentcache.pipeline.build import Build
from latentcache.pipeline.encoder_client import EncoderClient
from latentcache.pipeline.options import EncodeOptions, option_docs
from latentcache.pipeline.partitioned_build import PartitionedBuild
from latentcache.pipeline.partitions import Partition
from latentcache.pipeline.request import Request
from latentcache.pipeline.result import BuildResult
from latentcache.scan import location
from latentcache.scan.location import SourceLike, SourceLocation
from latentcache.scan.selection import Selection
from latentcache.sources.hub import HubAddress
from latentcache.store.directory import CacheDir
from latentcache.store.snapshot import Snapshot

_Options = ParamSpec("_Options")


class _Encode(Protocol[_Options]):
    """The signature that type checkers see for `encode`."""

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
    given, folder = EncodeOptions(**to_builtin(options)), CacheDir(cache)
    if given.shard is not None:
        Partition.parse(given.shard)  # A wrong value is refused before any model is downloaded.
    request = Request.parse(encoder, given)
    return make_build(source, folder, request, locate(source, folder, request)).run()


def make_build(
    source: SourceLike, folder: CacheDir, request: Request, dataset: SourceLocation
) -> Build:
    """Return the build that carries out a request. `dataset` is what `locate` found."""
    shard = request.options.shard
    command = request.command(location.portable_source(source), dataset.args)
    client = EncoderClient(request, folder, dataset)
    build = partial(PartitionedBuild, partition=Partition.parse(shard)) if shard else Build
    return build(folder, dataset, request.selection, request.options, command, client)


def locate(source: SourceLike, folder: CacheDir, request: Request) -> SourceLocation:
    """Find the dataset on this machine. For one on the Hub, first fetch what the build reads."""
    options = request.options
    with explain_disk_errors(folder.path):
        base = folder.latest() if folder.exists() else None
        hub = HubAddress.parse(source)
        cache = Snapshot(folder, base) if hub and base else None
    named = parse_tile(options.tile) if options.tile else options.cameras
    cameras = () if options.kind == "texts" or options.parent else named
    path = location.resolve_source(
        source, request.selection, cameras, cache=cache, progress=options.progress
    )
    given = options.source_args or {}
    args = location.source_options(folder, base, path, given, replace=options.replace)
    turns = bool(options.flip or options.rotate)
    defaults = location.reader_defaults(base, request.name, turns=turns, replace=options.replace)
    opener = partial(location.open_dataset, path, defaults | args)
    return SourceLocation(path, opener, args, str(hub or ""), defaults)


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
    """Copy latents that another script made into a cache, and publish them as a new version.

    No encoder runs, and the values keep their type. Call it again to resume after an interruption,
    or to bring the cache up to date after the files have changed.

    Args:
        path: The folder of latent files. For `"belief-pt"`, give one split's file.
        cache: The cache's folder, which is created if it does not exist.
        format: The layout of the files: `"flat-npy"`, `"episode-npy"`, `"belief-pt"`, or one that
            a plugin adds.
        skip_bad: Leave out episodes that cannot be read, or whose latents hold NaN or infinity,
            and record them in the cache. By default, a bad episode stops the job.
        replace: Allow another dataset to replace what the cache holds. By default, that is an
            error.
        prune: Remove the episodes that are no longer in the files. By default, they stay in the
            cache, with a warning.
        progress: Show progress on stderr.

    Returns:
        What was copied, reused and skipped, and the keys that the cache now holds. Its `encoded`
        counts the episodes that were copied.

    Raises:
        UsageError: No layout of that name can be imported.
        SourceError: The files cannot be read, or have bad episodes and `skip_bad` is false.
        MismatchError: The cache holds another dataset, and `replace` is false.
        CacheError: The folder is not a cache, or cannot be written.

    Example:
        result = lc.import_latents("latents", "imported-cache", format="flat-npy")
        print(result.encoded, result.keys)
    """
    path = absolute(path)
    files = SourceLocation(path, partial(read_layout, format, path), args={})
    options = EncodeOptions(skip_bad=skip_bad, replace=replace, prune=prune, progress=progress)
    command = ["latentcache", "import", str(path), None, *flags({"format": format})]
    command += options.flags(runtime=False)
    return Build(CacheDir(cache), files, Selection.parse(None), options, command).run()
