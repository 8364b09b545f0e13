"""Shows progress on stderr: a bar on a terminal, and an occasional line in a log file."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from latentcache._util import text

Advance = Callable[[int], None]
"""A function that is called with the number of items that have just been finished."""
StatusCallback = Callable[[str], None]
"""A function that is called with a line of text that describes the progress."""

_SECONDS_BETWEEN_PRINTS, _SECONDS_BETWEEN_CALLBACKS = 15, 2
_log = logging.getLogger(__name__)


def say(message: str) -> None:
    """Print a warning, an error or a line of progress on stderr."""
    with suppress(OSError):  # A log that cannot be written must not stop the work.
        print(text.printable(message), file=sys.stderr, flush=True)


@contextmanager
def track(
    label: str, total: int, unit: str, *, progress: bool, on_status: StatusCallback | None = None
) -> Iterator[Advance]:
    """Track one phase of work on `total` items, and log its start and its duration.

    This yields a function that adds to the count of finished items. Call it from one thread at a
    time. `unit` is the items' plural noun. `progress` shows the count on stderr. `on_status`
    receives a line at the start and then every few seconds, whether or not `progress` is set.
    """
    if not total:
        yield lambda _: None
        return
    started, done = time.monotonic(), 0
    label = text.printable(label)

    def summary() -> str:
        rate = done / max(time.monotonic() - started, 1e-9)
        left = text.duration((total - done) / rate) if done else "?"
        return f"{done:,}/{total:,} {unit}, {text.rate(rate)} {unit}/s, {left} left"

    def every(seconds: float, write: StatusCallback) -> Callable[[], None]:
        """Return a function that writes a line, unless the last is less than `seconds` old."""
        written = time.monotonic()

        def update() -> None:
            nonlocal written
            if done < total and time.monotonic() - written > seconds:
                written = time.monotonic()
                write(f"{label}: {summary()}")

        return update

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        for update in updates:
            update()

    _log.info("%s: starting on %s", label, text.count(total, unit.removesuffix("s")))
    updates = []
    with ExitStack() as stack:
        if on_status:
            on_status(f"{label}: {summary()}")
            updates.append(every(_SECONDS_BETWEEN_CALLBACKS, on_status))
        if progress and sys.stderr.isatty():
            move_bar = stack.enter_context(_bar(label, total, summary))
            updates.append(lambda: move_bar(done))
        elif progress:
            updates.append(every(_SECONDS_BETWEEN_PRINTS, say))
        yield advance
    _log.info("%s: took %s", label, text.duration(time.monotonic() - started))


@contextmanager
def track_bytes(label: str, total: int, progress: bool) -> Iterator[Advance]:
    """Track a transfer in megabytes. The function that this yields takes bytes, from any thread."""
    done, lock = 0, threading.Lock()
    with track(label, total // 10**6, "MB", progress=progress) as advance:

        def add(nbytes: int) -> None:
            nonlocal done
            with lock:
                advance((done + nbytes) // 10**6 - done // 10**6)
                done += nbytes

        yield add


def delayed_bar_class() -> Any:
    """Return a `tqdm_class` for huggingface_hub whose bars appear only after three seconds."""
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": 3, "leave": False})  # type: ignore[no-untyped-call]

    return DelayedBar


@contextmanager
def _bar(label: str, total: int, summary: Callable[[], str]) -> Iterator[Callable[[int], None]]:
    """Show a bar, and yield a function that sets its count of finished items."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[summary]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(label, total=total, summary=summary())
        yield lambda done: bar.update(task, completed=done, summary=summary())
