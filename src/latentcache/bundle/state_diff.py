"""Finds the state that a trained module holds outside its `state_dict`.

The trained module is compared, attribute by attribute, with a new one from the user's `build`.
A difference in tensors, arrays or plain values is state to store. Any other difference is an error,
because the robot would run another policy than the one that was trained.
"""

import dataclasses
import logging
import os
import sys
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentcache._util.import_graph import is_installed
from latentcache._util.types import to_builtin
from latentcache.bundle.serialization import is_serializable
from latentcache.encoders.spec import as_path
from latentcache.errors import BundleError

Steps = tuple[Any, ...]
"""The attribute names, dict keys and list indices that lead from a module to a value."""

# These are attributes of every `nn.Module`. The registries hold its tensors and submodules.
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = vars(nn.Module()).keys() - {*_REGISTRIES, *_HOOKS, "_non_persistent_buffers_set"}

_STATELESS = torch.device, ModuleType, logging.Logger, weakref.ref
_ABSENT = object()


class StateDiff:
    """One comparison of a trained module with a new one.

    It skips `weights`, which are the values of the `state_dict`, and every attribute whose dotted
    path matches a pattern in `ignore`.
    """

    def __init__(self, weights: Collection[Any], ignore: Collection[str]) -> None:
        # The objects are kept with their ids, so that no other object can get the same id.
        self._seen = {id(value): value for value in weights if isinstance(value, Tensor)}
        self._ignore = ignore

    def compare(self, trained: Any, new: Any, steps: Steps = ()) -> Iterator[tuple[Steps, Any]]:
        """Yield each value that must be put into `new`, with the steps that lead to it.

        Raises `BundleError` for a difference that cannot be stored.
        """
        trained = unwrap(trained) if isinstance(trained, nn.Module) else trained
        if type(new) in (dict, list) and not isinstance(trained, dict | list | tuple):
            trained = to_builtin(trained)  # It may be a Hydra config, which `build` got as a dict.
        path = _dotted(steps)
        if id(trained) in self._seen or is_ignored(path, self._ignore):
            return
        if isinstance(trained, _STATELESS) or _is_copied_path(trained, new):
            return
        if steps and steps[-1] in _HOOKS:
            if len(trained) > len(new):
                raise _cannot_store(path, "it has a hook that `build` does not register")
        elif is_serializable(trained) and not self._goes_by_item(trained, new, steps):
            # Tensors are always stored, since a new module's may be equal only by chance.
            has_tensors = any(isinstance(leaf, Tensor | np.ndarray) for leaf in _leaves(trained))
            if has_tensors or not _equal(trained, new):
                require_storable(path, trained, new)
                yield steps, trained
        elif _kind(trained) != _kind(new) and not all(isinstance(v, dict) for v in (trained, new)):
            raise _cannot_store(path, f"it is {_kind(trained)}, and `build` gives {_kind(new)}")
        elif isinstance(trained, type | FunctionType | MethodType | partial):
            self._require_same_constants(trained, new, steps)
        else:
            yield from self._compare_parts(trained, new, steps)

    def _compare_parts(self, trained: Any, new: Any, steps: Steps) -> Iterator[tuple[Steps, Any]]:
        """Compare the items or attributes of two objects of the same kind."""
        path = _dotted(steps)
        parts, new_parts = children(trained), children(new)
        if parts is None or new_parts is None:
            # An object that cannot even be compared, such as a lock, is left for the replay to
            # catch if it matters.
            has_eq = any("__eq__" in vars(base) for base in type(trained).__mro__[:-1])
            if isinstance(trained, Tensor) or (has_eq and not _equal(trained, new, default=True)):
                raise _cannot_store(path, f"it is {_kind(trained)} that differs from `build`'s")
            return
        if isinstance(trained, list | tuple) and len(trained) != len(new):
            raise _cannot_store(path, f"it has {len(trained)} items, and `build` gives {len(new)}")
        self._seen[id(trained)] = trained
        self._require_same_constants(type(trained), type(new), steps)
        for step, part in parts.items():
            yield from self.compare(part, new_parts.get(step, _ABSENT), (*steps, step))

    def _goes_by_item(self, trained: Any, new: Any, steps: Steps) -> bool:
        """Return whether a container is compared item by item, and not stored as a whole."""
        if isinstance(trained, dict) and isinstance(new, dict) and trained.keys() >= new.keys():
            return True
        return self._holds_weights(trained) or (bool(steps) and steps[-1] in _REGISTRIES)

    def _holds_weights(self, value: Any) -> bool:
        return any(id(leaf) in self._seen for leaf in _leaves(value))

    def _require_same_constants(self, trained: Any, new: Any, steps: Steps) -> None:
        """Raise if two classes or functions bind different plain values.

        Code is rebuilt from its source alone, so no stored value can be put into it.
        """
        new_constants = _constants(new)
        for name, value in _constants(trained).items():
            path = _dotted((*steps, name))
            is_plain = is_serializable(value) and not self._holds_weights(value)
            is_checked = is_plain and not is_ignored(path, self._ignore)
            if is_checked and not _equal(value, new_constants.get(name, _ABSENT)):
                cause = f"it is {value!r:.60} in the code, and not so after `build`"
                raise _cannot_store(path, cause)


