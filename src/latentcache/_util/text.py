"""Resolves the short names that users type, and formats names and numbers for messages."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from latentcache.errors import NotFoundError

_SUMMARY = (
    "flip",
    "rotate",
    "layer",
    "pool",
    "stride",
    "clip_frames",
    "clip_step",
    "tile",
    "max_tokens",
    "parent",
    "variants",
)
"""The options that `recipe` mentions if they are set."""


def resolve(name: str, names: Collection[str], kind: str) -> str:
    """Return the one of `names` that `name` stands for, or raise `NotFoundError`.

    Each part between slashes may leave out its leading dotted words, so `dino/top` stands for
    `dino/observation.images.top`. `kind` is what the message calls a name, such as "camera".
    """
    if name in names:
        return name
    found = [full for full in names if _abbreviates(name, full)]
    if len(found) == 1:
        return found[0]
    if found:
        raise NotFoundError(f"The {kind} {name!r} is ambiguous. Use one of: {listing(found)}.")
    raise NotFoundError(f"There is no {kind} {name!r}. Use one of: {listing(names)}.")


def _abbreviates(short: str, full: str) -> bool:
    short_parts, full_parts = str(short).split("/"), full.split("/")
    pairs = zip(short_parts, full_parts, strict=False)
    is_suffix = all(f".{whole}".endswith(f".{part}") for part, whole in pairs)
    return is_suffix and len(short_parts) == len(full_parts)


def nested(labels: Mapping[str, Any], name: str) -> Any:
    """Return the label called `name`, which may be `outer.inner`, or None if there is none."""
    value: Any = labels
    for part in [name] if name in labels else name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def listing(names: Iterable[str]) -> str:
    """Sort the names and join them with commas. Control characters are escaped."""
    return one_line(", ".join(sorted(names))) or "(none)"


def count(number: int, noun: str) -> str:
    """Write a number with its noun, as in `1 frame` or `1,200 frames`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def spans(numbers: Iterable[int]) -> str:
    """Write 0, 1, 2, 3, 7 as `0-3, 7`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1 and number > 0:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs) or "none"


def episode_list(numbers: Iterable[int], unit: str = "episode") -> str:
    """Write episode numbers as `episode 3` or `episodes 0-3, 7`."""
    distinct = set(numbers)
    return f"{unit}{'' if len(distinct) == 1 else 's'} {spans(distinct)}"


def some_episodes(numbers: Iterable[int], unit: str = "episode") -> str:
    """Write episode numbers as `episode_list` does, but shorten a long list to fit in a line."""
    distinct = set(numbers)
    runs = episode_list(distinct, unit).split(", ")
    if len(runs) <= 8:
        return ", ".join(runs)
    return f"{', '.join(runs[:6])}, ... ({len(distinct):,} in all)"


def by_reason(reasons: Mapping[int, str], unit: str) -> list[str]:
    """Return one line for each distinct reason, with all the episodes that it applies to."""
    groups: dict[str, list[int]] = {}
    for number, reason in sorted(reasons.items()):
        groups.setdefault(reason, []).append(number)
    return [f"{episode_list(numbers, unit)}: {reason}" for reason, numbers in groups.items()]


def shorten(words: str, most: int = 60) -> str:
    """Cut a text to at most `most` characters, and end it with `...` if it was cut."""
    return words if len(words) <= most else f"{words[: most - 3]}..."


def quote(words: str) -> str:
    """Shorten a user's text to fit in a message, and put it in quotes."""
    return repr(shorten(words))


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type's name if it has no message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def bullets(lines: Iterable[str]) -> str:
    """Put each item on a new, indented line, to follow a colon in a message."""
    return "".join(f"\n  {line}" for line in lines)


def recipe(entries: Mapping[str, Any]) -> str:
    """Summarise a recipe, as in `dinov2, stretch to 224x224, pool 4x4, computed in float32`."""
    config = entries.get("config", {})
    size = "x".join(map(str, entries["size"] or ()))
    parts = [
        config.get("model_type") or config.get("_class_name") or config.get("architecture"),
        entries.get("kind"),
        size and f"{entries['fit']} to {size}",
        *(f"{name.replace('_', ' ')} {entries[name]}" for name in _SUMMARY if entries.get(name)),
        f"computed in {entries['precision']}",
    ]
    return one_line(", ".join(filter(None, parts)))


def size(nbytes: float) -> str:
    """Write a number of bytes in decimal units, as in `12.3 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def rate(per_second: float) -> str:
    """Write a rate without its unit, with one decimal if it is below 100."""
    return f"{per_second:,.{1 if per_second < 100 else 0}f}"


def duration(seconds: float) -> str:
    """Write a duration in seconds, minutes or hours, as in `4.2 s` or `17 min`."""
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def printable(message: str) -> str:
    """Escape control characters, so that a dataset's text cannot send commands to the terminal."""
    return "".join(c if c.isprintable() or _is_spacing(c) else ascii(c)[1:-1] for c in message)


def _is_spacing(character: str) -> bool:
    """Return whether a character is a newline, a joiner or any kind of space.

    Japanese, French and Persian, among others, need more of these than the plain space.
    """
    return character in "\n\u200c\u200d" or unicodedata.category(character) == "Zs"


def one_line(words: str) -> str:
    """Escape as `printable` does, and newlines too, so that a name cannot span lines."""
    return printable(words).replace("\n", "\\n")


def flags(options: Mapping[str, object]) -> list[str]:
    """Write options as they are typed on the command line."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value or isinstance(value, float):
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return words
