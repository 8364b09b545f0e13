"""The one task body. A station holds an encoder, in this process, in a child, or in a Ray actor."""

import socket
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from latentcache._util import text
from latentcache._util.hashing import Memo
from latentcache._util.types import Json
from latentcache.encoders.loaded import Kit
from latentcache.errors import MismatchError, SourceError, explain_disk_errors
from latentcache.pipeline.identity import Candidate
from latentcache.pipeline.plan import Binding
from latentcache.pipeline.tasks import Task
from latentcache.pipeline.worker.messages import Brief, Order, Outcome, locate
from latentcache.pipeline.worker.task_loop import Worker
from latentcache.pipeline.worker.writer import Sink
from latentcache.scan.scanner import SourceChanged, Survey
from latentcache.sources import Source
from latentcache.store.manifest import Manifest, Stream

_SECONDS_BETWEEN_COUNTS = 0.2


class Station:
    def __init__(self, brief: Brief) -> None:
        self._brief, self._sources = brief, dict[str, Source]()
        self._kit = kit = Kit(brief.origin, brief.settings, brief.device, Memo(brief.digests))
        self._candidate = Candidate(brief.folder, brief.name, kit)
        self._worker = Worker(kit, brief.batch_size)

    def call(self, method: str, *args: Any) -> Generator[Any, None, None]:
        """Yield what one of the methods below returns. Before that, `work` yields its counts."""
        with explain_disk_errors(self._brief.folder.path):
            if method == "work":
                yield from self.work(*args)
            else:
                yield getattr(self, method)(*args)

    def describe(self) -> tuple[str, Json]:
        """The device, and the recipe."""
        return str(self._kit.device), self._kit.recipe()

    def bind(
        self, base: Manifest | None, drafts: Mapping[str, Stream], hint: Json, may_replace: bool
    ) -> Binding:
        return self._candidate.bind(base, drafts, hint, may_replace=may_replace)

    def count_rows(self, tasks: Sequence[Task]) -> list[int]:
        return list(map(self._candidate.count_rows, tasks))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return list(map(self._kit.text_encoder().count_tokens, texts))

    def estimate(self, order: Order) -> float:
        with suppress(SourceChanged):
            return self._worker.estimate_seconds(self._survey(order), order.parents, order.tasks)
        return 0.0

    def work(self, order: Order) -> Generator[int | Outcome, None, None]:
        """However it ends, finished blocks are committed."""
        self._prove(order)
        outcome, count, told = Outcome(), 0, time.monotonic()
        try:
            survey, folder = self._survey(order), self._brief.folder
            sink = Sink(folder, survey.source, order.tasks, finite=(), skip_bad=order.skip_bad)
            outcome.failures = sink.failures
            counts = self._worker.run(survey, order.parents, order.tasks, sink)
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

    def _prove(self, order: Order) -> None:
        streams = {task.name: task.stream for task in order.tasks}.values()
        if differences := self._candidate.differences_from(order.recipe, streams):
            raise MismatchError(
                f"The worker on {socket.gethostname()} ({self._kit.device}) has another encoder "
                f"than this job, so it wrote nothing. What differs:{text.bullets(differences)}\n"
                "Give every machine the same code, weights and libraries, and run this again."
            )

    def _survey(self, order: Order) -> Survey:
        """The source as the build saw it."""
        if order.survey not in self._sources:
            self.close()
            self._sources[order.survey] = self._brief.open().source
        source = self._sources[order.survey]
        with suppress(SourceError, LookupError):
            if locate(order.tasks, source)[0] == order.places:
                survey = Survey(source, (), Memo(), threads=self._brief.threads, show=False)
                survey.stamps = order.stamps
                return survey
        raise SourceChanged(source.path)
