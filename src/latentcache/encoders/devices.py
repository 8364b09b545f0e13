"""Chooses a torch device, selects exact or fast kernels on it, and frees its memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from latentcache.errors import UsageError, warn

Device = str | torch.device
"""A device, its name, or "auto"."""
_OUT_OF_MEMORY = "out of memory", "_STATUS_ALLOC_FAILED", "Invalid buffer size"
"""Words in the plain `RuntimeError` of MPS, or of CUDA's driver, cuBLAS or cuDNN."""


def pick_device(wanted: Device) -> torch.device:
    """Return the device, or raise `UsageError` if it does not work.

    "auto" takes the first available of CUDA, MPS and the CPU. It warns if the machine has a GPU
    that torch cannot use.
    """
    if wanted == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        if torch.cuda.device_count():  # This counts GPUs without starting CUDA.
            warn(
                f"This machine has a GPU that torch {torch.__version__} cannot use, so the device "
                f"is cpu. Its driver is probably too old for CUDA {torch.version.cuda}. Update the "
                "driver, or install a torch for the CUDA version that `nvidia-smi` shows. To use "
                "the CPU without this warning, give cpu as the device."
            )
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


def is_out_of_memory(error: BaseException | None) -> bool:
    """Tell whether torch raised an error because a device had too little memory."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    )


def release_memory(device: torch.device) -> None:
    """Give back the memory that torch keeps on a device for later tensors."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Turn TF32 off within the block, for matrix products, convolutions and recurrent layers.

    With it, CUDA rounds the inputs of float32 products to 10 bits, so latents would depend on
    the GPU.

    torch 2.9 added the flags `fp32_precision` beside the older ones, and reading an older flag
    raises an error while the two kinds disagree. Models read both kinds, so this sets both.
    """
    if device.type != "cuda":
        yield
        return
    cudnn, holders = torch.backends.cudnn, _precision_holders()
    precisions = [holder.fp32_precision for holder in holders]
    for holder in holders:
        holder.fp32_precision = "ieee"
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        cudnn_allows_tf32 = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with "ieee".
        cudnn_allows_tf32 = True
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        cudnn.allow_tf32 = cudnn_allows_tf32
        for holder, precision in zip(holders, precisions, strict=True):
            holder.fp32_precision = "none"  # A flag that followed a more general one still does.
            if holder.fp32_precision != precision:
                holder.fp32_precision = precision


def _precision_holders() -> list[Any]:
    """Return the objects that have a flag `fp32_precision`, with the more general ones first."""
    if torch.__version__ < "2.9":
        return []
    backends: Any = torch.backends
    cudnn = backends.cudnn
    # `set_float32_matmul_precision` sets oneDNN's flag too.
    return [backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]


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
