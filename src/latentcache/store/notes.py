"""Reads and writes notes, the JSON files in which a cache keeps results that only save time."""

import json
from pathlib import Path

from latentcache._util.hashing import Hasher
from latentcache._util.types import Json
from latentcache.store import atomic

_END = b'"}'
_DIGITS = 32


def write(path: Path, note: Json) -> None:
    """Save a note, with a checksum as its last entry."""
    head = json.dumps(note | {"checksum": ""}).encode().removesuffix(_END)
    atomic.write(path, head + _checksum(path, head).encode() + _END)


def read(path: Path, *, needs_checksum: bool) -> Json:
    """Return a note, or an empty one if it is missing or damaged."""
    try:
        content = path.read_bytes()
        note = dict(json.loads(content))
    except (OSError, ValueError, TypeError):
        return {}
    if "checksum" not in note:  # latentcache 0.1 wrote none.
        return {} if needs_checksum else note
    return note if note.pop("checksum") == _checksum(path, content[: -_DIGITS - len(_END)]) else {}


def _checksum(path: Path, head: bytes) -> str:
    """Return the digest of a note's name, and of its bytes up to the checksum's digits."""
    return Hasher(path.stem.encode() + head).hexdigest()
