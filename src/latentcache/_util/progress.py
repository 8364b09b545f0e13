"""Progress on stderr: a bar on a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from latentcache._util import text

Advance = Callable[[int], None]
Tell = Callable[[str], None]
_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_TELLINGS = 15, 2


@contextmanager
def track(
    label: str, total: int, unit: str, *, progress: bool, tell: Tell | None = None
) -> Iterator[Advance]:
    """Yield a function that adds to the count of finished `unit`s. Call it from one thread at a
    time. `tell` gets a line at the start and every few seconds, whether or not progress is shown.
    """
    if not (progress or tell) or not total:
        yield lambda _: None
        return
    started, done = time.monotonic(), 0
    label = text.printable(label)

    def summary() -> str:
        rate = done / max(time.monotonic() - started, 1e-9)
        left = text.duration((total - done) / rate) if done else "?"
        return f"{done:,}/{total:,} {unit}, {text.rate(rate)} {unit}/s, {left} left"

    with ExitStack() as stack:
        updates = [_lines(label, total, summary, tell, _SECONDS_BETWEEN_TELLINGS)] if tell else []
        if tell:
            tell(f"{label}: {summary()}")
        if progress and sys.stderr.isatty():
            updates.append(stack.enter_context(_bar(label, total, summary)))
        elif progress:
            say = partial(print, file=sys.stderr, flush=True)
            updates.append(_lines(label, total, summary, say, _SECONDS_BETWEEN_LINES))

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            for update in updates:
                update(done)

        yield advance


def slow_downloads() -> Any:
    """For huggingface_hub: a class of bars that appear only once a download proves slow."""
    from huggingface_hub.utils.tqdm import tqdm

    class Quiet(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": 3, "leave": False})  # type: ignore[no-untyped-call]

    return Quiet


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


def _lines(
    label: str, total: int, summary: Callable[[], str], say: Tell, seconds: float
) -> Advance:
    printed = time.monotonic()

    def update(done: int) -> None:
        nonlocal printed
        if done < total and time.monotonic() - printed > seconds:
            printed = time.monotonic()
            say(f"{label}: {summary()}")

    return update
