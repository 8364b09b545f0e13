"""Decide which episode, camera and frame each video or image in a folder belongs to.

The user may say so with a pattern, such as `{episode}/{camera}/{frame}.png`. Otherwise it is
guessed from the paths. For that, each path is split into "levels": its folders, and then its file
name without the frame number. So `ep0/top/img_12.png` has the levels `ep0`, `top` and `img`. The
words and numbers in the names at a level give it a "role": it names the episode, the camera,
or the split.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from latentcache._util import text
from latentcache.errors import SourceError, UsageError
from latentcache.sources import names
from latentcache.sources.folders import decimal_names
from latentcache.sources.names import is_video

_PLACEHOLDERS = {"episode": r".+?", "camera": r"[^/]+?", "frame": r"[0-9]+", "split": r"[^/]+?"}
"""The regular expression that each placeholder of a pattern stands for."""

_EPISODE_WORDS = {"episode", "ep", "demo", "traj", "trajectory", "run", "seq", "take", "rollout"}
_CAMERA_WORDS = {"cam", "camera", "view", "agentview", "rgb", "color", "colour", "depth", "pixels"}
_CAMERA_WORDS |= {"image", "images", "img", "wrist", "hand", "gripper", "head", "overhead", "ego"}
_CAMERA_WORDS |= {"top", "front", "side", "back", "left", "right", "exterior", "base", "main"}
_SEPARATORS = "._- "
_LAST_NUMBER = re.compile(r"(.*?)(?<![0-9])([0-9]+)([^0-9]*)", re.DOTALL)
"""Splits a name into the text before its last number, that number, and the text after it."""
_NUMBER = re.compile(r"(?P<camera>(?:cam|camera|view)[._ -]?)?[0-9]+", re.IGNORECASE)
"""Finds a number, together with the word before it if that makes it a camera's number."""
_LEAD_IN = re.compile(rf"[._ -]*(({'|'.join(sorted(_EPISODE_WORDS))})[._ -]*)?$", re.IGNORECASE)
"""Finds the separators and the episode word that end a text, such as `_ep` in `top_ep`."""


class MediaFile(NamedTuple):
    """A video or an image, with the episode, camera and frame that it belongs to."""

    episode: str
    camera: str
    frame: int
    """The number in an image's name, or 0 for a video."""
    path: str
    """The path, relative to the dataset's folder."""
    episode_path: str
    """The start of `path`, up to the end of the episode's name. Sidecar files are found by it."""
    split: str = ""
    """The name of the split that the episode belongs to, if any."""


class FolderLayout(NamedTuple):
    """All the videos and images in a folder."""

    files: list[MediaFile]
    """Those that belong to an episode."""
    all_paths: Sequence[str]
    """The paths of all of them, including those that belong to no episode."""
    second: int | None = None
    """If the images are named by decimal times, one second in the unit of `MediaFile.frame`."""


