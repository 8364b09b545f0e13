"""The commands that check a cache or free its disk space: `status`, `verify`, `drop` and `gc`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

import latentcache as lc
from latentcache.cli import output
from latentcache.cli.app import CHECK, command, read_pairs
from latentcache.encoders.settings import Fit, Interpolation, Padding, Precision

_CHECKS, _RUNNING, _NO_CACHE = (
    Parameter(group=Group(title, sort_key=order))
    for order, title in enumerate(
        ["What to check", "Running the encoder", "For --against without a cache"], start=1
    )
)


@command(output.status, CHECK)
def status(
    cache: str,
    /,
    *,
    source: str | None = None,
    encoder: str | None = None,
    name: Annotated[str | None, Parameter("--as")] = None,
) -> object:
    """Show what a cache holds, and whether it is complete and up to date.

    No model is loaded. The exit status is 1 if anything is partial or stale.

    Args:
        cache: The cache's folder, or the URL of a cache that was pushed.
        source: The dataset's present path, if it has moved.
        encoder: The encoder's present path, if it has moved.
        name: Check the files of only the encoder with this name.

    Example:
        latentcache status cache
    """
    return lc.status(cache, source=source, encoder=encoder, name=name)


@command(output.verification, CHECK)
def verify(
    cache: Path | None = None,
    /,
    *,
    reencode: Annotated[int, _CHECKS] = 0,
    repair: Annotated[bool, _CHECKS] = False,
    against: Annotated[Path | None, _CHECKS] = None,
    tolerance: Annotated[float | None, _CHECKS] = None,
    name: Annotated[str | None, _RUNNING, Parameter("--as")] = None,
    source: Annotated[str | None, _RUNNING] = None,
    encoder: Annotated[str | None, _RUNNING] = None,
    arg: Annotated[list[str] | None, _RUNNING] = None,
    device: Annotated[str, _RUNNING] = "auto",
    trust_code: Annotated[bool, _RUNNING] = False,
    fit: Annotated[Fit, _NO_CACHE] = "stretch",
    interpolation: Annotated[Interpolation | None, _NO_CACHE] = None,
    text_padding: Annotated[Padding | None, _NO_CACHE] = None,
    precision: Annotated[Precision, _NO_CACHE] = "float32",
) -> object:
    """Check every checksum in a cache, and on request repair it or encode episodes again.

    The exit status is 1 if a problem remains.

    Args:
        cache: The cache's folder. It may be left out if you give --against and --encoder.
        reencode: Check each encoder's output for a fixed test input (its canary). Then encode this
            many episodes again, and compare them with the cached rows.
        repair: Restore damaged manifests and tables, and encode only the lost episodes again.
        against: Reproduce the video and text latents in this LingBot-VA file, and name the
            likely cause if they differ.
        tolerance: The relative error that --against allows. The default is 0.02 for video and
            0.05 for text.
        name: Run only the encoder with this name.
        source: The dataset's present path, if it has moved.
        encoder: The encoder's present path, if it has moved.
        arg: KEY=VALUE to use in place of a factory's recorded argument, such as a file that has
            moved. Repeat the flag for each.
        device: The device to encode on, such as cpu, cuda, cuda:1 or mps. The default is the
            fastest one that is present.
        trust_code: Allow running the encoder's code at the path that the cache records.
        fit: How to resize a frame of another shape, as for encode.
        interpolation: The resize filter, as for encode.
        text_padding: What the rows after a text's last token hold, as for encode.
        precision: The type that the model computes in, as for encode.

    Example:
        latentcache verify cache --reencode 2
    """
    return lc.verify(
        cache,
        reencode=reencode,
        repair=repair,
        against=against,
        name=name,
        source=source,
        encoder=encoder,
        args=read_pairs("--arg", arg),
        fit=fit,
        interpolation=interpolation,
        text_padding=text_padding,
        precision=precision,
        tolerance=tolerance,
        device=device,
        trust_code=trust_code,
    )


@command(output.dropped, CHECK)
def drop(cache: Path, name: str, /) -> object:
    """Remove an encoder's latents, or one stream, from a cache. Run gc to free the disk space.

    Args:
        cache: The cache's folder.
        name: An encoder's name, or one stream: a camera's latents, such as dino/top, or a column.

    Example:
        latentcache drop cache dino/wrist
    """
    return {"dropped": lc.drop(cache, name)}


@command(output.collected, CHECK)
def gc(cache: Path, /, *, keep: str = "7d", dry_run: bool = False) -> object:
    """Delete a cache's old versions, and the work of jobs that were abandoned.

    The newest version that is whole is always kept.

    Args:
        cache: The cache's folder.
        keep: How long a version stays readable after a newer one is published, such as 12h, 30m
            or 0. The default is 7d.
        dry_run: Report what would be deleted, and delete nothing.

    Example:
        latentcache gc cache --keep 12h
    """
    return lc.gc(cache, keep=_days(keep), dry_run=dry_run)


def _days(written: str) -> float:
    per_day = {"s": 86400, "m": 1440, "h": 24, "d": 1}
    number, unit = (written[:-1], written[-1]) if written[-1:] in per_day else (written, "d")
    try:
        return float(number) / per_day[unit]
    except ValueError:
        raise lc.UsageError(f"--keep cannot be {written!r}. Write 7d, 12h, 30m or 0.") from None