def unwrap(policy: nn.Module) -> nn.Module:
    """Return a module without the wrappers of `torch.compile` and of data parallelism."""
    if isinstance(policy, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(policy.module)
    inner = policy._modules.get("_orig_mod")
    return policy if inner is None else unwrap(inner)


def children(value: Any) -> dict[Any, Any] | None:
    """Return a container's items or an object's attributes, or None if it can have neither."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if hasattr(value, "__dict__") and not isinstance(value, Tensor):
        hidden = _BOOKKEEPING if isinstance(value, nn.Module) else ()
        return {name: part for name, part in vars(value).items() if name not in hidden}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def is_ignored(path: str, ignore: Collection[str]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in ignore)


def require_storable(path: str, trained: Any, new: Any) -> None:
    """Raise if a value cannot be serialized, or holds NaN or infinity.

    Such numbers are allowed if the `new` module's value has them too, as an attention mask does.
    """
    if not is_serializable(trained):
        raise _cannot_store(path, f"it is {_kind(trained)} of a kind that safetensors cannot hold")
    if not _is_finite(trained) and _is_finite(new):
        raise BundleError(
            f"The policy's {path} holds NaN or infinity. Export an earlier checkpoint, or if no "
            "action depends on an attribute, add it to `ignore`."
        )


def _cannot_store(path: str, cause: str) -> BundleError:
    if not path:
        return BundleError(f"The policy cannot be carried: {cause}. Name what makes the policy.")
    return BundleError(
        f"The policy's {path} cannot be carried: {cause}. Have `build` make it, or keep it as an "
        f"attribute of tensors and plain values. If no action depends on it, add {path!r} to "
        "`ignore`."
    )


def _constants(code: Any) -> dict[Any, Any]:
    """Return the values that a `partial`, a function or one of the user's classes binds."""
    if isinstance(code, partial):
        return dict(enumerate(code.args)) | code.keywords
    if isinstance(code, FunctionType):
        constants: dict[Any, Any] = dict(enumerate(code.__defaults__ or ()))
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty if its variable was never assigned.
                constants[name] = cell.cell_contents
        return constants
    bases = code.__mro__[::-1] if isinstance(code, type) else ()
    user_bases = (base for base in bases if not is_installed(sys.modules.get(base.__module__)))
    return {name: v for base in user_bases for name, v in vars(base).items() if name[0] != "_"}


def _is_copied_path(trained: Any, new: Any) -> bool:
    """Return whether `trained` is a path from the arguments, and `new` its copy in the bundle."""
    path = as_path(trained) if isinstance(new, str | os.PathLike) else None
    return path is not None and Path(new).name.startswith(path.stem)


def _dotted(steps: Steps) -> str:
    """Return the path as a user would write it, such as "head.mean"."""
    return ".".join(str(step) for step in steps if step not in _REGISTRIES)


def _leaves(value: Any) -> Iterator[Any]:
    """Yield everything in nested containers that is not itself a container."""
    if isinstance(value, dict | list | tuple | set):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _equal(trained: Any, new: Any, *, default: bool = False) -> bool:
    """Return whether two values are equal, or `default` if comparing them raises."""
    with suppress(Exception):
        equal = trained == new
        return bool(equal.all() if isinstance(equal, Tensor | np.ndarray) else equal)
    return default


def _kind(value: Any) -> str:
    """Describe a value's type by name, such as "a Linear", for comparisons and for messages.

    A class and its copy in the bundle get the same description. So do a lazy module and the module
    that it becomes.
    """
    if value is None or value is _ABSENT:
        return "nothing"
    if isinstance(value, type | FunctionType):
        return f"`{value.__name__}`"
    return f"a {(getattr(type(value), 'cls_to_become', None) or type(value)).__name__}"


def _is_finite(value: Any) -> bool:
    numbers = (v for v in _leaves(value) if isinstance(v, Tensor | np.ndarray | np.generic | float))
    return all((v.isfinite() if isinstance(v, Tensor) else np.isfinite(v)).all() for v in numbers)
