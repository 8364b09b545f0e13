"""Find the labels that are meant as numbers, but that some samples give as null or as text."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from latentcache._util import text

_NUMBER = re.compile(r"\s*[-+]?((0|[1-9][0-9]*)([.,][0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?\s*")
"""Matches a number written as text, but not an identifier with leading zeros, such as `007`."""


def number_warnings(samples: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return a warning for each label and cause that keeps samples out of a numeric column."""
    kinds: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    examples: dict[tuple[str, str], Any] = {}
    for number, labels in enumerate(samples):
        for name, value in flatten(labels):
            if value != []:
                kinds[name][kind := _kind(value)].append(number)
                examples.setdefault((name, kind), value)
    warnings = []
    for name, found in sorted(kinds.items()):
        if "number" not in found and ("other" in found or "quoted" not in found):
            continue
        for kind in sorted(found.keys() - {"number"}):
            where = text.some_episodes(found[kind], "sample")
            shown = text.shorten(json.dumps(examples[name, kind], ensure_ascii=False))
            cause, remedy = {
                "null": ("is null", 'Fill it in, or leave those out with missing="drop"'),
                "quoted": (f"is a number written as text, such as {shown},", "Remove the quotes"),
                "other": (f"is no number, such as {shown},", "Write a number there"),
            }[kind]
            warnings.append(
                f"The label {name} {cause} in {where}, so no column has it there. {remedy}."
            )
    return warnings


def flatten(labels: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each label. A nested label is named `outer.inner`."""
    for name, value in labels.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        elif name:
            yield prefix + name, value


def _kind(value: Any) -> str:
    """Return "number", "null", "quoted" or "other". A list is as its least numeric item is."""
    if isinstance(value, list):
        kinds = set(map(_kind, value))
        return next((kind for kind in ("other", "quoted", "null") if kind in kinds), "number")
    if isinstance(value, str):
        return "quoted" if _NUMBER.fullmatch(value) else "other"
    return "null" if value is None else "number" if isinstance(value, int | float) else "other"
