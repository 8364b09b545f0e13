"""The encoder's side of a build. Nothing imports torch until the source has proved sound."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from latentcache._util import text
from latentcache._util.hashing import DigestCache
from latentcache._util.kinds import Reads
from latentcache._util.progress import track
from latentcache._util.types import Json
from latentcache.encoders.settings import Settings, Size
from latentcache.errors import SourceError, UsageError, warn
from latentcache.layouts import Imported
from latentcache.pipeline.executors import Executor, ExecutorConfig, Workload
from latentcache.pipeline.plan import Binding, Plan
from latentcache.pipeline.request import Request
from latentcache.pipeline.tasks import Task, by_kind
from latentcache.pipeline.worker.protocol import WorkerConfig, WorkRequest, WorkResult
from latentcache.scan.diff import SourceDiff
from latentcache.sources import Episode, Source
from latentcache.sources.base import NO_FILES, UPSIDE_DOWN, explain_read_errors, traits_of
from latentcache.store import jobs, parts
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest, Stream


@dataclass(kw_only=True)
class EncoderClient:
    request: Request
    open: Callable[[], Imported]
    staffing: ExecutorConfig
    device: str
    batch_size: int | None
    replace: bool
    skip_bad: bool
    progress: bool
    examples: Sequence[Episode] = ()
    """The samples that a canary may imitate, if not all."""
    _settings: Settings | None = None
    _crew: Executor | None = None
    _hint: Json = field(init=False)
    _device: str = field(init=False)
    _fields: list[str] | None = field(init=False)
    _bind: Callable[[], Binding] = field(init=False)

    def requested(self, source: Source, base: Manifest | None) -> dict[str, Stream]:
        is_first = self._settings is None
        self._settings = self._settings or self.request.settings(source, base)
        requested = self.request.requested(source, base, self._settings)
        if is_first:
            is_filmed = any(draft.camera and not draft.parent for draft in requested.values())
            for name, reason in source.left_out.items():
                if reason != NO_FILES or (is_filmed and not self.request.cameras):
                    warn(f"{name} is left out: {reason}.")
            for doubt in source.doubts:
                warn(doubt)
            is_turned = self._settings.flip or self._settings.rotate
            is_new = not (base and self.request.name in base.encoders)
            if traits_of(source).upside_down and is_filmed and is_new and not is_turned:
                warn(UPSIDE_DOWN)
        return requested

    def bind(self, diff: SourceDiff, episodes: Sequence[int], digest_cache: DigestCache) -> Binding:
        """Load the encoder, and find or make the streams that the census was asked about."""
        assert self._settings
        requested = dict(diff.requested)
        if self._settings.kind in ("frames", "clips"):
            for name, draft in requested.items():
                if draft.camera:
                    size = _frame_size(diff, episodes, draft, self.request, self._settings)
                    requested[name] = replace(draft, frame_size=size)
        found = (diff.scanner.found[number] for number in episodes)
        if self._settings.kind == "texts" and not any(f.tasks or f.segments for f in found):
            raise SourceError(f"{diff.source.path} has no task texts. Name a dataset with some.")
        crew = self._hire(diff.folder, diff.scanner.threads, digest_cache)
        if self._settings.kind == "samples" and not self.request.spec.checkpoint:
            diff.scanner.scan(self.examples)
            numbers = [episode.number for episode in self.examples] or episodes
            requested = {
                n: _with_example(diff, numbers, d, self._fields) for n, d in requested.items()
            }
        self._bind = partial(crew.ask, "bind", diff.base, requested, self._hint, self.replace)
        binding: Binding = self._bind()
        return binding

    def has_made(
        self,
        folder: CacheDir,
        base: Manifest,
        source: Source,
        threads: int,
        digest_cache: DigestCache,
    ) -> bool:
        """Whether the streams that it is asked for are this very encoder's."""
        streams = {name: base.streams[name] for name in self.requested(source, base)}
        crew = self._hire(folder, threads, digest_cache)
        binding: Binding = crew.ask("bind", base, streams, self._hint, self.replace)
        return not binding.differences and binding.encoder == base.encoders[binding.name]

    def count_rows(self, tasks: Sequence[Task]) -> list[int]:
        assert self._crew
        return list(self._crew.ask("count_rows", tasks))

    def settle(self, folder: CacheDir, binding: Binding) -> bool:
        """Put new streams' canaries on record, unless another job has just done so.

        Two devices' canaries differ in their last digits. The first is the standard for both.
        """
        if binding.canaries:
            with jobs.no_new_jobs(folder.path):
                if self._bind().streams != binding.streams:
                    return False
                for table in binding.canaries:
                    folder.write_table(table)
                for stream in binding.streams.values():
                    parts.write_label(folder, stream)
        return True

    def run(self, plan: Plan, tell: Callable[[str], None]) -> WorkResult:
        """`tell` is given a line of progress now and then."""
        outcome = WorkResult()
        self._warn_of_cut_texts(plan)

        def undone(some: Sequence[Task]) -> list[Task]:
            names = {task.name for task in some}
            stocks = {
                name: parts.BlockCatalog(plan.diff.folder, plan.streams[name]) for name in names
            }
            return [task for task in some if task.input not in stocks[task.name]]

        for kind, own in by_kind(plan.encoder_tasks()).items():
            assert self._crew
            size = self._crew.size
            label = (
                f"Encoding {self.request.name} on {f'{size} workers' if size > 1 else self._device}"
            )
            total, unit = sum(task.items for task in own), "frames" if kind == "clips" else kind
            with track(label, total, unit, progress=self.progress, tell=tell) as advance:
                load = Workload(own, partial(self._order, plan), undone, advance)
                outcome.add(self._crew.work(load))
        return outcome

    def estimate(self, plan: Plan) -> float:
        if not (self._crew and (tasks := plan.encoder_tasks())):
            return 0.0
        self._warn_of_cut_texts(plan)
        return float(self._crew.ask("estimate", self._order(plan, tasks)))

    def close(self) -> None:
        if self._crew:
            self._crew.close()

    def _hire(self, folder: CacheDir, threads: int, digest_cache: DigestCache) -> Executor:
        if self._crew is None:
            assert self._settings
            spec, own = self.request.spec, DigestCache(digest_cache.known)
            # Before the load, so that an edit to the code during it cannot pass for the original.
            self._hint = spec.location(folder.path, own)
            spec.identity(self._settings.kind, own)
            digest_cache.used |= own.used
            brief = WorkerConfig(
                folder=folder,
                name=self.request.name,
                spec=spec,
                settings=self._settings,
                digests=own.used,
                open=self.open,
                device=self.device,
                batch_size=self.batch_size,
                threads=threads,
            )
            self._crew = self.staffing.hire(brief)
            self._device, recipe = self._crew.ask("describe")
            self._fields = recipe.get("fields")
        return self._crew

    def _order(self, plan: Plan, tasks: Sequence[Task]) -> WorkRequest:
        assert plan.binding
        return WorkRequest.of(tasks, plan.diff, plan.binding.encoder.recipe, self.skip_bad)

    def _warn_of_cut_texts(self, plan: Plan) -> None:
        limit, tasks = (
            self._settings and self._settings.max_tokens,
            [t for t in plan.tasks if t.text],
        )
        if not (limit and tasks and self._crew):
            return
        counts = self._crew.ask("count_tokens", [task.text for task in tasks])
        lines = [
            f"{text.episode_list(plan.users[t.name, t.input])}: {text.quote(t.text)} has {tokens:,}"
            for t, tokens in zip(tasks, counts, strict=True)
            if tokens > limit
        ]
        if lines:
            warn(f"Texts are cut at {limit} tokens, which --max-tokens sets:{text.bullets(lines)}")


