"""The worker itself, which is the same in the main process, a child process and a Ray actor."""

import socket
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.types import Json
from latentcache.encoders.code_files import edited_files, imported_files
from latentcache.errors import MismatchError, SourceError, explain_disk_errors
from latentcache.pipeline import edited_code
from latentcache.pipeline.plan import Binding, Task, TaskInputs
from latentcache.pipeline.worker.protocol import WorkerApi, WorkerConfig, WorkRequest, WorkResult
from latentcache.pipeline.worker.writer import RowWriter
from latentcache.scan.scanner import SourceChanged, SourceScanner
from latentcache.sources import Source
from latentcache.store.manifest import Manifest, Stream

_SECONDS_BETWEEN_COUNTS = 0.2


class Worker(WorkerApi):
    """A loaded encoder that runs a build's tasks. `WorkerApi` describes the methods."""

    def __init__(self, config: WorkerConfig) -> None:
        # These import torch, which a process that only sends calls to workers does not need.
        from latentcache.encoders.loaded import LoadedEncoder
        from latentcache.pipeline.identity import EncoderVerifier
        from latentcache.pipeline.worker.task_loop import TaskLoop

        self.config = config
        digest_cache = DigestCache(config.digests)
        self._loaded = LoadedEncoder(config.spec, config.settings, config.device, digest_cache)
        self._verifier = EncoderVerifier(
            config.folder, config.name, self._loaded, config.encoder_location
        )
        edited = edited_files(config.encoder_location, config.folder.path, digest_cache)
        self._edited = [file for file in edited if file.resolve() in _code_in_use(config)]
        """The loaded files that were edited after the build began and before this worker did."""
        self._task_loop = TaskLoop(self._loaded, config.options.batch_size)
        self._sources: dict[str, Source] = {}
        """The one source that is open, by the `scanner_id` that it was opened for."""

    def describe(self) -> tuple[str, Json]:
        return str(self._loaded.device), self._loaded.recipe()

    def bind(
        self,
        base: Manifest | None,
        streams: Mapping[str, Stream],
        rejected: Mapping[str, list[str]],
    ) -> Binding:
        return self._verifier.bind(base, streams, rejected, may_replace=self.config.options.replace)

    def compare(self, request: WorkRequest) -> list[str]:
        self._require_same_encoder(request)
        comparer = edited_code.expect_stored_rows(self.config.folder, request.tasks)
        try:
            inputs = self._inputs(request)
            deque(self._task_loop.run(inputs, list(comparer.errors), comparer), maxlen=0)
        except SourceChanged as file:
            raise SourceError(f"{file} changed while it was read. Run the command again.") from None
        unit = inputs.scanner.source.unit
        return edited_code.describe_differences(comparer, self._loaded.rounding_error, unit)

    def count_rows(self, tasks: Sequence[Task]) -> list[int]:
        return list(map(self._verifier.count_rows, tasks))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return list(map(self._loaded.text_encoder().count_tokens, texts))

    def estimate(self, request: WorkRequest) -> float:
        with suppress(SourceChanged):
            return self._task_loop.estimate(self._inputs(request), request.tasks)
        return 0.0

    def work(self, request: WorkRequest) -> Generator[int | WorkResult, None, None]:
        self._require_same_encoder(request)
        folder, skip_bad = self.config.folder, self.config.options.skip_bad
        result, count, reported = WorkResult(), 0, time.monotonic()
        try:
            inputs, tasks = self._inputs(request), request.tasks
            writer = RowWriter(folder, inputs.scanner.source, tasks, finite=(), skip_bad=skip_bad)
            result.failures = writer.failures
            counts = self._task_loop.run(inputs, tasks, writer)
            with closing(writer), closing(counts):
                for items in counts:
                    count += items
                    if time.monotonic() - reported > _SECONDS_BETWEEN_COUNTS:
                        yield count
                        count, reported = 0, time.monotonic()
        except SourceChanged as changed:
            result.changed = str(changed)
        yield count
        yield result

    def answer(self, call: Callable[["Worker"], Any]) -> Generator[Any, None, None]:
        """Run a call that a `WorkerHandle` has sent, and yield the messages to send back.

        Those are all that `work` yields, or else the one value that the method returns.
        """
        with explain_disk_errors(self.config.folder.path):
            value = call(self)
            yield from value if isinstance(value, Generator) else [value]

    def close(self) -> None:
        while self._sources:
            self._sources.popitem()[1].close()

    def _require_same_encoder(self, request: WorkRequest) -> None:
        streams = {task.name: task.stream for task in request.tasks}.values()
        differences = self._verifier.differences_from(request.encoder, streams)
        differences += [f"the code: {file} was edited during the job" for file in self._edited]
        if differences:
            raise MismatchError(
                f"The worker on {socket.gethostname()} ({self._loaded.device}) has another encoder "
                f"than this job, so it wrote nothing. What differs:{text.bullets(differences)}\n"
                "Give every machine the same code, weights and libraries, and run this again."
            )

    def _inputs(self, request: WorkRequest) -> TaskInputs:
        """Open the source, and raise `SourceChanged` unless it is as the build saw it."""
        if request.scanner_id not in self._sources:
            self.close()
            self._sources[request.scanner_id] = self.config.source.open().source
        source, threads = self._sources[request.scanner_id], self.config.threads
        with suppress(SourceError, LookupError):
            if request.fits(source):
                scanner = SourceScanner(source, (), DigestCache(), threads=threads, progress=False)
                scanner.signatures = request.signatures
                return TaskInputs(scanner, request.parents)
        raise SourceChanged(source.path)


def _code_in_use(config: WorkerConfig) -> set[Path]:
    """Return the files that a factory imports here, which on Ray may be copies of the user's."""
    module = config.spec.module
    return {file.resolve() for file in imported_files(module)} if module else set()
