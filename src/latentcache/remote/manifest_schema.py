"""Describes what a pulled manifest may hold, and compares JSON values with such descriptions."""

import math
import re
from collections.abc import Callable
from typing import Any

from latentcache._util import limits, text
from latentcache._util.types import Json
from latentcache.store import shards
from latentcache.store.manifest import Manifest, Stream
from latentcache.store.tables import RECORD, RECORD_SPEC
from latentcache.store.tensorfile import CODES

STREAMS = 10_000
SHARD_BYTES = 256 * 10**9
_AXES = 16
_CANARY_ITEMS = 100_000
"""The most frames of a clip, images of a sample, tokens of a text or variants of a frame."""


def require_shape(value: Any, shape: Any, where: str) -> None:
    """Raise `ValueError` unless a JSON value has a shape. `where` names the value in the message.

    A shape is one of these:

    - A type, a range of integers, a set of texts, or a pattern that a text must match.
    - A function that says whether a value is allowed. Its docstring completes "it must be".
    - `[shape]` for a list, and a tuple of shapes for a list of just that length.
    - A dict with the shape of each entry. The name `*` stands for every entry, and an entry whose
      name ends with `?` may be absent or null. Other entries are ignored.
    """
    if isinstance(shape, dict) and isinstance(value, dict):
        for written, inner in shape.items():
            name = written.removesuffix("?")
            if name == written and name != "*" and name not in value:
                raise ValueError(f"{where or 'it'} has no entry {name}")
            for key in value if name == "*" else [name]:
                if name == written or value.get(key) is not None:
                    require_shape(value[key], inner, f"{where}.{text.shorten(key)}".lstrip("."))
    elif isinstance(shape, list) and isinstance(value, list):
        for item in value:
            require_shape(item, shape[0], where)
    elif isinstance(shape, tuple) and isinstance(value, list) and len(value) == len(shape):
        for item, inner in zip(value, shape, strict=True):
            require_shape(item, inner, where)
    elif not _fits(value, shape):
        rule = ""
        if isinstance(shape, range):
            rule = f", but must be a whole number from {shape.start:,} to {shape.stop - 1:,}"
        elif callable(shape) and not isinstance(shape, type):
            rule = f", but must be {str(shape.__doc__).rstrip('.').lower()}"
        raise ValueError(f"{where or 'it'} cannot be {text.shorten(repr(value))}{rule}")


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, type):
        return isinstance(value, shape)
    if isinstance(shape, range):
        return type(value) is int and value in shape
    if isinstance(shape, set):
        return isinstance(value, str) and value in shape
    if isinstance(shape, re.Pattern):
        return isinstance(value, str) and bool(shape.fullmatch(value))
    return callable(shape) and bool(shape(value))


def stays_inside(name: Any) -> bool:
    """A name on one line that cannot lead out of a folder."""
    leaves = r"^[/\\]|^[A-Za-z]:[/\\]|(?:^|[/\\])\.\.(?:$|[/\\])|[\x00\n]"
    return isinstance(name, str) and not re.search(leaves, name)


def _is_number(value: Any) -> bool:
    """A finite number."""
    return type(value) in (int, float) and math.isfinite(value)


def _is_numbers(value: Any) -> bool:
    """A number, or a list of them."""
    return all(map(_is_numbers, value)) if isinstance(value, list) else type(value) in (int, float)


def _or_null(shape: Any) -> Callable[[Any], bool]:
    """Return the shape of an entry that must be present, and may be null."""

    def fits(value: Any) -> bool:
        """Null, or a value of the usual type."""
        return value is None or _fits(value, shape)

    return fits


_DIGEST = re.compile(r"[0-9a-f]{32}")
_WORD = re.compile(r"\w[\w.+-]*")
_SIZE = (range(1, limits.SIDE + 1),) * 2
_FRAMES, _ITEMS = range(1, limits.FRAMES + 1), range(1, _CANARY_ITEMS + 1)
_ROW = [range(limits.READ_BYTES)]
_PRECISIONS = {"float16", "bfloat16", "float32"}
_HUB_NAME = r"\w[\w.-]*(?:/\w[\w.-]*)?"
_LOCATION = {"path": str, "relative": str}

