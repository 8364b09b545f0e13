"""A station in a child process. Unlike `multiprocessing`, it does not run the main script again."""

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

from latentcache._util.signals import terminable
from latentcache.errors import LatentCacheError
from latentcache.pipeline.executors.pool import SECONDS_TO_COMMIT, WorkerDied, pack
from latentcache.pipeline.worker.protocol import WorkerConfig

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as own; own.serve()"


def visible_gpus(device: str) -> list[str]:
    """Those that `device` leaves open, as `CUDA_VISIBLE_DEVICES` names them."""
    import torch

    count = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return named[:count] if named[0] else list(map(str, range(count)))


def hire(brief: WorkerConfig, workers: int, gpus: list[str]) -> list["SubprocessWorker"]:
    packed, common = pack(brief), {"OMP_NUM_THREADS": str(brief.threads)}
    places = (
        {"CUDA_VISIBLE_DEVICES": gpus[at % len(gpus)]} if gpus else {} for at in range(workers)
    )
    return [SubprocessWorker(packed, common | place) for place in places]


class SubprocessWorker:
    def __init__(self, brief: bytes, environment: dict[str, str]) -> None:
        self._brief, self._environment, self._stopped = brief, environment, False
        self._process: subprocess.Popen[bytes] | None = None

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
                    stdout=2,  # An encoder may print, and stdout is for the result.
                    pass_fds=[theirs.fileno()],
                )
            self._line, self._is_loaded = Connection(ours.detach()), False
            with suppress(OSError):
                self._line.send_bytes(self._brief)
        if not (self._stopped or self._is_loaded) and self._line.poll(0.1):
            self._is_loaded = not list(self._answers())
        return not self._stopped and self._is_loaded

    def call(self, method: str, *args: Any) -> Iterator[Any]:
        with suppress(OSError):  # Reading tells how it ended.
            self._line.send((method, *args))
        return self._answers()

    def stop(self) -> None:
        self._stopped = True
        if process := self._process:
            process.terminate()

    def close(self) -> None:
        if process := self._process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_COMMIT)
            process.kill()
            process.wait()

    def _answers(self) -> Iterator[Any]:
        try:
            while (answer := self._line.recv()) is not StopIteration:
                if isinstance(answer, LatentCacheError):
                    raise answer
                yield answer
        except (EOFError, OSError):
            assert self._process
            code, self._process = self._process.wait(), None
            self._line.close()
            raise WorkerDied(
                signal.strsignal(-code) if code < 0 else f"exit status {code}"
            ) from None


def serve() -> None:
    """The child's whole life. It ends with its parent, at the latest when it next reports."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and passes it on.
    line = Connection(int(sys.argv[1]))
    with terminable(), suppress(EOFError, ConnectionError):
        from latentcache.pipeline.worker.worker import Worker

        try:
            station = Worker(pickle.loads(line.recv_bytes()))
            while True:
                line.send(StopIteration)
                with closing(station.call(*line.recv())) as answers:
                    for answer in answers:
                        line.send(answer)
        except LatentCacheError as error:
            line.send(error)
