"""Where stations run. A crew only carries orders to them, and knows nothing of encoding."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

from latentcache._util.parallel import count_cores
from latentcache._util.progress import Advance
from latentcache.errors import UsageError
from latentcache.pipeline.tasks import Task
from latentcache.pipeline.worker.protocol import WorkerConfig, WorkRequest, WorkResult


@dataclass(frozen=True)
class Workload:
    tasks: Sequence[Task]
    order: Callable[[Sequence[Task]], WorkRequest]
    undone: Callable[[Sequence[Task]], list[Task]]
    """Those whose blocks are not on disk."""
    advance: Advance


class Executor(Protocol):
    size: int

    def ask(self, method: str, *args: Any) -> Any:
        """Call a method of one of the stations."""

    def work(self, load: Workload) -> WorkResult: ...

    def close(self) -> None:
        """Have the stations commit what they have finished, and end."""


@dataclass(frozen=True, kw_only=True)
class ExecutorConfig:
    """The user's choice."""

    workers: int | None = None
    ray: str | None = None
    threads: int | None = None
    is_shard: bool = False
    """Its encoder runs in a child, since no one watches a shard, or retries its episodes."""
    is_dry_run: bool = False

    def __post_init__(self) -> None:
        if self.ray is not None and not (isinstance(self.ray, str) and self.ray):
            raise UsageError(f"ray cannot be {self.ray!r}. Give HOST:PORT, auto or local.")

    def hire(self, brief: WorkerConfig) -> Executor:
        from latentcache.pipeline.executors.pool import PoolExecutor

        if self.ray and not self.is_dry_run:
            from latentcache.pipeline.executors.ray_actors import connect

            return PoolExecutor(*connect(self.ray, brief, self.threads))
        from latentcache.pipeline.executors.processes import hire, visible_gpus

        gpus, here = visible_gpus(brief.device), brief
        if gpus and (rank := os.environ.get("LOCAL_RANK", "")).isdecimal() and not self.workers:
            # torchrun has a process for each GPU already.
            own = int(rank) % len(gpus)
            gpus, here = [gpus[own]], replace(brief, device=f"cuda:{own}")
        is_wanted = (self.is_shard or len(gpus) > 1) and not brief.spec.model
        if self.is_dry_run or not (self.workers or is_wanted):
            return LocalExecutor(here if self.is_shard else brief)
        workers = self.workers or len(gpus) or 1
        cores = brief.threads if workers == 1 else count_cores() // workers
        return PoolExecutor(
            hire(replace(brief, threads=self.threads or max(1, cores)), workers, gpus)
        )


class LocalExecutor:
    """A station in this process."""

    size = 1

    def __init__(self, brief: WorkerConfig) -> None:
        from latentcache.pipeline.worker.worker import Worker

        self._station = Worker(brief)

    def ask(self, method: str, *args: Any) -> Any:
        [answer] = self._station.call(method, *args)
        return answer

    def work(self, load: Workload) -> WorkResult:
        with closing(self._station.call("work", load.order(load.tasks))) as news:
            while not isinstance(item := next(news), WorkResult):
                load.advance(item)
        return item

    def close(self) -> None:
        self._station.close()
