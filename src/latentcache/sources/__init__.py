"""Read a dataset in place, in any format, as episodes of frames, columns and text.

`open_source` opens a dataset, and returns a `Source`. The other names here are all that you need
to add a format of your own:

1. Write a class with the attributes and methods that `Source` describes.
2. Write a function `detect(path)`, which returns an instance of that class if the `Path` is a
   dataset in your format, and `None` otherwise. It is called for datasets in other formats too,
   so it should decide quickly. Any further parameters need defaults, and become the format's
   `--source-arg` keys.
3. Register that function as an entry point in the group `latentcache.sources`. For a format that
   is part of latentcache, add one line to `_BUILT_IN` in this file instead.
"""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from latentcache._util import text
from latentcache._util.plugins import plugins
from latentcache._util.types import to_builtin
from latentcache.errors import SourceError, UsageError
from latentcache.sources import adjustments
from latentcache.sources.base import Episode, EpisodeData, FramesInfo, Location, Source
from latentcache.sources.common import check_fps
from latentcache.sources.detection import detect_format

__all__ = [
    "Episode",
    "EpisodeData",
    "Footage",
    "FramesInfo",
    "Location",
    "Rows",
    "Source",
    "open_source",
]

Rows = EpisodeData
"""Another name for `EpisodeData`, which plugins written for latentcache 0.1 import."""
Footage = FramesInfo
"""Another name for `FramesInfo`, which plugins written for latentcache 0.1 import."""

_log = logging.getLogger(__name__)

_BUILT_IN = {
    "labels": "latentcache.sources.labels:detect",
    "lerobot": "latentcache.sources.lerobot:detect",
    "rlds": "latentcache.sources.rlds:detect",
    "frames-npy": "latentcache.sources.npy:detect",
    "zarr": "latentcache.sources.zarr_buffer:detect",
    "swm-lance": "latentcache.sources.lance:detect",
    "swm-hdf5": "latentcache.sources.hdf5.formats:detect_swm",
    "robomimic": "latentcache.sources.hdf5.formats:detect_robomimic",
    "aloha": "latentcache.sources.hdf5.formats:detect_aloha",
    "swm-folder": "latentcache.sources.folders.swm:detect",
}
"""The `detect` function of each format, in the order in which they are tried. "swm" stands for
stable-worldmodel."""
_LAST_RESORT = {
    "groups": "latentcache.sources.groups.files:detect",
    "folder": "latentcache.sources.folders.source:detect",
    "export": "latentcache.sources.hdf5.formats:detect_export",
}
"""The formats that are tried last, even after the plugins. "groups" and "folder" would accept the
arrays, videos and images of any other format, and an exported HDF5 file may be inside the dataset
that it came from."""


def open_source(path: Path, args: Mapping[str, Any] | None = None) -> Source:
    """Detect the format of a dataset, and open it.

    The built-in formats are tried first, and then those of installed plugins. If none of them
    recognises the path, it is read as episodes in HDF5 or `.npz` files of any layout, or else as a
    plain folder of videos or images. The source's `doubts` name any data files that it passes over.

    Args:
        path: The dataset's folder or file on this machine, as a `pathlib.Path`.
        args: The options of the format, which `--source-arg KEY=VALUE` gives on the command
            line, such as `{"fps": 30}`. Every format takes three: `fps` sets the frame rate,
            `upright=False` keeps the stored pixels whatever orientation their file states, and
            `align="time"` pairs rows and frames by their times.

    Returns:
        The open dataset. Call its `close` method when you have finished with it.

    Raises:
        SourceError: The path does not exist, is in no known format, or cannot be read.
        UsageError: `args` has a key that the format does not know, or an invalid value.

    Example:
        from contextlib import closing
        from pathlib import Path

        from latentcache.sources import open_source

        with closing(open_source(Path("data"))) as source:
            episode = source.episodes[0]
            actions = source.rows(episode).columns["action"]  # [episode.length, 2]
            frames = np.concatenate(list(source.frames(episode, source.cameras[0])))
    """
    if not path.exists():
        raise SourceError(f"There is no dataset at {path}. Check the path.")
    given = to_builtin(args or {})
    fps = check_fps(given.get("fps"))
    formats = (
        *plugins("latentcache.sources", _BUILT_IN).values(),
        *plugins(None, _LAST_RESORT).values(),
    )
    source, options = detect_format(path, formats, given)
    known = {*options, "fps", *adjustments.OPTIONS}
    # A cache of latentcache 0.1 gives `subtasks` to its source, whatever the format.
    if unknown := given.keys() - known - {"subtasks"}:
        source.close()
        raise UsageError(_describe_unknown_options(source, unknown, known))
    if fps and "fps" not in options:
        source.fps = fps
    _log.info("Opened %s in the format %s", path, source.format)
    return adjustments.adjust(source, given)


def _describe_unknown_options(source: Source, unknown: set[str], options: Collection[str]) -> str:
    message = (
        f"A {source.format} source has no option {text.listing(unknown)}. Its "
        f"--source-arg keys are: {text.listing(options)}."
    )
    flags = [f"--{name}" for name in unknown & {"flip", "rotate"}]
    return f"{message} To turn frames, give encode {text.listing(flags)}." if flags else message
