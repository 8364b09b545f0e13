"""Runs a worker in a child process. Unlike `multiprocessing`, this never reruns the main script.

The parent sends the pickled config over a socket, and then one call at a time. The child sends
`StopIteration` whenever it is ready for a call: after loading, and after each call's last answer.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from latentcache._util.signals import terminable
from latentcache.errors import LatentCacheError
from latentcache.pipeline.executors import pool
from latentcache.pipeline.worker.protocol import WorkerConfig
from latentcache.pipeline.worker.worker import Worker

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as own; own.serve()"


def visible_gpus(device: str) -> list[str]:
    """Return the GPUs that `device` allows, as `CUDA_VISIBLE_DEVICES` names them."""
    import torch

    count = torch.cuda.device_count() if device == "cuda" else 0
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return named[:count] if named[0] else list(map(str, range(count)))


def make_workers(config: WorkerConfig, count: int, gpus: list[str]) -> list["SubprocessWorker"]:
    """Return `count` workers that are not started yet, and that take the GPUs in turn."""
    pickled, workers = pool.pickle_config(config), []
    for number in range(count):
        gpu = {"CUDA_VISIBLE_DEVICES": gpus[number % len(gpus)]} if gpus else {}
        workers.append(SubprocessWorker(pickled, {"OMP_NUM_THREADS": str(config.threads)} | gpu))
    return workers


class SubprocessWorker(pool.WorkerHandle):
    """The parent's handle to a worker in a child process."""

    def __init__(self, pickled_config: bytes, environment: dict[str, str]) -> None:
        self._pickled_config, self._environment = pickled_config, environment
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = self._is_loaded = False

    @property
    def is_started(self) -> bool:
        return self._process is not None

    def is_ready(self) -> bool:
        if self._process is None and not self._stopped:
            ours, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)],
                    env=os.environ | self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # An encoder may print, and stdout is reserved for the result.
                    pass_fds=[theirs.fileno()],
                )
            self._connection, self._is_loaded = Connection(ours.detach()), False
            with suppress(OSError):
                self._connection.send_bytes(self._pickled_config)
        if not (self._stopped or self._is_loaded) and self._connection.poll(0.1):
            # The first message is the child's signal that it is ready, or else this raises.
            self._is_loaded = not list(self._answers())
        return not self._stopped and self._is_loaded

    def send(self, call: partial[Any]) -> Iterator[Any]:
        with suppress(OSError):  # If the child has died, reading its answers will say how.
            self._connection.send(call)
        return self._answers()

    def stop(self) -> None:
        self._stopped = True
        if process := self._process:
            process.terminate()

    def close(self) -> None:
        if process := self._process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(pool.SECONDS_TO_COMMIT)
            process.kill()
            process.wait()

    def _answers(self) -> Iterator[Any]:
        """Yield the child's messages until it is ready again, and raise any error that it sends."""
        try:
            while (answer := self._connection.recv()) is not StopIteration:
                if isinstance(answer, LatentCacheError):
                    raise answer
                yield answer
        except (EOFError, OSError):
            assert self._process
            code, self._process = self._process.wait(), None
            self._connection.close()
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise pool.WorkerDied(how) from None


def serve() -> None:
    """Run the child process. If its parent dies, it ends at the latest when it next reports."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and stops the child.
    connection = Connection(int(sys.argv[1]))
    with terminable(), suppress(EOFError, ConnectionError):
        try:
            worker = Worker(pickle.loads(connection.recv_bytes()))
            while True:
                connection.send(StopIteration)
                with closing(worker.answer(connection.recv())) as answers:
                    for answer in answers:
                        connection.send(answer)
        except LatentCacheError as error:
            connection.send(error)
