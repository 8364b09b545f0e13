"""Executors decide where workers run, and carry calls to them. They know nothing of encoding.

`LocalExecutor` has one worker in this process. `PoolExecutor` (`pool.py`) has several elsewhere,
either in child processes (`processes.py`) or in Ray actors (`ray_actors.py`).
"""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from latentcache._util.parallel import count_cores
from latentcache._util.progress import Advance
from latentcache.errors import explain_disk_errors
from latentcache.pipeline.plan import Task
from latentcache.pipeline.worker.protocol import WorkerApi, WorkerConfig, WorkRequest, WorkResult
from latentcache.pipeline.worker.worker import Worker

T = TypeVar("T")


class Workload(NamedTuple):
    """Tasks for an executor to divide among its workers, with the functions that it needs."""

    tasks: Sequence[Task]
    make_request: Callable[[Sequence[Task]], WorkRequest]
    unfinished: Callable[[Sequence[Task]], list[Task]]
    """Returns those of the given tasks whose blocks are not on disk."""
    advance: Advance
    """Adds a number of finished items to the progress that is shown."""


class Executor(Protocol):
    """A set of workers that all have the same encoder."""

    size: int
    """The number of workers."""

    def ask(self, question: Callable[[WorkerApi], T]) -> T:
        """Call `question` with any one of the workers, and return its result."""

    def work(self, workload: Workload) -> WorkResult:
        """Run all the tasks."""

    def close(self) -> None:
        """Let the workers commit what they have finished, and end them."""


class LocalExecutor:
    """An `Executor` with one worker, which runs in this process."""

    size = 1

    def __init__(self, config: WorkerConfig) -> None:
        self._worker = Worker(config)

    def ask(self, question: Callable[[WorkerApi], T]) -> T:
        with explain_disk_errors(self._worker.config.folder.path):
            return question(self._worker)

    def work(self, workload: Workload) -> WorkResult:
        # `Build.run` explains the disk errors that this raises.
        with closing(self._worker.work(workload.make_request(workload.tasks))) as messages:
            while not isinstance(message := next(messages), WorkResult):
                workload.advance(message)
        return message

    def close(self) -> None:
        self._worker.close()


def make_executor(config: WorkerConfig) -> Executor:
    """Choose where the encoder runs, from the user's options and the GPUs of this machine."""
    from latentcache.pipeline.executors.pool import PoolExecutor

    options = config.options
    if options.ray and not options.dry_run:
        from latentcache.pipeline.executors.ray_actors import connect

        return PoolExecutor(*connect(options.ray, config))
    from latentcache.encoders.devices import pick_device
    from latentcache.pipeline.executors.processes import make_workers, visible_gpus

    if config.device == "auto":  # Choose here, so that a warning reaches the user, and only once.
        config = replace(config, device=pick_device("auto").type)
    gpus, local_config = visible_gpus(config.device), config
    if gpus and (rank := os.environ.get("LOCAL_RANK", "")).isdecimal() and not options.workers:
        # torchrun has already started a process for each GPU.
        own = int(rank) % len(gpus)
        gpus, local_config = [gpus[own]], replace(config, device=f"cuda:{own}")
    # A partition encodes in a child process, because nobody watches it to retry after a crash. An
    # encoder that was given as an object goes to a child only if the user asks for that.
    is_partition = options.shard is not None
    prefers_children = (is_partition or len(gpus) > 1) and not config.spec.model
    if options.dry_run or not (options.workers or prefers_children):
        return LocalExecutor(local_config if is_partition else config)
    count = options.workers or len(gpus) or 1
    cores = config.threads if count == 1 else count_cores() // count
    config = replace(config, threads=options.threads or max(1, cores))
    return PoolExecutor(make_workers(config, count, gpus))
