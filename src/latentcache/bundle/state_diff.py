"""What a trained module holds outside `state_dict`, found by comparing it with a new one."""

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
from latentcache.bundle.serialization import is_packable
from latentcache.encoders.spec import as_path
from latentcache.errors import BundleError

Steps = tuple[Any, ...]
"""Attributes, keys and places that lead from a module to a value."""

_HOLDERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = vars(nn.Module()).keys() - {*_HOLDERS, *_HOOKS, "_non_persistent_buffers_set"}
_NO_STATE = torch.device, ModuleType, logging.Logger, weakref.ref
_ABSENT = object()


class StateDiff:
    def __init__(self, weights: Collection[Any], ignore: Collection[str]) -> None:
        self._seen = {id(value): value for value in weights if isinstance(value, Tensor)}
        self._ignore = ignore

    def of(self, own: Any, new: Any, steps: Steps = ()) -> Iterator[tuple[Steps, Any]]:
        """Yield what must be put into `new`. Raises for what cannot be."""
        own, path = unwrap(own) if isinstance(own, nn.Module) else own, _path(steps)
        if id(own) in self._seen or is_ignored(path, self._ignore) or isinstance(own, _NO_STATE):
            return
        if _is_moved(own, new):
            return
        if steps and steps[-1] in _HOOKS:
            if len(own) > len(new):
                raise uncarried(path, "it has a hook that `build` does not register")
        elif is_packable(own) and not self._is_opened(own, new, steps):
            # Tensors always, as a new module's may be equal by chance.
            if any(isinstance(v, Tensor | np.ndarray) for v in _leaves(own)) or not _same(own, new):
                require_sound(path, own, new)
                yield steps, own
        elif _kind(own) != _kind(new) and not (isinstance(own, dict) and isinstance(new, dict)):
            raise uncarried(path, f"it is {_kind(own)}, and `build` gives {_kind(new)}")
        elif isinstance(own, type | FunctionType | MethodType | partial):
            self._require_same_constants(own, new, steps)
        else:
            yield from self._of_parts(own, new, steps)

    def _of_parts(self, own: Any, new: Any, steps: Steps) -> Iterator[tuple[Steps, Any]]:
        parts, new_parts, path = parts_of(own), parts_of(new), _path(steps)
        if parts is None or new_parts is None:
            # What cannot even be compared, such as a lock, is left to the replay.
            is_comparable = any("__eq__" in vars(kind) for kind in type(own).__mro__[:-1])
            if isinstance(own, Tensor) or (is_comparable and not _same(own, new, unsure=True)):
                raise uncarried(path, f"it is {_kind(own)} that differs from `build`'s")
            return
        if isinstance(own, list | tuple) and len(own) != len(new):
            raise uncarried(path, f"it has {len(own)} items, and `build` gives {len(new)}")
        self._seen[id(own)] = own
        self._require_same_constants(type(own), type(new), steps)
        for step, part in parts.items():
            yield from self.of(part, new_parts.get(step, _ABSENT), (*steps, step))

    def _is_opened(self, own: Any, new: Any, steps: Steps) -> bool:
        """Whether a container's items are taken one by one."""
        if isinstance(own, dict) and isinstance(new, dict) and own.keys() >= new.keys():
            return True
        holds_weights = any(id(leaf) in self._seen for leaf in _leaves(own))
        return holds_weights or (bool(steps) and steps[-1] in _HOLDERS)

    def _require_same_constants(self, own: Any, new: Any, steps: Steps) -> None:
        """Code is made by the source alone, so nothing can be put into it."""
        others = _constants(new)
        for name, value in _constants(own).items():
            path, other = _path((*steps, name)), others.get(name, _ABSENT)
            is_plain = is_packable(value) and not any(id(v) in self._seen for v in _leaves(value))
            if is_plain and not (is_ignored(path, self._ignore) or _same(value, other)):
                raise uncarried(path, f"it is {value!r:.60} in the code, and not so after `build`")


def unwrap(policy: nn.Module) -> nn.Module:
    """Without what `torch.compile` and data parallelism put around it."""
    if isinstance(policy, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(policy.module)
    inner = policy._modules.get("_orig_mod")
    return policy if inner is None else unwrap(inner)


def parts_of(value: Any) -> dict[Any, Any] | None:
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


def require_sound(path: str, own: Any, new: Any, *, is_weight: bool = False) -> None:
    """A mask may hold infinity, but then so does a new module's."""
    if not is_packable(own):
        raise uncarried(path, f"it is {_kind(own)} of a kind that safetensors cannot hold")
    if not _is_finite(own) and (is_weight or _is_finite(new)):
        raise BundleError(
            f"The policy's {path} holds NaN or infinity. Export an earlier checkpoint, or if no "
            "action depends on an attribute, add it to `ignore`."
        )


def uncarried(path: str, cause: str) -> BundleError:
    if not path:
        return BundleError(f"The policy cannot be carried: {cause}. Name what makes the policy.")
    return BundleError(
        f"The policy's {path} cannot be carried: {cause}. Have `build` make it, or keep it as an "
        f"attribute of tensors and plain values. If no action depends on it, add {path!r} to "
        "`ignore`."
    )


def _constants(code: Any) -> dict[Any, Any]:
    """The values that a class, a function or a `partial` has bound."""
    if isinstance(code, partial):
        return dict(enumerate(code.args)) | code.keywords
    if isinstance(code, FunctionType):
        bound: dict[Any, Any] = dict(enumerate(code.__defaults__ or ()))
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            with suppress(ValueError):
                bound[name] = cell.cell_contents
        return bound
    kinds = code.__mro__[::-1] if isinstance(code, type) else ()
    own = (vars(kind) for kind in kinds if not is_installed(sys.modules.get(kind.__module__)))
    return {name: value for each in own for name, value in each.items() if name[0] != "_"}


def _is_moved(own: Any, new: Any) -> bool:
    """Whether they are a path in the arguments, before and after it was put into the bundle."""
    are_paths = isinstance(new, str | os.PathLike) and (path := as_path(own))
    return bool(are_paths and path and Path(new).name.startswith(path.stem))


def _path(steps: Steps) -> str:
    return ".".join(str(step) for step in steps if step not in _HOLDERS)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _same(own: Any, new: Any, *, unsure: bool = False) -> bool:
    with suppress(Exception):
        equal = own == new
        return bool(equal.all() if isinstance(equal, Tensor | np.ndarray) else equal)
    return unsure


def _kind(value: Any) -> str:
    """The same for a class and for its copy in a bundle, and for a lazy module and its result."""
    if value is None or value is _ABSENT:
        return "nothing"
    if isinstance(value, type | FunctionType):
        return f"`{value.__name__}`"
    return f"a {(getattr(type(value), 'cls_to_become', None) or type(value)).__name__}"


def _is_finite(value: Any) -> bool:
    numbers = (v for v in _leaves(value) if isinstance(v, Tensor | np.ndarray | np.generic | float))
    return all((v.isfinite() if isinstance(v, Tensor) else np.isfinite(v)).all() for v in numbers)
