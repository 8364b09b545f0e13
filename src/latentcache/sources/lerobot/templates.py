"""Path templates, filled by name only: `str.format` would follow attributes and indices too."""

import glob
import re
from collections.abc import Mapping

from latentcache._util import text

_PLACEHOLDER = re.compile(r"\{([^{}:]*)(?::([^{}]*))?\}")
_WIDTH = re.compile(r"0?[0-9]{0,2}d?")


class BadTemplate(Exception):
    """Its message says what the template does wrong."""


def placeholders(template: str) -> set[str]:
    return {match[1] for match in _PLACEHOLDER.finditer(template)}


def fill(template: str, values: Mapping[str, int | str]) -> str:
    """A path inside the dataset."""

    def write(match: re.Match[str]) -> str:
        name, width = match[1], match[2]
        if name not in values:
            raise BadTemplate(f"has {match[0]}; use only {text.listing(values)}")
        if width in (None, "", "s"):
            return str(values[name])
        if not (isinstance(values[name], int) and _WIDTH.fullmatch(width)):
            raise BadTemplate(f"has {match[0]}; only a number takes a format, and one like :03d")
        return format(values[name], width)

    return _inside(_PLACEHOLDER.sub(write, template))


def as_glob(template: str, known: Mapping[str, str]) -> str:
    """Matches every path that the template gives with these values, whatever the others."""
    pieces = _PLACEHOLDER.split(template)
    fields = [glob.escape(known[name]) if name in known else "*" for name in pieces[1::3]]
    joined = (glob.escape(a) + b for a, b in zip(pieces[::3], [*fields, ""], strict=True))
    return re.sub(r"\*+", "*", _inside("".join(joined)))


def _inside(path: str) -> str:
    path = path.replace("\\", "/")
    if re.match(r"/|[A-Za-z]:/", path) or ".." in path.split("/") or "\0" in path:
        raise BadTemplate("leads outside the dataset")
    return path
