"""Taking a trained module's state, in `state_dict` and outside it, and giving it to a new one."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from latentcache.bundle.state_diff import StateDiff, Steps, is_ignored, parts_of, require_sound
from latentcache.errors import BundleError

State = dict[str, Any]
"""`state_dict`, and under `ATTRIBUTES` a list of paths with their values."""

ATTRIBUTES = "<attributes>"


def capture(
    trained: nn.Module, new: nn.Module, ignore: Collection[str], args: Collection[str]
) -> State:
    """Raises for whatever cannot be carried over. `new` becomes a copy of `trained`.

    `args` names the arguments that `new` was made with.
    """
    weights = trained.state_dict(keep_vars=True)
    weights = {name.replace("_orig_mod.", ""): value for name, value in weights.items()}
    for name, value in weights.items():
        is_weight = isinstance(value, nn.Parameter)
        require_sound(name, value, None if is_weight else attribute(new, name), is_weight=is_weight)
    restore(new, weights)
    attributes = list(StateDiff(weights.values(), ignore).of(trained, new))
    for steps, value in attributes:
        if len(steps) == 1 and steps[0] in args and isinstance(value, int | float | str):
            raise BundleError(
                f"The policy's {steps[0]} is {value!r}, and `build` with these `args` gives "
                f"{getattr(new, steps[0], None)!r}. Give the arguments that it was trained with."
            )
    restore(new, state := weights | {ATTRIBUTES: attributes})
    return state


def restore(module: nn.Module, state: Mapping[str, Any]) -> None:
    weights = {name: value for name, value in state.items() if name != ATTRIBUTES}
    for name, value in weights.items():
        owner, _, last = name.rpartition(".")
        holder = attribute(module, owner) if owner else module
        # A codebook or statistics may be empty or None until they are fitted.
        if type(value) is Tensor and last in getattr(holder, "_buffers", ()):
            holder._buffers[last] = value
    try:
        # Assigned, so that they keep their type.
        copies = {n: v.detach() if isinstance(v, Tensor) else v for n, v in weights.items()}
        module.load_state_dict(copies, assign=True)
    except RuntimeError as error:
        faults = " ".join(str(error).split()).partition(": ")[2]
        raise BundleError(
            f"The weights do not fit the {type(module).__name__} that `build` makes: {faults:.600} "
            "Give the class and the `args` that were trained."
        ) from error
    for steps, value in state.get(ATTRIBUTES, ()):
        _replace(module, steps, value)


def require_fitted(policy: nn.Module, ignore: Collection[str]) -> None:
    for path, value in _attributes(policy, ignore):
        is_flag = isinstance(value, int | Tensor | np.generic) and np.shape(value) in ((), (1,))
        if re.search(r"(^|[._])fitted$", path) and is_flag and not value:
            raise BundleError(
                f"The policy's {path} is false, so it is not ready. Fit it, or export the whole "
                f"module in place of its `state_dict`. If the flag means something else, add "
                f"{path!r} to `ignore`."
            )


def counters(policy: nn.Module, ignore: Collection[str]) -> dict[str, int]:
    """The whole numbers and the lengths of queues, which move if it remembers its calls."""
    found = {}
    for path, value in _attributes(policy, ignore):
        if isinstance(value, int | list | deque) and not path.endswith("training"):
            found[path] = value if isinstance(value, int) else len(value)
    return found


def attribute(module: nn.Module, path: str) -> Any:
    value: Any = module
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value


def _attributes(policy: nn.Module, ignore: Collection[str]) -> Iterator[tuple[str, Any]]:
    for owner, module in policy.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            if not is_ignored(path := f"{owner}.{name}".removeprefix("."), ignore):
                yield path, value


def _replace(holder: Any, steps: Steps, value: Any) -> Any:
    step, parts = steps[0], parts_of(holder) or {}
    if steps[1:] and (value := _replace(parts[step], steps[1:], value)) is parts[step]:
        return holder
    if isinstance(holder, tuple):
        items = (parts | {step: value}).values()
        return holder._make(items) if hasattr(holder, "_make") else tuple(items)
    if isinstance(holder, dict | list):
        holder[step] = value
    elif hasattr(holder, "__dict__"):
        vars(holder)[step] = value
    else:
        object.__setattr__(holder, step, value)
    return holder
