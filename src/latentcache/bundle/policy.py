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
from latentcache.encoders.precision import lowest, observe_precision
from latentcache.encoders.settings import Precision
from latentcache.errors import BundleError
from latentcache.sampling.stats import Stats

PolicyBatch = Mapping[str, Any]
"""A batch as the sampler makes it, with `frame`, and a `reference_entry` for a relative target."""


def reference_entry(key: str) -> str:
    """Return the name under which a batch has the whole rows that the target is relative to."""
    return f"reference/{key}"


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
        self._weights_precision = model.precision
        self.weights_dtype = str(model.input_dtype).removeprefix("torch.")

    def act(self, batch: PolicyBatch) -> Array:
        """Return the actions `[B, chunk, ...]` from offset 0 on, in the dataset's units."""
        inputs = [self._argument(group, batch) for group in self.contract.inputs]
        with (
            torch.no_grad(),
            without_tf32(self.device),
            eval_mode(self.module),
            explain_policy_failure("Calling the policy"),
        ):
            result = self.call(self.module, *inputs) if self.call else self.module(*inputs)
        output = result[0] if isinstance(result, tuple) and result else result
        shape = self.output_shape(batch)
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if found != shape:
            raise BundleError(
                f"The policy returns {found}, and the target's shape is {shape}. Correct the "
                "target, or give call= a function that picks the actions from the result."
            )
        actions = self.to_actions(output.cpu(), batch)
        if not np.isfinite(actions).all():
            raise BundleError(
                "The policy's actions hold NaN or infinity. Check its weights and its inputs."
            )
        return actions

    def act_seeded(self, batch: PolicyBatch, seed: int = 0) -> Array:
        """Act with torch's seed fixed, so that a policy that draws noise repeats its actions."""
        with seeded(self.device, seed):
            return self.act(batch)

    def output_shape(self, batch: PolicyBatch) -> list[int]:
        first, *others = self.contract.target
        shape = [len(batch["frame"]), *first.shape]
        shape[-1] += sum(field.shape[-1] for field in others)
        return shape

    def observe_precision(self, batch: PolicyBatch) -> Precision:
        """Return the lowest type that the policy computes in here, also under its own autocast."""
        with observe_precision() as seen:
            self.act_seeded(batch)
        return lowest(seen.precision, self._weights_precision)

    def target_actions(self, batch: PolicyBatch) -> Array:
        """Return a training batch's target, in the shape and the units that `act` returns."""
        return self.to_actions(_join(self.contract.target, batch), batch, is_target=True)

    def to_actions(self, output: Tensor, batch: PolicyBatch, *, is_target: bool = False) -> Array:
        """Undo each target field's normalisation and reference, and drop the negative offsets.

        `output` is the policy's or, with `is_target`, the batch's own target.
        """
        target = self.contract.target
        is_joined = len(target) > 1
        parts = output.split([field.shape[-1] for field in target], -1) if is_joined else [output]
        chunks = []
        for field, part in zip(target, parts, strict=True):
            part = part.float() if part.is_floating_point() else part
            if field.normalized and (is_target or self.contract.output == "normalized"):
                part = self.stats[field.name].denormalize(part)
            builder = self.contract.builder(field)
            rows = part.reshape(len(part), len(field.offsets), *builder.shape)
            if keys := field.reference_keys:
                origin = builder.origin({key: batch[reference_entry(key)].float() for key in keys})
                rows = rows + origin.reshape(len(rows), 1, *builder.shape)
            rows = rows.reshape(*rows.shape[:2], -1) if is_joined else rows
            chunks.append(rows.numpy()[:, np.array(field.offsets) >= 0])
        return np.concatenate(chunks, -1)

    def _argument(self, group: Sequence[FieldSpec], batch: PolicyBatch) -> Tensor | list[str]:
        """Return a copy on the policy's device, since a policy may write to its input."""
        first = group[0]
        if first.kind == "task":
            return list(batch[first.name])
        if first.value is not None:
            return torch.full((len(batch["frame"]),), first.value, device=self.device)
        values = _join(group, batch)
        dtype = getattr(torch, self.contract.input_dtype) if values.is_floating_point() else None
        return values.to(self.device, dtype, copy=True)


def _join(group: Sequence[FieldSpec], batch: PolicyBatch) -> Tensor:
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
