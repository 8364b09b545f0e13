"""Decodes the cameras of a tile side by side, so that their frames can be joined."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.scan.scanner import SourceScanner, read_frames
from latentcache.sources import Episode


def read_cameras(
    scanner: SourceScanner,
    episode: Episode,
    cameras: Sequence[str],
    prepare: Callable[..., Array],
    wanted: Array,
) -> Iterator[Array]:
    """Do as `read_frames` does, but give `prepare` the same frames of each of the cameras."""
    if len(cameras) == 1:
        yield from read_frames(scanner, episode, cameras[0], prepare, wanted)
        return

    def chunks_of(camera: str) -> Generator[Array, None, None]:
        try:
            yield from read_frames(scanner, episode, camera, lambda frames: frames, wanted)
        except SourceError as error:
            raise type(error)(f"in {camera}, {error}") from error

    with ExitStack() as stack:
        readers = [stack.enter_context(closing(chunks_of(camera))) for camera in cameras]
        chunks: list[Any] = [()] * len(cameras)
        left = len(wanted)
        while left:  # The cameras may come in chunks of different lengths.
            chunks = [c if len(c) else next(each) for c, each in zip(chunks, readers, strict=True)]
            count = min(map(len, chunks))
            yield prepare(*(chunk[:count] for chunk in chunks))
            chunks, left = [chunk[count:] for chunk in chunks], left - count
