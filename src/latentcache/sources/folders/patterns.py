"""Which episode, camera and frame each file in a folder is."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from latentcache.errors import SourceError, UsageError
from latentcache.sources import names
from latentcache.sources.folders.guess import guess
from latentcache.sources.folders.shots import IMAGES, VIDEOS, MediaFile, is_video

_FIELDS = {"episode": r".+?", "camera": r"[^/]+?", "frame": r"[0-9]+"}
_OF_SWM = re.compile(r"([^/]+)/ep_([0-9]{1,9})(?:_step_([0-9]+))?\.\w+")


class FolderLayout(NamedTuple):
    shots: list[MediaFile]
    others: list[str]
    """The videos and images that have no place in it."""

    @classmethod
    def of(cls, shots: list[MediaFile], media: Iterable[str]) -> "FolderLayout":
        return cls(shots, sorted(set(media) - {shot.file for shot in shots}))


def arrange(root: Path, files: Sequence[str], pattern: str | None) -> FolderLayout | None:
    media = [file for file in files if file.lower().endswith(VIDEOS + IMAGES)]
    found = list(_by_pattern(root, media, pattern) if pattern else guess(root, media))
    if not found:
        return None
    camera = "video" if is_video(found[0].file) else "frames"
    shots = [
        shot._replace(episode=shot.episode or "episode", camera=shot.camera or camera)
        for shot in found
        if not names.is_depth(shot.episode.rpartition("/")[2])
    ]
    if not shots:
        raise SourceError(f"{root / found[0].file} cannot be encoded: {names.NAMED_AS_DEPTH}.")
    return FolderLayout.of(shots, media)


def arrange_swm(media: Sequence[str]) -> FolderLayout:
    """Each number is that of a line in `ep_len`, so no other name may pass for an episode."""
    matches = filter(None, map(_OF_SWM.fullmatch, media))
    fitting = (match for match in matches if is_video(match[0]) == (match[3] is None))
    shots = [MediaFile(str(int(m[2])), m[1], int(m[3] or 0), m[0], "") for m in fitting]
    return FolderLayout.of(shots, media)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """`{episode}` may span folders. `*` stands for any part of one name, and `:d` for digits."""
    parts, seen = [], set()
    pieces = re.split(r"(\{[^{}]*\}|\*+)", pattern.replace("\\", "/"))
    for at, piece in enumerate(pieces):
        name, _, kind = piece[1:-1].partition(":")
        if at % 2 == 0 and not {"{", "}"} & set(piece):
            parts.append(re.escape(piece))
        elif piece.startswith("*") and at % 2:
            parts.append("[^/]*?")
        elif name in _FIELDS and at % 2 and len(pieces) < 20:
            fits = _FIELDS["frame" if kind.endswith("d") else name]
            parts.append(f"(?P={name})" if name in seen else f"(?P<{name}>{fits})")
            seen.add(name)
        else:
            raise UsageError(
                f"pattern cannot be {pattern!r}. Write a file's path with {{episode}}, {{camera}}, "
                "{frame} and *, as in {episode}/{camera}/{frame}.png."
            )
    return re.compile("".join(parts), re.DOTALL)


def _by_pattern(root: Path, files: Sequence[str], pattern: str) -> Iterator[MediaFile]:
    compiled = compile_pattern(pattern)
    found = [match for file in files if (match := compiled.fullmatch(file))]
    if not found:
        example = f" It has such files as {min(files)}." if files else ""
        raise SourceError(f"No file in {root} matches {pattern}.{example} Correct the pattern.")
    for match in found:
        fields = match.groupdict()
        if is_video(match.string) == ("frame" in fields):
            raise UsageError(
                f"The pattern {pattern} matches {match.string}. Give it a {{frame}} for images, "
                "and none for videos."
            )
        camera, frame = fields.get("camera", ""), int(fields.get("frame", 0))
        home = match.string[: match.end("episode")] if "episode" in fields else ""
        yield MediaFile(fields.get("episode", ""), camera, frame, match.string, home)
