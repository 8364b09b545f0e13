"""Fill in the path templates of `meta/info.json`, such as `data/{episode_index:06d}.parquet`.

A template comes from the dataset, so it is not trusted. `str.format` would let it read the
attributes and items of its values, so only plain names and number formats are accepted here.
"""

import glob
import re
from collections.abc import Mapping

from latentcache._util import text

_PLACEHOLDER = re.compile(r"\{([^{}:]*)(?::([^{}]*))?\}")
_NUMBER_FORMAT = re.compile(r"0?[0-9]{0,2}d?")


class BadTemplate(Exception):
    """A template is invalid. The message has no subject, as in "leads outside the dataset"."""


def placeholders(template: str) -> set[str]:
    """Return the names that a template uses."""
    return {match[1] for match in _PLACEHOLDER.finditer(template)}


def fill(template: str, values: Mapping[str, int | str]) -> str:
    """Fill a template with `values`, and return the path relative to the dataset's folder."""

    def substitute(match: re.Match[str]) -> str:
        name, spec = match[1], match[2]
        if name not in values:
            raise BadTemplate(f"has {match[0]}; use only {text.listing(values)}")
        if spec in (None, "", "s"):
            return str(values[name])
        if not (isinstance(values[name], int) and _NUMBER_FORMAT.fullmatch(spec)):
            raise BadTemplate(f"has {match[0]}; only a number takes a format, and one like :03d")
        return format(values[name], spec)

    return _require_inside(_PLACEHOLDER.sub(substitute, template))


def as_glob(template: str, known: Mapping[str, str]) -> str:
    """Return a glob pattern for a template, with `*` for each placeholder that is not `known`."""
    # Splitting gives a literal text, a name and a format in turn, and ends with a literal text.
    parts = _PLACEHOLDER.split(template)
    fields = [glob.escape(known[name]) if name in known else "*" for name in parts[1::3]]
    joined = (glob.escape(a) + b for a, b in zip(parts[::3], [*fields, ""], strict=True))
    return re.sub(r"\*+", "*", _require_inside("".join(joined)))


def _require_inside(path: str) -> str:
    """Return `path` with forward slashes, if it stays inside the dataset's folder."""
    path = path.replace("\\", "/")
    if re.match(r"/|[A-Za-z]:/", path) or ".." in path.split("/") or "\0" in path:
        raise BadTemplate("leads outside the dataset")
    return path
