"""The one task body. A station holds an encoder, in this process, in a child, or in a Ray actor."""

import socket
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.types import Json
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.errors import MismatchError, SourceError, explain_disk_errors
from latentcache.pipeline.identity import EncoderVerifier
from latentcache.pipeline.plan import Binding
from latentcache.pipeline.tasks import Task
from latentcache.pipeline.worker.protocol import WorkerConfig, WorkRequest, WorkResult, locate
from latentcache.pipeline.worker.task_loop import TaskLoop
from latentcache.pipeline.worker.writer import RowWriter
from latentcache.scan.scanner import SourceChanged, SourceScanner
from latentcache.sources import Source
from latentcache.store.manifest import Manifest, Stream

_SECONDS_BETWEEN_COUNTS = 0.2


class Worker:
    def __init__(self, brief: WorkerConfig) -> None:
        self._brief, self._sources = brief, dict[str, Source]()
        self._loaded = loaded = LoadedEncoder(
            brief.spec, brief.settings, brief.device, DigestCache(brief.digests)
        )
        self._candidate = EncoderVerifier(brief.folder, brief.name, loaded)
        self._worker = TaskLoop(loaded, brief.batch_size)

    def call(self, method: str, *args: Any) -> Generator[Any, None, None]:
        """Yield what one of the methods below returns. Before that, `work` yields its counts."""
        with explain_disk_errors(self._brief.folder.path):
            if method == "work":
                yield from self.work(*args)
            else:
                yield getattr(self, method)(*args)

    def describe(self) -> tuple[str, Json]:
        """The device, and the recipe."""
        return str(self._loaded.device), self._loaded.recipe()

    def bind(
        self, base: Manifest | None, requested: Mapping[str, Stream], hint: Json, may_replace: bool
    ) -> Binding:
        return self._candidate.bind(base, requested, hint, may_replace=may_replace)

    def count_rows(self, tasks: Sequence[Task]) -> list[int]:
        return list(map(self._candidate.count_rows, tasks))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return list(map(self._loaded.text_encoder().count_tokens, texts))

    def estimate(self, order: WorkRequest) -> float:
        with suppress(SourceChanged):
            return self._worker.estimate_seconds(self._survey(order), order.parents, order.tasks)
        return 0.0

    def work(self, order: WorkRequest) -> Generator[int | WorkResult, None, None]:
        """However it ends, finished blocks are committed."""
        self._prove(order)
        outcome, count, told = WorkResult(), 0, time.monotonic()
        try:
            scanner, folder = self._survey(order), self._brief.folder
            sink = RowWriter(
                folder, scanner.source, order.tasks, finite=(), skip_bad=order.skip_bad
            )
            outcome.failures = sink.failures
            counts = self._worker.run(scanner, order.parents, order.tasks, sink)
            with closing(sink), closing(counts):
                for items in counts:
                    count += items
                    if time.monotonic() - told > _SECONDS_BETWEEN_COUNTS:
                        yield count
                        count, told = 0, time.monotonic()
        except SourceChanged as changed:
            outcome.changed = str(changed)
        yield count
        yield outcome

    def close(self) -> None:
        while self._sources:
            self._sources.popitem()[1].close()

    def _prove(self, order: WorkRequest) -> None:
        streams = {task.name: task.stream for task in order.tasks}.values()
        if differences := self._candidate.differences_from(order.recipe, streams):
            raise MismatchError(
                f"The worker on {socket.gethostname()} ({self._loaded.device}) has another encoder "
                f"than this job, so it wrote nothing. What differs:{text.bullets(differences)}\n"
                "Give every machine the same code, weights and libraries, and run this again."
            )

    def _survey(self, order: WorkRequest) -> SourceScanner:
        """The source as the build saw it."""
        if order.scanner not in self._sources:
            self.close()
            self._sources[order.scanner] = self._brief.open().source
        source = self._sources[order.scanner]
        with suppress(SourceError, LookupError):
            if locate(order.tasks, source)[0] == order.places:
                scanner = SourceScanner(
                    source, (), DigestCache(), threads=self._brief.threads, progress=False
                )
                scanner.signatures = order.signatures
                return scanner
        raise SourceChanged(source.path)
