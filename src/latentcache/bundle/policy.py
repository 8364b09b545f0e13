"""Calls a policy on a batch, and turns its result into actions in the dataset's units."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentcache._util.types import Array
from latentcache._util.user_code import explain_failure
from latentcache.bundle.contract import Contract, FieldSpec
from latentcache.encoders.base import DeviceModel, eval_mode
from latentcache.encoders.devices import without_tf32
from latentcache.errors import BundleError
from latentcache.sampling.stats import Stats


@dataclass
class PolicyCaller:
    """A policy with all that is needed to call it. Saving and the robot both act through this."""

    module: nn.Module
    call: Callable[..., Any] | None
    """The user's `call(policy, *inputs)`, or None to call the module itself."""
    contract: Contract
    stats: Mapping[str, Stats]
    """The statistics of each normalised field, by the field's name."""
    device: torch.device

    def __post_init__(self) -> None:
        model = DeviceModel(self.module, self.device)  # This also moves the module to the device.
        self.exact = model.exact
        """Whether the weights allow float32 arithmetic."""
        self.weights_dtype = str(model.input_dtype).removeprefix("torch.")

    def act(self, batch: Mapping[str, Tensor]) -> Array:
        """Return the actions `[B, chunk, ...]` from offset 0 on, in the dataset's units."""
        inputs = [self._prepare(_join(group, batch)) for group in self.contract.inputs]
        with (
            torch.no_grad(),
            without_tf32(self.device),
            eval_mode(self.module),
            explain_policy_failure("Calling the policy"),
        ):
            result = self.call(self.module, *inputs) if self.call else self.module(*inputs)
        output = result[0] if isinstance(result, tuple) and result else result
        first, *others = self.contract.target
        shape = [len(inputs[0]), *first.shape]
        shape[-1] += sum(field.shape[-1] for field in others)
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if found != shape:
            raise BundleError(
                f"The policy returns {found}, and the target's shape is {shape}. Correct the "
                "target, or give call= a function that picks the actions from the result."
            )
        actions = self._to_actions(output.cpu(), normalized=self.contract.output == "normalized")
        if not np.isfinite(actions).all():
            raise BundleError(
                "The policy's actions hold NaN or infinity. Check its weights and its inputs."
            )
        return actions

    def act_seeded(self, batch: Mapping[str, Tensor], seed: int = 0) -> Array:
        """Act with torch's seed fixed, so that a policy that draws noise repeats its actions."""
        with seeded(self.device, seed):
            return self.act(batch)

    def target_actions(self, batch: Mapping[str, Tensor]) -> Array:
        """Return a training batch's target, in the shape and the units that `act` returns."""
        return self._to_actions(_join(self.contract.target, batch), normalized=True)

    def _to_actions(self, output: Tensor, *, normalized: bool) -> Array:
        """Undo the normalisation of each target field, and drop the actions at negative offsets."""
        target = self.contract.target
        is_joined = len(target) > 1
        parts = output.split([field.shape[-1] for field in target], -1) if is_joined else [output]
        chunks = []
        for field, part in zip(target, parts, strict=True):
            part = part.float() if part.is_floating_point() else part
            if normalized and field.normalized:
                part = self.stats[field.name].denormalize(part)
            row_shape = [-1] if is_joined else self.contract.keys[field.keys[0]].shape
            rows = part.reshape(len(part), len(field.offsets), *row_shape).numpy()
            chunks.append(rows[:, np.array(field.offsets) >= 0])
        return np.concatenate(chunks, -1)

    def _prepare(self, values: Tensor) -> Tensor:
        """Return a copy on the policy's device, since a policy may write to its input."""
        dtype = getattr(torch, self.contract.input_dtype) if values.is_floating_point() else None
        return values.to(self.device, dtype, copy=True)


def _join(group: Sequence[FieldSpec], batch: Mapping[str, Tensor]) -> Tensor:
    """Concatenate a group's fields along their last axis."""
    first, *others = (batch[field.name] for field in group)
    return torch.cat([first, *(part.to(first.device) for part in others)], -1) if others else first


def explain_policy_failure(doing: str) -> AbstractContextManager[None]:
    """Turn an exception in the policy's code into a `BundleError` that names the file and line."""
    remedy = (
        "Correct the code or its arguments. If it needs a file that no import statement names, "
        "add that to `files`."
    )
    return explain_failure(doing, BundleError, remedy)


@contextmanager
def seeded(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Seed torch's generators for the CPU and for `device`, and restore their state afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            generator = torch.Generator(device).manual_seed(seed)
            torch.get_device_module(device).set_rng_state(generator.get_state(), device)
        yield
