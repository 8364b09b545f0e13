"""Runs a worker in a Ray actor. All nodes must see the dataset and the cache at the same paths."""

import functools
import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from latentcache._util import text
from latentcache._util.import_graph import SourceFiles
from latentcache.encoders.hub import download
from latentcache.errors import CacheError, EncoderError, LatentCacheError, UsageError, warn
from latentcache.pipeline.executors import pool
from latentcache.pipeline.worker.protocol import WorkerConfig
from latentcache.pipeline.worker.worker import Worker

try:
    import ray
except ModuleNotFoundError as error:
    raise UsageError(
        "--ray needs Ray, which is not installed. In latentcache's folder, run: "
        "pip install '.[ray]'"
    ) from error

_CORES_WITHOUT_A_GPU = 4
_SECONDS_TO_BE_PLACED = 30


def connect(address: str, config: WorkerConfig) -> tuple[list["RayWorker"], Callable[[], None]]:
    """Join a Ray cluster, and return its workers and a function that disconnects.

    There is one worker for each GPU, or if the cluster has none, for each few cores. If the program
    is connected to Ray already, that connection is used and left open.
    """
    code = SourceFiles()
    module = code.add(config.spec.module) if config.spec.module else ""
    was_connected, threads = ray.is_initialized(), config.options.threads
    if not was_connected:
        _join(address)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = [node for node in nodes if node.get("GPU") and config.device != "cpu"]
    if gpus:
        count = sum(int(node["GPU"]) for node in gpus)
        cores = threads or max(1, min(int(node.get("CPU", 0) // node["GPU"]) for node in gpus))
    else:
        sizes = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [1]
        cores = min(max(sizes), threads or min(_CORES_WITHOUT_A_GPU, *sizes))
        count = sum(size // cores for size in sizes)
    needs = {"num_gpus": 1, "num_cpus": 0} if gpus else {"num_cpus": cores}
    spec = replace(config.spec, args=config.spec.portable_args())
    pickled = pool.pickle_config(replace(config, spec=spec, threads=cores))
    # An actor's second thread lets `stop` in while `answer` runs.
    actor = ray.remote(_Actor).options(**needs, max_concurrency=2, scheduling_strategy="SPREAD")

    @functools.cache
    def warn_of_wait() -> None:
        needed = "a GPU" if gpus else text.count(cores, "core")
        warn(f"A worker waits for a Ray node with {needed} free. `ray status` shows what there is.")

    start = functools.partial(actor.remote, pickled, module, code)
    disconnect = (lambda: None) if was_connected else ray.shutdown
    return [RayWorker(start, warn_of_wait) for _ in range(count)], disconnect


def _join(address: str) -> None:
    options: dict[str, Any] = {"logging_level": logging.ERROR}
    if address == "local":
        # With usage statistics or the dashboard, Ray would query cloud providers' metadata servers.
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        options["include_dashboard"] = False
    elif "://" in address:
        raise UsageError("Ray's client cannot stream progress. Give the head's HOST:PORT, or auto.")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, **options)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise UsageError(
            f"Cannot join Ray at {address}: {error} Check the address, or pass --ray local."
        ) from error
    if threading.current_thread() is threading.main_thread():
        # Ray's own handler would leave the workers no time to commit.
        signal.signal(signal.SIGTERM, handler)


class RayWorker(pool.WorkerHandle):
    """The build's handle to a worker in a Ray actor."""

    def __init__(self, start: Callable[[], Any], warn_of_wait: Callable[[], None]) -> None:
        self._start, self._warn_of_wait, self._stopped = start, warn_of_wait, False
        self._actor: Any = None
        self._loading: Any = None
        """The actor's call of `load`, until that has finished."""
        self._stopping: list[Any] = []

    @property
    def is_started(self) -> bool:
        return self._actor is not None

    def is_ready(self) -> bool:
        """If the actor's node has gone, this waits for another, while the other workers go on."""
        if self._actor is None and not self._stopped:
            self._actor = self._start()
            self._placed, self._loading = self._actor.ping.remote(), self._actor.load.remote()
            self._deadline = time.monotonic() + _SECONDS_TO_BE_PLACED
        if self._loading is not None and ray.wait([self._loading], timeout=0.1)[0]:
            self._loading = self._get(self._loading)  # This is None, or raises the load's error.
        is_overdue = self._loading is not None and time.monotonic() > self._deadline
        if is_overdue and not ray.wait([self._placed], timeout=0)[0]:
            self._warn_of_wait()
        return not self._stopped and self._loading is None

    def send(self, call: functools.partial[Any]) -> Iterator[Any]:
        return map(self._get, self._actor.answer.remote(pickle.dumps(call)))

    def stop(self) -> None:
        self._stopped = True
        if (actor := self._actor) and self._loading is None:
            self._stopping = [actor.stop.remote()]

    def close(self) -> None:
        if self._stopping:
            ray.wait(self._stopping, timeout=pool.SECONDS_TO_COMMIT)
        if actor := self._actor:
            ray.kill(actor)

    def _get(self, reference: Any) -> Any:
        """Wait for a remote result, and turn Ray's errors into ours."""
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, LatentCacheError):
                raise error.cause from None
            raise EncoderError(f"A Ray worker failed. Check its installation.\n{error}") from None
        except ray.exceptions.RayError as error:
            ray.kill(self._actor)
            self._actor = None
            raise pool.WorkerDied(f"Ray's {type(error).__name__}") from None


class _Actor:
    """The worker's side, on a Ray node. `code` holds the factory's `module` and its imports."""

    def __init__(self, pickled_config: bytes, module: str, code: SourceFiles) -> None:
        self._pickled_config, self._module, self._code = pickled_config, module, code
        self._scratch = ExitStack()
        self._stopping, self._working = threading.Event(), threading.Lock()

    def ping(self) -> None:
        """Do nothing. That this returns shows that the actor has been placed on a node."""

    def load(self) -> None:
        """Get the encoder's weights and code onto this node, and load the encoder."""
        import torch

        config: WorkerConfig = pickle.loads(self._pickled_config)
        spec = config.spec
        torch.set_num_threads(config.threads)
        if spec.checkpoint and spec.hub_name and not spec.checkpoint.weight_files():
            spec = replace(spec, checkpoint=download(spec.hub_name, spec.checkpoint.folder.name))
        # Prefer the user's own folder if this node has the same code there, as data may lie in it.
        if root := self._code.local_root() or self._write_code():
            sys.path.insert(0, str(root))
            if isinstance(spec.module, Path):
                spec = replace(spec, module=root / f"{self._module.replace('.', '/')}.py")
        self._worker = Worker(replace(config, spec=spec))

    def answer(self, pickled_call: bytes) -> Iterator[Any]:
        call, folder = pickle.loads(pickled_call), self._worker.config.folder
        if call.func is Worker.work and not folder.exists():
            raise CacheError(
                f"A Ray node does not see {folder.path}. Put the cache and the dataset on a "
                "file system that all nodes share."
            )
        with self._working, closing(self._worker.answer(call)) as answers:
            for answer in answers:
                if self._stopping.is_set():
                    return
                yield answer

    def stop(self) -> None:
        """Interrupt `answer`, and wait until it has committed its finished blocks."""
        self._stopping.set()
        with self._working:
            self._scratch.close()

    def _write_code(self) -> Path | None:
        """Write the encoder's code to a temporary folder, if it has any, and return the folder."""
        if not self._code.files:
            return None
        self._code.write(root := Path(self._scratch.enter_context(tempfile.TemporaryDirectory())))
        return root
