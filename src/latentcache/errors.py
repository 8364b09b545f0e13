"""The errors and the warning that latentcache raises, and helpers that raise them.

Every message names a cause and a remedy.
"""

import errno
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The operating system's error numbers for a write that finds no room."""


class LatentCacheError(Exception):
    """The base class of every error that latentcache raises on purpose.

    The message names the cause and a remedy. The command line prints it without a traceback.

    Example:
        try:
            lc.open("no-such-folder")
        except lc.LatentCacheError as error:
            print(error)
    """


class UsageError(LatentCacheError, ValueError):
    """An argument has a value that cannot be used, or conflicts with another argument.

    It is also a `ValueError`.
    """


class NotFoundError(LatentCacheError, LookupError):
    """A key, camera, encoder name or episode does not exist, or a short name is ambiguous.

    It is also a `LookupError`.
    """


class SourceError(LatentCacheError):
    """A dataset, or an episode in it, cannot be read.

    Pass `skip_bad=True` to `encode` to leave out bad episodes and encode the others.
    """


class EncoderError(LatentCacheError):
    """An encoder cannot be found or loaded, fails, or gives output that cannot be cached.

    If the encoder's own code raised an exception, the message names the file and the line, and
    `__cause__` holds that exception.
    """


class CacheError(LatentCacheError):
    """A cache cannot be read or written.

    It may be missing, unfinished, damaged or written by a newer latentcache, or the disk may be
    full or read-only.
    """


class MismatchError(LatentCacheError):
    """An operation was refused because it would mix latents of different recipes or datasets.

    For example, `encode` raises it if the cache already holds another encoder under that name.
    """


class BundleError(LatentCacheError):
    """A policy cannot be exported, or a bundle is damaged or does not reproduce its recording."""


class LatentCacheWarning(UserWarning):
    """The work went on, but something needs your attention, such as a skipped episode.

    Example:
        import warnings

        warnings.simplefilter("error", lc.LatentCacheWarning)  # Stop at the first warning.
    """


def warn(message: str) -> None:
    """Issue a `LatentCacheWarning` that points to the user's line that called latentcache."""
    frames = traceback.walk_stack(sys._getframe())
    callers = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    ours = itertools.takewhile(lambda module: module.startswith("latentcache."), callers)
    warnings.warn(message, LatentCacheWarning, stacklevel=1 + len(list(ours)))


def require_whole(least: int, **values: object) -> None:
    """Raise `UsageError` unless each value is None, or a whole number of at least `least`."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= least):
            raise UsageError(f"{name} cannot be {value!r}. Give a whole number, {least} or more.")


def require_flag(**values: object) -> None:
    """Raise `UsageError` unless each value is a bool."""
    for name, value in values.items():
        if not isinstance(value, bool):
            raise UsageError(f"{name} cannot be {value!r}. Give true or false.")


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raise `UsageError` unless the argument called `name` has one of the allowed values."""
    if value not in choices:
        raise UsageError(f"{name} cannot be {value!r}. Use one of: {', '.join(choices)}.")


@contextmanager
def explain_disk_errors(folder: object) -> Iterator[None]:
    """Turn the operating system's errors during work on a cache into a `CacheError`."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in DISK_FULL
        remedy = "Free some disk space" if is_full else "Check the path and its permissions"
        remedy = "Raise `ulimit -n`" if error.errno == errno.EMFILE else remedy
        raise CacheError(
            f"Cannot work on {folder}: {error}. {remedy}, then run the same command again. "
            "Published data and finished work are kept."
        ) from error
