"""Finds out which floating-point type a model really computes in.

The weights do not tell, because a model with float32 weights may use autocast inside `forward`.
"""

import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from latentcache._util.hashing import digest
from latentcache.encoders.settings import Precision

_BY_DIGITS: tuple[Precision, ...] = ("bfloat16", "float16", "float32")


def lowest(*precisions: Precision | None) -> Precision:
    """Return the type with the fewest significant digits. None counts as float32."""
    return next((each for each in _BY_DIGITS if each in precisions), "float32")


def precision_of(dtype: torch.dtype) -> Precision:
    """Name a floating-point type. float64 counts as float32, and 8-bit types as bfloat16."""
    if dtype.itemsize >= 4:
        return "float32"
    return "float16" if dtype == torch.float16 else "bfloat16"


def runtime_digest(device: torch.device) -> str:
    """Return a digest of what chooses the kernels, and so decides how a model rounds."""
    kernels = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return digest(platform.node(), str(torch.__version__), str(device), kernels)


class PrecisionObserver(TorchFunctionMode):
    """Looks at the result of each torch function. `observe_precision` makes one."""

    precision: Precision = "float32"
    """The lowest type so far."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple | list) else (result,):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                self.precision = lowest(self.precision, precision_of(value.dtype))
        return result


@contextmanager
def observe_precision() -> Iterator[PrecisionObserver]:
    """Note the lowest type that this thread computes in within the block, as `.precision`.

    This slows every torch function down a little, so use it for a trial call only.
    """
    # A compiled model would be compiled again for the observer. Only a program that has imported
    # the compiler can have such a model, and importing it takes seconds.
    may_compile = "torch._dynamo" in sys.modules
    eager = torch.compiler.set_stance("force_eager") if may_compile else nullcontext()
    with eager, (observer := PrecisionObserver()):
        yield observer
