"""Find each sample's text, and read a `Task`: that text as a string."""

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.backend import Backend, BatchEntries, SampleIndices
from latentcache.sampling.readers.base import Reader
from latentcache.sampling.readers.clips import ClipList
from latentcache.store.snapshot import Snapshot
from latentcache.store.tables import task_at, task_lists


class TextIndex:
    """Finds the task of each sample's frame, or the text of its clip."""

    def __init__(self, snapshot: Snapshot, clips: ClipList | None) -> None:
        # The episode table stores each distinct list of tasks once, and episodes refer to it.
        self._task_list_ids = snapshot.table["tasks"]
        changes = {
            list_id << 32 | frame: task_at(tasks, frame) or ""
            for list_id, tasks in enumerate(task_lists(snapshot.table))
            for frame in sorted({0, *(frame for frame, _ in tasks)})
        }
        self._changes = np.array(list(changes))
        """Each point at which a task begins, as `list_id << 32 | frame`, in ascending order."""
        self._has_one_task_each = not (self._changes & 0xFFFFFFFF).any()
        self.texts = clips.texts if clips else list(changes.values())
        """The text of each clip, or else of the task that begins at each change."""

    def find(self, indices: SampleIndices) -> Array:
        """Return each sample's position in `texts`."""
        if indices.clips is not None:
            return indices.clips
        list_ids: Array = self._task_list_ids.take(indices.blocks)
        if self._has_one_task_each:
            return list_ids
        after: Array = np.searchsorted(self._changes, list_ids << 32 | indices.frames, side="right")
        return after - 1


class TaskReader(Reader):
    """Gives each batch a list of strings."""

    def __init__(self, name: str, snapshot: Snapshot, clips: ClipList | None) -> None:
        self.suffixes = []
        self._name, self._index = name, TextIndex(snapshot, clips)
        self._texts = np.array(self._index.texts, object)

    def plan(self, indices: SampleIndices, backend: Backend) -> BatchEntries:
        texts = self._texts.take(self._index.find(indices))
        return {self._name: texts.reshape(-1, indices.context.batch_size).tolist()}
