"""Tells the user what to do next: how to fix the bad episodes, and which command to run."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from latentcache._util import text
from latentcache._util.types import Json
from latentcache.encoders.spec import write_value
from latentcache.scan.scanner import SourceScanner, group_problems
from latentcache.sources import Episode
from latentcache.sources.base import traits_of
from latentcache.sources.names import words
from latentcache.store.tables import parse_labels

_FRAME_ENCODER = "facebook/dinov2-small"
_ROW_BYTES_BY_POOL = {"cls": 384 * 2, "4x4": 16 * 384 * 2, "patches": 256 * 384 * 2}
"""The size of one latent of that encoder, at 224 pixels and in float16."""
_SAMPLE_ENCODER = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PROMPT_WORDS = {"goal", "task", "instruction", "question", "prompt"}
"""A label with one of these words in its name is preferred as the prompt."""
_TRIAL_FRAMES = 3000
"""Roughly how many frames to suggest for a comparison of encoders."""
_MIN_TRIAL_EPISODES = 20


def describe_bad_episodes(scanner: SourceScanner) -> Iterator[str]:
    """Yield a message for each distinct problem, with the episodes that have it and a remedy."""
    problems = {n: list(dict.fromkeys(scan.problems.values())) for n, scan in scanner.scans.items()}
    for numbers, problem in group_problems(problems):
        line = f"{text.some_episodes(numbers, scanner.source.unit)}: {str(problem).rstrip('.')}."
        if "; " not in problem.cause:  # A cause with a semicolon already ends in its remedy.
            line += " Fetch it." if "missing" in str(problem) else " Fetch it again, or repair it."
        yield line[0].upper() + line[1:]


@dataclass(frozen=True, kw_only=True)
class EncodeAdvice:
    """How to encode as much as possible of the selected cameras and episodes."""

    cameras: list[str]
    """The cameras to encode."""
    dropped: list[str]
    """The cameras to leave out, because too many of their episodes are bad."""
    episodes: list[Episode]
    """The episodes that can be encoded with those cameras."""
    skipped: int
    """The number of bad episodes to skip."""
    upside_down: bool
    prompt: str | None
    """For labelled samples, the prompt's template, which may be empty. Otherwise it is None."""

    @classmethod
    def from_scan(cls, scanner: SourceScanner, selected: Sequence[Episode]) -> "EncodeAdvice":
        """Work out the advice. A selected episode that was not scanned counts as good."""
        cameras = _best_cameras(scanner)
        bad = _bad_episodes(scanner, cameras)
        return cls(
            cameras=cameras,
            dropped=[camera for camera in scanner.cameras if camera not in cameras],
            episodes=[e for e in selected if e.number not in bad] if cameras else [],
            skipped=len(bad),
            upside_down=traits_of(scanner.source).upside_down,
            prompt=_suggest_prompt(scanner) if scanner.source.unit == "sample" else None,
        )

    def cache_bytes(self) -> dict[str, int]:
        """Return the size of the latents for each pool. There is no estimate for samples."""
        rows = len(self.cameras) * sum(episode.length for episode in self.episodes)
        pools = _ROW_BYTES_BY_POOL if rows and self.prompt is None else {}
        return {pool: rows * row_bytes for pool, row_bytes in pools.items()}

    def notes(self) -> Iterator[str]:
        """Say what the command leaves out, and how to compare encoders on a few episodes."""
        if self.episodes and self.dropped:
            yield f"The command leaves out {text.listing(self.dropped)}, to keep more episodes."
        if self.episodes and self.skipped:
            yield f"With --skip-bad, encode goes on with the other {len(self.episodes):,}."
        if self.prompt is None and len(self.episodes) >= 3:
            mean_length = sum(episode.length for episode in self.episodes) / len(self.episodes)
            trial = self.episodes[: max(_MIN_TRIAL_EPISODES, int(_TRIAL_FRAMES / mean_length))]
            flag = f" --episodes {trial[0].number}:{trial[-1].number + 1}"
            yield (
                "To choose an encoder, encode with each into one cache, as in --as cls --pool cls"
                f"{flag if len(trial) < len(self.episodes) else ''}, and run `latentcache report`."
            )

    def command(
        self, source: str, source_args: Json, cameras: list[str] | None, episodes: str | None
    ) -> str | None:
        """Return the `encode` command for a shell, or None if nothing can be encoded.

        The arguments are those that the user gave to `inspect`, and are repeated in the command.
        """
        if not self.episodes:
            return None
        line = ["latentcache", "encode", f"./{source}" if source.startswith("-") else source]
        line += ["cache", "--encoder", _FRAME_ENCODER if self.prompt is None else _SAMPLE_ENCODER]
        for key, value in source_args.items():
            line += ["--source-arg", f"{key}={write_value(value)}"]
        cameras = self.cameras if self.dropped else cameras
        line += text.flags({"cameras": ",".join(cameras or ()), "episodes": episodes})
        flip = "vertical" if self.upside_down else None
        line += text.flags({"prompt": self.prompt, "flip": flip, "skip_bad": self.skipped > 0})
        return " ".join(map(_shell_quote, line))


def _bad_episodes(scanner: SourceScanner, cameras: Sequence[str]) -> set[int]:
    """Return the episodes with a problem in one of these cameras, or in the rows (the key None)."""
    return {n for n, scan in scanner.scans.items() if {None, *cameras} & scan.problems.keys()}


def _best_cameras(scanner: SourceScanner) -> list[str]:
    """Return the cameras with which the most videos are encoded.

    One bad video makes `encode` skip its whole episode, so leaving out a faulty camera can keep
    more videos than it loses. The worst cameras are left out first, and a tie keeps more cameras.
    """

    def count_videos(cameras: Sequence[str]) -> int:
        return len(cameras) * (len(scanner.scans) - len(_bad_episodes(scanner, cameras)))

    ranked = sorted(scanner.cameras, key=lambda camera: -count_videos([camera]))
    best = max((ranked[:count] for count in range(len(ranked), -1, -1)), key=count_videos)
    return sorted(best) if count_videos(best) else []


def _suggest_prompt(scanner: SourceScanner) -> str:
    """Return a template such as "{goal}", for a text label that every good sample has, or ""."""
    samples = [parse_labels(scan.labels) for scan in scanner.scans.values() if not scan.problems]
    names = (name for name in (samples[0].metadata if samples else ()) if name.isidentifier())
    texts = (name for name in names if all(isinstance(s.labels.get(name), str) for s in samples))
    best = max(texts, key=lambda name: bool(words(name) & _PROMPT_WORDS), default=None)
    return f"{{{best}}}" if best else ""


def _shell_quote(word: str) -> str:
    """Quote a word for a shell. Control characters are unsafe to print, so they are escaped."""
    if word.isprintable():
        return shlex.quote(word)
    encoded = word.encode(errors="surrogateescape")
    escaped = "".join(chr(b) if b < 128 and chr(b).isalnum() else f"\\x{b:02x}" for b in encoded)
    return f"$'{escaped}'"
