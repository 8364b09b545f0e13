"""What a build tells its caller."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from latentcache._util import text
from latentcache._util.types import Json
from latentcache.pipeline.plan import Plan
from latentcache.scan.clip_spans import count_trimmed
from latentcache.scan.scanner import Problem, describe_problems
from latentcache.store.manifest import Manifest


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    """What `encode` or `import_latents` did, or in a dry run, would do."""

    encoded: int
    """Episodes that needed work."""
    reused: int
    """Episodes whose rows were there already, published or left by an interrupted run."""
    copied: int
    """Episodes whose columns had changed, and were copied again beside the latents."""
    skipped: list[Json]
    """The `episode` and `reason` of each one that `skip_bad` left out."""
    published: bool
    """Whether the cache has a new version."""
    version: int | None
    keys: list[str]
    reasons: dict[int, str]
    """Why each episode needed work."""
    recipe_changes: list[str]
    """What `replace` replaced."""
    frames: int
    """Frames or samples through the encoder, over all cameras."""
    trimmed: dict[int, int]
    """By episode, the frames on the stride that fill no clip, as Wan's take 4k+1."""
    texts: int
    """Distinct texts through the encoder."""
    unit: str
    """What the source has: "episode" or "sample"."""
    new_bytes: int
    free_bytes: int
    seconds: float
    """Spent on making rows, or in a dry run, an estimate of it."""
    dry_run: bool
    waiting: int = 0
    """After a shard, the episodes that other shards have yet to finish."""


@dataclass
class BuildCounters:
    """The work of all rounds. Later ones only finish what the first set out to do, or add to it."""

    seconds: float = 0.0
    _reasons: dict[int, str] = field(default_factory=dict)
    _frames: dict[int, int] = field(default_factory=dict)
    _trimmed: dict[int, int] = field(default_factory=dict)
    _texts: set[str] = field(default_factory=set)
    _copied: set[int] = field(default_factory=set)
    _bytes: int = 0

    def add(self, plan: Plan) -> None:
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
                segments = plan.diff.scanner.found[episode.number].segments
                trimmed = count_trimmed(episode.length, segments, task.cuts)
                self._trimmed |= dict.fromkeys(plan.users[task.name, task.input], trimmed)
        self._frames = {**frames, **self._frames}
        self._bytes = max(self._bytes, plan.new_bytes())

    def result(
        self,
        plan: Plan,
        bad: Mapping[int, Sequence[Problem]],
        manifest: Manifest | None,
        *,
        dry_run: bool,
    ) -> BuildResult:
        reasons = {n: reason for n, reason in sorted(self._reasons.items()) if n in plan.active}
        streams = plan.binding.streams if plan.binding else plan.streams
        return BuildResult(
            encoded=len(reasons),
            reused=len(plan.active) - len(reasons),
            copied=len(self._copied),
            skipped=[{"episode": n, "reason": "; ".join(map(str, p))} for n, p in bad.items()],
            published=manifest is not plan.diff.base,
            version=manifest.version if manifest else None,
            keys=[key for name, stream in streams.items() for key in stream.keys(name)],
            reasons=reasons,
            recipe_changes=plan.binding.differences if plan.binding else [],
            frames=sum(self._frames.get(number, 0) for number in reasons),
            trimmed={n: self._trimmed[n] for n in reasons if self._trimmed.get(n)},
            texts=len(self._texts),
            unit=plan.diff.source.unit,
            new_bytes=self._bytes,
            free_bytes=free_bytes(plan.diff.folder.path),
            seconds=self.seconds,
            dry_run=dry_run,
        )


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def losses(plan: Plan, bad: Mapping[int, Sequence[Problem]], *, dry_run: bool) -> list[str]:
    """What a build leaves out or puts aside, as warnings."""
    was, unit = "would be" if dry_run else "were", plan.diff.source.unit
    replaced = plan.binding.name if plan.binding and plan.binding.differences else ""
    messages = [
        f"The rows of {name} for {text.episode_list(numbers, unit)} {was} withdrawn, as "
        + (
            "--replace changes the recipe, and this command does not encode them."
            if plan.diff.streams[name].encoder == replaced
            else "the source no longer gives what they were made from."
        )
        for name, numbers in plan.losses().items()
    ]
    if bad:
        lines = text.bullets(describe_problems(bad, unit))
        messages.append(f"Skipping {text.count(len(bad), f'bad {unit}')}:{lines}")
    if staying := [episode.number for episode in plan.episodes if episode.departed]:
        gone = text.episode_list((episode.number for episode in plan.departed), unit)
        messages.append(
            f"The source no longer has {gone}. What the cache holds stays, as "
            f"{text.episode_list(staying, unit)}, until --prune."
        )
    return messages
