"""What to do next: mend the faults, and run this command."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from latentcache import text
from latentcache.encoders.origin import write_value
from latentcache.pipeline.build import flags
from latentcache.pipeline.survey import Survey, group_problems
from latentcache.sources import Episode
from latentcache.sources.base import traits_of
from latentcache.store.labels import read_sample

BACKBONE = "facebook/dinov2-small"
_ROW_BYTES = {"cls": 384 * 2, "4x4": 16 * 384 * 2, "patches": 256 * 384 * 2}
"""Of that backbone, at 224 pixels and in float16."""
_OF_SAMPLES = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TRIAL_FRAMES = 3000
_LEAST_FOR_A_TRIAL = 20


def describe_faults(survey: Survey) -> Iterator[str]:
    faults = {n: list(dict.fromkeys(f.problems.values())) for n, f in survey.found.items()}
    for numbers, problem in group_problems(faults):
        remedy = "Fetch it" if "missing" in str(problem) else "Fetch it again, or repair it"
        own = "" if "; " in problem.cause else f" {remedy}."  # Such a cause ends in its remedy.
        line = (
            f"{text.some_episodes(numbers, survey.source.unit)}: {str(problem).rstrip('.')}.{own}"
        )
        yield line[0].upper() + line[1:]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The most that can be encoded of what was asked for."""

    cameras: list[str]
    is_every_camera: bool
    episodes: list[Episode]
    skipped: int
    upside_down: bool
    prompt: str | None
    """For labelled samples."""

    @classmethod
    def of(cls, survey: Survey, selected: Sequence[Episode]) -> "Plan":
        every = survey.found.values()
        cameras = [
            c for c in survey.cameras if any(not {c, None} & f.problems.keys() for f in every)
        ]
        bad = {f.episode.number for f in every if {None, *cameras} & f.problems.keys()}
        return cls(
            cameras=cameras,
            is_every_camera=cameras == survey.cameras,
            episodes=[episode for episode in selected if episode.number not in bad] * bool(cameras),
            skipped=len(bad),
            upside_down=traits_of(survey.source).upside_down,
            prompt=_prompt(survey) if survey.source.unit == "sample" else None,
        )

    def cache_bytes(self) -> dict[str, int]:
        rows = len(self.cameras) * sum(episode.length for episode in self.episodes)
        pools = _ROW_BYTES if rows and self.prompt is None else {}
        return {pool: rows * nbytes for pool, nbytes in pools.items()}

    def notes(self) -> Iterator[str]:
        if self.episodes and self.skipped:
            yield f"With --skip-bad, encode goes on with the other {len(self.episodes):,}."
        if self.prompt is None and len(self.episodes) >= 3:
            frames = sum(episode.length for episode in self.episodes) / len(self.episodes)
            trial = self.episodes[: max(_LEAST_FOR_A_TRIAL, int(_TRIAL_FRAMES / frames))]
            some = f" --episodes {trial[0].number}:{trial[-1].number + 1}"
            yield (
                "To choose an encoder, encode with each into one cache, as in --as cls --pool cls"
                f"{some * (len(trial) < len(self.episodes))}, and run `latentcache report`."
            )

    def command(
        self, source: str, source_args: Mapping[str, Any], given: Mapping[str, object]
    ) -> str | None:
        if not self.episodes:
            return None
        words = ["latentcache", "encode", f"./{source}" if source.startswith("-") else source]
        words += ["cache", "--encoder", BACKBONE if self.prompt is None else _OF_SAMPLES]
        for key, value in source_args.items():
            words += ["--source-arg", f"{key}={write_value(value)}"]
        own = {"prompt": self.prompt, "flip": self.upside_down and "vertical"}
        own |= {} if self.is_every_camera else {"cameras": ",".join(self.cameras)}
        return " ".join(
            map(_quote, words + flags({**given, **own, "skip_bad": bool(self.skipped)}))
        )


def _prompt(survey: Survey) -> str:
    """The first text that every sound sample has for a model."""
    samples = [read_sample(found.labels) for found in survey.found.values() if not found.problems]
    names = (name for name in (samples[0].metadata if samples else ()) if name.isidentifier())
    texts = (name for name in names if all(isinstance(s.labels.get(name), str) for s in samples))
    return next((f"{{{name}}}" for name in texts), "")


def _quote(word: str) -> str:
    """Control characters cannot be printed as they are, so they take the shell's escapes."""
    if word.isprintable():
        return shlex.quote(word)
    content = word.encode(errors="surrogateescape")
    return (
        "$'"
        + "".join(chr(b) if chr(b).isalnum() and b < 128 else f"\\x{b:02x}" for b in content)
        + "'"
    )
