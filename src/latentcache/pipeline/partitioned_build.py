"""A build that does one shard's work, and goes on to publish if it is the last."""

from dataclasses import dataclass, replace
from pathlib import Path

from latentcache._util.hashing import DigestCache, stat_signature
from latentcache._util.types import Json
from latentcache.layouts import Imported
from latentcache.pipeline.build import Bad, Build
from latentcache.pipeline.partitions import Partition, PartitionNotes, read_digests
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.result import BuildResult
from latentcache.scan.scanner import Problem
from latentcache.sources import Episode, Source
from latentcache.store import jobs

_EXAMPLES = 4


@dataclass(kw_only=True)
class PartitionedBuild(Build):
    shard: Partition
    _is_partial: bool = True

    def _pick(self, source: Source) -> list[Episode]:
        selected = super()._pick(source)
        if self.producer:
            self.producer.examples = selected[:_EXAMPLES]  # All shards must ask the same canary.
        return self.shard.pick(selected) if self._is_partial else selected

    def _take_notes(self, plan: Plan, digest_cache: DigestCache) -> None:
        if not self._is_partial:
            return super()._take_notes(plan, digest_cache)
        notes, note = self._notes(plan), self._note(plan, digest_cache)
        with jobs.no_new_jobs(self.folder.path):
            notes.require_agreement(note["lineages"], replace=self.replace)
            return notes.write(self.shard, note)

    def _finish(
        self, plan: Plan, bad: Bad, opened: Imported, digest_cache: DigestCache
    ) -> BuildResult | None:
        if not self._is_partial:
            return super()._finish(plan, bad, opened, digest_cache)
        notes, diff = self._notes(plan), plan.diff
        own = self._note(plan, digest_cache) | {
            "done": sorted(diff.selected),
            "failures": list(self._failures.items()),
            "stamps": {str(file): known for file, known in diff.scanner.signatures.items()},
        }
        # Each writes before it reads, so of two that finish together, at least one sees both.
        notes.write(self.shard, own)
        selected = {episode.number for episode in super()._pick(opened.source)}
        done = [note for note in notes.read().values() if "done" in note]
        if not _left(selected, done):  # Only then is it worth asking after every file.
            done = [own, *filter(_still_holds, done)]
        if waiting := _left(selected, done):
            return replace(self._result(plan, bad, diff.base), waiting=len(waiting))
        failures = {n: problems for note in done for n, problems in note["failures"]}
        for note in done:  # Another try may have gone well.
            for number in set(note["done"]) - dict(note["failures"]).keys():
                failures.pop(number, None)
        for number, problems in failures.items() if self.skip_bad else ():
            self._failures[number] = [Problem(*problem) for problem in problems]
        digest_cache.known |= read_digests(self.folder)
        self._is_partial, self._work_rounds = False, 0
        return None

    def _notes(self, plan: Plan) -> PartitionNotes:
        return PartitionNotes(self.folder, plan.diff.requested, self.selection)

    def _note(self, plan: Plan, digest_cache: DigestCache) -> Json:
        streams = plan.binding.streams.values() if plan.binding else ()
        lineages = sorted(stream.lineage for stream in streams)
        return {"name": self._name, "lineages": lineages, "digests": digest_cache.used}


def _left(selected: set[int], notes: list[Json]) -> set[int]:
    return selected.difference(*(note["done"] for note in notes))


def _still_holds(note: Json) -> bool:
    """A note may be left from an earlier array, over an earlier state of the source."""
    return all(stat_signature([Path(file)]) == known for file, known in note["stamps"].items())
