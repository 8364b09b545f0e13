"""A video or an image, and its place in a dataset."""

from typing import NamedTuple

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


class MediaFile(NamedTuple):
    episode: str
    camera: str
    frame: int
    file: str
    """From the folder."""
    home: str
    """The start of `file`, up to the end of the episode's name."""


def is_video(file: str) -> bool:
    return file.lower().endswith(VIDEOS)
