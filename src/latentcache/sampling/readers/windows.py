"""Read a `Window`: the rows at fixed offsets from the sample's frame."""

from collections.abc import Iterator

import numpy as np

from latentcache.sampling.backend import Backend, BatchEntries, SampleIndices
from latentcache.sampling.fields import Window
from latentcache.sampling.readers.base import FrameRanges, OffsetReader, ValidRange, as_entries
from latentcache.sampling.transform import FieldTransform


class WindowReader(OffsetReader):
    """Reads the same offsets for every sample."""

    def __init__(self, field: Window, transform: FieldTransform, *, pad: bool) -> None:
        super().__init__(field, transform, [transform], pad)
        offsets = np.array(field.offsets, np.int64)
        self._time_shape = offsets.shape
        self._offsets = np.add.outer(offsets, np.arange(field.block)) if field.block else offsets
        self.rows_per_sample = self._offsets.size

    def valid_range(self) -> ValidRange | None:
        return self._range_for(int(self._offsets.min()), int(self._offsets.max()))

    def nan_ranges(self) -> Iterator[FrameRanges]:
        yield from self._nan_ranges_at(np.unique(self._offsets).tolist())
        yield from self._reference_nan_ranges()

    def plan(self, indices: SampleIndices, backend: Backend) -> BatchEntries:
        wanted = self._offsets.reshape(-1, 1)
        offsets = self._clamp(indices, wanted)
        own_frame = self._own_frame(indices)
        entries = self.transform.plan(indices, offsets, self._time_shape, backend, None, own_frame)
        if self._pad:
            is_pad = (offsets != wanted).T.reshape(-1, *self._offsets.shape)
            entries |= as_entries({f"{self.transform.name}_is_pad": is_pad}, indices, backend)
        return entries
