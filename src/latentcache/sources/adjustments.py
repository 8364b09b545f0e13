"""Apply the options `upright` and `align`, which every format takes, to an open source."""

from collections.abc import Mapping
from typing import Any, cast

from latentcache.errors import require_choice, require_flag
from latentcache.sources.alignment import AlignedSource
from latentcache.sources.base import Source
from latentcache.sources.orientation import UprightSource, stored_source

OPTIONS = ("align", "upright")


def adjust(source: Source, args: Mapping[str, Any]) -> Source:
    """Return `source` with its frames turned upright and aligned by time, as far as `args` say."""
    upright, align = args.get("upright", True), args.get("align", "position")
    require_flag(upright=upright)
    require_choice("align", align, ("position", "time"))
    if upright and callable(getattr(source, "orientations", None)):
        source = cast(Source, UprightSource(source))
    if align == "time" and source.unit == "episode":
        source = cast(Source, AlignedSource(source))
    return source


def is_built_in(source: Source) -> bool:
    """Return whether a source's format is part of latentcache, and not of a plugin."""
    reader = stored_source(source.unaligned if isinstance(source, AlignedSource) else source)
    return type(reader).__module__.startswith("latentcache.")
