"""stable-worldmodel's layout: flat root datasets, with `ep_len` and `ep_offset`."""

from contextlib import ExitStack
from pathlib import Path

from latentcache._util.hashing import stat_signature
from latentcache.sources.base import Source
from latentcache.sources.hdf5.nodes import arrays_in, open_file, read_listing
from latentcache.sources.io.array_source import ArraySource


def open_swm(path: Path) -> Source:
    opened = stat_signature([path])
    with ExitStack() as on_error:
        file = on_error.enter_context(open_file(path))
        source = ArraySource(
            format="swm-hdf5",
            path=path,
            arrays=arrays_in(file, path, skip=("ep_offset", "ep_len")),
            starts=list(map(int, read_listing(file["ep_offset"]))),
            lengths=list(map(int, read_listing(file["ep_len"]))),
            opened=opened,
            close=file.close,
        )
        on_error.pop_all()
    return source
