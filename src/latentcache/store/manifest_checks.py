"""Detects damage in a manifest's file.

A manifest ends with a checksum of its own bytes. Those of latentcache 0.1 have none, so their
entries are compared with the format and with each other instead. `CacheDir` compares every manifest
with the tables and shards that it names.
"""

import re
from collections.abc import Collection
from typing import Any

from latentcache._util.hashing import Hasher, digest
from latentcache._util.kinds import Parent, Reads
from latentcache._util.types import Json
from latentcache.store.shards import ROWS
from latentcache.store.tensorfile import CODES

_ENDING = b',\n "checksum": "%s"\n}'
_CHECKSUM = re.compile(_ENDING % rb"(.{32})" + rb"\Z", re.DOTALL)
_KEYS = "format version created source episodes encoders streams skipped unselected"
_SOURCE_KEYS = "format imported fps path relative"
_STREAM_KEYS = "kind encoder input lineage tensors frame_size canary stats index shards"


def add_checksum(content: bytes) -> bytes:
    """Add the last entry, `checksum`, to the indented JSON of a manifest."""
    body = content.removesuffix(b"\n}")
    return body + _ENDING % Hasher(body).hexdigest().encode()


def passes_checksum(content: bytes) -> bool:
    """Return whether a manifest ends with a checksum. Raises `ValueError` if that is wrong."""
    found = _CHECKSUM.search(content)
    if found and found[1] != Hasher(content[: found.start()]).hexdigest().encode():
        raise ValueError("its checksum fails")
    return bool(found)


def require_consistent(data: Json, optional_source_keys: Collection[str]) -> None:
    """Raise `ValueError` if a manifest without a checksum is not one that a job could write."""
    if "checksum" in data:
        raise ValueError("its checksum fails")
    _require_keys(data, _KEYS)
    _require_keys(data["source"], _SOURCE_KEYS, optional_source_keys)
    for skip in data["skipped"]:
        _require_keys(skip, "episode name encoder reason", ["inputs"])
    for name, stream in data["streams"].items():
        _require_keys(stream, _STREAM_KEYS, ["reads", "parent"])
        _require_keys(stream.get("reads", {}), "", Reads.__annotations__)
        if stream.get("parent"):
            _require_keys(stream["parent"], " ".join(Parent.__annotations__))
        if stream["stats"]:
            _require_keys(stream["stats"], "mean std")
        if not _fits_name(name, stream, data["encoders"]):
            raise ValueError(f"the entries of the stream {name!r} contradict each other")


def _fits_name(name: str, stream: Json, encoders: Collection[str]) -> bool:
    """Return whether a stream's name, origin, lineage and tensors fit together."""
    tensors, encoder = stream["tensors"], stream["encoder"]
    if encoder is None:
        lineage = digest("column", name, tensors[ROWS]["dtype"], tensors[ROWS]["shape"])
        return (stream["input"], stream["lineage"]) == (name, lineage)
    has_rows = any(tensor.startswith(ROWS) for tensor in tensors)
    has_types = all(spec["dtype"] in CODES for spec in tensors.values())
    return has_rows and has_types and encoder in encoders and name == f"{encoder}/{stream['input']}"


def _require_keys(entries: Any, required: str, optional: Collection[str] = ()) -> None:
    """Raise `ValueError` unless a dict has the keys in `required`, and no unknown ones."""
    if wrong := set(entries).difference(optional).symmetric_difference(required.split()):
        raise ValueError(f"the entry {min(wrong)!r} is missing or unknown")
