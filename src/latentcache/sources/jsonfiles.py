"""JSON Lines as people save it, and errors that say where a file is wrong."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from latentcache.errors import SourceError


def read_lines(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each line's place, for messages, and its object."""
    content = file.read_bytes()
    lines = content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    for number, line in enumerate(re.split("[\r\n]", lines), start=1):
        if line.strip():
            place = f"line {number} of {file}"
            with parsing(place):
                yield place, dict(json.loads(line))


@contextmanager
def parsing(place: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise SourceError(
            f"Cannot read {place}: {fault}. Correct it, or fetch it again."
        ) from error
