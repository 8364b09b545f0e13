"""Choosing a device, and computing on it exactly and with its best kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from latentcache.errors import UsageError


def pick_device(wanted: str | torch.device) -> torch.device:
    if wanted == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        device = torch.device(wanted)
        torch.zeros(1, device=device).item()
    except Exception as error:
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise UsageError(
            f"The device {str(wanted)!r} is not available ({cause}). Use auto, cpu, or a device "
            "that this torch build sees."
        ) from error
    return device


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """CUDA may round float32 products to 10 bits, which would make latents depend on the card."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv] if device.type == "cuda" else []
    previous = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, precision in zip(switches, previous, strict=True):
            switch.fp32_precision = precision


def fast_conv3d(device: torch.device) -> AbstractContextManager[object]:
    """For a few frames of one clip, torch picks a CPU kernel several times slower than oneDNN's."""
    is_plain_cpu = device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    return (
        _OneDnnConv3d() if is_plain_cpu and torch.backends.mkldnn.is_available() else nullcontext()
    )


class _OneDnnConv3d(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv3d or len(args) != 7:
            return func(*args, **(kwargs or {}))
        video, weight, bias, stride, padding, dilation, groups = args
        video = video.contiguous(memory_format=torch.channels_last_3d)
        return torch.mkldnn_convolution(video, weight, bias, padding, stride, dilation, groups)
