"""Cameras that have one video, or one sequence of image files, for each episode."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import (
    Episode,
    FramesInfo,
    FrameTimes,
    Location,
    Unverifiable,
    count_mismatch,
)
from latentcache.sources.io.images import decode_image, image_orientation, probe_images, read_image
from latentcache.sources.io.video import VideoIndex, VideoOpener, VideoReader
from latentcache.sources.orientation import Orientation
from latentcache.sources.runs import FrameRun

ImageFiles = Sequence[tuple[int, str]]
"""The frame number and the relative path of each image in an episode, sorted by number."""


class VideoCamera:
    """A camera with one video for each episode. `files` has the videos by episode number."""

    def __init__(self, name: str, reader: VideoReader, files: Mapping[int, Path]) -> None:
        self._name, self._reader, self._files = name, reader, files

    def locate(self, episode: Episode) -> Location:
        return Location((self._find_video(episode)[0],), episode.length)

    def probe(self, episode: Episode) -> FramesInfo:
        return self._video(episode).probe(0, episode.length)

    def frames(self, episode: Episode) -> Iterator[Array]:
        yield from self._reader.frames(self._name, self._video(episode), 0, episode.length)

    def runs(self, episode: Episode, length: int) -> list[FrameRun]:
        return self._reader.runs(self._name, self._video(episode), 0, episode.length, length)

    def times(self, episode: Episode) -> FrameTimes:
        video = self._reader.video(self._name, *self._find_video(episode))
        # An AVI file has no start time, and FFmpeg makes one up from the decoder's delay.
        start = video.times[:1] if video.path.suffix.lower() == ".avi" else 0
        return FrameTimes(video.times - start, second=1, is_video=True)

    def orientations(self, episode: Episode) -> list[Orientation]:
        return [self._video(episode).orientation()]

    def _find_video(self, episode: Episode) -> tuple[Path, VideoOpener | None]:
        """Return the video's path. A subclass whose videos are not files adds an opener."""
        if episode.number not in self._files:
            raise Unverifiable("its video is missing")
        return self._files[episode.number], None

    def _video(self, episode: Episode) -> VideoIndex:
        """Scan an episode's video, and check its number of frames."""
        video = self._reader.video(self._name, *self._find_video(episode))
        if len(video.frame_packets) != episode.length:
            raise count_mismatch(len(video.frame_packets), episode.length)
        return video


class ImageSequenceCamera:
    """A camera with one image file under `root` for each frame.

    `images` has the files by episode number. `first_frames` has the number that each episode's
    first image must have. It is None if the numbers are timestamps, which may have gaps.
    `second` is one second in the unit of those timestamps, if that is known.
    """

    def __init__(
        self,
        root: Path,
        images: Mapping[int, ImageFiles],
        first_frames: Mapping[int, int] | None,
        second: float | None = None,
    ) -> None:
        self._second = second
        self._root, self._images, self._first_frames = root, images, first_frames

    def locate(self, episode: Episode) -> Location:
        """Return an episode's files, after checking that no frame is missing or repeated."""
        if not (images := self._images.get(episode.number)):
            raise Unverifiable("its images are missing")
        numbers = [number for number, _ in images]
        steps = [later - earlier for earlier, later in itertools.pairwise(numbers)]
        if 0 in steps:
            (_, one), (_, other) = images[steps.index(0) :][:2]
            raise SourceError(f"{one} and {other} are the same frame; remove one")
        if self._first_frames is not None:
            step = min(steps, default=1)
            for i, (number, path) in enumerate(images):
                if number != (expected := self._first_frames[episode.number] + i * step):
                    raise SourceError(
                        f"frame {expected} is missing before {path}; if the numbers are "
                        "timestamps, give --source-arg timestamps=true"
                    )
        if len(images) != episode.length:
            raise count_mismatch(len(images), episode.length)
        return Location(tuple(self._root / path for _, path in images), None)

    def probe(self, episode: Episode) -> FramesInfo:
        return probe_images(map(read_image, self.locate(episode).files))

    def frames(self, episode: Episode) -> Iterator[Array]:
        return (decode_image(read_image(file)) for file in self.locate(episode).files)

    def times(self, episode: Episode) -> FrameTimes | None:
        if self._first_frames is not None:
            return None
        numbers = [number for number, _ in self._images.get(episode.number, ())]
        return FrameTimes(np.array(numbers, np.float64), self._second)

    def orientations(self, episode: Episode) -> list[Orientation]:
        return [image_orientation(read_image(file)) for file in self.locate(episode).files]
