"""The backends that make torch tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling.backend import AnyArray, Backend, Batch, Select, Take
from latentcache.sampling.readahead import Readahead
from latentcache.sampling.row_store import RowStore, ShardView

ResidentRows = dict[RowStore, ShardView]
"""A copy of each store's rows on one device."""


class TensorBackend(Backend):
    """Copies rows on torch's threads.

    The rows go to the device in their stored type, and are cast and normalised there.
    """

    xp = torch

    def __init__(self, dtype: Any, readahead: Readahead, device: torch.device) -> None:
        dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        super().__init__(dtype, readahead)
        self.device, self.on_cpu = device, device.type == "cpu"
        self.widest_float = "float32" if device.type == "mps" else "float64"
        self._cuda_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def launch(self, make: Callable[[], Batch]) -> Callable[[], Batch]:
        if self._cuda_stream is None:
            return super().launch(make)
        # A new thread starts on GPU 0. Unless the device is set first, leaving the stream's block
        # selects that GPU again, and so opens a context there for every rank.
        with torch.cuda.device(self.device), torch.cuda.stream(self._cuda_stream):
            batch = super().launch(make)()
        ready = self._cuda_stream.record_event()

        def hand_over() -> Batch:
            user_stream = torch.cuda.current_stream(self.device)
            user_stream.wait_event(ready)
            for values in batch.values():
                if isinstance(values, Tensor):
                    values.record_stream(user_stream)
            return batch

        return hand_over

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        if not self.on_cpu:
            return torch.empty(shape, dtype=self.dtype(dtype), device=self.device)
        # NumPy's allocator hands out the same memory again, which is still in the processor's
        # cache, and gives large arrays huge pages. torch's does neither.
        if dtype == "bfloat16":
            return torch.from_numpy(np.empty(shape, np.int16)).view(torch.bfloat16)
        return torch.from_numpy(np.empty(shape, dtype))

    def put(self, values: Array) -> Tensor:
        return self._to_device(torch.from_numpy(values))

    def cast(self, values: Tensor, dtype: str) -> Tensor:
        if values.dtype == self.dtype(dtype):
            return values
        return self.empty(values.shape, dtype).copy_(values)

    def take(self, values: Tensor, rows: Tensor) -> Tensor:
        out = self.empty((len(rows), *values.shape[1:]), str(values.dtype).removeprefix("torch."))
        # Rows are moved as bytes, because torch cannot index every unsigned type.
        source, target = (each.view(len(each), -1).view(torch.uint8) for each in (values, out))
        torch.index_select(source, 0, rows, out=target)
        return out

    def split(self, values: Tensor, size: int) -> list[Tensor]:
        if values.shape[0] == size:
            return [values]
        if self.on_cpu and values.dtype != torch.bfloat16:
            # Going through NumPy gives each batch a torch storage of its own, without a copy.
            return list(map(torch.from_numpy, super().split(values.numpy(), size)))
        return [batch.clone() for batch in values.split(size)]

    def _plan_take(self, store: RowStore, starts: Array, run: int) -> Take:
        take = super()._plan_take(store, starts, run)
        if self.on_cpu:
            return take
        # `out` is always None here, because `reuse` keeps no buffers on an accelerator.
        return lambda start, stop, out: self._to_device(take(start, stop, None))

    def _to_device(self, tensor: Tensor) -> Tensor:
        if self.on_cpu:
            return tensor
        if self._cuda_stream is not None:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        if tensor.dtype == torch.float64:
            tensor = tensor.to(self.dtype(self.widest_float))
        return tensor.to(self.device)

    def _host_array(self, shape: tuple[int, int], dtype: str) -> Tensor:
        if self.on_cpu:
            return self.empty(shape, dtype)
        pinned = self._cuda_stream is not None
        return torch.empty(shape, dtype=self.dtype(dtype), device="cpu", pin_memory=pinned)

    def _make_select(self, units: AnyArray, count: int) -> Select:
        units = torch.as_tensor(units, device=units.device)
        # Row i of this overlapping view is units i to `i + count`, so each run is copied at once.
        length, width = units.shape
        runs = units.as_strided((max(0, length - count + 1), count * width), (width, 1))

        def select(starts: AnyArray, out: Tensor) -> None:
            starts = starts if isinstance(starts, Tensor) else torch.from_numpy(starts)
            torch.index_select(runs, 0, starts, out=out.view(torch.uint8))

        return select


class ResidentBackend(TensorBackend):
    """Keeps a copy of all the rows on the device, so that only indices are sent for each batch.

    Call `load` before using it.
    """

    def load(self, stores: Iterable[RowStore], resident: ResidentRows) -> None:
        """Read from `resident`, after copying into it the stores that it does not have yet."""
        missing = [store for store in stores if store not in resident]
        try:
            resident |= {store: self._copy_to_device(store) for store in missing}
        except RuntimeError as error:
            raise UsageError(
                f"The rows take {text.size(sum(store.nbytes for store in missing))}, and cannot be "
                f"kept on {self.device}. Leave out resident=True, or select fewer episodes."
            ) from error
        self._resident = resident

    def shard_view(self, store: RowStore) -> ShardView:
        return self._resident[store]

    def _plan_take(self, store: RowStore, starts: Array, run: int) -> Take:
        select, device_starts = self._select(store, run), self.put(starts)

        def take(start: int, stop: int, out: Tensor | None) -> Tensor:
            shape = (stop - start) * starts.shape[1], run * store.width
            rows = self.empty(shape, self._device_dtype(store)) if out is None else out.view(shape)
            select(device_starts[start:stop].ravel(), rows)
            return rows

        return take

    def _device_dtype(self, store: RowStore) -> str:
        """Return the stored type, or float32 in place of a float64 that the device lacks."""
        return self.widest_float if store.spec.dtype == "float64" else store.spec.dtype

    def _copy_to_device(self, store: RowStore) -> ShardView:
        counts, starts = store.counts[store.blocks], np.zeros(len(store.counts), np.int64)
        starts[store.blocks] = np.cumsum(counts) - counts
        rows = self.empty((int(counts.sum()), store.width), self._device_dtype(store))
        done = 0
        for chunk in store.scan():
            stored = torch.from_numpy(chunk.view(np.uint8)).view(self.dtype(store.spec.dtype))
            rows[done : done + len(chunk)] = stored.to(rows.dtype)
            done += len(chunk)
        return ShardView(rows.view(torch.uint8), starts, row_units=1)


def find_device(device: torch.device | str) -> torch.device:
    """Check that a device works, and return its full name, such as `cuda:0` for `cuda`."""
    try:
        return torch.empty(0, device=device).device
    except Exception as error:
        raise UsageError(
            f"The device {str(device)!r} is not available. Use one that this torch build sees."
        ) from error
