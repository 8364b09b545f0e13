"""The parts of sampling that need torch."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch

from latentcache.errors import UsageError
from latentcache.store.tensorfile import Array

_WIDEST_PREFETCHED_ROW = 1024


class ParallelCopy:
    """A gather kernel on torch's threads. Random rows wait on memory, and cores wait together."""

    def __init__(self) -> None:
        self._tables: dict[int, torch.Tensor] = {}

    def __call__(self, array: Array, starts: Array, run: int) -> Array:
        if (table := self._tables.get(id(array))) is None:
            table = self._tables[id(array)] = _as_table(array)
        indices, (rows, width) = torch.from_numpy(starts), table.shape
        if run == 1 and table.is_floating_point() and width <= _WIDEST_PREFETCHED_ROW:
            # Summing bags of one row each is a copy, by a kernel that prefetches the next rows.
            copied = torch.embedding_bag(table, indices, torch.arange(len(indices)))[0]
        else:
            overlapping = table.as_strided((rows - run + 1, run * width), (width, 1))
            copied = overlapping.index_select(0, indices)
        return copied.numpy().view(array.dtype)


def _as_table(array: Array) -> torch.Tensor:
    """A mapped array as `[rows, width]`: float16 and float32 as they are, others as bytes."""
    table = array.reshape(len(array), -1)
    if array.dtype not in (np.float16, np.float32):
        table = table.view(np.uint8)
    # torch has no read-only tensors, and warns about such arrays. This one is only ever read.
    interface = {**table.__array_interface__, "data": (table.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))


def converter(
    dtype: torch.dtype | str, device: torch.device | str
) -> Callable[[Array], torch.Tensor]:
    floats = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(floats, torch.dtype) or not floats.is_floating_point:
        raise UsageError(f"dtype cannot be {dtype!r}. Use a floating-point type, such as float32.")
    try:
        target = torch.empty(0, device=device).device
    except Exception as error:
        raise UsageError(
            f"The device {str(device)!r} is not available. Use one that this torch build sees."
        ) from error
    on_cpu = target.type == "cpu"

    def convert(values: Array) -> torch.Tensor:
        if values.dtype.type.__name__ == "bfloat16":
            tensor = torch.from_numpy(values.view("int16")).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(values)
        wanted = floats if tensor.is_floating_point() else tensor.dtype
        if on_cpu:
            return tensor if tensor.dtype == wanted else tensor.to(wanted)
        # Whichever type is narrower crosses to the device.
        if wanted.itemsize < tensor.dtype.itemsize:
            tensor = tensor.to(wanted)
        return tensor.to(target).to(wanted)

    return convert


def place_in_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    group = torch.distributed
    if group.is_available() and group.is_initialized() and world_size != 1:
        rank = group.get_rank() if rank is None else rank
        world_size = world_size or group.get_world_size()
    world_size = world_size or 1
    if (rank is None and world_size > 1) or (rank or 0) >= world_size:
        raise UsageError(
            f"rank is {rank} in a world of {world_size}. Give both, with rank from 0 to "
            "world_size - 1."
        )
    return rank or 0, world_size
