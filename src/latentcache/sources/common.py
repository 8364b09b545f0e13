"""Small steps that several of the built-in formats share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from latentcache._util.types import Array
from latentcache.errors import SourceError, UsageError
from latentcache.sources.base import Episode, Source, Unverifiable, explain_read_errors
from latentcache.sources.io import lfs

_MAX_SAMPLED_EPISODES = 32


def check_fps(fps: Any) -> float | None:
    """Validate the user's `fps` option, and return it as a float."""
    if fps is not None and not (type(fps) in (int, float) and 0 < fps < math.inf):
        raise UsageError(f"fps cannot be {fps!r}. Give the frames in a second, such as 30.")
    return None if fps is None else float(fps)


def check_task(task: object) -> str | None:
    """Validate the user's `task` option, and return it."""
    if not (task is None or isinstance(task, str)):
        raise UsageError(f"task cannot be {task!r}. Give a text, as in 'task=\"{task}\"'.")
    return task


def sample_episodes(episodes: Sequence[Episode]) -> Sequence[Episode]:
    """Return a few evenly spaced episodes from which to learn the cameras and columns."""
    non_empty = [episode for episode in episodes if episode.length]
    return non_empty[:: 1 + len(non_empty) // _MAX_SAMPLED_EPISODES]


def first_columns(source: Source) -> Mapping[str, Array]:
    """Return the columns of an early episode that can be read, or none if there is no such."""
    for episode in sample_episodes(source.episodes):
        with suppress(SourceError), explain_read_errors():
            return source.rows(episode).columns
    return {}


def is_image(shape: Sequence[int]) -> bool:
    """Return whether a row of this shape is an image of any kind, such as a depth map or a mask.

    Such rows are as large as frames, so they are not copied into the cache as columns.
    """
    return sum(side >= 32 for side in shape) >= 2


def task_changes(texts: Sequence[str]) -> list[tuple[int, str]]:
    """Reduce one text for each frame to `(frame, text)` for the frames at which it changes."""
    return [(i, task) for i, task in enumerate(texts) if i == 0 or task != texts[i - 1]]


@contextmanager
def collect_faults(file: Path) -> Iterator[list[str]]:
    """Catch the error from a damaged file, and append its message to the list that is yielded.

    Use this while listing episodes, so that a damaged file makes only its own episode bad.
    """
    faults: list[str] = []
    try:
        with explain_read_errors():
            yield faults
    except Unverifiable as error:
        # The file may be intact. Calling its episode bad would drop latents that are still right.
        raise SourceError(f"In {file}, {error}. Make it readable, or move it away.") from error
    except SourceError as error:
        faults.append(str(lfs.explain_pointers(error, [file])))
