"""Compares two recipes, and describes their differences for messages."""

import json
import re

from latentcache._util.private_text import WITHHELD
from latentcache._util.types import Json

HELD = "held_weights"
"""The entry of a recipe with a digest of each tensor, array and module that a callable holds."""
_MOST_LINES = 12


def recipe_differences(old: Json, new: Json) -> list[str]:
    """Return a line such as `pool: "4x4" -> "cls"` for each difference, up to about a dozen."""
    before, after = _flatten(_comparable(old, new)), _flatten(_comparable(new, old))
    withheld = (*_withheld(before), *_withheld(after))
    lines = [
        f"{key}: {_show(before.get(key))} -> {_show(after.get(key))}"
        for key in sorted(before.keys() | after.keys(), key=lambda key: ("." in key, key))
        if before.get(key) != after.get(key) and not f"{key}.".startswith(withheld)
    ]
    more = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"and {more} more"] if more > 1 else lines


def has_withheld_args(recipe: Json) -> bool:
    """Return whether a push has withheld one of the factory's arguments."""
    return any(key.startswith("args.") for key in _withheld(_flatten(recipe)))


def _withheld(flat: dict[str, str]) -> list[str]:
    """Return the names, each with a final dot, of the arguments and config entries withheld.

    Each held a path or a secret of another machine, so it matches any value, and also none. The
    weights and the canary are still compared.
    """
    return [f"{key}." for key, value in flat.items() if "." in key and value == f'"{WITHHELD}"']


def _comparable(recipe: Json, other: Json) -> Json:
    """Leave out of a recipe what cannot show that the encoder is another.

    latentcache 0.1 recorded the `runtime` of a half-precision model, which the canary judges
    better. Held weights that only one recipe names may have been renamed, or may be a cache that
    the model fills on its first call.
    """
    held = {
        name: value for name, value in recipe.get(HELD, {}).items() if name in other.get(HELD, ())
    }
    return recipe | {"runtime": None, HELD: held}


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
