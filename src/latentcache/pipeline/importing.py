"""`import`: take latents that another script made into a cache."""

import os

from latentcache._util.paths import absolute
from latentcache.layouts import read_layout
from latentcache.pipeline.build import Build, flags
from latentcache.pipeline.result import BuildResult
from latentcache.scan.selection import Selection
from latentcache.store.directory import Folder


def import_latents(
    path: str | os.PathLike[str],
    cache: str | os.PathLike[str],
    *,
    format: str,
    skip_bad: bool = False,
    replace: bool = False,
    prune: bool = False,
    progress: bool = True,
) -> BuildResult:
    """Copy latent files into a cache, or bring the copy up to date. Values keep their type."""
    source = absolute(path)
    options = flags({"format": format, "skip_bad": skip_bad, "replace": replace, "prune": prune})
    return Build(
        folder=Folder(cache),
        path=source,
        open=lambda: read_layout(format, source),
        producer=None,
        selection=Selection.parse(None),
        command=["latentcache", "import", str(source), None, *options],
        threads=1,  # Nothing is decoded, so more would only contend for the interpreter.
        skip_bad=skip_bad,
        replace=replace,
        prune=prune,
        dry_run=False,
        show=progress,
    ).run()
