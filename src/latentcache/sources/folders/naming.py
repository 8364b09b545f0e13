"""Which episode, camera and frame each file in a folder is."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from latentcache import text
from latentcache.errors import SourceError, UsageError
from latentcache.sources import names

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")

_EPISODE_WORDS = {"episode", "ep", "demo", "traj", "trajectory", "run", "seq", "take", "rollout"}
_CAMERA_WORDS = {"cam", "camera", "view", "agentview", "rgb", "color", "colour", "depth", "pixels"}
_CAMERA_WORDS |= {"image", "images", "img", "wrist", "hand", "gripper", "head", "overhead", "ego"}
_CAMERA_WORDS |= {"top", "front", "side", "back", "left", "right", "exterior", "base", "main"}
_FIELDS = {"episode": r".+?", "camera": r"[^/]+?", "frame": r"[0-9]+"}
_NUMBERED = re.compile(r"(.*?)(?<![0-9])([0-9]+)([^0-9]*)", re.DOTALL)


class Shot(NamedTuple):
    episode: str
    camera: str
    frame: int
    file: str
    """From the folder."""


class Arrangement(NamedTuple):
    shots: list[Shot]
    is_video: bool
    others: list[str]
    """The videos and images that have no place in it."""


def arrange(root: Path, files: Sequence[str], pattern: str | None) -> Arrangement | None:
    media = [file for file in files if file.lower().endswith(VIDEOS + IMAGES)]
    shots = list(_by_pattern(root, media, pattern) if pattern else _by_guess(root, media))
    if not shots:
        return None
    is_video, placed = _is_video(shots[0].file), {shot.file for shot in shots}
    camera = "video" if is_video else "frames"
    return Arrangement(
        [s._replace(episode=s.episode or "episode", camera=s.camera or camera) for s in shots],
        is_video,
        sorted(file for file in media if file not in placed),
    )


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """`{episode}` may span folders. `*` stands for any part of one name."""
    parts, seen = [], set()
    pieces = re.split(r"(\{[^{}]*\}|\*+)", pattern.replace("\\", "/"))
    for at, piece in enumerate(pieces):
        name = piece[1:-1].partition(":")[0]
        if at % 2 == 0 and not {"{", "}"} & set(piece):
            parts.append(re.escape(piece))
        elif piece.startswith("*") and at % 2:
            parts.append("[^/]*?")
        elif name in _FIELDS and at % 2 and len(pieces) < 20:
            parts.append(f"(?P={name})" if name in seen else f"(?P<{name}>{_FIELDS[name]})")
            seen.add(name)
        else:
            raise UsageError(
                f"pattern cannot be {pattern!r}. Write a file's path with {{episode}}, {{camera}}, "
                "{frame} and *, as in {episode}/{camera}/{frame}.png."
            )
    return re.compile("".join(parts), re.DOTALL)


def _is_video(file: str) -> bool:
    return file.lower().endswith(VIDEOS)


def _by_pattern(root: Path, files: Sequence[str], pattern: str) -> Iterator[Shot]:
    compiled = compile_pattern(pattern)
    found = [match for file in files if (match := compiled.fullmatch(file))]
    if not found:
        example = f" It has such files as {min(files)}." if files else ""
        raise SourceError(f"No file in {root} matches {pattern}.{example} Correct the pattern.")
    for match in found:
        fields = match.groupdict()
        if _is_video(match.string) == ("frame" in fields):
            raise UsageError(
                f"The pattern {pattern} matches {match.string}. Give it a {{frame}} for images, "
                "and none for videos."
            )
        camera, frame = fields.get("camera", ""), int(fields.get("frame", 0))
        yield Shot(fields.get("episode", ""), camera, frame, match.string)


def _by_guess(root: Path, files: Sequence[str]) -> Iterator[Shot]:
    """Of the files of the commonest kind and depth, by the words at each level of their paths."""
    parsed = {file: found for file in files if (found := _levels(file))}
    if not parsed:
        return
    kinds = {file: (_is_video(file), len(levels)) for file, (levels, _) in parsed.items()}
    counts = Counter(kind for file, kind in kinds.items() if not names.is_depth(file))
    is_video, depth = usual = max(kinds.values(), key=lambda kind: (counts[kind], kind))
    parsed = {file: found for file, found in parsed.items() if kinds[file] == usual}
    distinct = [{levels[at] for levels, _ in parsed.values()} for at in range(depth)]
    roles = list(map(_role, distinct))
    varying = [at for at in range(depth) if len(distinct[at]) > 1]
    unknown = [at for at in varying if not roles[at]]
    if "episode" not in roles and (unknown or is_video):
        roles[unknown.pop() if unknown else -1] = "episode"
    if unknown:
        examples = text.listing(names.in_natural_order(distinct[unknown[0]])[:3])
        raise SourceError(
            f"In {root}, {examples} may be cameras or groups of episodes. Say what each part of a "
            f"path like {min(parsed)} is, as in --source-arg "
            f"'pattern={_suggest(min(parsed), roles, unknown[0])}'."
        )

    def levels_of(role: str) -> list[int]:
        own = [at for at in range(depth) if roles[at] == role]
        return [at for at in own if at in varying] or own[:1]

    episode, camera = levels_of("episode"), levels_of("camera")
    for file, (levels, frame) in parsed.items():
        yield Shot(
            "/".join(levels[at] for at in episode),
            ".".join(levels[at] for at in camera),
            frame,
            file,
        )


def _levels(file: str) -> tuple[list[str], int] | None:
    """The folders, then the name less its frame number. None for an image without one."""
    *folders, stem = file.rpartition(".")[0].split("/")
    if _is_video(file):
        return [*folders, stem], 0
    if not (match := _NUMBERED.fullmatch(stem)):
        return None
    return [*folders, (match[1].rstrip("._- ") + match[3]).strip("._- ")], int(match[2])


def _role(level: set[str]) -> str:
    words = [names.words(name) for name in level]
    if all(own & _EPISODE_WORDS for own in words):
        return "episode"
    if all(own & _CAMERA_WORDS for own in words):
        return "camera"
    is_numbered = len(level) > 1 and all(re.search("[0-9]", name) for name in level)
    return "episode" if is_numbered or all(name.isdecimal() for name in level) else ""


def _suggest(file: str, roles: Sequence[str], camera: int) -> str:
    fields = [
        "{camera}" if at == camera else "{episode}" * (r == "episode") for at, r in enumerate(roles)
    ]
    *folders, last = (field or "*" for field in fields)
    return "/".join([*folders, last + "{frame}" * (not _is_video(file))]) + Path(file).suffix
