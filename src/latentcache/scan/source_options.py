"""The `--source-arg` values of a run: those that the cache remembers, and those given."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from latentcache._util import text
from latentcache._util.paths import follow
from latentcache.errors import LatentCacheError, warn
from latentcache.sources import open_source
from latentcache.store.directory import Folder
from latentcache.store.manifest import Json, Manifest


def source_options(
    folder: Folder, base: Manifest | None, path: Path, given: Mapping[str, Any], *, replace: bool
) -> Json:
    """A given None forgets its key. A source in another format inherits nothing."""
    own = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in given.items()}
    kept = {k: v for k, v in base.about("args").items() if k not in own} if base else {}
    own = {key: value for key, value in own.items() if value is not None}
    if base and kept and follow(base.source, folder.path) != path:
        if _format(path, kept | own) != base.source["format"]:
            kept = {}
        elif replace:
            warn(
                f"{path} is read with the {text.listing(kept)} that the cache remembers. If it is "
                "another dataset, give each a value, or forget it with --source-arg KEY=null."
            )
    return dict(sorted((kept | own).items()))


def _format(path: Path, options: Json) -> str | None:
    try:
        with closing(open_source(path, options)) as source:
            return source.format
    except LatentCacheError:
        return None
