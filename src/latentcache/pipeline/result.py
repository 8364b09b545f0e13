"""What a build reports to its caller: the result, and warnings of what was left out."""

import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from latentcache._util import text
from latentcache._util.types import Json
from latentcache.pipeline.plan import Plan
from latentcache.scan.clip_spans import count_trimmed
from latentcache.scan.scanner import describe_problems
from latentcache.store.manifest import Manifest


@dataclass(frozen=True, kw_only=True)
class BuildResult:
    """What `encode` or `import_latents` did, or what it would do if this was a dry run.

    Example:
        result = lc.encode("data", "new-cache", "facebook/dinov2-small", size=112, dry_run=True)
        print(f"{result.encoded} episodes would take {result.new_bytes:,} bytes")
        print(result.reasons)
    """

    encoded: int
    """The number of episodes that were encoded, or that were copied by an import."""
    reused: int
    """The number of selected episodes whose rows were there already, either published or left by
    an interrupted run."""
    copied: int
    """The number of episodes whose columns had changed, and were copied again by `encode`."""
    skipped: list[Json]
    """A dict with the `episode` number and the `reason` for each episode that `skip_bad` left
    out."""
    published: bool
    """Whether this call gave the cache a new version."""
    version: int | None
    """The cache's version after the call, or None if it has none yet."""
    keys: list[str]
    """The keys of this encoder, such as `dino/observation.images.top`. After an import, these are
    all the keys of the cache."""
    reasons: dict[int, str]
    """Why each encoded episode needed work, by its number, such as `"new"`."""
    recipe_changes: list[str]
    """How the encoder differs from the one that `replace` let it replace, in one line for each
    difference."""
    frames: int
    """The number of frames or samples that passed through the encoder, summed over the cameras."""
    trimmed: dict[int, int]
    """The number of frames that lie on the stride but fill no clip, for each episode that has any.
    For example, Wan takes 4k+1 frames, so up to three are left at the end of a segment."""
    texts: int
    """The number of distinct texts that passed through the encoder."""
    unit: str
    """What the source consists of: `"episode"`, or `"sample"` for a label file."""
    new_bytes: int
    """The size of the new rows, in bytes."""
    free_bytes: int
    """The free space on the cache's disk, in bytes."""
    seconds: float
    """The time that encoding and copying the rows took. In a dry run, it is an estimate."""
    dry_run: bool
    """Whether this was a dry run, which writes nothing."""
    waiting: int = 0
    """With `shard`, the number of episodes that the other partitions have yet to finish. The cache
    is published once this is 0."""


@dataclass
class BuildCounters:
    """Adds up the work of a build's rounds. Work that a later round repeats counts only once."""

    seconds: float = 0.0
    _reasons: dict[int, str] = field(default_factory=dict)
    _frames: dict[int, int] = field(default_factory=dict)
    _trimmed: dict[int, int] = field(default_factory=dict)
    _texts: set[str] = field(default_factory=set)
    _copied: set[int] = field(default_factory=set)
    _bytes: int = 0

    def add(self, plan: Plan) -> None:
        """Count a plan's tasks. An episode keeps the reason and frames of its earliest round."""
        self._reasons = plan.reasons | self._reasons
        self._copied |= plan.copied
        frames: Counter[int] = Counter()
        for task in plan.encoder_tasks():
            episode = task.episode
            if task.stream.kind == "texts":
                self._texts.add(task.text)
            else:
                frames[episode.number] += task.items
            if task.clips:
                segments = plan.diff.scanner.scans[episode.number].segments
                trimmed = count_trimmed(episode.length, segments, task.clips)
                self._trimmed |= dict.fromkeys(plan.needed_by[task.name, task.input], trimmed)
        self._frames = {**frames, **self._frames}
        self._bytes = max(self._bytes, plan.new_bytes())

    def result(self, plan: Plan, manifest: Manifest | None, *, dry_run: bool) -> BuildResult:
        """Make the result from the last round's plan and the version that the cache has now."""
        reasons = {n: reason for n, reason in sorted(self._reasons.items()) if n in plan.active}
        streams = plan.binding.streams if plan.binding else plan.streams
        return BuildResult(
            encoded=len(reasons),
            reused=len(plan.active) - len(reasons),
            copied=len(self._copied),
            skipped=[{"episode": n, "reason": "; ".join(map(str, p))} for n, p in plan.bad.items()],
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
    """Return the free space on the disk that holds `path`, or that will hold it."""
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def describe_losses(plan: Plan, *, dry_run: bool) -> list[str]:
    """Return warnings of withdrawn rows, skipped episodes and episodes that left the source."""
    were, unit = "would be" if dry_run else "were", plan.diff.source.unit
    replaced = plan.binding.name if plan.binding and plan.binding.differences else ""
    messages = []
    for name, numbers in plan.losses().items():
        cause = "the source no longer gives what they were made from"
        if plan.diff.streams[name].encoder == replaced:
            cause = "--replace changes the recipe, and this command does not encode them"
        episodes = text.episode_list(numbers, unit)
        messages.append(f"The rows of {name} for {episodes} {were} withdrawn, as {cause}.")
    if plan.bad:
        lines = text.bullets(describe_problems(plan.bad, unit))
        messages.append(f"Skipping {text.count(len(plan.bad), f'bad {unit}')}:{lines}")
    if staying := [episode.number for episode in plan.episodes if episode.departed]:
        gone = text.episode_list((episode.number for episode in plan.diff.departed()), unit)
        messages.append(
            f"The source no longer has {gone}. What the cache holds stays, as "
            f"{text.episode_list(staying, unit)}, until --prune."
        )
    return messages
