"""Divide an episode's frames into runs that different threads can decode at the same time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from latentcache._util.types import Array
from latentcache.sources.base import Episode


class FrameRun(NamedTuple):
    """Consecutive frames of one camera in one episode."""

    start: int
    """The number of the first of them, counted within the episode."""
    frames: Iterator[Array]
    """Decodes them as `Source.frames` does. Any one thread may iterate over it."""


def runs_of(source: object, episode: Episode, camera: str, length: int) -> Sequence[FrameRun]:
    """Return all of a camera's frames as runs of about `length`, or nothing if that is impossible.

    They come from the source's optional method `runs(episode, camera, length)`.
    """
    # A source that changes another's frames must not pass on that one's runs through `__getattr__`.
    method = getattr(type(source), "runs", None)
    return method(source, episode, camera, length) if method else ()
