"""List the videos and images in a folder and its subfolders."""

import re
from pathlib import Path

from latentcache._util import limits, text
from latentcache.errors import SourceError
from latentcache.sources.names import is_video_or_image
from latentcache.sources.walk import is_dataset, walk

_ALOHA_FILE = re.compile(r"episode_[0-9]+\.hdf5")


def list_media(root: Path) -> list[str]:
    """Return the paths of the videos and images under `root`, relative to it.

    It is an error if they belong to a dataset in another format, because they would be read here
    without that dataset's columns.
    """
    media: list[str] = []
    for prefix, files in walk(root):
        folder = root / prefix
        if prefix and (is_dataset(folder) or any(map(_ALOHA_FILE.fullmatch, files))):
            datasets = {folder.name, *(p.name for p in folder.parent.iterdir() if is_dataset(p))}
            raise SourceError(
                f"{root} holds datasets, such as {folder} (of: {text.listing(datasets)}). "
                "Name one of them."
            )
        if prefix.startswith("data/chunk-") and any(name.endswith(".parquet") for name in files):
            raise SourceError(
                f"{root} looks like a LeRobot dataset, and has no meta/info.json. Fetch its meta "
                "folder."
            )
        media += [prefix + name for name in files if is_video_or_image(name)]
        limits.require_count(len(media), limits.FILES, "files or more")
    return media
