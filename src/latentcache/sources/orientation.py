"""Turn frames upright, as a video's display matrix or an image's EXIF data says."""

from collections.abc import Iterator, Sequence
from enum import IntFlag
from typing import Any

import numpy as np

from latentcache._util.hashing import digest
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import Episode, FramesInfo, Location, Source
from latentcache.sources.runs import FrameRun, runs_of


class Orientation(IntFlag):
    """The steps that make stored pixels upright, in the order in which they are taken."""

    UPRIGHT = 0
    TRANSPOSE = 1
    FLIP_HORIZONTAL = 2
    FLIP_VERTICAL = 4

    @classmethod
    def from_exif(cls, value: object) -> "Orientation":
        """Read EXIF's orientation tag. Like image viewers, this ignores an invalid value."""
        steps: dict[object, int] = {2: 2, 3: 6, 4: 4, 5: 1, 6: 3, 7: 7, 8: 5}
        return cls(steps.get(value, 0))

    @classmethod
    def from_matrix(cls, matrix: Sequence[float]) -> "Orientation":
        """Read FFmpeg's display matrix, given row by row, to the nearest quarter turn."""
        # The pixel at (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = matrix[:5]
        is_transposed = abs(b) > abs(a)
        horizontal, vertical = (c, b) if is_transposed else (a, d)
        flips = cls.FLIP_HORIZONTAL * (horizontal < 0) + cls.FLIP_VERTICAL * (vertical < 0)
        return cls(cls.TRANSPOSE * is_transposed + flips)

    def apply(self, frames: Array) -> Array:
        """Turn frames `[N, H, W, 3]` upright."""
        if self & Orientation.TRANSPOSE:
            frames = frames.swapaxes(1, 2)
        if self & Orientation.FLIP_HORIZONTAL:
            frames = frames[:, :, ::-1]
        if self & Orientation.FLIP_VERTICAL:
            frames = frames[:, ::-1]
        return np.ascontiguousarray(frames)


def orientations_of(source: object, episode: Episode, camera: str) -> Sequence[Orientation]:
    """Return the orientations that a camera's files state, or nothing if all are upright.

    They come from the source's optional method `orientations(episode, camera)`, which returns one
    for each frame, one for all frames, or none.
    """
    method = getattr(source, "orientations", None)
    found = method(episode, camera) if callable(method) else ()
    return found if any(found) else ()


class UprightSource:
    """A source whose frames are turned as their files state. Upright frames keep their digest."""

    upright = True

    def __init__(self, stored: Source) -> None:
        self.stored = stored
        """The source that gives the pixels as they are stored."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stored, name)

    def locate(self, episode: Episode, camera: str | None) -> Location:
        files, selector = self.stored.locate(episode, camera)
        return Location(files, selector if camera is None else (selector, "upright"))

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        info = self.stored.probe(episode, camera)
        if not (orientations := orientations_of(self.stored, episode, camera)):
            return info
        size = info.height, info.width
        sizes = [size[::-1] if each & Orientation.TRANSPOSE else size for each in orientations]
        if len(set(sizes)) > 1 and self.stored.unit == "episode":
            raise SourceError(
                "its images differ in size once they are turned as their EXIF data says; if that "
                "data is wrong, give --source-arg upright=false"
            )
        return FramesInfo(digest(info.digest, list(map(int, orientations))), *sizes[0])

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        orientations, count = None, 0
        for frames in self.stored.frames(episode, camera):
            # A video tells its orientation at no cost once its first frame has been decoded.
            if orientations is None:
                orientations = orientations_of(self.stored, episode, camera)
            if len(orientations) > 1:
                for frame, orientation in zip(frames, orientations[count:], strict=False):
                    yield orientation.apply(frame[None])
            else:
                yield orientations[0].apply(frames) if orientations else frames
            count += len(frames)

    def runs(self, episode: Episode, camera: str, length: int) -> Sequence[FrameRun]:
        runs = runs_of(self.stored, episode, camera, length)
        if runs and (orientations := orientations_of(self.stored, episode, camera)):
            [orientation] = orientations  # Only videos have runs.
            return [FrameRun(start, map(orientation.apply, frames)) for start, frames in runs]
        return runs


def stored_source(source: Source | None) -> Source | None:
    """Return the source that gives the stored pixels, which may be `source` itself."""
    return source.stored if isinstance(source, UprightSource) else source


def is_upright(source: object) -> bool:
    """Return whether a source turns its frames as their files state."""
    return getattr(source, "upright", False) is True
