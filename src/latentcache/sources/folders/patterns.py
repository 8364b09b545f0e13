"""Which episode, camera and frame each file in a folder is."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from latentcache._util import text
from latentcache.errors import SourceError, UsageError
from latentcache.sources import names
from latentcache.sources.names import IMAGES, VIDEOS, is_video


class MediaFile(NamedTuple):
    episode: str
    camera: str
    frame: int
    file: str
    """From the folder."""
    home: str
    """The start of `file`, up to the end of the episode's name."""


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


_EPISODE_WORDS = {"episode", "ep", "demo", "traj", "trajectory", "run", "seq", "take", "rollout"}
_CAMERA_WORDS = {"cam", "camera", "view", "agentview", "rgb", "color", "colour", "depth", "pixels"}
_CAMERA_WORDS |= {"image", "images", "img", "wrist", "hand", "gripper", "head", "overhead", "ego"}
_CAMERA_WORDS |= {"top", "front", "side", "back", "left", "right", "exterior", "base", "main"}
_LAST_NUMBER = re.compile(r"(.*?)(?<![0-9])([0-9]+)([^0-9]*)", re.DOTALL)
_NUMBER = re.compile(r"(?P<camera>(?:cam|camera|view)[._ -]?)?[0-9]+", re.IGNORECASE)
_LEAD_IN = re.compile(rf"[._ -]*(({'|'.join(sorted(_EPISODE_WORDS))})[._ -]*)?$", re.IGNORECASE)
_SEPARATORS = "._- "


def guess(root: Path, files: Sequence[str]) -> Iterator[MediaFile]:
    """Of the files of the commonest kind and depth, by the names at each level of their paths."""
    parsed = {file: found for file in files if (found := _levels(file))}
    if not parsed:
        return
    kinds = {file: (is_video(file), len(levels)) for file, (levels, _) in parsed.items()}
    counts = Counter(kind for file, kind in kinds.items() if not names.is_depth(file))
    are_videos, depth = usual = max(kinds.values(), key=lambda kind: (counts[kind], kind))
    parsed = {file: found for file, found in parsed.items() if kinds[file] == usual}
    distinct = [{levels[at] for levels, _ in parsed.values()} for at in range(depth)]
    varying = [at for at in range(depth) if len(distinct[at]) > 1]
    roles = _roles(distinct, are_videos)
    for at in varying:
        if not roles[at] or (roles[at] == "episode" and _may_hold_cameras(distinct[at])):
            example, unclear = min(parsed), names.in_natural_order(distinct[at])
            raise SourceError(
                f"In {root}, {text.listing(unclear[:3])} may be cameras or "
                f"{'episodes' if roles[at] else 'groups of episodes'}. Say what each part of a "
                f"path like {example} is. For cameras, give --source-arg "
                f"'pattern={_suggest(example, parsed[example][0], roles, at)}'."
            )

    def levels_of(role: str) -> list[int]:
        own = [at for at in range(depth) if roles[at] == role]
        return [at for at in own if at in varying] or own[:1]

    episode, camera = levels_of("episode"), levels_of("camera")
    for file, (levels, frame) in parsed.items():
        yield MediaFile(
            episode="/".join(levels[at] for at in episode),
            camera=".".join(levels[at] for at in camera),
            frame=frame,
            file=file,
            home="/".join(levels[: max(episode, default=-1) + 1]),
        )


def _levels(file: str) -> tuple[list[str], int] | None:
    """The folders, then the name less its frame number. None for an image without one."""
    *folders, stem = file.rpartition(".")[0].split("/")
    if is_video(file):
        return [*folders, stem], 0
    if not (match := _LAST_NUMBER.fullmatch(stem)):
        return None
    return [*folders, (match[1].rstrip(_SEPARATORS) + match[3]).strip(_SEPARATORS)], int(match[2])


def _roles(distinct: Sequence[Collection[str]], are_videos: bool) -> list[str]:
    """For each level, "episode", "camera", or empty where nothing tells."""
    roles: list[str] = []
    is_within_an_episode = False
    for level in distinct:
        is_numbered = len(level) > 1 and all(re.search("[0-9]", name) for name in level)
        if is_named := _all_have(level, _EPISODE_WORDS):
            roles.append("episode")
        elif _all_have(level, _CAMERA_WORDS):
            roles.append("camera")
        else:
            is_counted = is_numbered or all(name.isdecimal() for name in level)
            roles.append("episode" if is_counted and not is_within_an_episode else "")
        is_within_an_episode |= is_named or (is_numbered and roles[-1] == "episode")
    if not are_videos and roles[-1] == "camera" and len(set(map(_numbers, distinct[-1]))) > 1:
        roles[-1] = ""  # In `12_cam0.png`, the last number is not the frame's.
        return roles
    unknown = [at for at, level in enumerate(distinct) if len(level) > 1 and not roles[at]]
    if "episode" not in roles and (unknown or are_videos):
        roles[unknown[-1] if unknown else -1] = "episode"
    return roles


def _all_have(level: Collection[str], words: set[str]) -> bool:
    return all(names.words(name) & words for name in level)


def _counters(name: str) -> list[re.Match[str]]:
    """The numbers in a name, less a camera's."""
    return [match for match in _NUMBER.finditer(name) if not match["camera"]]


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(match[0] for match in _counters(name))


def _may_hold_cameras(level: Collection[str]) -> bool:
    """Whether most names differ from another in no number, as `ep0_top` and `ep0_wrist` do."""
    counts = Counter(map(_numbers, level))
    if not _all_have(level, _CAMERA_WORDS):
        del counts[()]
    return sum(count for count in counts.values() if count > 1) > len(level) / 2


def _suggest(file: str, levels: Sequence[str], roles: Sequence[str], camera: int) -> str:
    fields = ["{episode}" if role == "episode" else "*" for role in roles]
    fields[camera] = _around(levels[camera], "{episode:d}") if roles[camera] else "{camera}"
    if not is_video(file):
        stem, last = Path(file).stem, len(levels) - 1
        if camera == last and not roles[last] and _counters(stem):
            fields[last] = _around(stem, "{frame}")
        else:
            separator = stem.removeprefix(levels[last])[:1].strip("0123456789")
            fields[last] += separator * (fields[last] != "*") + "{frame}"
    return "/".join(fields) + Path(file).suffix


def _around(name: str, field: str) -> str:
    """A pattern for a name with a camera on one side of its first number."""
    if not (found := _counters(name)):
        return "{camera}"
    head, tail = name[: found[0].start()], name[found[0].end() :]
    if tail:
        return f"{head}{field}{tail.removesuffix(tail.lstrip(_SEPARATORS))}{{camera}}"
    return f"{{camera}}{head.removeprefix(_LEAD_IN.sub('', head))}{field}"
