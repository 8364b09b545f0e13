"""Copy many rows out of memory-mapped shards at once. Every field's rows come through here."""

import copy
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling.readahead import Readahead
from latentcache.sampling.rng import RngContext
from latentcache.sampling.row_store import RowStore, ShardView
from latentcache.store.tensorfile import numpy_dtype

AnyArray = Any
"""A NumPy array or a torch tensor, depending on the backend."""
Batch = dict[str, AnyArray]
"""An entry may also be a list with a string for each sample."""
BatchEntries = dict[str, Iterable[AnyArray]]
"""For each name in a batch, its values in several consecutive batches.

The iterables may be lazy. Take one value from each, in any order, before going on to the next
batch.
"""
Take = Callable[[int, int, AnyArray], AnyArray]
"""`take(start, stop, out)` returns the rows of samples `start` to `stop`, in `out` if given."""
Select = Callable[[AnyArray, AnyArray], None]
"""`select(starts, out)` fills row i of `out` with the bytes that begin at unit `starts[i]`."""


@dataclass(frozen=True)
class SampleIndices:
    """Where the samples of one or more batches are. Each array has an element for each sample."""

    context: RngContext
    blocks: Array
    """The sample's block in a `RowStore`. That is its episode, except in a text stream."""
    frames: Array
    """The row within that block from which offsets count."""
    clips: Array | None = None
    """The sample's index in the `ClipList`, if clips are the samples."""
    datasets: Array | None = None
    """The sample's dataset, in a mixture."""
    first_units: dict[RowStore, Array] = field(default_factory=dict)
    """The unit at which that row begins in each store, kept for other fields that read it."""


