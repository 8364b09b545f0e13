"""Calling a policy, and turning what it returns into actions in the dataset's units."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentcache._util.types import Array
from latentcache._util.user_code import explain_failure
from latentcache.bundle.contract import Contract, FieldSpec
from latentcache.encoders.base import Model, eval_mode
from latentcache.encoders.devices import without_tf32
from latentcache.errors import BundleError
from latentcache.sampling.stats import Stats

Values = Mapping[str, Tensor]
"""A batch, by the names of the feeds."""


class Policy:
    def __init__(
        self,
        module: nn.Module,
        call: Callable[..., Any] | None,
        contract: Contract,
        stats: Mapping[str, Stats],
        device: torch.device,
    ) -> None:
        self.module, self.device, self.contract, self._stats = module, device, contract, stats
        self._model = Model(module, device)
        self._call = call or (lambda policy, *inputs: policy(*inputs))

    def like(self, module: nn.Module, **changes: Any) -> "Policy":
        """Another module in its place, or other entries in its contract."""
        contract = replace(self.contract, **changes)
        return Policy(module, self._call, contract, self._stats, self.device)

    @property
    def exact(self) -> bool:
        return self._model.exact

    @property
    def weights_dtype(self) -> str:
        return str(self._model.input_dtype).removeprefix("torch.")

    def act(self, values: Values) -> Array:
        """`[B, chunk, ...]`, from offset 0 on."""
        inputs = [self._input(_join(port, values)) for port in self.contract.inputs]
        with (
            torch.no_grad(),
            without_tf32(self.device),
            eval_mode(self.module),
            explain_policy("Calling the policy"),
        ):
            result = self._call(self.module, *inputs)
        output = result[0] if isinstance(result, tuple) and result else result
        first, *others = self.contract.target
        shape = [len(inputs[0]), *first.shape]
        shape[-1] += sum(feed.shape[-1] for feed in others)
        if not isinstance(output, Tensor) or list(output.shape) != shape:
            found = (
                list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
            )
            raise BundleError(
                f"The policy returns {found}, and the target's shape is {shape}. Correct the "
                "target, or give call= a function that picks the actions from the result."
            )
        actions = self.to_actions(output.cpu(), normalized=self.contract.output == "normalized")
        if not np.isfinite(actions).all():
            raise BundleError(
                "The policy's actions hold NaN or infinity. Check its weights and its inputs."
            )
        return actions

    def act_seeded(self, values: Values, seed: int = 0) -> Array:
        with seeded(self.device, seed):
            return self.act(values)

    def recorded_actions(self, values: Values) -> Array:
        """A batch's target, as `act` would give it."""
        return self.to_actions(_join(self.contract.target, values), normalized=True)

    def to_actions(self, output: Tensor, *, normalized: bool) -> Array:
        contract, chunks = self.contract, []
        is_joined = len(contract.target) > 1
        parts = output.split([f.shape[-1] for f in contract.target], -1) if is_joined else [output]
        for feed, part in zip(contract.target, parts, strict=True):
            part = part.float() if part.is_floating_point() else part
            if normalized and feed.normalized:
                part = self._stats[feed.name].denormalize(part)
            row = [-1] if is_joined else contract.keys[feed.keys[0]].shape
            rows = part.reshape(len(part), len(feed.offsets), *row).numpy()
            chunks.append(rows[:, np.array(feed.offsets) >= 0])
        return np.concatenate(chunks, -1)

    def _input(self, values: Tensor) -> Tensor:
        dtype = (
            getattr(torch, self.contract.input_dtype)
            if values.is_floating_point()
            else values.dtype
        )
        return values.to(self.device, dtype, copy=True)  # A policy may write to its input.


def _join(port: Sequence[FieldSpec], values: Values) -> Tensor:
    parts = [values[feed.name] for feed in port]
    return torch.cat([part.to(parts[0].device) for part in parts], -1) if parts[1:] else parts[0]


def explain_policy(doing: str) -> AbstractContextManager[None]:
    remedy = (
        "Correct the code or its arguments. If it needs a file that no import statement names, "
        "add that to `files`."
    )
    return explain_failure(doing, BundleError, remedy)


@contextmanager
def seeded(device: torch.device, seed: int = 0) -> Iterator[None]:
    """For a policy that samples. The caller's generators are left as they were."""
    with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            generator = torch.Generator(device).manual_seed(seed)
            torch.get_device_module(device).set_rng_state(generator.get_state(), device)
        yield
