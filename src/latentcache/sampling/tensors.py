"""The last step of a batch, and the only one that needs torch."""

from collections.abc import Callable

import torch

from latentcache.errors import UsageError
from latentcache.store.tensorfile import Array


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
