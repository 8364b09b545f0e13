"""Upper limits on the size of input, so that a damaged file cannot exhaust the memory.

Readers check each limit before they allocate the memory.
"""

import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from latentcache._util import text

DESCRIPTION_BYTES = 16 * 10**6
"""The size of a file that describes a whole dataset or bundle, such as `info.json`."""
YAML_BYTES = 2 * 10**6
LISTING_BYTES = 2 * 10**9
"""The size of a file with an entry for each episode or sample."""
DESCRIPTION_VALUES = 200_000
"""The number of values in a YAML file, once its aliases and references are expanded."""
NESTING = 64
"""The depth of lists and dicts inside each other."""
EPISODES = 10_000_000
FRAMES = 10_000_000
"""The number of frames in one episode."""
FILES = 50_000_000
"""The number of files in a folder of videos or images."""
ROWS = 2_000_000_000
SIDE = 16_384
"""The height or the width of a frame, in pixels."""
PIXELS = 100_000_000
"""The number of pixels in one frame."""
READ_BYTES = 4 * 10**9
"""The size of anything that must be read in one piece: a chunk, or an episode's column."""
CHUNKS = 100_000
"""The number of chunks that one read of an array may touch."""


class TooLarge(ValueError):
    """An input exceeds a limit.

    The message is only a clause, such as "it has 70 values, and the limit is 64". The caller puts
    it into a sentence that names the file and the remedy.
    """


def require_count(found: int, most: int, what: str) -> None:
    """Raise `TooLarge` if `found` exceeds `most`. `what` is a plural noun, such as "frames"."""
    if found > most:
        raise TooLarge(f"it has {found:,} {what}, and the limit is {most:,}")


def require_bytes(found: float, most: int, what: str = "it") -> None:
    """Raise `TooLarge` if `found` bytes exceed `most`. `what` is the subject of the message."""
    if found > most:
        raise TooLarge(f"{what} takes {text.size(found)}, and the limit is {text.size(most)}")


def require_frame(height: int, width: int) -> None:
    """Raise `TooLarge` if a frame has too long a side or too many pixels."""
    if max(height, width) > SIDE or height * width > PIXELS:
        raise TooLarge(
            f"its frames are {height}x{width}, and the limit is {SIDE:,} pixels a side and "
            f"{PIXELS:,} in all"
        )


def read_bytes(file: Path, most: int) -> bytes:
    """Read a file. Raises `TooLarge` if it has over `most` bytes or is not a regular file."""
    info = file.stat()
    if not stat.S_ISREG(info.st_mode):  # A pipe or a device may never end.
        raise TooLarge(f"{file.name} is not a plain file")
    require_bytes(info.st_size, most, file.name)
    return file.read_bytes()


def too_deep() -> TooLarge:
    """Return the error for values that are nested more than `NESTING` deep."""
    return TooLarge(f"its values are nested more than {NESTING} deep")


def require_shallow(
    root: Any, branches: Callable[[Any], Iterable[Any]], most: int | None = None
) -> None:
    """Raise `TooLarge` if a tree is deeper than `NESTING`, or has more than `most` nodes.

    `branches(node)` returns a node's children. A node counts each time that it is reached,
    because YAML's aliases can make a small file expand to a huge tree.
    """
    level, count = [root], 0
    for _ in range(NESTING):
        below: list[Any] = []
        for node in level:
            below += branches(node)
            if most and count + len(below) > most:
                raise TooLarge(f"written out, it has over {most:,} values")
        if not below:
            return
        level = below
        count += len(below)
    raise too_deep()
