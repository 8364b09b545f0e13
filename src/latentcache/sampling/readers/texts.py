"""The rows of a sample's text."""

import numpy as np

from latentcache.errors import UsageError
from latentcache.sampling.backend import Backend, SampleIndices
from latentcache.sampling.fields import Text
from latentcache.sampling.readers.base import Reader, plan_ragged
from latentcache.sampling.readers.clips import ClipList
from latentcache.sampling.transform import Columns, FieldTransform
from latentcache.store.tables import task_lists
from latentcache.store.texts import task_at


class TextReader(Reader):
    def __init__(
        self, field: Text, values: FieldTransform, clips: ClipList | None, *, training: bool
    ) -> None:
        self.values, self.suffixes = values, ["_is_pad"]
        rows, self._counts = values.tables[0].rows, values.tables[0].counts
        self._dropout, longest = field.dropout * training, int(self._counts.max())
        self.rows = field.tokens or longest
        if self.rows < longest:
            raise UsageError(
                f"{rows.key} has a text of {longest} tokens, and its rows hold only as a whole. "
                f"Give tokens={longest} or more, or encode with a lower --max-tokens."
            )
        changes = [
            (number << 32 | frame, task_at(tasks, frame) or "")
            for number, tasks in enumerate(task_lists(rows.snapshot.table))
            for frame in sorted({0, *(frame for frame, _ in tasks)})
        ]
        self._lists = rows.snapshot.table["tasks"]
        self._changes = np.array([place for place, _ in changes])
        """Where the task changes: the number of a list of tasks, and the frame."""
        self._lines = rows.find_texts(clips.texts if clips else [task for _, task in changes])[0]
        self._empty = rows.text_line("") if self._dropout else 0

    def plan(self, picks: SampleIndices, backend: Backend) -> Columns:
        if (which := picks.clips) is None:
            places = self._lists[picks.blocks] << 32 | picks.frames
            which = np.searchsorted(self._changes, places, side="right") - 1
        lines = self._lines[which]
        if self._dropout:
            lines[picks.moment.draw("dropout") < self._dropout * 2**32] = self._empty
        at = SampleIndices(picks.moment, lines, np.zeros_like(lines))
        return plan_ragged(self.values, at, np.arange(self.rows), self._counts[lines], backend)
