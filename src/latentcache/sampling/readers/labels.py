"""A labelled sample's class."""

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import NotFoundError
from latentcache.sampling.backend import Backend, SampleIndices
from latentcache.sampling.fields import Label
from latentcache.sampling.readers.base import Reader, in_batches
from latentcache.sampling.transform import Columns
from latentcache.store.snapshot import Snapshot


class LabelReader(Reader):
    def __init__(self, name: str, field: Label, snapshot: Snapshot, episodes: Array) -> None:
        self._name, self.suffixes = name, []
        self._classes = np.zeros(len(snapshot.uids), np.int64)
        for position in episodes.tolist():
            labels = snapshot.sample(position).labels
            if (value := text.nested(labels, field.name)) not in field.classes:
                where = snapshot.name(np.array([position]))
                raise NotFoundError(
                    f"There is no label {field.name!r} in {where}. Use one of: "
                    f"{text.listing(labels)}, or select the samples that have it."
                    if value is None
                    else f"In {where}, {field.name} is {text.quote(str(value))}, which is none of "
                    "the classes. Add it to them, or select the other samples."
                )
            self._classes[position] = field.classes.index(value)

    def plan(self, picks: SampleIndices, backend: Backend) -> Columns:
        return in_batches({self._name: self._classes[picks.blocks]}, picks, backend)
