"""Everything latentcache raises or warns about. Each message names a cause and a remedy."""

import errno
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral


class LatentCacheError(Exception):
    """The base of every error that latentcache raises on purpose."""


class UsageError(LatentCacheError, ValueError):
    """An argument has a value that cannot be used."""


class NotFoundError(LatentCacheError, LookupError):
    """A key, camera, encoder name or episode does not exist."""


class SourceError(LatentCacheError):
    """A dataset, or an episode in it, cannot be read."""


class EncoderError(LatentCacheError):
    """An encoder cannot be loaded, or misbehaves."""


class CacheError(LatentCacheError):
    """A cache is absent, unfinished, damaged, too new, or cannot be written."""


class MismatchError(LatentCacheError):
    """Going on would mix latents of different recipes or datasets."""


class BundleError(LatentCacheError):
    """A policy cannot be exported, or a bundle is damaged or does not do what it did."""


class LatentCacheWarning(UserWarning):
    """Something was left out or put aside, and the work went on."""


def warn(message: str) -> None:
    """Warn at the line of the user's program that led here."""
    callers = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    ours = itertools.takewhile(lambda module: module.startswith("latentcache."), callers)
    warnings.warn(message, LatentCacheWarning, stacklevel=1 + len(list(ours)))


def require_whole(least: int, **values: object) -> None:
    """Check that each named argument is None, or a whole number of at least `least`."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= least):
            raise UsageError(f"{name} cannot be {value!r}. Give a whole number, {least} or more.")


def require_flag(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise UsageError(f"{name} cannot be {value!r}. Give true or false.")


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} cannot be {value!r}. Use one of: {', '.join(choices)}.")


@contextmanager
def explain_disk_errors(folder: object) -> Iterator[None]:
    """Turn the operating system's errors during work on a cache into a `CacheError`."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some disk space" if full else "Check the path and its permissions"
        remedy = "Raise `ulimit -n`" if error.errno == errno.EMFILE else remedy
        raise CacheError(
            f"Cannot work on {folder}: {error}. {remedy}, then run the same command again. "
            "Published data and finished work are kept."
        ) from error
