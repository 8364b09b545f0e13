"""Captures a trained module's state, and restores it into a newly built module.

The state is more than the `state_dict`. Policies often keep statistics, flags or codebooks in plain
attributes, and `state_diff.py` finds those.
"""

import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from latentcache.bundle.state_diff import StateDiff, Steps, children, is_ignored, require_storable
from latentcache.errors import BundleError

_ATTRIBUTES = "<attributes>"
"""The key of a state under which it lists `(steps, value)` for all that `state_dict` lacks."""


def capture(
    trained: nn.Module, new: nn.Module, ignore: Collection[str], args: Collection[str]
) -> dict[str, Any]:
    """Return the state that turns `new` into a copy of `trained`, and restore it into `new`.

    `ignore` has patterns of attributes to leave out, and `args` has the names of the arguments
    that `new` was built with. Raises `BundleError` if any state cannot be stored.
    """
    weights = trained.state_dict(keep_vars=True)
    # `torch.compile` puts this into the names of whatever it wraps.
    weights = {name.replace("_orig_mod.", ""): value for name, value in weights.items()}
    for name, value in weights.items():
        # A buffer may hold infinity if a new module's does too. A parameter never may.
        initial = None if isinstance(value, nn.Parameter) else get_attribute(new, name)
        require_storable(name, value, initial)
    restore(new, weights)
    attributes = list(StateDiff(weights.values(), ignore).compare(trained, new))
    for steps, value in attributes:
        if len(steps) == 1 and steps[0] in args and isinstance(value, int | float | str):
            raise BundleError(
                f"The policy's {steps[0]} is {value!r}, and `build` with these `args` gives "
                f"{getattr(new, steps[0], None)!r}. Give the arguments that it was trained with."
            )
    state = weights | {_ATTRIBUTES: attributes}
    restore(new, state)
    return state


def restore(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Load a result of `capture`, or a plain `state_dict`, into a module."""
    weights = {name: value for name, value in state.items() if name != _ATTRIBUTES}
    for name, value in weights.items():
        owner_path, _, buffer = name.rpartition(".")
        owner = get_attribute(module, owner_path) if owner_path else module
        # A buffer for a codebook or for statistics may be empty or None until it is fitted, and
        # `load_state_dict` would refuse a value of another shape.
        if type(value) is Tensor and buffer in getattr(owner, "_buffers", ()):
            owner._buffers[buffer] = value
    try:
        # The tensors are assigned and not copied, so that they keep their dtype.
        detached = {n: v.detach() if isinstance(v, Tensor) else v for n, v in weights.items()}
        module.load_state_dict(detached, assign=True)
    except RuntimeError as error:
        faults = " ".join(str(error).split()).partition(": ")[2]
        raise BundleError(
            f"The weights do not fit the {type(module).__name__} that `build` makes: {faults:.600} "
            "Give the class and the `args` that were trained."
        ) from error
    for steps, value in state.get(_ATTRIBUTES, ()):
        _replace(module, steps, value)


def require_fitted(policy: nn.Module, ignore: Collection[str]) -> None:
    """Raise if a flag named `fitted`, or ending in `_fitted`, is false."""
    for path, value in _attributes(policy, ignore):
        is_flag = isinstance(value, int | Tensor | np.generic) and np.shape(value) in ((), (1,))
        if re.search(r"(^|[._])fitted$", path) and is_flag and not value:
            raise BundleError(
                f"The policy's {path} is false, so it is not ready. Fit it, or export the whole "
                f"module in place of its `state_dict`. If the flag means something else, add "
                f"{path!r} to `ignore`."
            )


def counters(policy: nn.Module, ignore: Collection[str]) -> dict[str, int]:
    """Return the policy's integer attributes and the lengths of its lists and queues, by path.

    If any of them changes from one call to the next, the policy remembers its calls.
    """
    found = {}
    for path, value in _attributes(policy, ignore):
        if isinstance(value, int | list | deque) and not path.endswith("training"):
            found[path] = value if isinstance(value, int) else len(value)
    return found


def get_attribute(module: nn.Module, path: str) -> Any:
    """Follow a dotted path through attributes and dict keys. Return None if it leads nowhere."""
    value: Any = module
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value


def _attributes(policy: nn.Module, ignore: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each attribute and buffer, in all submodules."""
    for owner, module in policy.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            path = f"{owner}.{name}".removeprefix(".")
            if not is_ignored(path, ignore):
                yield path, value


def _replace(holder: Any, steps: Steps, value: Any) -> Any:
    """Put `value` where `steps` lead, and return `holder`, or a new tuple if it is a tuple."""
    step, *deeper = steps
    parts = children(holder) or {}
    if deeper:
        value = _replace(parts[step], tuple(deeper), value)
        if value is parts[step]:  # The child was changed in place.
            return holder
    if isinstance(holder, tuple):
        items = (parts | {step: value}).values()
        return holder._make(items) if hasattr(holder, "_make") else tuple(items)
    if isinstance(holder, dict | list):
        holder[step] = value
    elif hasattr(holder, "__dict__"):
        vars(holder)[step] = value
    else:  # This is a dataclass with slots, which may be frozen.
        object.__setattr__(holder, step, value)
    return holder
