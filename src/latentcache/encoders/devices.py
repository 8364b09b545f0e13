"""Chooses a torch device, and selects exact or fast kernels on it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from latentcache.errors import UsageError

Device = str | torch.device
"""A device, its name, or "auto"."""


def pick_device(wanted: Device) -> torch.device:
    """Return the device, or raise `UsageError` if it does not work.

    "auto" takes the first available of CUDA, MPS and the CPU.
    """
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
    """Turn TF32 off within the block.

    With it, CUDA rounds the inputs of float32 products to 10 bits, so latents would depend on
    the GPU.
    """
    backends: Any = torch.backends
    exact: str | bool
    # From torch 2.9 on, reading `allow_tf32` is an error once a program has set `fp32_precision`.
    if torch.__version__ >= "2.9":
        convolutions, setting, exact = backends.cudnn.conv, "fp32_precision", "ieee"
    else:
        convolutions, setting, exact = backends.cudnn, "allow_tf32", False
    switches = [backends.cuda.matmul, convolutions] if device.type == "cuda" else []
    previous = [getattr(switch, setting) for switch in switches]
    for switch in switches:
        setattr(switch, setting, exact)
    try:
        yield
    finally:
        for switch, precision in zip(switches, previous, strict=True):
            setattr(switch, setting, precision)


def fast_conv3d(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which float32 3D convolutions on the CPU use oneDNN.

    For a few frames of one clip, torch would choose a kernel that is several times slower.
    """
    is_plain_cpu = device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    use_onednn = is_plain_cpu and torch.backends.mkldnn.is_available()
    return _OneDnnConv3d() if use_onednn else nullcontext()


class _OneDnnConv3d(TorchFunctionMode):
    """Redirects the calls that `nn.Conv3d` makes to oneDNN, and leaves all others unchanged."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.conv3d or len(args) != 7:
            return func(*args, **(kwargs or {}))
        video, weight, bias, stride, padding, dilation, groups = args
        video = video.contiguous(memory_format=torch.channels_last_3d)
        return torch.mkldnn_convolution(video, weight, bias, padding, stride, dilation, groups)
