"""A station in a Ray actor. The nodes share the dataset and the cache, at the same paths."""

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
from latentcache.pipeline.executors.pool import SECONDS_TO_COMMIT, WorkerDied, pack
from latentcache.pipeline.worker.protocol import WorkerConfig

try:
    import ray
except ModuleNotFoundError as error:
    raise UsageError(
        "--ray needs Ray, which is not installed. In latentcache's folder, run: "
        "pip install '.[ray]'"
    ) from error

_CORES_WITHOUT_A_GPU = 4
_SECONDS_TO_BE_PLACED = 30


def connect(
    address: str, brief: WorkerConfig, threads: int | None
) -> tuple[list["RayWorker"], Callable[[], None]]:
    """Returns a hand for each GPU or share of the cores, and what ends the connection."""
    sources, is_ours = SourceFiles(), not ray.is_initialized()
    code = sources.add(brief.spec.module) if brief.spec.module else "", sources
    if is_ours:
        _join(address)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = [node for node in nodes if node.get("GPU") and brief.device != "cpu"]
    if gpus:
        count = sum(int(node["GPU"]) for node in gpus)
        cores = threads or max(1, min(int(node.get("CPU", 0) // node["GPU"]) for node in gpus))
    else:
        sizes = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [1]
        cores = min(max(sizes), threads or min(_CORES_WITHOUT_A_GPU, *sizes))
        count = sum(size // cores for size in sizes)
    needs = {"num_gpus": 1, "num_cpus": 0} if gpus else {"num_cpus": cores}
    spec = replace(brief.spec, args=brief.spec.portable_args())
    packed = pack(replace(brief, spec=spec, threads=cores))
    actor = ray.remote(_Actor).options(**needs, max_concurrency=2, scheduling_strategy="SPREAD")

    @functools.cache
    def complain() -> None:
        needed = "a GPU" if gpus else text.count(cores, "core")
        warn(f"A worker waits for a Ray node with {needed} free. `ray status` shows what there is.")

    hands = [RayWorker(lambda: actor.remote(packed, code), complain) for _ in range(count)]
    return hands, ray.shutdown if is_ours else lambda: None


def _join(address: str) -> None:
    options: dict[str, Any] = {"logging_level": logging.ERROR}
    if address == "local":
        # With either of these, Ray asks cloud providers' metadata addresses where it runs.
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
        signal.signal(signal.SIGTERM, handler)  # Ray's would leave the workers no time to commit.


class RayWorker:
    def __init__(self, start: Callable[[], Any], complain: Callable[[], None]) -> None:
        self._start, self._complain, self._stopped = start, complain, False
        self._actor: Any = None
        self._loading: Any = None
        self._stopping: list[Any] = []

    @property
    def is_started(self) -> bool:
        return self._actor is not None

    def is_ready(self) -> bool:
        """After a node has gone, this waits for another, while the other hands go on."""
        if self._actor is None and not self._stopped:
            self._actor = self._start()
            self._placed, self._loading = self._actor.greet.remote(), self._actor.load.remote()
            self._patience = time.monotonic() + _SECONDS_TO_BE_PLACED
        if self._loading is not None and ray.wait([self._loading], timeout=0.1)[0]:
            self._loading = self._get(self._loading)
        is_overdue = self._loading is not None and time.monotonic() > self._patience
        if is_overdue and not ray.wait([self._placed], timeout=0)[0]:
            self._complain()
        return not self._stopped and self._loading is None

    def call(self, method: str, *args: Any) -> Iterator[Any]:
        return map(self._get, self._actor.call.remote(pickle.dumps((method, *args))))

    def stop(self) -> None:
        self._stopped = True
        if (actor := self._actor) and self._loading is None:
            self._stopping = [actor.stop.remote()]

    def close(self) -> None:
        if self._stopping:
            ray.wait(self._stopping, timeout=SECONDS_TO_COMMIT)
        if actor := self._actor:
            ray.kill(actor)

    def _get(self, reference: Any) -> Any:
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, LatentCacheError):
                raise error.cause from None
            raise EncoderError(f"A Ray worker failed. Check its installation.\n{error}") from None
        except ray.exceptions.RayError as error:
            ray.kill(self._actor)
            self._actor = None
            raise WorkerDied(f"Ray's {type(error).__name__}") from None


class _Actor:
    def __init__(self, brief: bytes, code: tuple[str, SourceFiles]) -> None:
        self._packed, self._code, self._scratch = brief, code, ExitStack()
        self._stopping, self._working = threading.Event(), threading.Lock()

    def greet(self) -> None:
        """It answers as soon as it has a node."""

    def load(self) -> None:
        import torch

        from latentcache.pipeline.worker.worker import Worker

        brief: WorkerConfig = pickle.loads(self._packed)
        spec, (module, sources) = brief.spec, self._code
        torch.set_num_threads(brief.threads)
        if spec.checkpoint and spec.hub_name and not spec.checkpoint.weight_files():
            spec = replace(spec, checkpoint=download(spec.hub_name, spec.checkpoint.folder.name))
        # The user's own folder serves if this node has it as it is, since data may lie there too.
        if root := sources.home() or self._unpack(sources):
            sys.path.insert(0, str(root))
            if isinstance(spec.module, Path):
                spec = replace(spec, module=root / f"{module.replace('.', '/')}.py")
        self._station = Worker(replace(brief, spec=spec))
        self._cache = brief.folder

    def call(self, request: bytes) -> Iterator[Any]:
        method, *args = pickle.loads(request)
        if method == "work" and not self._cache.exists():
            raise CacheError(
                f"A Ray node does not see {self._cache.path}. Put the cache and the dataset on a "
                "file system that all nodes share."
            )
        with self._working, closing(self._station.call(method, *args)) as answers:
            for answer in answers:
                if self._stopping.is_set():
                    return
                yield answer

    def stop(self) -> None:
        self._stopping.set()
        with self._working:
            self._scratch.close()

    def _unpack(self, sources: SourceFiles) -> Path | None:
        if not sources.files:
            return None
        sources.write(root := Path(self._scratch.enter_context(tempfile.TemporaryDirectory())))
        return root
