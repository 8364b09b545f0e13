"""Cameras with a video, or a series of images, for each episode."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import Episode, FramesInfo, Location, Unverifiable, count_mismatch
from latentcache.sources.io.images import decode_image, probe_images, read_image
from latentcache.sources.io.video import Content, Video, VideoReader

Series = Sequence[tuple[int, str]]
"""Each image's frame number and path, by rising number."""


class VideoCamera:
    def __init__(self, camera: str, reader: VideoReader, files: Mapping[int, Path]) -> None:
        self._camera, self._reader, self._files = camera, reader, files

    def locate(self, episode: Episode) -> Location:
        return Location((self._find(episode)[0],), episode.length)

    def probe(self, episode: Episode) -> FramesInfo:
        return self._video(episode).probe(0, episode.length)

    def frames(self, episode: Episode) -> Iterator[Array]:
        yield from self._reader.frames(self._camera, self._video(episode), 0, episode.length)

    def _find(self, episode: Episode) -> tuple[Path, Content | None]:
        if episode.number not in self._files:
            raise Unverifiable("its video is missing")
        return self._files[episode.number], None

    def _video(self, episode: Episode) -> Video:
        video = self._reader.video(self._camera, *self._find(episode))
        if len(video.shown) != episode.length:
            raise count_mismatch(len(video.shown), episode.length)
        return video


class ImageSequenceCamera:
    """`firsts` has each episode's least frame number, over all cameras, if numbers count frames."""

    def __init__(
        self, root: Path, series: Mapping[int, Series], firsts: Mapping[int, int] | None
    ) -> None:
        self._root, self._series, self._firsts = root, series, firsts

    def locate(self, episode: Episode) -> Location:
        if not (series := self._series.get(episode.number)):
            raise Unverifiable("its images are missing")
        numbers = [number for number, _ in series]
        steps = [later - earlier for earlier, later in itertools.pairwise(numbers)]
        if 0 in steps:
            one, other = series[steps.index(0) :][:2]
            raise SourceError(f"{one[1]} and {other[1]} are the same frame; remove one")
        if self._firsts is not None:
            step = min(steps, default=1)
            for at, number in enumerate(numbers):
                if number != (expected := self._firsts[episode.number] + at * step):
                    raise SourceError(
                        f"frame {expected} is missing before {series[at][1]}; if the numbers are "
                        "timestamps, give --source-arg timestamps=true"
                    )
        if len(series) != episode.length:
            raise count_mismatch(len(series), episode.length)
        return Location(tuple(self._root / name for _, name in series), None)

    def probe(self, episode: Episode) -> FramesInfo:
        return probe_images(map(read_image, self.locate(episode).files))

    def frames(self, episode: Episode) -> Iterator[Array]:
        return (decode_image(read_image(file)) for file in self.locate(episode).files)
