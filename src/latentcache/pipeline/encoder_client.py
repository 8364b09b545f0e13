"""Connects a build with its encoder, which is loaded in a worker.

No worker starts, and torch is not imported, until the source has been scanned and found usable.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.kinds import Reads
from latentcache._util.parallel import default_threads
from latentcache._util.progress import StatusCallback, track
from latentcache.encoders.settings import Settings, Size
from latentcache.errors import SourceError, UsageError, warn
from latentcache.pipeline.edited_code import CodeCheck, record_writer
from latentcache.pipeline.executors import Executor, Workload, make_executor
from latentcache.pipeline.plan import Binding, Plan, Task, by_kind
from latentcache.pipeline.request import Request
from latentcache.pipeline.worker.protocol import WorkerConfig, WorkRequest, WorkResult
from latentcache.scan.diff import SourceDiff
from latentcache.scan.location import SourceLocation
from latentcache.sources import Source
from latentcache.sources.base import (
    NO_VIDEO_FILES,
    UPSIDE_DOWN_WARNING,
    explain_read_errors,
    traits_of,
)
from latentcache.store import jobs, parts
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream

_log = logging.getLogger(__name__)
_EXAMPLE_CANDIDATES = 4


class EncoderClient:
    """All that a build asks of its encoder. It starts an executor when it first needs the model.

    Each round of a build calls `requested_streams`, `bind` and `register_canaries` in that order,
    and then `run` if the plan has tasks.
    """

    def __init__(self, request: Request, folder: CacheDir, location: SourceLocation) -> None:
        self.request, self._folder, self._location = request, folder, location
        self._options = options = request.options
        self.threads = options.threads or default_threads(shared=options.shard is not None)
        self._settings: Settings | None = None
        self._executor: Executor | None = None
        self._code_check = CodeCheck(is_partition=options.shard is not None)

    def requested_streams(self, source: Source, base: Manifest | None) -> dict[str, Stream]:
        """Return the streams that the command asks for. The first call also gives the warnings."""
        is_first_call = self._settings is None
        self._settings = self._settings or self.request.settings(source, base)
        streams = self.request.streams(source, base, self._settings)
        if is_first_call:
            reads_frames = any(stream.camera and not stream.parent for stream in streams.values())
            for name, reason in source.left_out.items():
                if reason != NO_VIDEO_FILES or (reads_frames and not self._options.cameras):
                    warn(f"{name} is left out: {reason}.")
            for doubt in source.doubts:
                warn(doubt)
            is_reoriented = self._settings.flip or self._settings.rotate
            is_new = not (base and self.request.name in base.encoders)
            if traits_of(source).upside_down and reads_frames and is_new and not is_reoriented:
                warn(UPSIDE_DOWN_WARNING)
        return streams

    def bind(self, diff: SourceDiff, episodes: Sequence[int], digest_cache: DigestCache) -> Binding:
        """Load the encoder, and complete the requested streams for the given good episodes."""
        assert self._settings
        streams, kind = dict(diff.requested_streams), self._settings.kind
        for name, stream in streams.items():
            if stream.camera and kind in ("frames", "clips"):
                streams[name] = replace(stream, frame_size=self._frame_size(diff, episodes, stream))
        scans = (diff.scanner.scans[number] for number in episodes)
        if kind == "texts" and not any(scan.tasks or scan.segments for scan in scans):
            raise SourceError(f"{diff.source.path} has no task texts. Name a dataset with some.")
        executor = self._start(digest_cache)
        if kind == "samples" and not self.request.spec.checkpoint:
            streams = {name: self._with_example(diff, episodes, s) for name, s in streams.items()}
        # `register_canaries` binds the same again.
        self._query = diff.base, streams, self._code_check.rejected
        while True:
            binding = executor.ask(lambda worker: worker.bind(*self._query))
            if self._code_check.passes(diff, binding, partial(self._compare, diff, binding)):
                return binding

    def _compare(self, diff: SourceDiff, binding: Binding, tasks: list[Task]) -> list[str]:
        assert self._executor
        _log.info("Testing the encoder's code on %s on disk.", text.count(len(tasks), "block"))
        request = WorkRequest.for_tasks(diff, binding, tasks)
        return self._executor.ask(lambda worker: worker.compare(request))

    def register_canaries(self, binding: Binding) -> bool:
        """Store the canaries of new streams. Return False if another job has just stored its own.

        The canaries of two devices differ in their last digits, which would give two lineages. So
        the first to be stored is the reference for both, and the other job has to bind again.
        """
        if binding.canaries and self._executor:
            with jobs.no_new_jobs(self._folder.path):
                if self._executor.ask(lambda w: w.bind(*self._query)).streams != binding.streams:
                    return False
                for table in binding.canaries:
                    self._folder.write_table(table)
                for stream in binding.streams.values():
                    parts.write_owner(self._folder, stream)
                record_writer(self._folder, binding)
        return True

    def run(self, plan: Plan, report_progress: StatusCallback | None) -> WorkResult:
        """Run a plan's encoder tasks. `report_progress` is given a line every few seconds."""
        self._warn_of_truncated_texts(plan)

        def unfinished(tasks: Sequence[Task]) -> list[Task]:
            streams = {task.name: task.stream for task in tasks}
            on_disk = {name: parts.BlockCatalog(self._folder, s) for name, s in streams.items()}
            return [task for task in tasks if task.input not in on_disk[task.name]]

        result, progress = WorkResult(), self._options.progress
        for kind, tasks in by_kind(plan.encoder_tasks()).items():
            assert self._executor
            workers, device = self._executor.size, self._device
            where = f"{workers} workers ({device})" if workers > 1 else device
            label = f"Encoding {self.request.name} on {where}"
            total, unit = sum(task.items for task in tasks), "frames" if kind == "clips" else kind
            with track(label, total, unit, progress=progress, on_status=report_progress) as advance:
                workload = Workload(tasks, partial(WorkRequest.of, plan), unfinished, advance)
                result.add(self._executor.work(workload))
        return result

    def estimate(self, plan: Plan) -> float:
        """Estimate how many seconds `run` would take."""
        if not (self._executor and (tasks := plan.encoder_tasks())):
            return 0.0
        self._warn_of_truncated_texts(plan)
        return self._executor.ask(lambda worker: worker.estimate(WorkRequest.of(plan, tasks)))

    def count_rows(self, tasks: Sequence[Task]) -> list[int]:
        """Return the number of rows that each task will give."""
        assert self._executor
        return self._executor.ask(lambda worker: worker.count_rows(tasks))

    def has_made(self, base: Manifest, source: Source, digest_cache: DigestCache) -> bool:
        """Return whether this very encoder made the streams of `base` that the command asks for."""
        streams = {name: base.streams[name] for name in self.requested_streams(source, base)}
        binding = self._start(digest_cache).ask(lambda worker: worker.bind(base, streams, {}))
        return not binding.differences and binding.encoder == base.encoders[binding.name]

    def close(self) -> None:
        if self._executor:
            self._executor.close()

    def _start(self, digest_cache: DigestCache) -> Executor:
        """Return the executor. The first call starts it, and waits until the encoder has loaded."""
        if self._executor is None:
            assert self._settings
            spec, encoder_digests = self.request.spec, DigestCache(digest_cache.known)
            # Hash the files before loading them, so that an edit during the load cannot pass for
            # the code that was loaded.
            encoder_location = spec.location(self._folder.path, encoder_digests)
            spec.identity(self._settings.kind, encoder_digests)
            digest_cache.used |= encoder_digests.used
            config = WorkerConfig(
                folder=self._folder,
                source=self._location,
                name=self.request.name,
                spec=spec,
                encoder_location=encoder_location,
                digests=encoder_digests.used,
                settings=self._settings,
                options=self._options,
                device=str(self._options.device),
                threads=self.threads,
            )
            self._executor = make_executor(config)
            self._device, self._recipe = self._executor.ask(lambda worker: worker.describe())
            _log.info("The encoder %s runs on %s.", spec.label, self._device)
        return self._executor

    def _warn_of_truncated_texts(self, plan: Plan) -> None:
        limit = self._settings and self._settings.max_tokens
        tasks = [task for task in plan.tasks if task.text]
        if not (limit and tasks and self._executor):
            return
        counts = self._executor.ask(lambda worker: worker.count_tokens([t.text for t in tasks]))
        lines = []
        for task, tokens in zip(tasks, counts, strict=True):
            if tokens > limit:
                episodes = text.episode_list(plan.needed_by[task.name, task.input])
                lines.append(f"{episodes}: {text.quote(task.text)} has {tokens:,}")
        if lines:
            warn(f"Texts are cut at {limit} tokens, which --max-tokens sets:{text.bullets(lines)}")

    def _frame_size(self, diff: SourceDiff, episodes: Sequence[int], stream: Stream) -> Size:
        """Return the usual size of a stream's frames, and check that the encoder can take it."""
        assert self._settings
        camera, rotated = stream.input, self._settings.rotated
        target = self._settings.size_for(stream.reads)
        sizes = {
            each: rotated(_commonest_size(diff, episodes, each, resized=bool(target)))
            for each in stream.cameras
        }
        heights, widths = zip(*sizes.values(), strict=True)
        if len(set(heights)) > 1 and not (target or stream.reads.get("padded")):
            lines = (f"{each} is {h}x{w}" for each, (h, w) in sizes.items())
            raise SourceError(
                f"The cameras of --tile differ in height:{text.bullets(lines)}\n"
                "Pass --size with the height and width of the joined frame."
            )
        joined = max(heights), sum(widths)
        height, width = target or joined
        step = self.request.spec.geometry.pixels
        if height % step or width % step:
            nearest = "x".join(str(max(1, round(side / step)) * step) for side in (height, width))
            error, verb = (UsageError, "would be") if target else (SourceError, "is")
            raise error(
                f"This VAE takes sides that are multiples of {step}, and {camera} {verb} "
                f"{height}x{width} in {text.episode_list(episodes)}. "
                f"Pass such a size, as in --size {nearest}."
            )
        return rotated(joined)

    def _with_example(self, diff: SourceDiff, episodes: Sequence[int], stream: Stream) -> Stream:
        """Add a real labelled sample to a stream, for the canary of a user's model to imitate.

        The sample is chosen by its digest, so that the order of the samples does not matter.
        """
        if self._options.shard is not None:  # All partitions must choose the same sample.
            candidates = self.request.selection.pick(diff.source.episodes)[:_EXAMPLE_CANDIDATES]
            diff.scanner.scan(candidates)
            episodes = [episode.number for episode in candidates]
        camera, fields = stream.input, self._recipe.get("fields")
        reads: Reads = {} if fields is None else {"fields": fields}
        scans = [diff.scanner.scans[n] for n in episodes if camera in diff.scanner.scans[n].cameras]
        for scan in sorted(scans, key=lambda scan: (scan.cameras[camera].digest, scan.labels)):
            with suppress(SourceError), explain_read_errors():
                images = len(list(diff.source.frames(scan.episode, camera)))
                reads["example"] = {"images": images, "labels": scan.visible_labels(reads)}
                return replace(stream, reads=reads, frame_size=scan.cameras[camera][1:])
        path = diff.source.path
        raise SourceError(f"No sample of {path} can be decoded. Fetch its images again.")


def _commonest_size(
    diff: SourceDiff, episodes: Sequence[int], camera: str, *, resized: bool
) -> Size:
    """Return a camera's commonest size. Frames that are not resized must all have it."""
    sizes: dict[Size, list[int]] = {}
    for number in episodes:
        _, height, width = diff.scanner.scans[number].cameras[camera]
        sizes.setdefault((height, width), []).append(number)
    if len(sizes) > 1 and not resized:
        lines = (f"{h}x{w} in {text.episode_list(found)}" for (h, w), found in sizes.items())
        raise SourceError(
            f"The frames of {camera} differ in size:{text.bullets(lines)}\n"
            "Pass --size to bring them to one."
        )
    return max(sizes, key=lambda size: len(sizes[size]))
