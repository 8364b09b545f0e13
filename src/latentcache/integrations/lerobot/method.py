"""Finds a policy's frozen method by its path, and intercepts the calls to it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from latentcache._util import text
from latentcache.errors import UsageError
from latentcache.integrations.lerobot.refusals import refusal


@dataclass(frozen=True)
class Call:
    """One call that the policy makes to the frozen method."""

    target: int
    """Which copy of the method is called, for a policy that has one for each camera."""
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    pixels: Tensor
    """The tensor of pixels among the arguments. It has a row for each image or clip."""

    def run(self, pixels: Tensor | None = None) -> Any:
        """Run the real method, on other pixels if they are given."""
        args, kwargs = self.arguments
        if pixels is not None:
            args, kwargs = tree_map_only(Tensor, lambda _: pixels, self.arguments)
        return self.function(*args, **kwargs)

    def run_and_list_weights(self, module: nn.Module) -> tuple[Any, list[Tensor]]:
        """Run the real method, and also return the module's parameters and buffers that it used."""
        with _WeightRecorder(module) as recorder:
            return self.run(), list(recorder.used.values())


class FrozenMethod:
    """The method or module at a path, such as `model.backbone`.

    Where the path leads through a list of modules and gives no number, it means each of them.
    """

    def __init__(self, policy: nn.Module, path: str, *, takes_clips: bool = False) -> None:
        """A method that `takes_clips` may be given the whole batch, with each camera's clips."""
        self.path, self._takes_clips = path, takes_clips
        self.handler: Callable[[Call], Any] | None = None
        """While this is set, it answers the calls in place of the real method."""
        self.unhandled_calls = 0
        self.modules: list[nn.Module] = []
        """The modules at the path. There are none if it names a method."""
        self._attributes: list[tuple[Any, str]] = []
        for owner, name in resolve(policy, path):
            if isinstance(found := getattr(owner, name), nn.Module):
                self.modules.append(found)
                owner, name = found, "forward"
            self._attributes.append((owner, name))

    def install(self) -> None:
        """Put a function in front of the method. The policy's `state_dict` stays as it is."""
        for target, (owner, name) in enumerate(self._attributes):
            setattr(owner, name, partial(self._intercept, target, getattr(owner, name)))

    @contextmanager
    def handled_by(self, handler: Callable[[Call], Any]) -> Iterator[None]:
        self.handler = handler
        try:
            yield
        finally:
            self.handler = None

    def freeze(self) -> int:
        """Stop the modules from training and hold them in eval mode. Count the weights affected."""
        count = 0
        for module in self.modules:
            count += sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
            module.requires_grad_(False).eval()
            vars(module)["train"] = partial(_stay_in_eval_mode, module)
        return count

    def _intercept(self, target: int, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.handler is None:
            self.unhandled_calls += 1
            return real(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if self._takes_clips:
            tensors = [tensor for tensor in tensors if tensor.ndim >= 4][:1]
        if len(tensors) != 1:
            raise refusal(
                f"{self.path} is given {text.count(len(tensors), 'tensor')}, and only a method "
                "that takes nothing but images can be cached.",
                "Name such a method with --frozen",
            )
        return self.handler(Call(target, real, (args, kwargs), tensors[0]))


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return type(module).train(module, False)


def resolve(policy: nn.Module, path: str) -> list[tuple[Any, str]]:
    """Return each object that holds the end of the path, with the name of that attribute."""
    found: list[Any] = [policy.get_base_model() if hasattr(policy, "peft_config") else policy]  # type: ignore[operator]
    holders: list[tuple[Any, str]] = []
    for name in re.sub(r"\[(\d+)\]", r".\1", path).split("."):
        if not name.isdecimal() and isinstance(found[0], nn.ModuleList):
            found = [module for modules in found for module in modules]
        for owner in found:
            if not hasattr(owner, name):
                children = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
                raise UsageError(
                    f"The policy has no {path}: {type(owner).__name__} has no {name!r}. Correct "
                    f"--frozen. The modules at that point are: {text.listing(children)}."
                )
        holders = [(owner, name) for owner in found]
        found = [getattr(owner, name) for owner in found]
    if not all(map(callable, found)):
        raise UsageError(f"{path} cannot be called. Give --frozen a method or a module.")
    return holders


class _WeightRecorder(TorchFunctionMode):
    """Notes which of a module's parameters and buffers go into a computation, in that order."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._weights = {id(each) for each in (*module.parameters(), *module.buffers())}
        self.used: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.dtype | torch.device):  # To ask for these uses no values.
            leaves = tree_leaves((args, kwargs))
            self.used |= {id(leaf): leaf for leaf in leaves if id(leaf) in self._weights}
        return result
