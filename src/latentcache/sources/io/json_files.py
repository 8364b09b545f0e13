"""JSON as people save it, and errors that say where a file is wrong."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from latentcache._util import limits
from latentcache.errors import SourceError


def read_text(file: Path, most: int = limits.DESCRIPTION_BYTES) -> str:
    """UTF-8, 16 or 32, with any byte order mark and line ends."""
    content = limits.read_bytes(file, most)
    return re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content)))


def parse_json(written: str) -> Any:
    try:
        value = json.loads(written)
    except RecursionError:
        raise limits.too_deep() from None
    if written.count("[") + written.count("{") > limits.NESTING:
        limits.require_shallow(value, _branches)
    return value


def read_json(file: Path, most: int = limits.DESCRIPTION_BYTES) -> dict[str, Any]:
    with parsing(file):
        return _as_object(parse_json(read_text(file, most)))


def read_lines(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each line's place, for messages, and its object."""
    with parsing(file):
        content = read_text(file, limits.LISTING_BYTES)
    number, counted = 1, 0
    for line in re.finditer(r"\S.*", content):
        number, counted = number + content.count("\n", counted, line.start()), line.start()
        place = f"line {number} of {file}"
        with parsing(place):
            # Files that were joined with `cat` have a byte order mark in the middle.
            if written := line[0].lstrip("\ufeff").strip():
                yield place, _as_object(parse_json(written))


@contextmanager
def parsing(place: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        if isinstance(error, UnicodeDecodeError):
            line = error.object.count(b"\n", 0, error.start) + 1
            raise SourceError(f"Line {line} of {place} is not UTF-8. Save it as that.") from error
        raise SourceError(
            f"Cannot read {place}: {fault}. Correct it, or fetch it again."
        ) from error


def _as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _branches(value: Any) -> list[Any]:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [part for part in parts if isinstance(part, dict | list)]
