"""The encoder's side of a build. Nothing imports torch until the source has proved sound."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from latentcache import text
from latentcache.encoders.settings import Settings, Size
from latentcache.errors import SourceError, UsageError, warn
from latentcache.hashing import Memo
from latentcache.pipeline.census import Census
from latentcache.pipeline.plan import Binding, Plan
from latentcache.pipeline.request import Request
from latentcache.pipeline.sink import Sink
from latentcache.sources import Source
from latentcache.sources.base import explain_read_errors
from latentcache.store.manifest import Json, Manifest, Stream

if TYPE_CHECKING:
    import torch

    from latentcache.pipeline.identity import Candidate
    from latentcache.pipeline.work import Worker


@dataclass(kw_only=True)
class Producer:
    request: Request
    device: "str | torch.device"
    batch_size: int | None
    replace: bool
    show: bool
    _settings: Settings | None = None
    _worker: "Worker | None" = None
    _candidate: "Candidate" = field(init=False)
    _hint: Json = field(init=False)

    def drafts(self, source: Source, base: Manifest | None) -> dict[str, Stream]:
        is_first = self._settings is None
        self._settings = self._settings or self.request.settings(source, base)
        drafts = self.request.drafts(source, base, self._settings)
        if is_first:
            for name, reason in source.left_out.items():
                warn(f"{name} is left out: {reason}.")
            for doubt in source.doubts:
                warn(doubt)
        return drafts

    def bind(self, census: Census, episodes: Sequence[int], memo: Memo) -> Binding:
        """Load the encoder, and find or make the streams that the census was asked about."""
        assert self._settings
        origin, drafts = self.request.origin, dict(census.drafts)
        if self._settings.kind in ("frames", "clips"):
            for name, draft in drafts.items():
                if draft.camera:
                    size = _frame_size(census, episodes, draft, self.request, self._settings)
                    drafts[name] = replace(draft, frame_size=size)
        found = (census.survey.found[number] for number in episodes)
        if self._settings.kind == "texts" and not any(f.tasks or f.segments for f in found):
            raise SourceError(f"{census.source.path} has no task texts. Name a dataset with some.")
        if self._worker is None:
            from latentcache.encoders.kit import Kit
            from latentcache.pipeline.identity import Candidate
            from latentcache.pipeline.work import Worker

            # Before the load, so that an edit to the code during it cannot pass for the original.
            self._hint = origin.hint(census.folder.path, memo)
            kit = Kit(origin, self._settings, self.device, memo)
            self._candidate = Candidate(census.folder, self.request.name, kit)
            self._worker = Worker(kit, self.batch_size, show=self.show)
        if self._settings.kind == "samples" and not origin.checkpoint:
            fields = self._candidate.kit.recipe().get("fields")
            drafts = {n: _with_example(census, episodes, d, fields) for n, d in drafts.items()}
        return self._candidate.bind(census.base, drafts, self._hint, may_replace=self.replace)

    def prepare(self) -> None:
        """Write what must be in the cache before any rows are."""
        self._candidate.save_canaries()

    def run(self, plan: Plan, sink: Sink) -> None:
        assert self._worker
        self._warn_of_cut_texts(plan)
        self._worker.run(plan.census, plan.encoder_tasks(), sink)

    def estimate(self, plan: Plan) -> float:
        assert self._worker
        self._warn_of_cut_texts(plan)
        return self._worker.estimate_seconds(plan.census, plan.encoder_tasks())

    def _warn_of_cut_texts(self, plan: Plan) -> None:
        kit = self._candidate.kit
        limit, lines = kit.settings.max_tokens, []
        for task in plan.tasks if limit else ():
            if task.text and (tokens := kit.text_encoder().count_tokens(task.text)) > (limit or 0):
                users = text.episode_list(plan.users[task.name, task.input])
                lines.append(f"{users}: {text.quote(task.text)} has {tokens:,}")
        if lines:
            warn(f"Texts are cut at {limit} tokens, which --max-tokens sets:{text.bullets(lines)}")


def _frame_size(
    census: Census, episodes: Sequence[int], draft: Stream, request: Request, settings: Settings
) -> Size:
    """A camera's usual size, if what the encoder gets of it is one size that it can take."""
    camera, checkpoint = draft.input, request.origin.checkpoint
    sizes: dict[Size, list[int]] = {}
    for number in episodes:
        _, height, width = census.survey.found[number].cameras[camera]
        sizes.setdefault((height, width), []).append(number)
    target = settings.size_for(draft.reads)
    if len(sizes) > 1 and not target:
        lines = (f"{h}x{w} in {text.episode_list(found)}" for (h, w), found in sizes.items())
        raise SourceError(
            f"The frames of {camera} differ in size:{text.bullets(lines)}\n"
            "Pass --size to bring them to one."
        )
    usual = max(sizes, key=lambda size: len(sizes[size]))
    (height, width), step = target or usual, checkpoint.pixels_per_latent() if checkpoint else 1
    if height % step or width % step:
        nearest = "x".join(str(max(1, round(side / step)) * step) for side in (height, width))
        raise (UsageError if target else SourceError)(
            f"This VAE takes sides that are multiples of {step}, and {camera} "
            f"{'would be' if target else 'is'} {height}x{width} in {text.episode_list(episodes)}. "
            f"Pass such a size, as in --size {nearest}."
        )
    return usual


def _with_example(
    census: Census, episodes: Sequence[int], draft: Stream, fields: list[str] | None
) -> Stream:
    """The canary of the user's own model imitates a real sample, whatever their order."""
    reads: Json = {} if fields is None else {"fields": fields}
    found = [census.survey.found[number] for number in episodes]
    for each in sorted(found, key=lambda f: (f.cameras[draft.input].digest, f.labels)):
        with suppress(SourceError), explain_read_errors():
            images = len(list(census.source.frames(each.episode, draft.input)))
            reads["example"] = {"images": images, "labels": each.visible_labels(reads)}
            return replace(draft, reads=reads, frame_size=each.cameras[draft.input][1:])
    raise SourceError(f"No sample of {census.source.path} can be decoded. Fetch its images again.")
