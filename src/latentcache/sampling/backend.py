"""Copying many rows out of mapped shards at once. Every field's rows come through here."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling.readahead import Readahead
from latentcache.sampling.rng import RngContext
from latentcache.sampling.row_store import RowStore, ShardView
from latentcache.store.tensorfile import numpy_dtype

Data = Any
"""A NumPy array or a torch tensor, as the backend has them."""
Batch = dict[str, Data]
Take = Callable[[int, int, Data], Data]
"""Gives the rows of the samples from one number up to another, in the room that it may be given."""
Select = Callable[[Data, Data], None]
"""Fills each row of its second argument with bytes, from the unit that its first names."""

FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class SampleIndices:
    """Arrays of one length."""

    moment: RngContext
    blocks: Array
    """Positions in the episode table."""
    frames: Array
    clips: Array | None = None
    """Lines of the list of clips, where clips are the samples."""
    located: dict[RowStore, Array] = field(default_factory=dict)
    """Where each frame's row lies, for the fields that share a table."""


class Backend:
    """Where batches are made. This one makes NumPy arrays, and its subclasses make tensors."""

    xp: Any = np
    widest, on_cpu = "float64", True

    def __init__(self, dtype: Any, pager: Readahead) -> None:
        self.floats = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        if self.floats not in FLOATS:
            raise UsageError(
                f"dtype cannot be {dtype!r}. Use a floating-point type, such as float32."
            )
        self._pager = pager
        self._buffers: list[dict[str, Data]] = []
        self._constants: dict[Hashable, Data] = {}
        self._selects: dict[tuple[RowStore, int], Select] = {}

    def reuse(self, batches: int) -> None:
        """From now on, write each batch over the one that was made `batches` before it."""
        self._buffers = [{} for _ in range(batches)]

    def launch(self, make: Callable[[], Batch]) -> Callable[[], Batch]:
        """Make a batch. Whichever thread is to use it then calls the result."""
        if self._buffers:
            self._buffers.append(self._buffers.pop(0))
        with self._pager:
            return make().copy

    def buffer(self, name: str, shape: tuple[int, ...], dtype: str) -> Data | None:
        """Room for one of a batch's bulky values, if that is reused."""
        if not self._buffers:
            return None
        buffers = self._buffers[0]
        if name not in buffers or len(buffers[name]) < shape[0]:
            buffers[name] = self.empty(shape, dtype)
        return buffers[name][: shape[0]]

    def constant(self, key: Hashable, make: Callable[[], Array]) -> Data:
        """Made and put here once."""
        if key not in self._constants:
            self._constants[key] = self.put(make())
        return self._constants[key]

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Data:
        return np.empty(shape, self.dtype(dtype))

    def put(self, values: Array) -> Data:
        """The result may share their memory."""
        return values

    def cast(self, values: Data, dtype: str) -> Data:
        return values.astype(self.dtype(dtype), copy=False)

    def split(self, values: Data, size: int) -> list[Data]:
        """Into batches, each of which can be kept, changed or saved without the others."""
        return list(values.reshape(-1, size, *values.shape[1:]))

    def span(self, table: RowStore) -> ShardView:
        return table.span

    def plan_take(self, table: RowStore, places: Array, run: int) -> Take:
        """To gather `run` rows at each of the units `places`, `[B, T]`: `[B * T, run * width]`."""
        span, select = self.span(table), self._select(table, run)

        def take(first: int, stop: int, out: Data) -> Data:
            starts = places[first:stop].ravel()
            shape = len(starts), run * table.width
            out = self._staging(shape, table.spec.dtype) if out is None else out.reshape(shape)
            self._pager.announce(span, starts, run)
            select(starts, out)
            return out

        return take

    def _staging(self, shape: tuple[int, int], dtype: str) -> Data:
        return self.empty(shape, dtype)

    def _select(self, table: RowStore, run: int) -> Select:
        if (table, run) not in self._selects:
            span = self.span(table)
            self._selects[table, run] = self._plan_select(span.units, run * span.step)
        return self._selects[table, run]

    def _plan_select(self, units: Data, count: int) -> Select:
        def select(starts: Array, out: Array) -> None:
            places = np.add.outer(starts, np.arange(count)).ravel() if count > 1 else starts
            # Any other mode copies twice. The places come from the index, which is checksummed.
            units.take(places, 0, out.view(np.uint8).reshape(len(places), -1), mode="clip")

        return select