def find_layout(root: Path, paths: Sequence[str], pattern: str | None) -> FolderLayout | None:
    """Assign the videos and images among `paths` to episodes, by `pattern` or else by guessing.

    The paths are relative to `root`. Return None if the guess finds no file to assign.
    """
    media = list(filter(names.is_video_or_image, paths))
    renamed = decimal_names.in_nanoseconds(media)
    if pattern and not any(map(compile_pattern(pattern).fullmatch, renamed.values())):
        renamed = {}  # The pattern has a meaning of its own for the point.
    real_paths = {renamed.get(path, path): path for path in media}
    listed = list(real_paths)
    found = list(_match_pattern(root, listed, pattern) if pattern else _guess(root, listed))
    if renamed:
        found = [file._replace(path=real_paths[file.path]) for file in found]
    if not found:
        return None
    default_camera = "video" if is_video(found[0].path) else "frames"
    files = [
        file._replace(episode=file.episode or "episode", camera=file.camera or default_camera)
        for file in found
        if not names.is_depth(file.episode.rpartition("/")[2])
    ]
    if not files:
        raise SourceError(f"{root / found[0].path} cannot be encoded: {names.NAMED_AS_DEPTH}.")
    are_times = all(file.path in renamed for file in files)
    return FolderLayout(files, media, decimal_names.SECOND if are_times else None)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Translate a user's pattern into a regular expression with a group for each placeholder.

    `{episode}` may span several folders. `*` matches any part of one name, and a placeholder
    with `:d` matches only digits.
    """
    regex, seen = "", set()
    parts = re.split(r"(\{[^{}]*\}|\*+)", pattern.replace("\\", "/"))
    for i, part in enumerate(parts):
        is_literal = i % 2 == 0
        name, _, spec = part[1:-1].partition(":")
        if is_literal and not {"{", "}"} & set(part):
            regex += re.escape(part)
        elif not is_literal and part.startswith("*"):
            regex += "[^/]*?"
        elif not is_literal and name in _PLACEHOLDERS and len(parts) < 20:
            matches = "[0-9]+" if spec.endswith("d") else _PLACEHOLDERS[name]
            regex += f"(?P={name})" if name in seen else f"(?P<{name}>{matches})"
            seen.add(name)
        else:
            raise UsageError(
                f"pattern cannot be {pattern!r}. Write a file's path with {{episode}}, {{camera}}, "
                "{frame}, {split} and *, as in {episode}/{camera}/{frame}.png."
            )
    return re.compile(regex, re.DOTALL)


def _match_pattern(root: Path, paths: Sequence[str], pattern: str) -> Iterator[MediaFile]:
    matches = list(filter(None, map(compile_pattern(pattern).fullmatch, paths)))
    if not matches:
        example = f" It has such files as {min(paths)}." if paths else ""
        raise SourceError(f"No file in {root} matches {pattern}.{example} Correct the pattern.")
    for match in matches:
        path, values = match.string, match.groupdict()
        if is_video(path) == ("frame" in values):
            raise UsageError(
                f"The pattern {pattern} matches {path}. Give it a {{frame}} for images, "
                "and none for videos."
            )
        camera, frame = values.get("camera", ""), int(values.get("frame", 0))
        episode_path = path[: match.end("episode")] if "episode" in values else ""
        split = values.get("split", "")
        episode = "/".join(filter(None, [split, values.get("episode")]))
        yield MediaFile(episode, camera, frame, path, episode_path, split)


def _guess(root: Path, paths: Sequence[str]) -> Iterator[MediaFile]:
    """Assign files to episodes and cameras by the names in their paths.

    Only the most common kind of file is assigned: videos or images, with one number of levels.
    If the role of a level is ambiguous, the error suggests a pattern.
    """
    parsed = {path: found for path in paths if (found := _split_levels(path))}
    if not parsed:
        return
    kinds = {path: (is_video(path), len(levels)) for path, (levels, _) in parsed.items()}
    counts = Counter(kind for path, kind in kinds.items() if not names.is_depth(path))
    are_videos, level_count = max(kinds.values(), key=lambda kind: (counts[kind], kind))
    parsed = {path: parsed[path] for path in parsed if kinds[path] == (are_videos, level_count)}
    names_at = [{levels[i] for levels, _ in parsed.values()} for i in range(level_count)]
    varying = [i for i in range(level_count) if len(names_at[i]) > 1]
    roles = _guess_roles(names_at, are_videos)
    for i in varying:
        if not roles[i] or (roles[i] == "episode" and _may_name_cameras(names_at[i])):
            example = min(parsed)
            raise SourceError(
                f"In {root}, {text.listing(names.in_natural_order(names_at[i])[:3])} may be "
                f"cameras or {'episodes' if roles[i] else 'groups of episodes'}. Say what each "
                f"part of a path like {example} is. For cameras, give --source-arg "
                f"'pattern={_suggest_pattern(example, parsed[example][0], roles, i)}'."
            )

    def levels_with(role: str) -> list[int]:
        """Return the levels with this role whose names vary, or else the first with the role."""
        with_role = [i for i in range(level_count) if roles[i] == role]
        return [i for i in with_role if i in varying] or with_role[:1]

    episode_levels, camera_levels = levels_with("episode"), levels_with("camera")
    split_levels = levels_with("split")
    for path, (levels, frame) in parsed.items():
        split = ".".join(levels[i] for i in split_levels)
        episode = "/".join(levels[i] for i in [*split_levels, *episode_levels])
        camera = ".".join(levels[i] for i in camera_levels)
        episode_path = "/".join(levels[: max(episode_levels, default=-1) + 1])
        yield MediaFile(episode, camera, frame, path, episode_path, split)


def _split_levels(path: str) -> tuple[list[str], int] | None:
    """Return a path's levels and its frame number, or None for an image without a number."""
    *folders, stem = path.rpartition(".")[0].split("/")
    if is_video(path):
        return [*folders, stem], 0
    if not (match := _LAST_NUMBER.fullmatch(stem)):
        return None
    return [*folders, (match[1].rstrip(_SEPARATORS) + match[3]).strip(_SEPARATORS)], int(match[2])


