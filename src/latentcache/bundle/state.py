"""All that sets a trained module apart from a new one, in `state_dict` and outside it."""

import logging
import re
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentcache.bundle.packing import is_packable
from latentcache.errors import BundleError

State = dict[str, Any]
"""`state_dict`, and under `ATTRIBUTES` a list of paths with their values."""
Steps = tuple[Any, ...]
"""Attributes, keys and places that lead from a module to a value."""

ATTRIBUTES = "<attributes>"
_HOLDERS = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = vars(nn.Module()).keys() - {*_HOLDERS, "_non_persistent_buffers_set"}
_ABSENT = object()


def capture(
    trained: nn.Module, new: nn.Module, ignore: Collection[str], args: Collection[str]
) -> State:
    """Raises for whatever cannot be carried over. `new` becomes a copy of `trained`.

    `args` names the arguments that `new` was made with.
    """
    weights = trained.state_dict(keep_vars=True)
    for name, value in weights.items():
        _require_sound(name, value, attribute(new, name), is_weight=isinstance(value, nn.Parameter))
    restore(new, weights)
    seen = {id(value) for value in weights.values() if isinstance(value, Tensor)}
    attributes = list(_Differences(seen, ignore).of(trained, new, ()))
    for steps, value in attributes:
        if len(steps) == 1 and steps[0] in args and isinstance(value, int | float | str):
            raise BundleError(
                f"The policy's {steps[0]} is {value!r}, and `build` with these `args` gives "
                f"{getattr(new, steps[0], None)!r}. Give the arguments that it was trained with."
            )
    restore(new, state := dict(weights) | {ATTRIBUTES: attributes})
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


def unwrap(policy: nn.Module) -> nn.Module:
    """Without what `torch.compile` and data parallelism put around it."""
    if isinstance(policy, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(policy.module)
    inner = policy._modules.get("_orig_mod")
    return policy if inner is None else unwrap(inner)


def require_fitted(policy: nn.Module, ignore: Collection[str]) -> None:
    for owner, module in policy.named_modules():
        for name, value in (vars(module) | module._buffers).items():
            path = f"{owner}.{name}".removeprefix(".")
            is_flag = isinstance(value, int | Tensor | np.generic) and np.shape(value) in ((), (1,))
            is_unset = re.search(r"(^|_)fitted$", name) and is_flag and not value
            if is_unset and not _is_ignored(path, ignore):
                raise BundleError(
                    f"The policy's {path} is false, so it is not ready. Fit it, or export the "
                    f"whole module in place of its `state_dict`. If the flag means something "
                    f"else, add {path!r} to `ignore`."
                )


class _Differences:
    def __init__(self, seen: set[int], ignore: Collection[str]) -> None:
        self._seen, self._ignore = seen, ignore

    def of(self, own: Any, new: Any, steps: Steps) -> Iterator[tuple[Steps, Any]]:
        path = ".".join(str(step) for step in steps if step not in _HOLDERS)
        if id(own) in self._seen or _is_ignored(path, self._ignore):
            return
        if isinstance(own, torch.device | ModuleType | logging.Logger | weakref.ref):
            return
        is_holder = bool(steps) and steps[-1] in _HOLDERS
        if not is_holder and is_packable(own) and not self._holds_weights(own):
            # Tensors always, as a new module's may be equal by chance.
            if any(isinstance(v, Tensor | np.ndarray) for v in _leaves(own)) or not _same(own, new):
                _require_sound(path, own, new)
                yield steps, own
            return
        if _kind(own) != _kind(new) and not (isinstance(own, dict) and isinstance(new, dict)):
            raise _uncarried(path, f"it is {_kind(own)}, and `build` gives {_kind(new)}")
        if isinstance(own, type | FunctionType | MethodType):
            return
        parts, new_parts = _parts(own), _parts(new)
        if parts is None or new_parts is None:
            # What cannot even be compared, such as a lock, is left to the replay.
            is_comparable = any("__eq__" in vars(kind) for kind in type(own).__mro__[:-1])
            if isinstance(own, Tensor) or (is_comparable and not _same(own, new, unsure=True)):
                raise _uncarried(
                    path, f"it is {_kind(own)} that differs from the one `build` gives"
                )
            return
        if not hasattr(own, "__dict__") and len(parts) != len(new_parts) and not is_holder:
            raise _uncarried(path, f"it has {len(parts)} items, and `build` gives {len(new_parts)}")
        if hasattr(own, "__dict__") or parts:
            self._seen.add(id(own))
        for step, part in parts.items():
            yield from self.of(part, new_parts.get(step, _ABSENT), (*steps, step))

    def _holds_weights(self, value: Any) -> bool:
        return any(isinstance(leaf, Tensor) and id(leaf) in self._seen for leaf in _leaves(value))


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Tensor) or not hasattr(value, "__dict__"):
        return None
    hidden = _BOOKKEEPING if isinstance(value, nn.Module) else ()
    return {name: part for name, part in vars(value).items() if name not in hidden}


def _replace(holder: Any, steps: Steps, value: Any) -> Any:
    if not steps:
        return value
    parts: Any = holder if isinstance(holder, dict | list | tuple) else vars(holder)
    value = _replace(parts[steps[0]], steps[1:], value) if steps[1:] else value
    if isinstance(holder, tuple):
        items = [*holder[: steps[0]], value, *holder[steps[0] + 1 :]]
        return holder._make(items) if hasattr(holder, "_make") else tuple(items)
    if not steps[1:] or parts[steps[0]] is not value:
        parts[steps[0]] = value
    return holder


def attribute(module: nn.Module, path: str) -> Any:
    value: Any = module
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _same(own: Any, new: Any, *, unsure: bool = False) -> bool:
    with suppress(Exception):
        return bool(own == new)
    return unsure


def _kind(value: Any) -> str:
    """The same for a class and for its copy in a bundle."""
    if value is None or value is _ABSENT:
        return "nothing"
    is_named = isinstance(value, type | FunctionType)
    return f"`{value.__name__}`" if is_named else f"a {type(value).__name__}"


def _is_ignored(path: str, ignore: Collection[str]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in ignore)


def _require_sound(path: str, own: Any, new: Any, *, is_weight: bool = False) -> None:
    """A mask may hold infinity, but then so does a new module's."""
    if not is_packable(own):
        raise _uncarried(path, f"it is {_kind(own)} of a kind that safetensors cannot hold")
    if not _is_finite(own) and (is_weight or _is_finite(new)):
        raise BundleError(
            f"The policy's {path} holds NaN or infinity. Export an earlier checkpoint, or if no "
            "action depends on an attribute, add it to `ignore`."
        )


def _is_finite(value: Any) -> bool:
    numbers = (v for v in _leaves(value) if isinstance(v, Tensor | np.ndarray | np.generic | float))
    return all((v.isfinite() if isinstance(v, Tensor) else np.isfinite(v)).all() for v in numbers)


def _uncarried(path: str, cause: str) -> BundleError:
    if not path:
        return BundleError(f"The policy cannot be carried: {cause}. Name what makes the policy.")
    return BundleError(
        f"The policy's {path} cannot be carried: {cause}. Have `build` make it, or keep it as "
        f"tensors and plain values. If no action depends on it, add {path!r} to `ignore`."
    )
