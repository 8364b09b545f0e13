"""Read the subtasks in a LeRobot dataset's `language_persistent` column, and name its other texts.

Every row of that column repeats the same list of the episode's annotations. Each annotation has a
`style`, such as "subtask" or "plan", and holds from its `timestamp` until the next of its style.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from latentcache._util.types import Array, Json
from latentcache.errors import SourceError
from latentcache.sources.io.array_source import OTHER_TEXT

PERSISTENT = "language_persistent"
_TEXT_TYPES = ("string", "large_string", "language", "binary", "audio")
_TOLERANCE = 1e-4
"""LeRobot's own tolerance for timestamps, in seconds. They are stored as float32."""


def text_features(features: Mapping[str, Json], *, subtasks: bool) -> dict[str, str]:
    """Return the reason why each feature that is neither numbers nor frames is left out."""
    reasons = {
        name.replace("/", "."): OTHER_TEXT
        for name, entry in sorted(features.items())
        if entry.get("dtype") in _TEXT_TYPES
    }
    if PERSISTENT in features and not subtasks:
        reasons[PERSISTENT] = "its subtasks become segments only with --source-arg subtasks=true"
    elif PERSISTENT in features:
        reasons.pop(PERSISTENT, None)
    return reasons


def other_styles(annotations: Sequence[Json]) -> set[str]:
    """Return the styles of the annotations that are not subtasks."""
    return {str(each.get("style")) for each in annotations} - {"subtask"}


def subtask_segments(
    annotations: Sequence[Json], times: Array, task: str
) -> list[tuple[int, int, str]]:
    """Return `(start, stop, text)` for each subtask, given the time of each row in seconds.

    Any rows before the first subtask become a segment with the episode's `task`, so that the
    segments cover the whole episode.
    """
    subtasks = [each for each in annotations if each.get("style") == "subtask"]
    if not all(isinstance(each.get("timestamp"), int | float) for each in subtasks):
        raise SourceError(f"a subtask in its {PERSISTENT} has no timestamp")
    texts = {0: task}
    for subtask in sorted(subtasks, key=lambda each: each["timestamp"]):
        start = int(np.searchsorted(times, subtask["timestamp"] - _TOLERANCE))
        if start < len(times):
            texts[start] = str(subtask.get("content") or task)
    stops = [*list(texts)[1:], len(times)]
    return list(zip(texts, stops, texts.values(), strict=True)) if subtasks else []
