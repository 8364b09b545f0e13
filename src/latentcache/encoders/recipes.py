"""The difference between two recipes, in words."""

import json
import re

from latentcache._util.types import Json

_MOST_LINES = 12


def recipe_differences(old: Json, new: Json) -> list[str]:
    before, after = _flatten(old), _flatten(new)
    lines = [
        f"{key}: {_show(before.get(key))} -> {_show(after.get(key))}"
        for key in sorted(before.keys() | after.keys(), key=lambda key: ("." in key, key))
        if before.get(key) != after.get(key)
    ]
    more = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"and {more} more"] if more > 1 else lines


def _flatten(recipe: Json, prefix: str = "") -> dict[str, str]:
    """Leave out unset entries at the top, so that a release can add an option to recipes."""
    flat: dict[str, str] = {}
    for key, value in recipe.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif value is not None or prefix:
            flat[prefix + key] = json.dumps(value, sort_keys=True, ensure_ascii=False)
    return flat


def _show(value: str | None) -> str:
    return re.sub(r"([0-9a-f]{12})[0-9a-f]{20}", r"\1", value) if value else "unset"
