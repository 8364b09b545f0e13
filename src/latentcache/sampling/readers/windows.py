"""Rows at fixed offsets."""

from collections.abc import Iterator

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.backend import Backend, SampleIndices
from latentcache.sampling.fields import Window
from latentcache.sampling.readers.base import OffsetReader, ValidRange, in_batches
from latentcache.sampling.transform import Columns, FieldTransform


class WindowReader(OffsetReader):
    def __init__(self, field: Window, values: FieldTransform, *, pad: bool) -> None:
        super().__init__(values, [values], pad=pad)
        offsets = np.array(field.offsets, np.int64)
        self._lead = offsets.shape
        self._offsets = np.add.outer(offsets, np.arange(field.block)) if field.block else offsets
        self.rows = self._offsets.size

    def reach(self) -> ValidRange | None:
        return self._reach(int(self._offsets.min()), int(self._offsets.max()))

    def spoiled(self) -> Iterator[tuple[Array, Array, Array]]:
        return self._spoiled(np.unique(self._offsets).tolist())

    def plan(self, picks: SampleIndices, backend: Backend) -> Columns:
        wanted = self._offsets.reshape(-1, 1)
        offsets, extras = self._clamp(picks, wanted), {}
        if self._pad:
            is_pad = (offsets != wanted).T.reshape(-1, *self._offsets.shape)
            extras[f"{self.values.name}_is_pad"] = is_pad
        columns = self.values.plan(picks, offsets, self._lead, backend)
        return columns | in_batches(extras, picks, backend)
