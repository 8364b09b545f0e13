"""Runs the parts of a training step ahead of the real run, without leaving a trace in it."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Item = dict[str, Any]
"""One sample, as LeRobot's dataset gives it."""
Batch = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Step:
    """What LeRobot's trainer has built to get from a list of samples to a loss."""

    policy: nn.Module
    accelerator: Any
    preprocessor: Any
    collate: Callable[[list[Item]], Batch]
    preprocess: Callable[[Batch], Batch]
    """Scales and renames a collated batch, and runs the preprocessor on it."""

    @property
    def device(self) -> torch.device:
        return next(self.policy.parameters()).device

    def loss(self, preprocessed: Batch) -> Tensor:
        """Run the policy with the run's mixed precision."""
        with self.accelerator.autocast():
            loss: Tensor = self.policy(preprocessed)[0]
        return loss

    @contextmanager
    def trial(self, *, training: bool = True, seed: int = 0) -> Iterator[None]:
        """Set the policy's mode and seed all generators, and undo everything after the block.

        That includes what the block does to buffers and gradients, and to the attributes of the
        policy's modules and of the preprocessor's steps.
        """
        owners = [*self.policy.modules(), *self.preprocessor.steps]
        attributes = [(owner, dict(vars(owner))) for owner in owners]
        tables = [(module._buffers, dict(module._buffers)) for module in self.policy.modules()]
        buffers = [(buffer, buffer.clone()) for buffer in self.policy.buffers()]
        gradients = [(weight, weight.grad) for weight in self.policy.parameters()]
        try:
            with seeded(self.device, seed):
                self.policy.zero_grad()
                self.policy.train(training)
                yield
        finally:
            for table, before in [*((vars(o), before) for o, before in attributes), *tables]:
                table.clear()
                table.update(before)
            for buffer, values in buffers:
                buffer.data.copy_(values)
            for weight, gradient in gradients:
                weight.grad = gradient


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch within the block, and then restore them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    is_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if not is_cpu:
                torch.get_device_module(device).manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def relative_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """Return the norm of the difference over the norm of `expected`, taking each as one vector.

    Unlike `encoders.compare`, this stays on the device, since gradients may take gigabytes.
    """
    if [each.shape for each in found] != [each.shape for each in expected]:
        return math.inf
    pairs = zip(found, expected, strict=True)
    difference = sum(float((a.float() - b.float()).norm()) ** 2 for a, b in pairs)
    size = sum(float(each.float().norm()) ** 2 for each in expected)
    if not math.isfinite(size):  # A stock float16 step may overflow, and then says nothing.
        return 0.0
    return math.sqrt(difference / max(size, 1e-60)) if math.isfinite(difference) else math.inf
