"""A build that does one shard's work, and goes on to publish if it is the last."""

from dataclasses import dataclass, replace

from latentcache.hashing import Memo
from latentcache.layouts import Imported
from latentcache.pipeline.build import Bad, Build
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.result import BuildResult
from latentcache.pipeline.sharding import Notes, Shard, read_digests
from latentcache.pipeline.survey import Problem
from latentcache.sources import Episode, Source
from latentcache.store import jobs
from latentcache.store.manifest import Json

_EXAMPLES = 4


@dataclass(kw_only=True)
class ShardBuild(Build):
    shard: Shard
    _is_partial: bool = True

    def _pick(self, source: Source) -> list[Episode]:
        selected = super()._pick(source)
        if self.producer:
            self.producer.examples = selected[:_EXAMPLES]  # All shards must ask the same canary.
        return self.shard.pick(selected) if self._is_partial else selected

    def _take_notes(self, plan: Plan, memo: Memo) -> None:
        if not self._is_partial:
            return super()._take_notes(plan, memo)
        notes, note = self._notes(plan), self._note(plan, memo)
        with jobs.no_new_jobs(self.folder.path):
            notes.require_agreement(note["lineages"], replace=self.replace)
            return notes.write(self.shard, note)

    def _finish(self, plan: Plan, bad: Bad, opened: Imported, memo: Memo) -> BuildResult | None:
        if not self._is_partial:
            return super()._finish(plan, bad, opened, memo)
        notes, own = self._notes(plan), self._note(plan, memo)
        own |= {"done": sorted(plan.census.selected), "failures": list(self._failures.items())}
        # Each writes before it reads, so of two that finish together, at least one sees both.
        notes.write(self.shard, own)
        everyone = [own, *notes.read().values()]
        waiting = {episode.number for episode in super()._pick(opened.source)}
        if waiting := waiting.difference(*(note.get("done", ()) for note in everyone)):
            return replace(self._result(plan, bad, plan.census.base), waiting=len(waiting))
        for number, problems in (pair for note in everyone for pair in note.get("failures", ())):
            self._failures[number] = [Problem(*problem) for problem in problems]
        memo.known |= read_digests(self.folder)
        self._is_partial, self._work_rounds = False, 0
        return None

    def _notes(self, plan: Plan) -> Notes:
        return Notes(self.folder, plan.census.drafts, self.selection)

    def _note(self, plan: Plan, memo: Memo) -> Json:
        streams = plan.binding.streams.values() if plan.binding else ()
        lineages = sorted(stream.lineage for stream in streams)
        return {"name": self._name, "lineages": lineages, "digests": memo.used}