_SOURCE = {
    **_LOCATION,
    "format": re.compile(r"\w[^\x00-\x1f]*"),
    "imported": bool,
    "fps": _or_null(_is_number),
    "args?": dict,
    "defaults?": {"*": bool},
    "hub?": re.compile(rf"(?:hf://{_HUB_NAME}(?:[@/][^\x00-\x1f]*)?)?"),
    "unit?": {"episode", "sample"},
    "latents?": [str],
    "dimensions?": {"*": [str]},
}
_RECIPE = {
    **dict.fromkeys(["kind?", "fit", "interpolation?", "flip?", "pool?", "text_padding?"], str),
    **dict.fromkeys(["prompt?", "parent?", "tile?"], str),
    **dict.fromkeys(["stride?", "clip_step?"], _FRAMES),
    **dict.fromkeys(["clip_frames?", "max_tokens?", "variants?"], _ITEMS),
    "size?": _SIZE,
    "precision": _PRECISIONS,
    "dtype": _PRECISIONS,
    "config?": {"model_type?": str, "_class_name?": str, "architecture?": str},
    "args?": dict,
    "held_weights?": dict,
}
_HINT = {
    "foreign?": bool,
    "folder?": _LOCATION,
    "file?": _LOCATION,
    "hub_name?": re.compile(_HUB_NAME),
    "object?": str,
    "command?": {"lerobot-train"},
    "module?": re.compile(r"\w+(?:\.\w+)*"),
    "factory?": re.compile(r"\w+(?:\.\w+)*"),
    "args?": dict,
    "path_args?": {"*": _LOCATION},
    "code?": _DIGEST,
    "code_files?": [_LOCATION | {"digest": _DIGEST}],
    "precision?": {"*": _PRECISIONS},
    "runtimes?": {"*": str},
}
_READS = {
    **dict.fromkeys(["stride?", "clip_step?"], _FRAMES),
    **dict.fromkeys(["window?", "step?"], _ITEMS),
    **{"tile?": [str], "fields?": [str], "prompt?": str, "padded?": bool},
    **{"size?": _SIZE, "row?": _ROW, "example?": {"images": _ITEMS, "labels": dict}},
}
_STREAM = {
    "kind": re.compile(r"[a-z ]+"),
    "encoder": _or_null(_WORD),
    "input": stays_inside,
    "reads?": _READS,
    "parent?": {"stream": str, "tensor": str, "lineages": {"*": _DIGEST}},
    "lineage": _DIGEST,
    "tensors": {"*": {"dtype": set(CODES), "shape": _ROW}},
    "frame_size?": _SIZE,
    "canary": _or_null(_DIGEST),
    "stats?": {"mean": _is_numbers, "std": _is_numbers},
    "index": _DIGEST,
    "shards": [
        {"digest": _DIGEST, "nbytes": range(SHARD_BYTES + 1), "rows": range(limits.ROWS + 1)}
    ],
}
_MANIFEST = {
    "version": range(1, 10**8),
    "created": _is_number,
    "source": _SOURCE,
    "episodes": _DIGEST,
    "encoders": {"*": {"recipe": _RECIPE, "hint": _HINT}},
    "streams": {"*": _STREAM},
    "skipped": [
        {"episode": int, "name": str, "encoder": _or_null(str), "reason": str}
        | {"inputs?": {"*": _or_null(str)}}
    ],
    "unselected": _DIGEST,
}
_MAY_BE_NULL = ("size", "pool", "interpolation", "hub_name")


def parse(data: Json) -> Manifest:
    """Return the manifest that a stranger's JSON describes, or raise `ValueError`."""
    require_shape(data, _MANIFEST, "")
    limits.require_count(len(data["streams"]), STREAMS, "streams")
    _require_no_null(data["source"], _SOURCE, "source")
    for name, entry in data["encoders"].items():
        require_shape(name, _WORD, "an encoder's name")
        _check_encoder(name, entry["recipe"], entry["hint"])
    try:
        manifest = Manifest.from_json(data)
    except (LookupError, TypeError) as error:
        raise ValueError(f"it is not a manifest ({error!r})") from error
    for name, stream in manifest.streams.items():
        require_shape([name, *stream.tensors, *stream.keys(name)], [stays_inside], "a key")
        _require_no_null(dict(stream.reads), _READS, f"the stream {text.quote(name)}")
        _check_sizes(stream)
        if not _is_consistent(name, stream, manifest):
            raise ValueError(f"the entries of the stream {text.quote(name)} contradict each other")
    return manifest


def _require_no_null(entries: Json, shape: Json, where: str) -> None:
    """Raise `ValueError` if an entry that the readers expect to be absent or set is null."""
    for name in entries.keys() - _MAY_BE_NULL:
        if entries[name] is None and f"{name}?" in shape:
            raise ValueError(f"{where} has null for {name}")


def _check_encoder(name: str, recipe: Json, hint: Json) -> None:
    _require_no_null(recipe, _RECIPE, f"the recipe of {name}")
    _require_no_null(hint, _HINT, f"the hint of {name}")
    forms = [{"folder", "hub_name"}, {"object"}, {"factory", "module"}, {"factory", "file"}]
    is_whole = any(hint.keys() >= form for form in forms) and "size" in recipe
    needs = {"folder": {"hub_name"}, "code": {"file"}}
    needs["factory"] = {"file" if "file" in hint else "module"}
    if not is_whole or any(key in hint and not hint.keys() >= needs[key] for key in needs):
        raise ValueError(f"the recipe or the hint of {name} is incomplete")


def _check_sizes(stream: Stream) -> None:
    for spec in stream.tensors.values():
        limits.require_count(len(spec.shape), _AXES, "axes in a row")
    limits.require_bytes(row_bytes := shards.row_bytes(stream.tensors), limits.READ_BYTES, "a row")
    limits.require_bytes(math.prod(stream.reads.get("row", ())), limits.READ_BYTES, "a row")
    if stream.frame_size:
        limits.require_frame(*stream.frame_size)
    if any(shard.rows * row_bytes > shard.nbytes for shard in stream.shards):
        raise ValueError("a shard is too small for its rows")


def _is_consistent(name: str, stream: Stream, manifest: Manifest) -> bool:
    """Return whether a stream has the name, the tensors and the entries that its kind needs."""
    if stream.encoder is None:
        is_plain = stream.kind == "frames" and not (stream.reads or stream.parent)
        return is_plain and name == stream.input and stream.tensors.keys() == {shards.ROWS}
    has_record = stream.tensors.get(RECORD) == RECORD_SPEC and "stride" in stream.reads
    return (
        stream.encoder in manifest.encoders
        and name == f"{stream.encoder}/{stream.input}"
        and bool(stream.keys(name))
        and stream.canary is not None
        and (stream.kind != "clips" or has_record)
    )
