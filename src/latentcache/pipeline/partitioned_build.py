"""The build behind `--shard I/N`: it encodes one partition, and publishes if it is the last."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from latentcache._util.hashing import stat_signature
from latentcache._util.types import Json
from latentcache.layouts import Imported
from latentcache.pipeline.build import Build
from latentcache.pipeline.partitions import Partition, read_digests
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.result import BuildResult
from latentcache.scan.diff import SourceDiff
from latentcache.scan.scanner import Problem
from latentcache.sources import Episode, Source
from latentcache.store import jobs
from latentcache.store.manifest import Manifest


@dataclass(kw_only=True)
class PartitionedBuild(Build):
    """A build that sees only one partition's episodes, and so writes parts but cannot publish.

    If it finishes last, it hands over to a plain `Build`, which checks all episodes and publishes.
    """

    partition: Partition

    def _build(self) -> BuildResult:
        result = self._run_rounds()
        if result.waiting or result.dry_run:
            return result
        self._digest_cache.known |= read_digests(self.folder)
        # The plain build continues this job, with its loaded encoder, its counters and its record.
        shared = {field.name: getattr(self, field.name) for field in fields(Build) if field.init}
        return Build(**shared)._run_rounds()

    def _take_source_state(self) -> None:
        """Leave this to the publisher, so that not every job lists the whole source."""

    def _episodes_to_scan(self, source: Source) -> tuple[list[Episode], bool]:
        return self.partition.pick(self.selection.pick(source.episodes)), True

    def _replaces_dataset(self, diff: SourceDiff) -> bool:
        """Take no match as no evidence, because all of one partition's episodes may be new."""
        return bool(diff.matches.cached) and super()._replaces_dataset(diff)

    def _may_skip_bad(self, good_episodes: int) -> bool:
        """Allow all episodes to be bad, because other partitions may have good ones."""
        return self.options.skip_bad

    def _discard_damaged_parts(self, encoder_name: str | None) -> None:
        """Leave this to the publisher, so that not every job reads the parts of all others."""

    def _remarks(self) -> list[str]:
        return [*super()._remarks(), f"it ran as shard {self.partition}"]

    def _write_notes(self, plan: Plan) -> None:
        """Announce this partition and its encoder, unless another partition has another encoder."""
        notes, note = self._partition_notes(plan), self._note(plan)
        with jobs.no_new_jobs(self.folder.path):
            notes.require_same_encoder(note["lineages"], replace=self.options.replace)
            notes.write(self.partition, note)

    def _finish(self, plan: Plan, opened: Imported) -> BuildResult:
        """Mark this partition as done, and count the episodes that others have yet to finish."""
        notes, diff = self._partition_notes(plan), plan.diff
        own = self._note(plan) | {
            "done": sorted(diff.selected),
            "failures": list(self._failures.items()),
            "stamps": {str(file): signature for file, signature in diff.scanner.signatures.items()},
        }
        # Each job writes before it reads, so of two that finish together, at least one sees both.
        notes.write(self.partition, own)
        selected = {episode.number for episode in self.selection.pick(opened.source.episodes)}
        done = [note for note in notes.read().values() if "done" in note]
        if not _unfinished(selected, done):  # Only then is it worth checking every file.
            done = [own, *filter(_is_current, done)]
        waiting = _unfinished(selected, done)
        if not waiting and self.options.skip_bad:
            self._adopt_failures(done)
        return replace(self._result(plan, diff.base), waiting=len(waiting))

    def _result(self, plan: Plan, manifest: Manifest | None) -> BuildResult:
        """Give no warnings. To this plan, the episodes of other partitions seem to be lost."""
        return self._counters.result(plan, manifest, dry_run=self.options.dry_run)

    def _note(self, plan: Plan) -> Json:
        streams = plan.binding.streams.values() if plan.binding else ()
        lineages = sorted(stream.lineage for stream in streams)
        return {"name": self._name, "lineages": lineages, "digests": self._digest_cache.used}

    def _adopt_failures(self, notes: list[Json]) -> None:
        """Take over the episodes that failed in every job that tried them, so as to skip them."""
        succeeded = {n for note in notes for n in set(note["done"]) - dict(note["failures"]).keys()}
        for note in notes:
            for number, problems in note["failures"]:
                if number not in succeeded:
                    self._failures[number] = [Problem(*problem) for problem in problems]


def _unfinished(selected: set[int], notes: list[Json]) -> set[int]:
    return selected.difference(*(note["done"] for note in notes))


def _is_current(note: Json) -> bool:
    """Return whether a note's files are unchanged. It may be left from an earlier set of jobs."""
    return all(stat_signature([Path(file)]) == known for file, known in note["stamps"].items())
