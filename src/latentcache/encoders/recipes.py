"""Describes the differences between two recipes, for messages."""

import json
import re

from latentcache._util.types import Json

_MOST_LINES = 12


def recipe_differences(old: Json, new: Json) -> list[str]:
    """Return a line such as `pool: "4x4" -> "cls"` for each difference, up to about a dozen."""
    before, after = _flatten(old), _flatten(new)
    lines = [
        f"{key}: {_show(before.get(key))} -> {_show(after.get(key))}"
        for key in sorted(before.keys() | after.keys(), key=lambda key: ("." in key, key))
        if before.get(key) != after.get(key)
    ]
    more = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"and {more} more"] if more > 1 else lines


def _flatten(recipe: Json, prefix: str = "") -> dict[str, str]:
    """Map dotted names to JSON text.

    A top-level None is left out, so that a new option does not make older recipes differ.
    """
    flat: dict[str, str] = {}
    for key, value in recipe.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif value is not None or prefix:
            flat[prefix + key] = json.dumps(value, sort_keys=True, ensure_ascii=False)
    return flat


def _show(value: str | None) -> str:
    """Shorten each digest in a value to its first 12 digits."""
    return re.sub(r"([0-9a-f]{12})[0-9a-f]{20}", r"\1", value) if value else "unset"
