"""Progress on stderr: a bar on a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from latentcache import text

Advance = Callable[[int], None]
_SECONDS_BETWEEN_LINES = 15


@contextmanager
def track(label: str, total: int, unit: str, *, show: bool) -> Iterator[Advance]:
    """Yield a function that adds to the count of finished `unit`s. Call it from one thread."""
    if not show or not total:
        yield lambda _: None
        return
    started, done = time.monotonic(), 0
    label = text.printable(label)

    def summary() -> str:
        rate = done / max(time.monotonic() - started, 1e-9)
        left = text.duration((total - done) / rate) if done else "?"
        return f"{done:,}/{total:,} {unit}, {text.rate(rate)} {unit}/s, {left} left"

    with (_bar if sys.stderr.isatty() else _lines)(label, total, summary) as update:

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            update(done)

        yield advance


@contextmanager
def _bar(label: str, total: int, summary: Callable[[], str]) -> Iterator[Advance]:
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


@contextmanager
def _lines(label: str, total: int, summary: Callable[[], str]) -> Iterator[Advance]:
    printed = time.monotonic()

    def update(done: int) -> None:
        nonlocal printed
        if done < total and time.monotonic() - printed > _SECONDS_BETWEEN_LINES:
            printed = time.monotonic()
            print(f"{label}: {summary()}", file=sys.stderr, flush=True)

    yield update
