"""The `latentcache` command. It parses the arguments, calls the library, and prints the result."""

import errno
import functools
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from cyclopts import CycloptsError

from latentcache._util.progress import say
from latentcache._util.signals import Terminated
from latentcache.cli import (  # noqa: F401  (These register their commands.)
    bundle,
    encode,
    inspect,
    lerobot,
    maintenance,
    remote,
    serve,
)
from latentcache.cli.app import app
from latentcache.cli.output import show_json
from latentcache.errors import DISK_FULL, LatentCacheError, LatentCacheWarning, UsageError

REFUSED, WRONG_USAGE, INTERRUPTED, TERMINATED = 1, 2, 130, 143


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its status."""
    sys.stderr = sys.stderr or io.StringIO()  # A stream that was closed at the start is None.
    if sys.stdout is None:
        say("error: stdout is closed. To discard the result, send it to /dev/null.")
        sys.exit(REFUSED)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the locale.
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has stopped, as `| head` does.
        code = REFUSED
    except OSError as error:
        if error.errno not in (*DISK_FULL, errno.EBADF):
            raise
        say(f"error: Cannot write the output ({error}). Free disk space, or send it elsewhere.")
        code = REFUSED
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python flushes once more as it exits, which must not fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)


def run(words: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    if words[1:] and words[0] in ("-v", "--verbose"):  # It may come before the command's name.
        words = [*words[1:], words[0]]
    with warnings.catch_warnings():
        warnings.simplefilter("always", LatentCacheWarning)
        say_once = functools.lru_cache(256)(say)
        warnings.showwarning = lambda message, *_, **__: say_once(f"warning: {message}")
        try:
            command, bound, _ = app.parse_args(words, exit_on_error=False, print_error=False)
            return int(command(*bound.args, **bound.kwargs) or 0)
        except CycloptsError as error:
            return _fail(words, f"{error} See `latentcache --help`.", WRONG_USAGE)
        except LatentCacheError as error:
            return _fail(
                words, str(error), WRONG_USAGE if isinstance(error, UsageError) else REFUSED
            )
        except UnicodeEncodeError as error:
            advice = f"{error.object!r} cannot be written in this locale ({error.encoding})."
            return _fail(words, f"{advice} Use a UTF-8 locale, or set PYTHONUTF8=1.", REFUSED)
        except KeyboardInterrupt:
            advice = "Interrupted. Finished work is kept: run the same command to go on."
            return _fail(words, advice, INTERRUPTED)
        except Terminated:
            advice = "Terminated. Finished work is kept: run the same command to go on."
            return _fail(words, advice, TERMINATED)


def _fail(words: Sequence[str], message: str, code: int) -> int:
    say(f"error: {message}")
    if "--json" in words:
        show_json({"error": message})
    return code
