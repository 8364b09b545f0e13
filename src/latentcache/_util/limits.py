"""How large an input may be. Each limit is checked before the memory for it is asked for."""

import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from latentcache._util import text

DESCRIPTION_BYTES = 16 * 10**6
"""Of a file that describes a whole, such as `info.json`."""
YAML_BYTES = 2 * 10**6
LISTING_BYTES = 2 * 10**9
"""Of a file with an entry for each episode or sample."""
DESCRIPTION_VALUES = 200_000
"""In a YAML file, once its aliases and references are written out."""
NESTING = 64
EPISODES = 10_000_000
FRAMES = 10_000_000
"""In one episode."""
FILES = 50_000_000
"""In a folder of videos or images."""
ROWS = 2_000_000_000
SIDE = 16_384
PIXELS = 100_000_000
READ_BYTES = 4 * 10**9
"""Of what must be read in one piece: a chunk, or an episode's column."""
CHUNKS = 100_000
"""In one read."""


class TooLarge(ValueError):
    """Its message is a clause, for the reader that knows the file and the remedy."""


def require_count(found: int, most: int, what: str) -> None:
    if found > most:
        raise TooLarge(f"it has {found:,} {what}, and the limit is {most:,}")


def require_bytes(found: float, most: int, what: str = "it") -> None:
    if found > most:
        raise TooLarge(f"{what} takes {text.size(found)}, and the limit is {text.size(most)}")


def require_frame(height: int, width: int) -> None:
    if max(height, width) > SIDE or height * width > PIXELS:
        raise TooLarge(
            f"its frames are {height}x{width}, and the limit is {SIDE:,} pixels a side and "
            f"{PIXELS:,} in all"
        )


def read_bytes(file: Path, most: int) -> bytes:
    info = file.stat()
    if not stat.S_ISREG(info.st_mode):  # A pipe or a device may never end.
        raise TooLarge(f"{file.name} is not a plain file")
    require_bytes(info.st_size, most, file.name)
    return file.read_bytes()


def too_deep() -> TooLarge:
    return TooLarge(f"its values are nested more than {NESTING} deep")


def require_shallow(
    root: Any, branches: Callable[[Any], Iterable[Any]], most: int | None = None
) -> None:
    """Walk a tree level by level. `most` bounds its nodes, which aliases can multiply."""
    level, count = [root], 0
    for _ in range(NESTING):
        below: list[Any] = []
        for node in level:
            below += branches(node)
            if most and count + len(below) > most:
                raise TooLarge(f"written out, it has over {most:,} values")
        if not below:
            return
        level, count = below, count + len(below)
    raise too_deep()
