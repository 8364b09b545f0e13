"""Fills in prompt templates, and selects the labels of a sample that a model is given."""

import json
from collections.abc import Iterator, Sequence
from string import Formatter

from latentcache._util import text
from latentcache._util.kinds import Reads
from latentcache._util.types import Json
from latentcache.errors import SourceError, UsageError


def visible_labels(labels: Json, metadata: Sequence[str], reads: Reads) -> Json:
    """Return the labels that a model is given with a sample's images. Its rows depend on no others.

    A vision-language model gets only its rendered prompt. A user's model gets the labels that it
    names in its `fields`, or else those named in `metadata`.
    """
    if "prompt" in reads:
        return {"prompt": render(reads["prompt"], labels)}
    names = reads.get("fields", metadata)
    return {name: labels[name] for name in sorted(names) if name in labels}


def render(template: str, labels: Json) -> str:
    """Fill in fields such as `{name}`, `{outer.inner}` and `{speed:.1f}` from a sample's labels.

    Unlike `str.format`, this never reads an attribute. The message of its `SourceError` is a
    clause, which the caller completes with the sample's name.
    """
    pieces = []
    for literal, field, spec in parse(template):
        pieces.append(literal)
        if field is None:
            continue
        if (value := text.nested(labels, field)) is None:
            if field in labels:
                raise SourceError(f"its `{field}` is null, and the prompt needs a value")
            raise SourceError(f"it has no `{field}`, which the prompt needs")
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False, sort_keys=True)
        try:
            pieces.append(format(value, spec))
        except ValueError:
            raise SourceError(f"its `{field}`, {value!r}, cannot be written as `{spec}`") from None
    return "".join(pieces)


def parse(template: str) -> Iterator[tuple[str, str | None, str]]:
    """Yield the literal text, the field's name and the format of each part of a template.

    The name is None if no field follows the text. A malformed template raises `UsageError`.
    """
    try:
        for literal, field, spec, conversion in Formatter().parse(template):
            if field == "" or conversion:
                raise ValueError("a field has no name, or has a `!`")
            yield literal, field, spec or ""
    except ValueError as error:
        raise UsageError(
            f"The prompt is no template: {error}. Write fields as {{name}}, and other braces twice."
        ) from None