class Backend:
    """Makes the arrays of a batch. This class makes NumPy arrays, and its subclasses make tensors.

    Types are passed by name, such as "float32", which means the same in both libraries.
    """

    xp: Any = np
    """The array library: `numpy` or `torch`."""
    widest_float = "float64"
    on_cpu = True

    def __init__(self, dtype: Any, readahead: Readahead) -> None:
        self.float_dtype = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        """The type of the floating-point values in a batch."""
        if self.float_dtype not in ("float16", "bfloat16", "float32", "float64"):
            raise UsageError(
                f"dtype cannot be {dtype!r}. Use a floating-point type, such as float32."
            )
        self._readahead = readahead
        self._buffers: list[dict[str, AnyArray]] = []
        """With `reuse`, a ring of buffers by field name. The current batch uses the first."""
        self._constants: dict[Hashable, AnyArray] = {}
        self._selects: dict[tuple[RowStore, int], Select] = {}

    def reuse(self, batches: int) -> None:
        """Write each later batch over the one that was made `batches` before it."""
        self._buffers = [{} for _ in range(batches)]

    def without_reuse(self) -> Self:
        """Return a backend like this one, which gives every field new memory."""
        backend = copy.copy(self)
        backend._buffers = []
        return backend

    def launch(self, make: Callable[[], Batch]) -> Callable[[], Batch]:
        """Make a batch by calling `make`, and return a function that hands it over.

        The thread that will use the batch calls that function. On CUDA, this is where its stream
        is told to wait for the batch.
        """
        if self._buffers:
            self._buffers.append(self._buffers.pop(0))
        with self._readahead:
            return make().copy

    def buffer(self, name: str, shape: tuple[int, ...], dtype: str) -> AnyArray | None:
        """Return the array to write a field of the current batch into, or None without `reuse`."""
        if not self._buffers:
            return None
        buffers = self._buffers[0]
        if name not in buffers or len(buffers[name]) < shape[0]:
            buffers[name] = self.empty(shape, dtype)
        return buffers[name][: shape[0]]

    def constant(self, key: Hashable, make: Callable[[], Array]) -> AnyArray:
        """Return `make()` as this backend's array. It is computed only once for each key."""
        if key not in self._constants:
            self._constants[key] = self.put(make())
        return self._constants[key]

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def empty(self, shape: tuple[int, ...], dtype: str) -> AnyArray:
        return np.empty(shape, self.dtype(dtype))

    def put(self, values: Array) -> AnyArray:
        """Convert a NumPy array to this backend's type. The result may use the same memory."""
        return values

    def cast(self, values: AnyArray, dtype: str) -> AnyArray:
        """Convert the values to `dtype`, without a copy if they already have that type."""
        return values.astype(self.dtype(dtype), copy=False)

    def take(self, values: AnyArray, rows: AnyArray) -> AnyArray:
        """Return `values[rows]`. The rows are numbers in this backend's type of array."""
        return values.take(rows, 0)

    def split(self, values: AnyArray, size: int) -> list[AnyArray]:
        """Split into batches of `size`. Each can be kept, changed or saved without the others."""
        return list(values.reshape(-1, size, *values.shape[1:]))

    def shard_view(self, store: RowStore) -> ShardView:
        """Return the memory from which this backend copies a store's rows."""
        return store.shard_view

    def plan_rows(self, store: RowStore, indices: SampleIndices, offsets: Array) -> Take:
        """Plan to copy the rows at `offsets`, `[T, 1]` or `[T, samples]`, from each sample's frame.

        If the store has variants, each sample draws one, and uses it for all of its rows.
        """
        view = self.shard_view(store)
        if store not in indices.first_units:
            rows = indices.frames
            if store.variants > 1:
                rows = rows * store.variants + indices.context.below(store.variants, "variant")
            indices.first_units[store] = view.starts.take(indices.blocks) + rows * view.row_units
        run = 1
        if store.variants == 1 and offsets.shape[1] == 1 and _is_run(offsets[:, 0].tolist()):
            # The rows lie next to each other, so one copy for each sample gets them all.
            offsets, run = offsets[:1], len(offsets)
        starts = np.empty((len(indices.frames), len(offsets)), np.int64)
        frame_units = store.variants * view.row_units
        np.add(indices.first_units[store], offsets * frame_units, out=starts.T, order="C")
        return self._plan_take(store, starts, run)

    def _plan_take(self, store: RowStore, starts: Array, run: int) -> Take:
        """Plan to copy `run` consecutive rows from each of the units `starts`, `[samples, T]`.

        For B samples, the result returns `[B * T, run * width]` in the stored type.
        """
        view, select = self.shard_view(store), self._select(store, run)

        def take(start: int, stop: int, out: AnyArray) -> AnyArray:
            units = starts[start:stop].ravel()
            shape = len(units), run * store.width
            out = self._host_array(shape, store.spec.dtype) if out is None else out.reshape(shape)
            self._readahead.request(view, units, run)
            select(units, out)
            return out

        return take

    def _host_array(self, shape: tuple[int, int], dtype: str) -> AnyArray:
        """Return an empty array in main memory, to copy rows from the shards into."""
        return self.empty(shape, dtype)

    def _select(self, store: RowStore, run: int) -> Select:
        if (store, run) not in self._selects:
            view = self.shard_view(store)
            self._selects[store, run] = self._make_select(view.units, run * view.row_units)
        return self._selects[store, run]

    def _make_select(self, units: AnyArray, count: int) -> Select:
        """Return a function that copies `count` consecutive units from each start."""

        def select(starts: Array, out: Array) -> None:
            wanted = np.add.outer(starts, np.arange(count)).ravel() if count > 1 else starts
            # The mode that checks bounds copies twice. The starts need no check, because they come
            # from the stream's index, which has a checksum.
            units.take(wanted, 0, out.view(np.uint8).reshape(len(wanted), -1), mode="clip")

        return select


def _is_run(offsets: list[int]) -> bool:
    """Tell whether each offset is one more than the previous one."""
    return offsets == list(range(offsets[0], offsets[0] + len(offsets)))
