"""The backends that make torch tensors."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcache import text
from latentcache.errors import UsageError
from latentcache.sampling.gather import Backend, Batch, Take
from latentcache.sampling.paging import Pager
from latentcache.sampling.table import Table
from latentcache.store.tensorfile import Array

Residents = dict[Table, tuple[Array, Tensor]]
"""A table's rows on a device, and where each block begins there."""

_UNSIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""torch cannot gather these types, so their bits travel as others."""


class TensorBackend(Backend):
    """Gathers on torch's threads. Rows cross to a device as stored, and are finished there."""

    xp = torch

    def __init__(self, dtype: Any, pager: Pager, device: torch.device) -> None:
        super().__init__(getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype, pager)
        self.device, self.on_cpu = device, device.type == "cpu"
        self.widest = "float32" if device.type == "mps" else "float64"
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._sources: dict[tuple[Table, int, int], Tensor] = {}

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

    def plan_take(self, table: Table, shards: Array | None, places: Array, run: int) -> Take:
        take = super().plan_take(table, shards, places, run)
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

    def _source(self, table: Table, shard: int, run: int) -> Tensor:
        if (source := self._sources.get((table, shard, run))) is None:
            source = self._sources[table, shard, run] = _runs(_alias(table.array(shard)), run)
        return source

    def _select(self, source: Tensor, starts: Array, out: Tensor) -> Tensor:
        return _select(source, torch.from_numpy(starts), out)


class ResidentBackend(TensorBackend):
    """Gathers from a copy of the rows on the device, so that only their places cross."""

    def __init__(self, dtype: Any, pager: Pager, device: torch.device) -> None:
        super().__init__(dtype, pager, device)
        self._residents: Residents = {}

    def load(self, tables: Iterable[Table], residents: Residents) -> None:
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

    def locate(self, table: Table, blocks: Array) -> tuple[None, Array]:
        return None, self._residents[table][0].take(blocks)

    def plan_take(self, table: Table, shards: Array | None, places: Array, run: int) -> Take:
        source, starts = _runs(self._residents[table][1], run), self.put(places)

        def take(first: int, stop: int, out: Tensor | None) -> Tensor:
            shape = (stop - first) * places.shape[1], source.shape[1]
            room = source.new_empty(shape) if out is None else out.view(shape)
            return _select(source, starts[first:stop].ravel(), room)

        return take

    def _load(self, table: Table) -> tuple[Array, Tensor]:
        counts, starts = table.counts[table.blocks], np.zeros_like(table.start)
        starts[table.blocks] = np.cumsum(counts) - counts
        dtype = self.widest if table.spec.dtype == "float64" else table.spec.dtype
        rows, done = self.empty((int(counts.sum()), table.width), dtype), 0
        for piece in table.scan():
            rows[done : done + len(piece)] = _alias(piece).to(rows.dtype)
            done += len(piece)
        return starts, rows


def find_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except Exception as error:
        raise UsageError(
            f"The device {str(device)!r} is not available. Use one that this torch build sees."
        ) from error


def _runs(rows: Tensor, run: int) -> Tensor:
    """A view whose row i is rows i to `i + run`, so that each run is copied at once."""
    count, width = rows.shape
    return rows.as_strided((max(0, count - run + 1), run * width), (width, 1))


def _select(source: Tensor, starts: Tensor, out: Tensor) -> Tensor:
    if bits := _UNSIGNED.get(source.dtype):
        return _select(source.view(bits), starts, out.view(bits)).view(source.dtype)
    return torch.index_select(source, 0, starts, out=out)


def _alias(array: Array) -> Tensor:
    """torch has no read-only tensors, and warns about such arrays. This one is only ever read."""
    bits = array.view(np.uint8)
    interface = {**bits.__array_interface__, "data": (bits.ctypes.data, False)}
    writable = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(writable).view(getattr(torch, array.dtype.name))
