"""Prompt templates, and what else a model sees of a sample's labels."""

import json
from collections.abc import Iterator, Sequence
from string import Formatter

from latentcache._util import text
from latentcache._util.kinds import Reads
from latentcache._util.types import Json
from latentcache.errors import SourceError, UsageError


def visible_labels(labels: Json, metadata: Sequence[str], reads: Reads) -> Json:
    """All that a model is given besides the images, and so all that its rows can depend on."""
    if "prompt" in reads:
        return {"prompt": render(reads["prompt"], labels)}
    names = reads.get("fields", metadata)
    return {name: labels[name] for name in sorted(names) if name in labels}


def render(template: str, labels: Json) -> str:
    """Fill `{name}`, `{outer.inner}` and `{speed:.1f}` by name only, never by attribute."""
    pieces = []
    for literal, field, spec in parse(template):
        pieces.append(literal)
        if field is None:
            continue
        if (value := text.nested(labels, field)) is None:
            raise SourceError(f"it has no `{field}`, which the prompt needs")
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False, sort_keys=True)
        try:
            pieces.append(format(value, spec))
        except ValueError:
            raise SourceError(f"its `{field}` cannot be written as `{spec}`") from None
    return "".join(pieces)


def parse(template: str) -> Iterator[tuple[str, str | None, str]]:
    try:
        for literal, field, spec, conversion in Formatter().parse(template):
            if field == "" or conversion:
                raise ValueError("a field has no name, or has a `!`")
            yield literal, field, spec or ""
    except ValueError as error:
        raise UsageError(
            f"The prompt is no template: {error}. Write fields as {{name}}, and other braces twice."
        ) from None
