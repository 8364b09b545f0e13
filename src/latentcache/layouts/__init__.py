"""Other trainers' latent files. Each is written from a cache, or read as a source of columns."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from latentcache._util import text
from latentcache._util.plugins import plugins
from latentcache.errors import SourceError, UsageError
from latentcache.sources.base import Source, explain_read_errors

if TYPE_CHECKING:
    from latentcache.layouts.context import ExportContext

__all__ = ["Imported", "read_layout", "writer"]

_BUILT_IN = {
    name: f"latentcache.layouts.{name.replace('-', '_')}"
    for name in ("belief-pt", "episode-npy", "flat-npy", "lingbot-va", "swm-hdf5")
}


class Imported(NamedTuple):
    source: Source
    latents: tuple[str, ...]
    """The columns that must be finite."""
    stats: Mapping[str, dict[str, Any]]
    """The `mean` and `std` that came with a column."""


def read_layout(format: str, path: Path) -> Imported:
    read: Callable[[Path], Imported] = _find(format, "read", "imported")
    if not path.exists():
        raise SourceError(f"There is nothing to import at {path}. Check the path.")
    with explain_read_errors(path):
        return read(path)


def writer(format: str) -> "Callable[[ExportContext, Path], None]":
    write: Callable[[ExportContext, Path], None] = _find(format, "write", "exported")
    return write


def _find(format: str, function: str, done: str) -> Any:
    """A layout is a module with `read(path)`, `write(contents, out)`, or both."""
    layouts = plugins("latentcache.layouts", _BUILT_IN)
    if format in layouts and hasattr(layout := layouts[format].load(), function):
        return getattr(layout, function)
    able = (name for name, point in layouts.items() if hasattr(point.load(), function))
    raise UsageError(f"No format {format!r} can be {done}. Use one of: {text.listing(able)}.")
