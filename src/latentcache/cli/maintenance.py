"""The commands that check a cache, or tidy it."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import latentcache as lc
from latentcache.cli import output
from latentcache.cli.app import JsonFlag, NameFlag, app, read_pairs
from latentcache.encoders.settings import Fit, Interpolation, Padding, Precision


@app.command(sort_key=3)
def status(
    cache: Path,
    /,
    *,
    source: str | None = None,
    encoder: str | None = None,
    name: NameFlag = None,
    json: JsonFlag = False,
) -> int:
    """Show what a cache holds. Exits 1 if anything is partial or stale. Loads no model.

    Parameters
    ----------
    cache
        The cache's folder.
    source
        Where the dataset is now.
    encoder
        Where the encoder is now.
    name
        Check only this encoder.
    """
    report = lc.status(cache, source=source, encoder=encoder, name=name)
    return output.finish(report, output.status, json)


@app.command(sort_key=4)
def verify(
    cache: Path | None = None,
    /,
    *,
    reencode: int = 0,
    repair: bool = False,
    against: Path | None = None,
    name: NameFlag = None,
    source: str | None = None,
    encoder: str | None = None,
    arg: list[str] | None = None,
    fit: Fit = "stretch",
    interpolation: Interpolation | None = None,
    text_padding: Padding | None = None,
    precision: Precision = "float32",
    tolerance: float | None = None,
    device: str = "auto",
    trust_code: bool = False,
    json: JsonFlag = False,
) -> int:
    """Check every checksum, and optionally compare with fresh latents or a reference file.

    Parameters
    ----------
    cache
        The cache's folder. --against needs none, given --encoder.
    reencode
        Run each encoder's canary, and encode this many episodes again.
    repair
        Encode the damaged episodes again, and no others.
    against
        Reproduce this lingbot-va latent file, video and text, and name the cause of a mismatch.
    name
        Run only this encoder.
    source
        Where the dataset is now.
    encoder
        Where the encoder is now.
    arg
        KEY=VALUE in place of a recorded argument, such as a file that has moved.
    fit
        As for encode, where there is no cache.
    interpolation
        As for encode, where there is no cache.
    text_padding
        As for encode, where there is no cache.
    precision
        As for encode, where there is no cache.
    tolerance
        The relative error that --against allows. Default: 0.02 for video, and 0.05 for text.
    device
        cpu, cuda, cuda:1 or mps. Default: the fastest there is.
    trust_code
        Run the encoder code that the cache names.
    """
    with redirect_stdout(sys.stderr):
        report = lc.verify(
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
    return output.finish(report, output.verification, json)


@app.command(sort_key=7)
def drop(cache: Path, name: str, /, *, json: JsonFlag = False) -> int:
    """Take an encoder's streams out of a cache. gc then frees their disk space.

    Parameters
    ----------
    cache
        The cache's folder.
    name
        An encoder's name, or one stream such as dino/top.
    """
    return output.finish({"dropped": lc.drop(cache, name)}, output.dropped, json)


@app.command(sort_key=8)
def gc(cache: Path, /, *, keep: str = "7d", dry_run: bool = False, json: JsonFlag = False) -> int:
    """Delete superseded versions and abandoned work.

    Parameters
    ----------
    cache
        The cache's folder.
    keep
        How long a superseded version stays readable, such as 12h, 30m or 0. Default: 7d.
    dry_run
        Say what would be deleted, and delete nothing.
    """
    return output.finish(lc.gc(cache, keep=_days(keep), dry_run=dry_run), output.collected, json)


def _days(written: str) -> float:
    per_day = {"s": 86400, "m": 1440, "h": 24, "d": 1}
    number, unit = (written[:-1], written[-1]) if written[-1:] in per_day else (written, "d")
    try:
        return float(number) / per_day[unit]
    except ValueError:
        raise lc.UsageError(f"--keep cannot be {written!r}. Write 7d, 12h, 30m or 0.") from None
