"""Read a `Label`: the class index of a labelled sample."""

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.errors import NotFoundError
from latentcache.sampling.backend import Backend, BatchEntries, SampleIndices
from latentcache.sampling.fields import Label
from latentcache.sampling.readers.base import Reader, as_entries
from latentcache.store.snapshot import Snapshot


class LabelReader(Reader):
    """Looks up every sample's class once, so that an unknown value fails before training."""

    def __init__(self, name: str, field: Label, snapshot: Snapshot, episodes: Array) -> None:
        self.suffixes = []
        self._name = name
        self._classes = np.zeros(len(snapshot.uids), np.int64)
        for position in episodes.tolist():
            labels = snapshot.sample(position).labels
            if (value := text.nested(labels, field.name)) not in field.classes:
                where = snapshot.name_episodes(np.array([position]))
                raise NotFoundError(_describe_unknown_value(field, labels, value, where))
            self._classes[position] = field.classes.index(value)

    def plan(self, indices: SampleIndices, backend: Backend) -> BatchEntries:
        return as_entries({self._name: self._classes[indices.blocks]}, indices, backend)


def _describe_unknown_value(field: Label, labels: Json, value: object, where: str) -> str:
    """Say why a sample's `value` is none of the field's classes, and what would help."""
    outer, _, inner = field.name.rpartition(".")
    siblings = text.nested(labels, outer) if outer else labels
    is_stated = field.name in labels or (isinstance(siblings, dict) and inner in siblings)
    if value is None and is_stated:
        return (
            f"In {where}, {field.name} is null. Fill it in, add None to the classes, or select "
            "the other samples."
        )
    if value is None:
        return (
            f"There is no label {field.name!r} in {where}. Use one of: {text.listing(labels)}, or "
            "select the samples that have it."
        )
    if alike := [each for each in field.classes if str(each) == str(value).strip()]:
        kind = "the text" if isinstance(value, str) else "the number"
        return (
            f"In {where}, {field.name} is {kind} {value!r}, and the classes have {alike[0]!r}. "
            "Write it in the same way in the label file and in the classes."
        )
    return (
        f"In {where}, {field.name} is {text.quote(str(value))}, which is none of the classes. Add "
        "it to them, or select the other samples."
    )