def _frame_size(
    diff: SourceDiff, episodes: Sequence[int], draft: Stream, request: Request, settings: Settings
) -> Size:
    """A camera's usual size, if what the encoder gets of it is one size that it can take."""
    camera = draft.input
    sizes: dict[Size, list[int]] = {}
    for number in episodes:
        _, height, width = diff.scanner.found[number].cameras[camera]
        sizes.setdefault((height, width), []).append(number)
    target = settings.size_for(draft.reads)
    if len(sizes) > 1 and not target:
        lines = (f"{h}x{w} in {text.episode_list(found)}" for (h, w), found in sizes.items())
        raise SourceError(
            f"The frames of {camera} differ in size:{text.bullets(lines)}\n"
            "Pass --size to bring them to one."
        )
    usual = max(sizes, key=lambda size: len(sizes[size]))
    (height, width), step = target or settings.rotated(usual), request.spec.geometry.pixels
    if height % step or width % step:
        nearest = "x".join(str(max(1, round(side / step)) * step) for side in (height, width))
        raise (UsageError if target else SourceError)(
            f"This VAE takes sides that are multiples of {step}, and {camera} "
            f"{'would be' if target else 'is'} {height}x{width} in {text.episode_list(episodes)}. "
            f"Pass such a size, as in --size {nearest}."
        )
    return usual


def _with_example(
    diff: SourceDiff, episodes: Sequence[int], draft: Stream, fields: list[str] | None
) -> Stream:
    """The canary of the user's own model imitates a real sample, whatever their order."""
    reads: Reads = {} if fields is None else {"fields": fields}
    found = [f for n in episodes if draft.input in (f := diff.scanner.found[n]).cameras]
    for each in sorted(found, key=lambda f: (f.cameras[draft.input].digest, f.labels)):
        with suppress(SourceError), explain_read_errors():
            images = len(list(diff.source.frames(each.episode, draft.input)))
            reads["example"] = {"images": images, "labels": each.visible_labels(reads)}
            return replace(draft, reads=reads, frame_size=each.cameras[draft.input][1:])
    raise SourceError(f"No sample of {diff.source.path} can be decoded. Fetch its images again.")
