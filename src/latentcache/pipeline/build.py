"""The one loop behind `encode` and `import`: plan, work, plan again, publish."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from latentcache._util import text
from latentcache._util.hashing import ABSENT, DigestCache, digest
from latentcache._util.paths import find_location
from latentcache._util.progress import Tell
from latentcache._util.signals import terminable
from latentcache._util.types import Json
from latentcache.errors import CacheError, MismatchError, SourceError, explain_disk_errors, warn
from latentcache.layouts import Imported
from latentcache.pipeline.encoder_client import EncoderClient
from latentcache.pipeline.partitions import PartitionNotes, read_digests
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.publish import publish
from latentcache.pipeline.result import BuildCounters, BuildResult, free_bytes, losses
from latentcache.pipeline.worker.protocol import WorkResult
from latentcache.pipeline.worker.writer import RowWriter
from latentcache.scan import source_state
from latentcache.scan.diff import SourceDiff
from latentcache.scan.scanner import Problem, SourceChanged, describe_problems
from latentcache.scan.selection import Selection
from latentcache.sources import Episode, Source
from latentcache.store import jobs, parts
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest

Bad = dict[int, list[Problem]]

_MOST_ROUNDS = 100
_MOST_WORK_ROUNDS = 5
_DISK_RESERVE = 1 << 20


@dataclass(kw_only=True)
class Build:
    folder: CacheDir
    path: Path
    open: Callable[[], Imported]
    source_args: Json = field(default_factory=dict)
    hub: str = ""
    """The address that the source was fetched from, if any."""
    producer: EncoderClient | None
    selection: Selection
    command: list[str | None]
    """What finishes the build, with None for the cache."""
    means: Sequence[str] = ()
    """Further flags, which change no row."""
    remark: str = ""
    threads: int
    skip_bad: bool
    replace: bool
    prune: bool
    dry_run: bool
    progress: bool

    _failures: Bad = field(default_factory=dict)
    _tally: BuildCounters = field(default_factory=BuildCounters)
    _work_rounds: int = 0
    _tell: Tell | None = None
    """Set once the job is on record."""
    _is_partial: bool = False
    """Whether it looks at only some of the selected episodes, and so cannot publish."""
    _source_state: tuple[str, set[Path]] | None = None

    def run(self) -> BuildResult:
        with (
            explain_disk_errors(self.folder.path),
            terminable(),
            ExitStack() as job,
            closing(self.producer or ExitStack()),
        ):
            self.folder.exists()
            digest_cache = DigestCache(read_digests(self.folder))
            self._source_state = None if self._is_partial else source_state.source_state(self.path)
            if result := self._recall(digest_cache):
                return result
            # Each round starts from the source and the cache as they are now. That one rule
            # covers a source that changed during the work, and a rival that published first.
            for _ in range(_MOST_ROUNDS):
                opened = self.open()
                with closing(opened.source):
                    if result := self._round(opened, digest_cache, job):
                        return result
            raise CacheError(
                f"Other jobs keep changing {self.folder.path}. Run the command again when they "
                "have finished. The work done is kept."
            )

    def _recall(self, digest_cache: DigestCache) -> BuildResult | None:
        """The result, if this command has nothing to do for the same reasons as last time."""
        folder, state = self.folder, self._source_state
        base = None if self.dry_run or jobs.unfinished(folder.path) else folder.latest()
        if not (state and base):
            return None
        if not (known := source_state.cached_results(folder, base, state[0]).get(self._identity)):
            return None
        with suppress(CacheError), closing(self.open().source) as source:
            for stream in base.streams.values():
                folder.read_table(stream.index)
                for shard in stream.shards:
                    folder.open_shard(stream, shard)
            producer = self.producer
            if not producer or producer.has_made(folder, base, source, self.threads, digest_cache):
                return BuildResult(**known | {"free_bytes": free_bytes(folder.path)})
        return None

    def _round(
        self, opened: Imported, digest_cache: DigestCache, job: ExitStack
    ) -> BuildResult | None:
        plan, bad = self._plan(opened, digest_cache)
        self._require_disk(plan)
        if self.dry_run:
            self._tally.add(plan)
            self._tally.seconds = self.producer.estimate(plan) if self.producer else 0.0
            return self._result(plan, bad, plan.diff.base)
        if not self._tell:
            self.folder.create()
            command = [*self.command, *self.means]
            running = jobs.running(self.folder.path, self._name, command, self.remark)
            self._tell = job.enter_context(running)
            # Until the job was on record, `gc` was free to collect what the plan builds on.
            base = plan.diff.base
            if self.folder.version_numbers()[-1:] != ([base.version] if base else []):
                return None
        if self.producer and plan.binding and not self.producer.settle(self.folder, plan.binding):
            return None
        self._take_notes(plan, digest_cache)
        if plan.tasks:
            self._work(plan, opened, self._tell)
            return None
        return self._finish(plan, bad, opened, digest_cache)

    @property
    def _name(self) -> str:
        return self.producer.request.name if self.producer else ""

    @property
    def _identity(self) -> str:
        return digest(self.command, str(self.folder.path))

    def _pick(self, source: Source) -> list[Episode]:
        return self.selection.pick(source.episodes)

    def _take_notes(self, plan: Plan, digest_cache: DigestCache) -> None:
        if digest_cache.used != digest_cache.known:
            self.folder.write_note("digests", digest_cache.used)
            digest_cache.known = dict(digest_cache.used)

    def _finish(
        self, plan: Plan, bad: Bad, opened: Imported, digest_cache: DigestCache
    ) -> BuildResult | None:
        about = {"args": self.source_args, "unit": opened.source.unit, "hub": self.hub}
        about |= {"latents": list(opened.latents)} if opened.latents else {}
        try:
            manifest = publish(plan, bad, about)
        except FileNotFoundError:  # A rival has packed the same parts, or one was damaged.
            parts.discard_damaged_parts(self.folder, self._name)
            return None
        if manifest is None:
            return None
        if (notes := PartitionNotes(self.folder, plan.diff.requested, self.selection)).read():
            self.folder.write_note("digests", digest_cache.used)
            notes.clear()
            jobs.forget_dead(self.folder.path, self._name)
        self._remember_source(plan, bad, manifest)
        return self._result(plan, bad, manifest)

    def _plan(self, opened: Imported, digest_cache: DigestCache) -> tuple[Plan, Bad]:
        source, base = opened.source, self.folder.latest()
        if not source.episodes:
            raise SourceError(
                f"{source.path} lists no {source.unit}s. Name a dataset that has some."
            )
        diff = SourceDiff(
            self.folder,
            base,
            source,
            digest_cache,
            selected=self._pick(source),
            only_selected=self._is_partial,
            requested=self.producer.requested(source, base) if self.producer else {},
            threads=self.threads,
            progress=self.progress,
        )
        another_dataset = self._check_dataset(diff)
        failed = {n: found for n, found in self._failures.items() if n in diff.selected}
        bad = dict(sorted((failed | diff.blocking_problems()).items()))
        good = sorted(diff.selected - bad.keys())
        if bad and not (self.skip_bad and (good or self._is_partial)):
            remedy = "Repair or fetch them"
            if good:
                remedy += f", or pass --skip-bad to go on with the other {len(good):,}"
            raise SourceError(
                f"{source.path} has {text.count(len(bad), f'bad {source.unit}')}:"
                f"{text.bullets(describe_problems(bad, source.unit))}\n{remedy}."
            )
        binding = self.producer.bind(diff, good, digest_cache) if self.producer and good else None
        if not (self.dry_run or self._tell or self._is_partial):
            parts.discard_damaged_parts(self.folder, binding.name if binding else None)
        prune = self.prune or another_dataset
        count_rows = self.producer.count_rows if self.producer else None
        plan = Plan(diff, binding, bad=bad, prune=prune, stats=opened.stats, count_rows=count_rows)
        self._check_source_args(plan)
        return plan, bad

    def _check_source_args(self, plan: Plan) -> None:
        """All of a cache's encoders read the source alike."""
        base = plan.diff.base
        if base and base.about("args") != self.source_args and not self.replace:
            lost = [name for name in plan.losses() if base.streams[name].encoder]
            if lost:
                raise MismatchError(
                    f"{self.folder.path} was made with other --source-arg values, and these would "
                    f"outdate {text.listing(lost)}. Use another cache, or pass --replace."
                )

    def _remember_source(self, plan: Plan, bad: Bad, manifest: Manifest) -> None:
        """The state is older than the survey, so if it still holds, so does the survey."""
        scanner, kept = plan.diff.scanner, {episode.number for episode in plan.episodes}
        if self._source_state is None or any(
            found.problems for number, found in scanner.found.items() if number in kept
        ):
            return
        state, files = self._source_state
        if all(file in files or stamp == ABSENT for file, stamp in scanner.signatures.items()):
            idle = BuildCounters().result(plan, bad, manifest, dry_run=False)
            report = asdict(idle) | {"published": False, "recipe_changes": [], "free_bytes": 0}
            # A command that warns does so each time.
            is_quiet = not (plan.warnings or losses(plan, bad, dry_run=False))
            source_state.record_source_state(
                self.folder, manifest, state, {self._identity: report} if is_quiet else {}
            )

    def _check_dataset(self, diff: SourceDiff) -> bool:
        """Whether the source has neither the place nor any content of the cache's own."""
        if diff.base is None or diff.matches.by_content:
            return False
        if self._is_partial and not diff.matches.cached:  # Its own episodes may all be new.
            return False
        known = find_location(diff.base.source, self.folder.path)
        if known.exists() and known.samefile(diff.source.path):
            return False
        if self.hub and self.hub == diff.base.about("hub"):
            return False
        if not self.replace:
            raise MismatchError(
                f"{self.folder.path} was made from {known}, and {diff.source.path} shares no "
                f"{diff.source.unit} with it. A cache holds one dataset: name a new folder, or "
                "pass --replace to withdraw all its rows."
            )
        return True

    def _require_disk(self, plan: Plan) -> None:
        needed, free = plan.bytes_needed() + _DISK_RESERVE, free_bytes(self.folder.path)
        if plan.tasks and needed > free:
            raise CacheError(
                f"{self.folder.path} needs {text.size(needed)} of disk space, for "
                f"{text.size(plan.new_bytes())} of rows and their packing, and {text.size(free)} "
                "is free. Free some, or store less with --pool, --size or --episodes."
            )

    def _work(self, plan: Plan, opened: Imported, tell: Tell) -> None:
        self._work_rounds += 1
        if self._work_rounds > _MOST_WORK_ROUNDS:
            raise SourceError(
                f"{opened.source.path} keeps changing while it is read. Run the command again "
                "once nothing writes to it. Finished work is kept."
            )
        self._tally.add(plan)
        started, columns = time.perf_counter(), [t for t in plan.tasks if not t.stream.encoder]
        sink = RowWriter(
            self.folder, opened.source, columns, finite=opened.latents, skip_bad=self.skip_bad
        )
        outcome = WorkResult(sink.failures)
        try:
            with closing(sink):
                sink.copy_columns(columns, progress=self.progress)
        except SourceChanged as changed:
            outcome.changed = str(changed)
        if self.producer and not outcome.changed:
            outcome.add(self.producer.run(plan, tell))
        if outcome.changed:
            warn(f"{outcome.changed} changed while it was read. Checking the source again.")
        self._tally.seconds += time.perf_counter() - started
        for block, problem in outcome.failures.items():
            for number in plan.users[block]:
                known = self._failures.setdefault(number, [])
                known += [problem] * (problem not in known)

    def _result(self, plan: Plan, bad: Bad, manifest: Manifest | None) -> BuildResult:
        if not self._is_partial:
            for message in [*plan.warnings, *losses(plan, bad, dry_run=self.dry_run)]:
                warn(message)
        return self._tally.result(plan, bad, manifest, dry_run=self.dry_run)
