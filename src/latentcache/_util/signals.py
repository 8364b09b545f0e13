"""Turns SIGTERM into an exception. Clusters send that signal before they preempt a job."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(SystemExit):
    """The process received SIGTERM. As on Ctrl-C, a job saves its finished work and exits."""


@contextmanager
def terminable() -> Iterator[None]:
    """Raise `Terminated` if SIGTERM arrives within the block.

    This does nothing outside the main thread, or if the program has its own handler.
    """

    def terminate(*_: object) -> None:
        # A second signal must not interrupt the saving of finished work.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Terminated(128 + signal.SIGTERM)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
