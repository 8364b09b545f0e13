"""Copying many rows out of mapped shards at once. Every field's rows come through `take`."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from latentcache.errors import UsageError
from latentcache.sampling.paging import Pager
from latentcache.sampling.table import Table, stretches
from latentcache.store.tensorfile import Array, numpy_dtype

Data = Any
"""A NumPy array or a torch tensor, as the backend has them."""
Batch = dict[str, Data]

FLOATS = ("float16", "bfloat16", "float32", "float64")
_WIDE_BYTES = 32 << 10
"""A sample of this size takes longer to copy than a call takes."""


class Backend:
    """Where batches are made. This one makes NumPy arrays, and its subclasses make tensors."""

    xp: Any = np
    widest, on_cpu = "float64", True

    def __init__(self, dtype: Any, pager: Pager) -> None:
        self.floats = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        if self.floats not in FLOATS:
            raise UsageError(
                f"dtype cannot be {dtype!r}. Use a floating-point type, such as float32."
            )
        self.pager = pager
        self._buffers: list[dict[str, Data]] = []
        self._constants: dict[Hashable, Data] = {}

    def reuse(self, batches: int) -> None:
        """From now on, write each batch over the one that was made `batches` before it."""
        self._buffers = [{} for _ in range(batches)]

    def launch(self, make: Callable[[], Batch]) -> Callable[[], Batch]:
        """Make a batch. Whichever thread is to use it then calls the result."""
        self._buffers = self._buffers[1:] + self._buffers[:1]
        with self.pager:
            batch = make()
        return lambda: batch

    def output(self, name: str, shape: tuple[int, ...], dtype: str) -> Data:
        """Room for one of a batch's bulky values."""
        if not self._buffers:
            return self.empty(shape, dtype)
        buffers = self._buffers[0]
        if name not in buffers or len(buffers[name]) < shape[0]:
            buffers[name] = self.empty(shape, dtype)
        return buffers[name][: shape[0]]

    def empty(self, shape: tuple[int, ...], dtype: str) -> Data:
        return np.empty(shape, numpy_dtype(dtype))

    def put(self, values: Array) -> Data:
        """The result may share their memory."""
        return values

    def constant(self, key: Hashable, make: Callable[[], Array]) -> Data:
        """Made and put here once."""
        if key not in self._constants:
            self._constants[key] = self.put(make())
        return self._constants[key]

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def cast(self, values: Data, dtype: str) -> Data:
        return values.astype(numpy_dtype(dtype), copy=False)

    def copy(self, values: Data) -> Data:
        return values.copy()

    def locate(self, table: Table, blocks: Array) -> tuple[Array | None, Array]:
        """Each block's shard, unless there is only one, and the place of its first row."""
        many = len(table.rows.stream.shards) > 1
        return table.shard.take(blocks) if many else None, table.start.take(blocks)

    def take(
        self, table: Table, shards: Array | None, places: Array, run: int, out: Data = None
    ) -> Data:
        """Gather `run` rows at each of `places`, `[B, T]`, as `[B * T, run * width]`."""
        each, width = places.shape[1], run * table.width
        if out is None:
            out = self._staging((places.size, width), table.spec.dtype)
        if shards is None:
            self._copy(table, 0, places.ravel(), run, out)
            return out
        # Narrow samples are sorted by shard, copied a shard at a time, and put back in order.
        is_wide, target = each * run * table.spec.nbytes >= _WIDE_BYTES, out
        if not is_wide:
            order = np.argsort(shards, kind="stable")
            shards, places = shards[order], places[order]
            target = self._staging((places.size, width), table.spec.dtype)
        for some in stretches(shards):
            room = target[some.start * each : some.stop * each]
            self._copy(table, int(shards[some.start]), places[some].ravel(), run, room)
        if not is_wide:
            samples = len(places), -1
            self._select(target.reshape(samples), np.argsort(order), 1, out.reshape(samples))
        return out

    def _copy(self, table: Table, shard: int, starts: Array, run: int, out: Data) -> None:
        self.pager.announce(table, shard, starts, run)
        self._select(self._source(table, shard), starts, run, out)

    def _staging(self, shape: tuple[int, int], dtype: str) -> Data:
        return self.empty(shape, dtype)

    def _source(self, table: Table, shard: int) -> Data:
        return table.array(shard)

    def _select(self, source: Data, starts: Array, run: int, out: Data) -> None:
        places = np.add.outer(starts, np.arange(run)).ravel() if run > 1 else starts
        # Any other mode copies twice. The places come from the index, which is checksummed.
        source.take(places, 0, out.reshape(len(places), -1), mode="clip")
