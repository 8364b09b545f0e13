"""The one loop behind `encode` and `import`: plan, work, plan again, publish."""

import itertools
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from latentcache import progress, text
from latentcache.errors import CacheError, MismatchError, SourceError, explain_disk_errors, warn
from latentcache.hashing import ABSENT, Memo
from latentcache.hints import follow
from latentcache.layouts import Imported
from latentcache.pipeline import shortcut
from latentcache.pipeline.census import Census
from latentcache.pipeline.cuts import count_trimmed
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.producer import Producer
from latentcache.pipeline.publish import publish
from latentcache.pipeline.result import BuildResult, losses
from latentcache.pipeline.selection import Selection
from latentcache.pipeline.sink import Sink
from latentcache.pipeline.survey import Problem, SourceChanged, describe_problems
from latentcache.store import jobs, parts
from latentcache.store.folder import Folder
from latentcache.store.manifest import Json, Manifest

_MOST_ROUNDS = 100
_MOST_WORK_ROUNDS = 5
_DISK_RESERVE = 1 << 20


@dataclass(kw_only=True)
class Build:
    folder: Folder
    path: Path
    open: Callable[[Path], Imported]
    source_args: Json = field(default_factory=dict)
    producer: Producer | None
    selection: Selection
    command: list[str | None]
    """What finishes the build, with None for the cache."""
    remark: str = ""
    threads: int
    skip_bad: bool
    replace: bool
    prune: bool
    dry_run: bool
    show: bool

    _failures: dict[int, list[Problem]] = field(default_factory=dict)
    _reasons: dict[int, str] = field(default_factory=dict)
    _frames: dict[int, int] = field(default_factory=dict)
    _trimmed: dict[int, int] = field(default_factory=dict)
    _texts: set[str] = field(default_factory=set)
    _copied: set[int] = field(default_factory=set)
    _bytes: int = 0
    _seconds: float = 0.0
    _work_rounds: int = 0
    _started: bool = False
    _source_state: tuple[str, set[Path]] | None = None

    def run(self) -> BuildResult:
        with explain_disk_errors(self.folder.path), ExitStack() as job:
            self.folder.exists()
            memo = Memo(self.folder.read_note("digests"))
            self._source_state = shortcut.source_state(self.path)
            # Each round starts from the source and the cache as they are now. That one rule
            # covers a source that changed during the work, and a rival that published first.
            for _ in range(_MOST_ROUNDS):
                opened = self.open(self.path)
                with closing(opened.source):
                    if result := self._round(opened, memo, job):
                        return result
            raise CacheError(
                f"Other jobs keep changing {self.folder.path}. Run the command again when they "
                "have finished. The work done is kept."
            )

    def _round(self, opened: Imported, memo: Memo, job: ExitStack) -> BuildResult | None:
        plan, bad = self._plan(opened, memo)
        self._require_disk(plan)
        if self.dry_run:
            self._count(plan)
            if self.producer:
                self._seconds = self.producer.estimate(plan)
            return self._result(plan, bad, plan.census.base)
        if not self._started:
            self._started = True
            self.folder.create()
            name = self.producer.request.name if self.producer else ""
            job.enter_context(jobs.running(self.folder.path, name, self.command, self.remark))
            # Until the job was on record, `gc` was free to collect what the plan builds on.
            base = plan.census.base
            if self.folder.version_numbers()[-1:] != ([base.version] if base else []):
                return None
        if memo.used != memo.known:
            self.folder.write_note("digests", memo.used)
            memo.known = dict(memo.used)
        if self.producer:
            self.producer.prepare()
        if plan.tasks:
            self._work(plan, opened)
            return None
        about = {"args": self.source_args, "unit": opened.source.unit}
        about |= {"latents": list(opened.latents)} if opened.latents else {}
        try:
            manifest = publish(plan, bad, about)
        except FileNotFoundError:  # A rival has packed the same parts.
            return None
        if manifest is None:
            return None
        self._remember_source(plan, manifest)
        return self._result(plan, bad, manifest)

    def _plan(self, opened: Imported, memo: Memo) -> tuple[Plan, dict[int, list[Problem]]]:
        source, base = opened.source, self.folder.latest()
        if not source.episodes:
            raise SourceError(
                f"{source.path} lists no {source.unit}s. Name a dataset that has some."
            )
        census = Census(
            self.folder,
            base,
            source,
            memo,
            selected=self.selection.pick(source.episodes),
            drafts=self.producer.drafts(source, base) if self.producer else {},
            threads=self.threads,
            show=self.show,
        )
        another_dataset = self._check_dataset(census)
        failed = {n: found for n, found in self._failures.items() if n in census.selected}
        bad = dict(sorted((failed | census.obstacles()).items()))
        good = sorted(census.selected - bad.keys())
        if bad and not (self.skip_bad and good):
            remedy = "Repair or fetch them"
            if good:
                remedy += f", or pass --skip-bad to go on with the other {len(good):,}"
            raise SourceError(
                f"{source.path} has {text.count(len(bad), f'bad {source.unit}')}:"
                f"{text.bullets(describe_problems(bad, source.unit))}\n{remedy}."
            )
        binding = self.producer.bind(census, good, memo) if self.producer else None
        if not (self.dry_run or self._started):
            parts.discard_damaged_parts(self.folder, binding.name if binding else None)
        prune = self.prune or another_dataset
        plan = Plan(census, binding, bad=bad, prune=prune, stats=opened.stats)
        self._check_source_args(plan)
        return plan, bad

    def _check_source_args(self, plan: Plan) -> None:
        """All of a cache's encoders read the source alike."""
        base = plan.census.base
        if base and base.about("args") != self.source_args and not self.replace:
            lost = [name for name in plan.losses() if base.streams[name].encoder]
            if lost:
                raise MismatchError(
                    f"{self.folder.path} was made with other --source-arg values, and these would "
                    f"outdate {text.listing(lost)}. Use another cache, or pass --replace."
                )

    def _remember_source(self, plan: Plan, manifest: Manifest) -> None:
        """The state is older than the survey, so if it still holds, so does the survey."""
        survey, kept = plan.census.survey, {episode.number for episode in plan.episodes}
        if self._source_state is None or any(
            found.problems for number, found in survey.found.items() if number in kept
        ):
            return
        state, files = self._source_state
        if all(file in files or stamp == ABSENT for file, stamp in survey.stamps.items()):
            shortcut.remember(self.folder, manifest, state)

    def _check_dataset(self, census: Census) -> bool:
        """Whether the source has neither the place nor any content of the cache's own."""
        if census.base is None or census.matches.by_content:
            return False
        known = follow(census.base.source, self.folder.path)
        if known.exists() and known.samefile(census.source.path):
            return False
        if not self.replace:
            raise MismatchError(
                f"{self.folder.path} was made from {known}, and {census.source.path} shares no "
                f"{census.source.unit} with it. A cache holds one dataset: name a new folder, or "
                "pass --replace to withdraw all its rows."
            )
        return True

    def _require_disk(self, plan: Plan) -> None:
        needed, free = plan.bytes_needed() + _DISK_RESERVE, self._free_bytes()
        if plan.tasks and needed > free:
            raise CacheError(
                f"{self.folder.path} needs {text.size(needed)} of disk space, for "
                f"{text.size(plan.new_bytes())} of rows and their packing, and {text.size(free)} "
                "is free. Free some, or store less with --pool, --size or --episodes."
            )

    def _free_bytes(self) -> int:
        path = self.folder.path
        return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free

    def _work(self, plan: Plan, opened: Imported) -> None:
        self._work_rounds += 1
        if self._work_rounds > _MOST_WORK_ROUNDS:
            raise SourceError(
                f"{opened.source.path} keeps changing while it is read. Run the command again "
                "once nothing writes to it. Finished work is kept."
            )
        self._count(plan)
        columns = sorted(
            (task for task in plan.tasks if not task.stream.encoder),
            key=lambda task: task.episode.number,
        )
        episodes = [list(tasks) for _, tasks in itertools.groupby(columns, lambda t: t.episode)]
        started = time.perf_counter()
        sink = Sink(plan, finite=opened.latents, skip_bad=self.skip_bad)
        try:
            with closing(sink):
                with progress.track(
                    "Copying", len(episodes), "episodes", show=self.show
                ) as advance:
                    for tasks in episodes:
                        sink.copy_columns(tasks)
                        advance(1)
                if self.producer:
                    self.producer.run(plan, sink)
        except SourceChanged as changed:
            warn(f"{changed} changed while it was read. Checking the source again.")
        self._seconds += time.perf_counter() - started
        self._failures |= sink.failures

    def _count(self, plan: Plan) -> None:
        """Later rounds only finish what the first one set out to do, or add to it."""
        self._reasons = plan.reasons | self._reasons
        self._copied |= plan.copied
        frames: Counter[int] = Counter()
        for task in plan.encoder_tasks():
            episode = task.episode
            if task.stream.kind == "texts":
                self._texts.add(task.text)
            else:
                frames[episode.number] += task.items
            if task.cuts:
                segments = plan.census.survey.found[episode.number].segments
                trimmed = count_trimmed(episode.length, segments, task.cuts)
                self._trimmed |= dict.fromkeys(plan.users[task.name, task.input], trimmed)
        self._frames = {**frames, **self._frames}
        self._bytes = max(self._bytes, plan.new_bytes())

    def _result(
        self, plan: Plan, bad: dict[int, list[Problem]], manifest: Manifest | None
    ) -> BuildResult:
        for message in [*plan.warnings, *losses(plan, bad, dry_run=self.dry_run)]:
            warn(message)
        reasons = {n: reason for n, reason in sorted(self._reasons.items()) if n in plan.active}
        streams = plan.binding.streams if plan.binding else plan.streams
        return BuildResult(
            encoded=len(reasons),
            reused=len(plan.active) - len(reasons),
            copied=len(self._copied),
            skipped=[{"episode": n, "reason": "; ".join(map(str, p))} for n, p in bad.items()],
            published=manifest is not plan.census.base,
            version=manifest.version if manifest else None,
            keys=[key for name, stream in streams.items() for key in stream.keys(name)],
            reasons=reasons,
            recipe_changes=plan.binding.differences if plan.binding else [],
            frames=sum(self._frames.get(number, 0) for number in reasons),
            trimmed={n: self._trimmed[n] for n in reasons if self._trimmed.get(n)},
            texts=len(self._texts),
            unit=plan.census.source.unit,
            new_bytes=self._bytes,
            free_bytes=self._free_bytes(),
            seconds=self._seconds,
            dry_run=self.dry_run,
        )


def flags(options: Mapping[str, object]) -> list[str]:
    """Write options as they are typed on the command line."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value or isinstance(value, float):
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return words
