"""Converts between NumPy arrays and torch tensors, bfloat16 included, and joins ranges."""

from typing import TYPE_CHECKING

import numpy as np

from latentcache._util.types import Array

if TYPE_CHECKING:
    import torch


def to_tensor(array: Array) -> "torch.Tensor":
    """Copy an array into a new tensor.

    A view would not do, because `torch.save` writes the whole buffer that a view belongs to.
    """
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))


def to_array(tensor: "torch.Tensor") -> Array:
    """Return an array that shares the memory of a tensor on the CPU."""
    import torch

    if tensor.dtype == torch.bfloat16:
        import ml_dtypes

        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return tensor.numpy()


def concat_ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Join the ranges `start` to `start + count`. Return each value's range, and the values.

    For example, starts `[5, 20]` and counts `[2, 3]` give `[0, 0, 1, 1, 1]` and
    `[5, 6, 20, 21, 22]`.
    """
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (starts - np.cumsum(counts) + counts)[which]
