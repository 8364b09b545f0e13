"""Between NumPy and torch, bfloat16 included."""

from typing import TYPE_CHECKING

import numpy as np

from latentcache._util.types import Array

if TYPE_CHECKING:
    import torch


def to_tensor(array: Array) -> "torch.Tensor":
    """With a storage of its own, since a view would be saved with all that it is cut from."""
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))


def to_array(tensor: "torch.Tensor") -> Array:
    """It shares the memory of a tensor on the CPU."""
    import torch

    if tensor.dtype == torch.bfloat16:
        import ml_dtypes

        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return tensor.numpy()
