"""An episode's texts, and the names under which a text stream keeps their rows."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from latentcache._util.hashing import digest

Tasks = tuple[tuple[int, str], ...]
"""Each task text of an episode, with the frame at which it starts."""
Segments = tuple[tuple[int, int, str], ...]
"""The first frame, the end and the text of each part that the source marks in an episode."""


def task_at(tasks: Tasks, frame: int) -> str | None:
    return next((task for start, task in tasks[::-1] if start <= frame), None)


def texts_of(tasks: Tasks, segments: Segments) -> list[str]:
    """The distinct texts, the first task first. An episode without a task has the empty one."""
    marked = [*(task for _, task in tasks), *(words for _, _, words in segments)]
    return list(dict.fromkeys([task_at(tasks, 0) or "", *marked]))


def text_digest(text: str) -> str:
    return digest("text", text)


def text_uid(text: str) -> int:
    """Stands in a text stream's index where other streams have an episode's uid."""
    return int(text_digest(text)[:16], 16)


class SampleLabels(NamedTuple):
    labels: dict[str, Any]
    metadata: Sequence[str]
    """The names of the labels that are meant for a model."""
    pictures: object
    """Its images, as its file names them."""

    def line(self) -> str:
        return json.dumps(self._asdict(), sort_keys=True, separators=(",", ":"))


def read_sample(line: str) -> SampleLabels:
    """An episode has an empty line, and no labels."""
    return SampleLabels(**json.loads(line)) if line else SampleLabels({}, (), None)
