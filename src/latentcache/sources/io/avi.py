"""Find the order of the frames in an AVI file, which stores only the order of its packets."""

from pathlib import Path

import av
import numpy as np

from latentcache._util.types import Array
from latentcache.errors import SourceError


def decode_order(container: av.container.InputContainer, path: Path, count: int) -> Array:
    """Return the frame number of each of a video's first `count` packets, by decoding them.

    A decoder gives frames in display order, each with the timestamp that its packet had.
    """
    stream = container.streams.video[0]
    stream.codec_context.thread_count = 1
    positions = []
    packets = (packet for packet in container.demux(stream) if packet.size)
    for position, packet in zip(range(count), packets, strict=False):
        packet.pts = position
        positions += [frame.pts for frame in stream.decode(packet)]
    positions += [frame.pts for frame in stream.decode(None)]
    if len(positions) != count or set(positions) != set(range(count)):
        raise SourceError(f"only {len(positions)} of the {count} frames of {path.name} decode")
    return np.argsort(np.array(positions))
