"""Sources, encoder families and layouts are found by name, and imported only when used."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def plugins(group: str | None, built_in: Mapping[str, str]) -> dict[str, "EntryPoint"]:
    """The built-in `module:attribute` targets, then those of the entry point group."""
    from importlib.metadata import EntryPoint, entry_points

    found = {name: EntryPoint(name, target, group or "") for name, target in built_in.items()}
    for point in entry_points(group=group) if group else ():
        found.setdefault(point.name, point)
    return found
