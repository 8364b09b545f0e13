"""Other trainers' latent files. Each layout is read as a source that has only columns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from latentcache import text
from latentcache.errors import SourceError, UsageError
from latentcache.plugins import plugins
from latentcache.sources.base import Source, explain_read_errors

__all__ = ["Imported", "Layout", "read_layout"]

_BUILT_IN = {"flat-npy": "latentcache.layouts.flat_npy"}


class Imported(NamedTuple):
    source: Source
    latents: tuple[str, ...]
    """The columns that must be finite."""
    stats: Mapping[str, dict[str, Any]]
    """The `mean` and `std` that came with a column."""


class Layout(Protocol):
    """A module or object."""

    def read(self, path: Path) -> Imported: ...


def read_layout(format: str, path: Path) -> Imported:
    layouts = plugins("latentcache.layouts", _BUILT_IN)
    if format not in layouts:
        raise UsageError(f"There is no format {format!r}. Use one of: {text.listing(layouts)}.")
    if not path.exists():
        raise SourceError(f"There is nothing to import at {path}. Check the path.")
    layout: Layout = layouts[format].load()
    with explain_read_errors(path):
        return layout.read(path)
