"""Represents an episode's texts and a sample's labels, and gives each text its id in a stream."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from latentcache._util.hashing import digest

Tasks = tuple[tuple[int, str], ...]
"""Each task text of an episode, with the frame at which it starts."""
Segments = tuple[tuple[int, int, str], ...]
"""Each segment of an episode, as its first frame, its end (exclusive) and its text."""


def task_at(tasks: Tasks, frame: int) -> str | None:
    """Return the task that applies at a frame, or None if no task has started by then."""
    return next((task for start, task in tasks[::-1] if start <= frame), None)


def texts_of(tasks: Tasks, segments: Segments) -> list[str]:
    """Return an episode's distinct texts, starting with the task at frame 0.

    If there is no task at frame 0, the list starts with the empty text.
    """
    texts = [*(task for _, task in tasks), *(text for _, _, text in segments)]
    return list(dict.fromkeys([task_at(tasks, 0) or "", *texts]))


def text_digest(text: str) -> str:
    """Return the input digest of a text's block."""
    return digest("text", text)


def text_uid(text: str) -> int:
    """Return a text's id. A text stream's index uses it where others use an episode's uid."""
    return int(text_digest(text)[:16], 16)


class SampleLabels(NamedTuple):
    """What the episode table stores about one labelled sample."""

    labels: dict[str, Any]
    metadata: Sequence[str]
    """The names of the labels that are meant for a model."""
    pictures: object
    """The sample's images, as the label file lists them."""

    def line(self) -> str:
        """Return the line of JSON that the episode table stores."""
        return json.dumps(self._asdict(), sort_keys=True, separators=(",", ":"))


def parse_labels(line: str) -> SampleLabels:
    """Parse the result of `SampleLabels.line`. An ordinary episode's empty line gives no labels."""
    return SampleLabels(**json.loads(line)) if line else SampleLabels({}, (), None)
