"""What a build tells its caller."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from latentcache import text
from latentcache.pipeline.plan import Plan
from latentcache.pipeline.survey import Problem, describe_problems
from latentcache.store.manifest import Json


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


def losses(plan: Plan, bad: Mapping[int, Sequence[Problem]], *, dry_run: bool) -> list[str]:
    """What a build leaves out or puts aside, as warnings."""
    was, unit = "would be" if dry_run else "were", plan.census.source.unit
    replaced = plan.binding.name if plan.binding and plan.binding.differences else ""
    messages = [
        f"The rows of {name} for {text.episode_list(numbers, unit)} {was} withdrawn, as "
        + (
            "--replace changes the recipe, and this command does not encode them."
            if plan.census.streams[name].encoder == replaced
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
