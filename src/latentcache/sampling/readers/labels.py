"""Read a `Label`: the class index of a labelled sample."""

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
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
                raise NotFoundError(
                    f"There is no label {field.name!r} in {where}. Use one of: "
                    f"{text.listing(labels)}, or select the samples that have it."
                    if value is None
                    else f"In {where}, {field.name} is {text.quote(str(value))}, which is none of "
                    "the classes. Add it to them, or select the other samples."
                )
            self._classes[position] = field.classes.index(value)

    def plan(self, indices: SampleIndices, backend: Backend) -> BatchEntries:
        return as_entries({self._name: self._classes[indices.blocks]}, indices, backend)
