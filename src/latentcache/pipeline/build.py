"""The loop behind `encode` and `import`: plan, run the tasks, plan again, and publish."""

import logging
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field
from enum import Enum

from latentcache._util import text
from latentcache._util.hashing import DigestCache, digest
from latentcache._util.paths import find_location
from latentcache._util.progress import StatusCallback
from latentcache._util.signals import terminable
from latentcache.errors import (
    CacheError,
    EncoderError,
    MismatchError,
    SourceError,
    explain_disk_errors,
    warn,
)
from latentcache.layouts import Imported
from latentcache.pipeline.encoder_client import EncoderClient
from latentcache.pipeline.options import EncodeOptions
from latentcache.pipeline.partitions import PartitionNotes, read_digests
from latentcache.pipeline.plan import BadEpisodes, Plan
from latentcache.pipeline.planner import make_plan, measure_tasks
from latentcache.pipeline.publish import publish
from latentcache.pipeline.result import BuildCounters, BuildResult, describe_losses, free_bytes
from latentcache.pipeline.worker.protocol import WorkResult
from latentcache.pipeline.worker.writer import RowWriter
from latentcache.scan.diff import SourceDiff, diff_source
from latentcache.scan.encoder_files import record_encoder_files
from latentcache.scan.location import SourceLocation
from latentcache.scan.scanner import Checks, SourceChanged, describe_problems
from latentcache.scan.selection import Selection
from latentcache.scan.source_state import SourceState, current_state, save_result, saved_results
from latentcache.sources import Episode, Source
from latentcache.sources.base import traits_of
from latentcache.sources.orientation import is_upright
from latentcache.store import jobs, parts
from latentcache.store.directory import CacheDir
from latentcache.store.manifest import Manifest

_log = logging.getLogger(__name__)
_MOST_ROUNDS = 100
_MOST_WORK_ROUNDS = 5
_RESERVED_BYTES = 1 << 20


class Repeat(Enum):
    """A reason why a round ends without a result, so that another one begins."""

    TASKS_RUN = "the tasks have been run"
    BASE_OUTDATED = "the cache changed before this job was registered"
    CANARY_TAKEN = "another job registered its canary first"
    PARTS_GONE = "some parts were damaged, or another job has packed them"
    RACE_LOST = "another job published first"


