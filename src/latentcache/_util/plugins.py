"""Sources, encoder families, layouts and optional libraries are imported only when used."""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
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


def import_extra(module: str, extra: str, user: str, error: type[Exception]) -> ModuleType:
    """Import a module of an optional dependency, or say what `user` needs and how to get it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as absent:
        raise error(
            f"{user} needs {absent.name}, which is not installed. In latentcache's folder, run: "
            f"pip install '.[{extra}]'"
        ) from absent
