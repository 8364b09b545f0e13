"""Layouts: the arrangements of latent files that other training code expects.

A layout is a module with one or both of these functions:

- `read(path: Path) -> Imported` opens existing files, for `lc.import_latents`.
- `write(context: ExportContext, out: Path) -> None` writes a cache's latents, for `lc.export`.

To add one, list it in `_BUILT_IN`, or register the module as an entry point in the group
`latentcache.layouts`. Users give its name as `--format`.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from latentcache._util import text
from latentcache._util.plugins import load_plugin, plugins
from latentcache._util.types import to_builtin
from latentcache.errors import SourceError, UsageError
from latentcache.sources.base import Source, explain_read_errors

if TYPE_CHECKING:
    from latentcache.layouts.context import ExportContext

__all__ = ["Imported", "read_layout", "writer"]

_BUILT_IN = {
    "belief-pt": "latentcache.layouts.belief_pt",
    "episode-npy": "latentcache.layouts.episode_npy",
    "flat-npy": "latentcache.layouts.flat_npy",
    "lingbot-va": "latentcache.layouts.lingbot_va",
    "swm-hdf5": "latentcache.layouts.swm_hdf5",
}


class Imported(NamedTuple):
    """Another trainer's latent files, opened as a dataset. A layout's `read(path)` returns this.

    Example:
        from pathlib import Path

        from latentcache.layouts import read_layout

        imported = read_layout("flat-npy", Path("latents"))
        print(imported.latents, len(imported.source.episodes))
        imported.source.close()
    """

    source: Source
    """The files as a source whose columns hold the latents and other arrays, such as the actions.
    An import copies each column into the cache, as a key with the same name."""
    latents: tuple[str, ...]
    """The names of the columns that are latents. These must not hold NaN or infinity."""
    stats: Mapping[str, dict[str, Any]]
    """The statistics that came with the files, by column name. Each entry is a dict with `mean` and
    `std`, as lists in the shape of one row. For other columns, statistics are computed on use."""


def read_layout(format: str, path: Path) -> Imported:
    """Open another trainer's latent files, without copying them into a cache.

    Args:
        format: The layout's name, such as `"flat-npy"`.
        path: The folder or file that holds the latents.

    Returns:
        The opened files. Call `source.close()` on the result when you are done.

    Raises:
        UsageError: No layout of that name can be imported.
        SourceError: The files are missing, damaged or in another layout.

    Example:
        from pathlib import Path

        from latentcache.layouts import read_layout

        source = read_layout("flat-npy", Path("latents")).source
        print([episode.length for episode in source.episodes])
        source.close()
    """
    read = _find_function(format, "read", "imported")
    if not path.exists():
        raise SourceError(f"There is nothing to import at {path}. Check the path.")
    with explain_read_errors(path):
        imported = read(path)
    return Imported(imported.source, tuple(imported.latents), to_builtin(imported.stats))


def writer(format: str) -> "Callable[[ExportContext, Path], None]":
    """Return the function with which a layout writes its files.

    To export a cache, call `lc.export`, which checks the cache and then calls this function.

    Args:
        format: The layout's name, such as `"flat-npy"`.

    Returns:
        The layout's `write(context, out)`. `context` is an `ExportContext`, and `out` is the
        absolute path to export to.

    Raises:
        UsageError: No layout of that name can be exported.

    Example:
        from latentcache.layouts import writer

        print(writer("flat-npy").__doc__)
    """
    write: Callable[[ExportContext, Path], None] = _find_function(format, "write", "exported")
    return write


def _find_function(format: str, function: str, verb: str) -> Any:
    """Return a layout's `read` or `write`. `verb` says in the error what could not be done."""
    layouts = plugins("latentcache.layouts", _BUILT_IN)
    if format in layouts and hasattr(layout := load_plugin(layouts[format]), function):
        return getattr(layout, function)
    choices = (name for name, entry in layouts.items() if hasattr(load_plugin(entry), function))
    raise UsageError(f"No format {format!r} can be {verb}. Use one of: {text.listing(choices)}.")
