"""The backends that make torch tensors."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcache import text
from latentcache.errors import UsageError
from latentcache.sampling.gather import Backend, Batch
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
        self._sources: dict[tuple[Table, int], Tensor] = {}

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

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def put(self, values: Array) -> Tensor:
        return self._send(torch.from_numpy(values))

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def cast(self, values: Tensor, dtype: str) -> Tensor:
        return values.to(getattr(torch, dtype))

    def copy(self, values: Tensor) -> Tensor:
        return values.clone()

    def take(
        self, table: Table, shards: Array | None, places: Array, run: int, out: Any = None
    ) -> Any:
        if self.on_cpu:
            return super().take(table, shards, places, run, out)
        rows = self._send(super().take(table, shards, places, run))
        return rows if out is None else out.copy_(rows)

    def _send(self, tensor: Tensor) -> Tensor:
        if self.on_cpu:
            return tensor
        if self._stream is not None:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        is_wide = tensor.dtype == torch.float64
        return (self.cast(tensor, self.widest) if is_wide else tensor).to(self.device)

    def _staging(self, shape: tuple[int, int], dtype: str) -> Tensor:
        pinned = self._stream is not None
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu", pin_memory=pinned)

    def _source(self, table: Table, shard: int) -> Tensor:
        if (table, shard) not in self._sources:
            self._sources[table, shard] = _alias(table.array(shard))
        return self._sources[table, shard]

    def _select(self, source: Tensor, starts: Array, run: int, out: Tensor) -> None:
        _select(source, torch.from_numpy(starts), run, out)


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

    def take(
        self, table: Table, shards: Array | None, places: Array, run: int, out: Any = None
    ) -> Any:
        source = self._residents[table][1]
        out = source.new_empty((places.size, run * table.width)) if out is None else out
        _select(source, self.put(places.ravel()), run, out)
        return out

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


def _select(source: Tensor, starts: Tensor, run: int, out: Tensor) -> None:
    if bits := _UNSIGNED.get(source.dtype):
        source, out = source.view(bits), out.view(bits)
    if run > 1:
        rows, width = source.shape
        source = source.as_strided((rows - run + 1, run * width), (width, 1))
    torch.index_select(source, 0, starts, out=out)


def _alias(array: Array) -> Tensor:
    """torch has no read-only tensors, and warns about such arrays. This one is only ever read."""
    bits = array.view(np.uint8)
    interface = {**bits.__array_interface__, "data": (bits.ctypes.data, False)}
    writable = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(writable).view(getattr(torch, array.dtype.name))
