"""Finds sources, encoder families, layouts and optional libraries, to import them on demand."""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from latentcache._util import text
from latentcache.errors import warn

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def plugins(group: str | None, built_in: Mapping[str, str]) -> dict[str, "EntryPoint"]:
    """Return the built-in plugins and those installed in an entry point `group`, by name.

    `built_in` maps names to `module:attribute`. These come first, and an installed plugin cannot
    replace one. Nothing is imported until the caller loads an entry point.
    """
    from importlib.metadata import EntryPoint, entry_points

    found = {name: EntryPoint(name, target, group or "") for name, target in built_in.items()}
    for point in entry_points(group=group) if group else ():
        found.setdefault(point.name, point)
    return found


def load_plugin(point: "EntryPoint") -> Any:
    """Import a plugin. If an installed one fails, warn and return None, so that the rest work."""
    try:
        return point.load()
    except Exception as error:
        if point.dist is None:  # It is built in.
            raise
        warn(
            f"The plugin {point.name!r} of the package {point.dist.name} is left out, because "
            f"importing {point.value} failed ({type(error).__name__}: {text.first_line(error)}). "
            "Repair or uninstall that package."
        )
        return None


def import_extra(module: str, extra: str, user: str, error: type[Exception]) -> ModuleType:
    """Import a module of an optional dependency.

    If it is missing, raise `error` with the command that installs latentcache's `extra`. `user`
    names what needs the module, such as "This encoder".
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as absent:
        raise error(
            f"{user} needs {absent.name}, which is not installed. In latentcache's folder, run: "
            f"pip install '.[{extra}]'"
        ) from absent
