"""Telling episodes from cameras by the words and numbers in paths, or saying that one cannot."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from latentcache._util import text
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.folders.shots import MediaFile, is_video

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
