"""What a cache keeps of a labelled sample."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple


class Labelled(NamedTuple):
    labels: dict[str, Any]
    metadata: Sequence[str]
    """The names of the labels that are meant for a model."""
    pictures: object
    """Its images, as its file names them."""

    def line(self) -> str:
        return json.dumps(self._asdict(), sort_keys=True, separators=(",", ":"))


def read_sample(line: str) -> Labelled:
    """An episode has an empty line, and no labels."""
    return Labelled(**json.loads(line)) if line else Labelled({}, (), None)