@dataclass
class Build:
    """One run of `encode` or `import`, which brings a cache up to date with a source.

    A build runs in rounds, each of which starts from the source and the cache as they are at that
    moment. That one rule handles both a source that changes during the work and another job that
    publishes first. The usual build has two rounds: one runs the tasks, and the next publishes.
    """

    folder: CacheDir
    location: SourceLocation
    selection: Selection
    options: EncodeOptions
    command: list[str | None]
    """The command that finishes this build, without its runtime flags. None is the cache's path."""
    encoder: EncoderClient | None = None
    """The encoder, or None for an import."""
    outer_command: tuple[list[str | None], str] | None = None
    """If this build is one part of another command: that command, and a remark on it. `status`
    then tells the user to run it in place of `command`."""

    _exit_stack: ExitStack = field(default_factory=ExitStack)
    _digest_cache: DigestCache = field(default_factory=DigestCache)
    _counters: BuildCounters = field(default_factory=BuildCounters)
    _failures: BadEpisodes = field(default_factory=dict)
    """The episodes that passed the scan, and failed in the work of an earlier round."""
    _source_warnings: list[str] = field(default_factory=list)
    """The warnings about the source that have been given."""
    _is_registered: bool = False
    _report_progress: StatusCallback | None = None
    """Puts a line of progress on the job's record, where `status` finds it."""
    _work_rounds: int = field(default=0, init=False)
    _source_state: SourceState | None = field(default=None, init=False)
    """The state of the source's files from before the latest scan."""

    def run(self) -> BuildResult:
        with (
            explain_disk_errors(self.folder.path),
            terminable(),
            self._exit_stack,
            closing(self.encoder or ExitStack()),  # The workers commit before the job ends.
        ):
            self.folder.exists()  # This raises if the folder holds something other than a cache.
            self._digest_cache.known = read_digests(self.folder)
            return self._build()

    def _build(self) -> BuildResult:
        return self._cached_result() or self._run_rounds()

    def _run_rounds(self) -> BuildResult:
        for _ in range(_MOST_ROUNDS):
            self._source_state = self._take_source_state()
            opened = self.location.open()
            with closing(source := opened.source):
                _log.info("The source has %s.", text.count(len(source.episodes), source.unit))
                outcome = self._round(opened)
            if isinstance(outcome, BuildResult):
                return outcome
            _log.info("Planning again, because %s.", outcome.value)
        raise CacheError(
            f"Other jobs keep changing {self.folder.path}. Run the command again when they "
            "have finished. The work done is kept."
        )

    def _take_source_state(self) -> SourceState | None:
        return None if self.options.dry_run else SourceState.take(self.location.path)

    def _round(self, opened: Imported) -> BuildResult | Repeat:
        """Make a plan. Then run its tasks if it has any, and otherwise publish it."""
        plan = self._plan(opened)
        self._require_disk_space(plan)
        if self.options.dry_run:
            self._counters.add(plan)
            self._counters.seconds = self.encoder.estimate(plan) if self.encoder else 0.0
            return self._result(plan, plan.diff.base)
        if not self._is_registered:
            self._register_job()
            # Until the job was registered, `gc` was free to delete what the plan builds on.
            base = plan.diff.base
            if self.folder.newest_number() != (base.version if base else 0):
                return Repeat.BASE_OUTDATED
        if self.encoder and plan.binding and not self.encoder.register_canaries(plan.binding):
            return Repeat.CANARY_TAKEN
        self._write_notes(plan)
        if plan.tasks:
            self._run_tasks(plan, opened)
            return Repeat.TASKS_RUN
        return self._finish(plan, opened)

    def _plan(self, opened: Imported) -> Plan:
        """Compare the source with the latest version, load the encoder, and plan the next one."""
        diff = self._diff(opened.source)
        prune = self._replaces_dataset(diff) or self.options.prune
        bad = self._bad_episodes(diff)
        self._warn_about_source(diff.warnings())
        good, encoder = sorted(diff.selected - bad.keys()), self.encoder
        binding = encoder.bind(diff, good, self._digest_cache) if encoder and good else None
        if not (self.options.dry_run or self._is_registered):
            self._discard_damaged_parts(binding.name if binding else None)
        plan = make_plan(diff, binding, bad, dict(opened.stats), prune=prune)
        self._check_source_args(plan)
        measure_tasks(plan, encoder.count_rows if encoder else None)
        blocks, size = text.count(len(plan.tasks), "block"), text.size(plan.new_bytes())
        _log.info("The plan has %s to write (%s). Bad episodes: %d.", blocks, size, len(bad))
        return plan

    def _run_tasks(self, plan: Plan, opened: Imported) -> None:
        """Copy the columns in this process, and have the workers encode the rest."""
        self._work_rounds += 1
        if self._work_rounds > _MOST_WORK_ROUNDS:
            raise SourceError(
                f"{opened.source.path} keeps changing while it is read. Run the command again "
                "once nothing writes to it. Finished work is kept."
            )
        self._counters.add(plan)
        started = time.perf_counter()
        columns = [task for task in plan.tasks if not task.stream.encoder]
        source, skip_bad = opened.source, self.options.skip_bad
        writer = RowWriter(self.folder, source, columns, finite=opened.latents, skip_bad=skip_bad)
        result = WorkResult(writer.failures)
        try:
            with closing(writer):
                writer.copy_columns(columns, progress=self.options.progress)
        except SourceChanged as changed:
            result.changed = str(changed)
        if self.encoder and not result.changed:
            result.add(self.encoder.run(plan, self._report_progress))
        if result.changed:
            warn(f"{result.changed} changed while it was read. Checking the source again.")
        self._counters.seconds += time.perf_counter() - started
        for block, problem in result.failures.items():
            for number in plan.needed_by[block]:
                if problem not in self._failures.setdefault(number, []):
                    self._failures[number].append(problem)

    def _finish(self, plan: Plan, opened: Imported) -> BuildResult | Repeat:
        """Publish a plan that has no tasks left."""
        about = {"args": self.location.args, "unit": opened.source.unit, "hub": self.location.hub}
        about |= {"latents": list(opened.latents)} if opened.latents else {}
        about |= {} if self.location.defaults is None else {"defaults": self.location.defaults}
        dimensions = traits_of(opened.source).dimensions
        about["dimensions"] = {column: list(names) for column, names in dimensions.items()}
        try:
            manifest = publish(plan, about)
        except FileNotFoundError:
            self._discard_damaged_parts(self._name)
            return Repeat.PARTS_GONE
        if manifest is None:
            return Repeat.RACE_LOST
        if (notes := self._partition_notes(plan)).read():
            # This version completes a partitioned job, whose notes also hold its digests.
            self.folder.write_note("digests", self._digest_cache.used)
            notes.clear()
            jobs.forget_interrupted(self.folder.path, self._name)
        self._record_files(plan, manifest)
        return self._result(plan, manifest)

    def _diff(self, source: Source) -> SourceDiff:
        base = self.folder.latest()
        if not source.episodes:
            raise SourceError(
                f"{source.path} lists no {source.unit}s. Name a dataset that has some."
            )
        selected, only_selected = self._episodes_to_scan(source)
        # An orientation that is simply honoured needs no warning.
        is_disputed = bool(self.options.flip or self.options.rotate) or not is_upright(source)
        return diff_source(
            self.folder,
            base,
            source,
            self._digest_cache,
            selected=selected,
            only_selected=only_selected,
            requested_streams=self.encoder.requested_streams(source, base) if self.encoder else {},
            # An import decodes nothing, so more threads would only contend for the interpreter.
            threads=self.encoder.threads if self.encoder else 1,
            progress=self.options.progress,
            checks=Checks(times=True, orientation=is_disputed) if self.encoder else None,
        )

    def _warn_about_source(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self._source_warnings:
                self._source_warnings.append(message)
                warn(message)

    def _episodes_to_scan(self, source: Source) -> tuple[list[Episode], bool]:
        """Return the episodes to encode, and whether to leave the cache's others unscanned."""
        return self.selection.pick(source.episodes), False

    def _replaces_dataset(self, diff: SourceDiff) -> bool:
        """Return whether the source is another dataset than the cache's, which needs `replace`.

        It is if it has neither the same location nor any episode in common.
        """
        if diff.base is None or diff.matches.by_content:
            return False
        old_path = find_location(diff.base.source, self.folder.path)
        if old_path.exists() and old_path.samefile(diff.source.path):
            return False
        if self.location.hub and self.location.hub == diff.base.about("hub"):
            return False
        if not self.options.replace:
            raise MismatchError(
                f"{self.folder.path} was made from {old_path}, and {diff.source.path} shares no "
                f"{diff.source.unit} with it. A cache holds one dataset: name a new folder, or "
                "pass --replace to withdraw all its rows."
            )
        return True

    def _bad_episodes(self, diff: SourceDiff) -> BadEpisodes:
        """Return the selected episodes that cannot be encoded, or raise if none may be skipped."""
        failed = {n: problems for n, problems in self._failures.items() if n in diff.selected}
        bad = dict(sorted((failed | diff.blocking_problems()).items()))
        good, unit = len(diff.selected) - len(bad), diff.source.unit
        if bad and not self._may_skip_bad(good):
            or_skip = f", or pass --skip-bad to go on with the other {good:,}" if good else ""
            raise SourceError(
                f"{diff.source.path} has {text.count(len(bad), f'bad {unit}')}:"
                f"{text.bullets(describe_problems(bad, unit))}\nRepair or fetch them{or_skip}."
            )
        return bad

    def _may_skip_bad(self, good_episodes: int) -> bool:
        return self.options.skip_bad and good_episodes > 0

    def _discard_damaged_parts(self, encoder_name: str | None) -> None:
        parts.discard_damaged_parts(self.folder, encoder_name)

    def _check_source_args(self, plan: Plan) -> None:
        """Refuse reader options that would make latents stale. All encoders share these options."""
        base = plan.diff.base
        if base and base.about("args") != self.location.args and not self.options.replace:
            lost = [name for name in plan.losses() if base.streams[name].encoder]
            if lost:
                raise MismatchError(
                    f"{self.folder.path} was made with other --source-arg values, and these would "
                    f"outdate {text.listing(lost)}. Use another cache, or pass --replace."
                )

    def _require_disk_space(self, plan: Plan) -> None:
        needed, free = plan.bytes_needed() + _RESERVED_BYTES, free_bytes(self.folder.path)
        if plan.tasks and needed > free:
            raise CacheError(
                f"{self.folder.path} needs {text.size(needed)} of disk space, for "
                f"{text.size(plan.new_bytes())} of rows and their packing, and {text.size(free)} "
                "is free. Free some, or store less with --pool, --size or --episodes."
            )

    def _register_job(self) -> None:
        """Record the job in the cache, so that `gc` waits for it and `status` can report it."""
        self.folder.create()
        runtime_flags, remark = self.options.flags(runtime=True), "; ".join(self._remarks())
        command, remark = self.outer_command or ([*self.command, *runtime_flags], remark)
        job = jobs.running(self.folder.path, self._name, command, remark)
        self._report_progress = self._exit_stack.enter_context(job)
        self._is_registered = True

    def _remarks(self) -> list[str]:
        """Return what someone needs to know besides the command in order to finish the job."""
        is_object = self.encoder and self.encoder.request.spec.model
        return ["the encoder was an object: repeat the lc.encode call"] if is_object else []

    def _write_notes(self, plan: Plan) -> None:
        """Save the scan's digests, so that a resumed job need not read those files again."""
        if self._digest_cache.used != self._digest_cache.known:
            self.folder.write_note("digests", self._digest_cache.used)
            self._digest_cache.known = dict(self._digest_cache.used)

    def _partition_notes(self, plan: Plan) -> PartitionNotes:
        return PartitionNotes(self.folder, plan.diff.requested_streams, self.selection)

    def _record_files(self, plan: Plan, manifest: Manifest) -> None:
        """Record that the new version is up to date while none of its inputs is touched."""
        if self.encoder and plan.binding and (spec := self.encoder.request.spec).model is None:
            recipe, known = plan.binding.encoder.recipe, self._digest_cache.used
            with suppress(EncoderError, FileNotFoundError):  # They may have been deleted by now.
                record_encoder_files(self.folder, self._name, spec, recipe, known)
        if self._source_state is None:
            return
        scanner, kept = plan.diff.scanner, {episode.number for episode in plan.episodes}
        has_problems = any(scan.problems for n, scan in scanner.scans.items() if n in kept)
        # An episode that an earlier job skipped, and this one has not tried, may be repaired.
        clean = not has_problems and len(manifest.skipped) == len(plan.bad)
        state = self._source_state.after_scan(scanner, clean=clean)
        state.save(self.folder, manifest)
        # These warnings must be given every time, so the result is not kept if there are any.
        if not (plan.warnings or describe_losses(plan, dry_run=False)):
            idle = asdict(BuildCounters().result(plan, manifest, dry_run=False))
            idle |= {"published": False, "recipe_changes": [], "free_bytes": 0}
            idle |= {"source_warnings": plan.diff.warnings()}
            save_result(self.folder, manifest, state, self._id, idle)

    def _cached_result(self) -> BuildResult | None:
        """Return this command's last result, if source, cache and encoder are all unchanged."""
        folder = self.folder
        # Only a round clears away what an interrupted job or a late partition has left.
        has_leftovers = jobs.unfinished(folder.path) or folder.partition_notes()
        base = None if self.options.dry_run or has_leftovers else folder.latest()
        state = base and current_state(folder, base, self.location.path)
        cached = base and state and saved_results(folder, base, state).get(self._id)
        if not (base and cached):
            return None
        with suppress(CacheError), closing(self.location.open().source) as source:
            for stream in base.streams.values():  # A lost file raises, and a round then repairs it.
                folder.read_table(stream.index)
                for shard in stream.shards:
                    folder.open_shard(stream, shard)
            if not self.encoder or self.encoder.has_made(base, source, self._digest_cache):
                _log.info("Nothing has changed since this command last ran.")
                self._warn_about_source(cached.pop("source_warnings", []))
                return BuildResult(**cached | {"free_bytes": free_bytes(folder.path)})
        return None

    def _result(self, plan: Plan, manifest: Manifest | None) -> BuildResult:
        for message in [*plan.warnings, *describe_losses(plan, dry_run=self.options.dry_run)]:
            warn(message)
        return self._counters.result(plan, manifest, dry_run=self.options.dry_run)

    @property
    def _name(self) -> str:
        """The encoder's name, which is empty for an import."""
        return self.encoder.request.name if self.encoder else ""

    @property
    def _id(self) -> str:
        """A digest that identifies this command for this cache."""
        return digest(self.command, str(self.folder.path))
