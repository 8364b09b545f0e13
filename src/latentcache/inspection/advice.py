"""What to do next: mend the faults, and run this command."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from latentcache._util import text
from latentcache._util.text import flags
from latentcache.encoders.spec import write_value
from latentcache.scan.scanner import SourceScanner, group_problems
from latentcache.sources import Episode
from latentcache.sources.base import traits_of
from latentcache.sources.names import words
from latentcache.store.texts import read_sample

BACKBONE = "facebook/dinov2-small"
_ROW_BYTES = {"cls": 384 * 2, "4x4": 16 * 384 * 2, "patches": 256 * 384 * 2}
"""Of that backbone, at 224 pixels and in float16."""
_OF_SAMPLES = "HuggingFaceTB/SmolVLM-256M-Instruct"
_REQUESTS = {"goal", "task", "instruction", "question", "prompt"}
_TRIAL_FRAMES = 3000
_LEAST_FOR_A_TRIAL = 20


def describe_faults(scanner: SourceScanner) -> Iterator[str]:
    faults = {n: list(dict.fromkeys(f.problems.values())) for n, f in scanner.found.items()}
    for numbers, problem in group_problems(faults):
        remedy = "Fetch it" if "missing" in str(problem) else "Fetch it again, or repair it"
        own = "" if "; " in problem.cause else f" {remedy}."  # Such a cause ends in its remedy.
        line = (
            f"{text.some_episodes(numbers, scanner.source.unit)}: {str(problem).rstrip('.')}.{own}"
        )
        yield line[0].upper() + line[1:]


@dataclass(frozen=True, kw_only=True)
class EncodeAdvice:
    """The most that can be encoded of what was asked for."""

    cameras: list[str]
    dropped: list[str]
    """The other cameras."""
    episodes: list[Episode]
    skipped: int
    upside_down: bool
    prompt: str | None
    """For labelled samples."""

    @classmethod
    def of(cls, scanner: SourceScanner, selected: Sequence[Episode]) -> "EncodeAdvice":
        cameras = _best_cameras(scanner)
        bad = _spoilt(scanner, cameras)
        return cls(
            cameras=cameras,
            dropped=[camera for camera in scanner.cameras if camera not in cameras],
            episodes=[episode for episode in selected if episode.number not in bad] * bool(cameras),
            skipped=len(bad),
            upside_down=traits_of(scanner.source).upside_down,
            prompt=_prompt(scanner) if scanner.source.unit == "sample" else None,
        )

    def cache_bytes(self) -> dict[str, int]:
        rows = len(self.cameras) * sum(episode.length for episode in self.episodes)
        pools = _ROW_BYTES if rows and self.prompt is None else {}
        return {pool: rows * nbytes for pool, nbytes in pools.items()}

    def notes(self) -> Iterator[str]:
        if self.episodes and self.dropped:
            yield f"The command leaves out {text.listing(self.dropped)}, to keep more episodes."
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
        line = ["latentcache", "encode", f"./{source}" if source.startswith("-") else source]
        line += ["cache", "--encoder", BACKBONE if self.prompt is None else _OF_SAMPLES]
        for key, value in source_args.items():
            line += ["--source-arg", f"{key}={write_value(value)}"]
        own = {"prompt": self.prompt, "flip": self.upside_down and "vertical"}
        own |= {"cameras": ",".join(self.cameras)} if self.dropped else {}
        return " ".join(map(_quote, line + flags({**given, **own, "skip_bad": bool(self.skipped)})))


def _spoilt(scanner: SourceScanner, cameras: Sequence[str]) -> set[int]:
    return {n for n, found in scanner.found.items() if {None, *cameras} & found.problems.keys()}


def _best_cameras(scanner: SourceScanner) -> list[str]:
    """The soundest few, as many as give the most sound videos in whole episodes."""

    def videos(cameras: Sequence[str]) -> int:
        return len(cameras) * (len(scanner.found) - len(_spoilt(scanner, cameras)))

    ranked = sorted(scanner.cameras, key=lambda camera: -videos([camera]))
    best = max((ranked[:count] for count in range(len(ranked), -1, -1)), key=videos)
    return sorted(best) if videos(best) else []


def _prompt(scanner: SourceScanner) -> str:
    """A text that every sound sample has, and by preference one named as a request is."""
    samples = [read_sample(found.labels) for found in scanner.found.values() if not found.problems]
    names = (name for name in (samples[0].metadata if samples else ()) if name.isidentifier())
    texts = (name for name in names if all(isinstance(s.labels.get(name), str) for s in samples))
    best = min(texts, key=lambda name: not words(name) & _REQUESTS, default=None)
    return f"{{{best}}}" if best else ""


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