def _guess_roles(names_at: Sequence[Collection[str]], are_videos: bool) -> list[str]:
    """Return "episode", "camera" or "split" for each level, or "" where its names do not tell."""
    roles: list[str] = []
    is_inside_episode = False
    for level in names_at:
        is_numbered = len(level) > 1 and all(re.search("[0-9]", name) for name in level)
        says_episode = _all_have_word(level, _EPISODE_WORDS)
        if says_episode:
            roles.append("episode")
        elif _all_have_word(level, _CAMERA_WORDS):
            roles.append("camera")
        else:
            has_numbers = is_numbered or all(name.isdecimal() for name in level)
            roles.append("episode" if has_numbers and not is_inside_episode else "")
        is_inside_episode |= says_episode or (is_numbered and roles[-1] == "episode")
    if not are_videos and roles[-1] == "camera" and len(set(map(_numbers, names_at[-1]))) > 1:
        roles[-1] = ""  # In names like `12_cam0.png`, the last number is not the frame's.
        return roles
    unknown = [i for i, level in enumerate(names_at) if len(level) > 1 and not roles[i]]
    if "episode" not in roles and (unknown or are_videos):
        roles[unknown[-1] if unknown else -1] = "episode"
    for i in unknown:
        splits = [name for name in names_at[i] if names.words(name) & names.SPLIT_NAMES]
        if not roles[i] and "episode" in roles[i:] and len(splits) > len(names_at[i]) / 2:
            roles[i] = "split"
    return roles


def _all_have_word(level: Collection[str], words: set[str]) -> bool:
    return all(names.words(name) & words for name in level)


def _find_numbers(name: str) -> list[re.Match[str]]:
    """Find the numbers in a name, except a camera's number such as the 0 in `cam0`."""
    return [match for match in _NUMBER.finditer(name) if not match["camera"]]


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(match[0] for match in _find_numbers(name))


def _may_name_cameras(level: Collection[str]) -> bool:
    """Return whether most names have another name's numbers, as `ep0_top` and `ep0_wrist` do."""
    counts = Counter(map(_numbers, level))
    if not _all_have_word(level, _CAMERA_WORDS):
        del counts[()]  # Names without any number may simply be the names of episodes.
    return sum(count for count in counts.values() if count > 1) > len(level) / 2


def _suggest_pattern(path: str, levels: Sequence[str], roles: Sequence[str], unclear: int) -> str:
    """Return a pattern for `path` that reads the level with the index `unclear` as the camera."""
    parts = [f"{{{role}}}" if role in ("episode", "split") else "*" for role in roles]
    parts[unclear] = _with_camera(levels[unclear], "{episode:d}") if roles[unclear] else "{camera}"
    if not is_video(path):
        stem = Path(path).stem
        if unclear == len(levels) - 1 and not roles[-1] and _find_numbers(stem):
            parts[-1] = _with_camera(stem, "{frame}")
        else:
            separator = stem.removeprefix(levels[-1])[:1].strip("0123456789")
            parts[-1] += "{frame}" if parts[-1] == "*" else separator + "{frame}"
    return "/".join(parts) + Path(path).suffix


def _with_camera(name: str, placeholder: str) -> str:
    """Return a pattern with `placeholder` for a name's first number, and `{camera}` next to it.

    For example, `ep0_top` gives `ep{episode:d}_{camera}`, and `top_ep0` gives
    `{camera}_ep{episode:d}`.
    """
    if not (numbers := _find_numbers(name)):
        return "{camera}"
    before, after = name[: numbers[0].start()], name[numbers[0].end() :]
    if after:
        return f"{before}{placeholder}{after.removesuffix(after.lstrip(_SEPARATORS))}{{camera}}"
    return f"{{camera}}{before.removeprefix(_LEAD_IN.sub('', before))}{placeholder}"
