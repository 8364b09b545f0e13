"""The backends that make torch tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling.backend import Backend, Batch, Data, Select, Take
from latentcache.sampling.readahead import Readahead
from latentcache.sampling.row_store import RowStore, ShardView

Residents = dict[RowStore, ShardView]
"""Tables' rows on one device."""


class TensorBackend(Backend):
    """Gathers on torch's threads. Rows cross to a device as stored, and are finished there."""

    xp = torch

    def __init__(self, dtype: Any, pager: Readahead, device: torch.device) -> None:
        super().__init__(getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype, pager)
        self.device, self.on_cpu = device, device.type == "cpu"
        self.widest = "float32" if device.type == "mps" else "float64"
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def reuse(self, batches: int) -> None:
        if self.on_cpu:  # An accelerator's allocator reuses memory by itself, and safely.
            super().reuse(batches)

    def launch(self, make: Callable[[], Batch]) -> Callable[[], Batch]:
        if self._stream is None:
            return super().launch(make)
        with torch.cuda.stream(self._stream):
            batch = super().launch(make)()
        made = self._stream.record_event()

        def hand_over() -> Batch:
            users = torch.cuda.current_stream(self.device)
            users.wait_event(made)
            for tensor in batch.values():
                tensor.record_stream(users)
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
        return self._send(torch.from_numpy(values))

    def cast(self, values: Tensor, dtype: str) -> Tensor:
        if values.dtype == self.dtype(dtype):
            return values
        return self.empty(values.shape, dtype).copy_(values)

    def split(self, values: Tensor, size: int) -> list[Tensor]:
        if values.shape[0] == size:
            return [values]
        if self.on_cpu and values.dtype != torch.bfloat16:  # Storages of their own, with no copy.
            return list(map(torch.from_numpy, super().split(values.numpy(), size)))
        return [batch.clone() for batch in values.split(size)]

    def plan_take(self, table: RowStore, places: Array, run: int) -> Take:
        take = super().plan_take(table, places, run)
        # `reuse` gives no room on a device.
        return take if self.on_cpu else lambda first, stop, _: self._send(take(first, stop, None))

    def _send(self, tensor: Tensor) -> Tensor:
        if self.on_cpu:
            return tensor
        if self._stream is not None:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        is_wide = tensor.dtype == torch.float64
        return (tensor.to(self.dtype(self.widest)) if is_wide else tensor).to(self.device)

    def _staging(self, shape: tuple[int, int], dtype: str) -> Tensor:
        if self.on_cpu:
            return self.empty(shape, dtype)
        pinned = self._stream is not None
        return torch.empty(shape, dtype=self.dtype(dtype), device="cpu", pin_memory=pinned)

    def _plan_select(self, units: Data, count: int) -> Select:
        units = torch.as_tensor(units, device=units.device)
        # In this view, row i is units i to `i + count`, so that each run is copied at once.
        length, width = units.shape
        runs = units.as_strided((max(0, length - count + 1), count * width), (width, 1))

        def select(starts: Data, out: Tensor) -> None:
            starts = starts if isinstance(starts, Tensor) else torch.from_numpy(starts)
            torch.index_select(runs, 0, starts, out=out.view(torch.uint8))

        return select


class ResidentBackend(TensorBackend):
    """Gathers from a copy of the rows on the device, so that only their places cross."""

    def __init__(self, dtype: Any, pager: Readahead, device: torch.device) -> None:
        super().__init__(dtype, pager, device)
        self._residents: Residents = {}

    def load(self, tables: Iterable[RowStore], residents: Residents) -> None:
        """Use `residents`, and add to it the tables that it lacks."""
        lacking = [table for table in tables if table not in residents]
        try:
            residents |= {table: self._load(table) for table in lacking}
        except RuntimeError as error:
            raise UsageError(
                f"The rows take {text.size(sum(table.nbytes for table in lacking))}, and cannot be "
                f"kept on {self.device}. Leave out resident=True, or select fewer episodes."
            ) from error
        self._residents = residents

    def span(self, table: RowStore) -> ShardView:
        return self._residents[table]

    def plan_take(self, table: RowStore, places: Array, run: int) -> Take:
        select, starts = self._select(table, run), self.put(places)

        def take(first: int, stop: int, out: Tensor | None) -> Tensor:
            shape = (stop - first) * places.shape[1], run * table.width
            room = self.empty(shape, self._kept_as(table)) if out is None else out.view(shape)
            select(starts[first:stop].ravel(), room)
            return room

        return take

    def _kept_as(self, table: RowStore) -> str:
        return self.widest if table.spec.dtype == "float64" else table.spec.dtype

    def _load(self, table: RowStore) -> ShardView:
        counts, starts = table.counts[table.blocks], np.zeros_like(table.start)
        starts[table.blocks] = np.cumsum(counts) - counts
        rows, done = self.empty((int(counts.sum()), table.width), self._kept_as(table)), 0
        for piece in table.scan():
            stored = torch.from_numpy(piece.view(np.uint8)).view(self.dtype(table.spec.dtype))
            rows[done : done + len(piece)] = stored.to(rows.dtype)
            done += len(piece)
        return ShardView(rows.view(torch.uint8), starts, 1)


def find_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except Exception as error:
        raise UsageError(
            f"The device {str(device)!r} is not available. Use one that this torch build sees."
        ) from error
