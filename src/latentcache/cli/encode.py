"""The commands that fill a cache or export it: `demo`, `encode`, `import` and `export`."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_args

from cyclopts import Group, Parameter

import latentcache as lc
from latentcache._util.progress import say
from latentcache.cli import output
from latentcache.cli.app import FILL, START, command, read_pairs
from latentcache.encoders.settings import CLIPS, ENCODER, PIXELS, TEXTS, VARIANTS
from latentcache.pipeline.options import HARDWARE, SOURCE, UPDATING, EncodeOptions, option_docs

_TITLES = ENCODER, SOURCE, PIXELS, CLIPS, TEXTS, VARIANTS, HARDWARE, UPDATING
_GROUPS = {title: Group(title, sort_key=order) for order, title in enumerate(_TITLES, start=1)}
_PAIRS = {"args": "--arg", "source_args": "--source-arg"}
"""The options that are mappings. Their flags take one KEY=VALUE each, and may be repeated."""


def _flags_of_encode() -> Iterator[inspect.Parameter]:
    """Yield a flag for each option of `lc.encode` whose annotation names a group."""
    for option in inspect.signature(EncodeOptions).parameters.values():
        if not get_args(option.annotation):
            continue
        (kind, title), doc = get_args(option.annotation), option_docs()[option.name]
        if option.name in _PAIRS:
            kind, doc = list[str] | None, f"{doc} Write KEY=VALUE, and repeat the flag for each."
        elif str in get_args(kind):  # Whatever else Python may pass, a flag gives the text.
            kind = str | None
        name = (_PAIRS | {"name": "--as"}).get(option.name)
        flag = Parameter(name, help=doc.replace("`", ""), group=_GROUPS[title])
        yield option.replace(annotation=Annotated[kind, flag])


@command(output.demo, START)
def demo(dir: Path = Path("latentcache-demo"), /, *, device: str = "auto") -> object:
    """Run the whole workflow on a small simulated task.

    The demo records episodes, encodes them with DINOv2, trains a policy on the cache, saves it as
    a bundle, and runs that bundle in the simulator.

    Args:
        dir: The folder for the dataset, the cache, the bundle and a picture of the rollouts. The
            default is latentcache-demo.
        device: The device to run on, such as cpu, cuda, cuda:1 or mps. The default is the
            fastest one that is present.

    Example:
        latentcache demo
    """
    from latentcache.demo import run_demo

    return run_demo(dir, device=device, say=say)


@command(output.build, FILL, flags=_flags_of_encode())
def encode(
    source: str,
    cache: Path,
    /,
    *,
    encoder: Annotated[str, Parameter(group=_GROUPS[ENCODER])],
    **options: Any,
) -> object:
    """Encode a dataset into a cache.

    Run the same command again to resume, or to bring the cache up to date with the dataset.

    Args:
        source: The dataset's file or folder, or hf://OWNER/NAME. `latentcache inspect` shows what
            it holds.
        cache: The cache's folder, which is created if it does not exist.
        encoder: A Hugging Face model's name or folder, file.py:factory, or package.module:factory.

    Example:
        latentcache encode data cache --encoder facebook/dinov2-small --as dino
    """
    options |= {name: read_pairs(flag, options.get(name)) for name, flag in _PAIRS.items()}
    return lc.encode(source, cache, encoder, **options)


@command(output.imported, FILL)
def import_(
    path: Path,
    cache: Path,
    /,
    *,
    format: str,
    skip_bad: bool = False,
    replace: bool = False,
    prune: bool = False,
) -> object:
    """Copy latents that another script made into a cache.

    Args:
        path: The folder of latent files. For belief-pt, give one split's file.
        cache: The cache's folder, which is created if it does not exist.
        format: The layout of the files: flat-npy, episode-npy or belief-pt.
        skip_bad: Leave out episodes that cannot be read, and record them in the cache.
        replace: Allow another dataset to replace what the cache holds.
        prune: Remove the episodes that are no longer in the files.

    Example:
        latentcache import latents imported-cache --format flat-npy
    """
    return lc.import_latents(
        path, cache, format=format, skip_bad=skip_bad, replace=replace, prune=prune
    )


@command(output.exported, FILL)
def export(
    cache: Path,
    out: Path,
    /,
    *,
    format: str,
    streams: Annotated[list[str] | None, Parameter("--stream")] = None,
    suffix: str = "",
    source: str | None = None,
    skip_bad: bool = False,
    replace: bool = False,
) -> object:
    """Write a cache's latents as the files that another trainer reads.

    Args:
        cache: The cache's folder.
        out: The folder to write the files to. For belief-pt and swm-hdf5, this may be the file.
        format: The layout to write: flat-npy, episode-npy, belief-pt, lingbot-va or swm-hdf5.
        streams: An encoder, stream or key to export. Repeat the flag for several. The default is
            all that fit the layout.
        suffix: Text to add to the files' names, so that several encoders can share a folder.
        source: The dataset's present path, if it has moved.
        skip_bad: Leave out the segments that LingBot-VA cannot train on.
        replace: Allow the export to overwrite or remove files that latentcache did not write.

    Example:
        latentcache export cache exported --format flat-npy --stream dino/top
    """
    return lc.export(
        cache,
        out,
        format=format,
        streams=streams or (),
        suffix=suffix,
        source=source,
        skip_bad=skip_bad,
        replace=replace,
    )
