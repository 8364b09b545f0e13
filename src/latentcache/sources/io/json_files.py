"""Read text and JSON files in any usual encoding, with errors that say where a file is wrong."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from latentcache._util import limits
from latentcache.errors import SourceError
from latentcache.sources.io import lfs


def read_text(file: Path, max_bytes: int = limits.DESCRIPTION_BYTES) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file, with any byte order mark and any line endings."""
    content = limits.read_bytes(file, max_bytes)
    if content.startswith(lfs.POINTER_START.encode()):
        raise SourceError(f"Cannot read {file}: {lfs.POINTER_CAUSE}.")
    return re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content)))


def parse_json(document: str) -> Any:
    """Parse JSON, and refuse it if it is nested too deeply."""
    try:
        value = json.loads(document)
    except RecursionError:
        raise limits.too_deep() from None
    # Counting brackets is much faster than walking the value, and usually makes that needless.
    if document.count("[") + document.count("{") > limits.NESTING:
        limits.require_shallow(value, _nested_containers)
    return value


def read_json(file: Path, max_bytes: int = limits.DESCRIPTION_BYTES) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    with parsing(file):
        return _as_object(parse_json(read_text(file, max_bytes)))


def read_lines(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object in a JSON Lines file, as `("line 3 of FILE", object)`."""
    with parsing(file):
        content = read_text(file, limits.LISTING_BYTES)
    number, previous_start = 1, 0
    for line in re.finditer(r"\S.*", content):
        number += content.count("\n", previous_start, line.start())
        previous_start = line.start()
        where = f"line {number} of {file}"
        with parsing(where):
            # Files that were joined with `cat` have a byte order mark in the middle.
            if document := line[0].lstrip("\ufeff").strip():
                yield where, _as_object(parse_json(document))


@contextmanager
def parsing(where: object) -> Iterator[None]:
    """Turn an error from reading or interpreting a file into a `SourceError`.

    `where` names the file, or a line of it, in the message.
    """
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        if isinstance(error, UnicodeDecodeError):
            line = error.object.count(b"\n", 0, error.start) + 1
            raise SourceError(f"Line {line} of {where} is not UTF-8. Save it as that.") from error
        raise SourceError(
            f"Cannot read {where}: {fault}. Correct it, or fetch it again."
        ) from error


def _as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return value


def _nested_containers(value: Any) -> list[Any]:
    """Return the objects and lists that are directly inside a JSON value."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [item for item in items if isinstance(item, dict | list)]
