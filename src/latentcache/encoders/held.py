"""Finds the weights and the source files that a callable holds, without calling it.

In `lambda x: table[vae(x)]`, neither `table` nor `vae` is a parameter of a module that latentcache
was given, and yet both decide the latents.
"""

import inspect
import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentcache._util.hashing import Hasher, array_bytes, digest
from latentcache._util.import_graph import is_installed, is_users
from latentcache._util.types import Array

Weights = Tensor | Array | nn.Module
_Members = Iterator[tuple[str, Any]]
_MOST_STEPS = 12
_MOST_ITEMS = 10_000


class Holdings:
    """What a callable can reach through its closure, defaults, globals and attributes.

    Of the user's globals and attributes, only those that the code mentions are followed. So a
    trainer's method `encode` holds the trainer's VAE, but not its policy.
    """

    def __init__(self, call: Any, module: nn.Module) -> None:
        """`module` is the callable's own module, whose weights are counted elsewhere."""
        self.weights: dict[str, Weights] = {}
        """The tensors, arrays and modules, each by a name such as `table` or `self.heads[0]`."""
        self.files: set[Path] = set()
        """The files that define the user's own functions among all that is held."""
        self._counted = _parts_of(module)
        self._visited: dict[int, Any] = {}
        self._visit("self", call, set(), 0)

    def digests(self) -> dict[str, str]:
        """Return a digest of each of `weights`. Those whose values cannot be read are left out."""
        found = {}
        for name, value in self.weights.items():
            with suppress(RuntimeError, TypeError, ValueError):
                found[name] = weights_digest(value)
        return {name: value for name, value in found.items() if value}

    def _visit(self, name: str, value: Any, mentioned: set[str], steps: int) -> None:
        is_ours = str(type(value).__module__).startswith("latentcache.")
        if is_ours or steps > _MOST_STEPS or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, Tensor | np.ndarray | nn.Module) and id(value) not in self._counted:
            self.weights[name if name not in self.weights else f"{name}#{len(self.weights)}"] = (
                value
            )
            self._counted |= _parts_of(value) if isinstance(value, nn.Module) else set()
        if isinstance(value, FunctionType) and _is_users_function(value):
            self.files.add(Path(value.__code__.co_filename).absolute())
            mentioned = _names_in(value.__code__)
        elif isinstance(value, MethodType):
            mentioned = {getattr(value, "__name__", "")}
        for member_name, member in _members(name, value, mentioned):
            self._visit(member_name, member, mentioned, steps + 1)


def _members(name: str, value: Any, mentioned: set[str]) -> _Members:
    """Yield what one value refers to. `mentioned` has the names in the code that uses it."""
    if isinstance(value, FunctionType):
        yield from _variables(value, mentioned)
    elif isinstance(value, MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, partial):
        yield from ((name, value.func), ("args", value.args), *value.keywords.items())
    elif isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in list(itertools.islice(items, _MOST_ITEMS)):
            if isinstance(key, str | int):
                yield f"{name}[{key}]", item
    elif isinstance(value, ModuleType):
        yield from () if is_installed(value) else _named(vars(value), mentioned, f"{name}.")
    elif not isinstance(value, Tensor | type | str | int | float | None):
        yield from _attributes(name, value, mentioned)


def _variables(function: FunctionType, mentioned: set[str]) -> _Members:
    """Yield a function's closure, defaults and globals, or the function that a library wraps."""
    if not _is_users_function(function):
        yield "self", getattr(function, "__wrapped__", None)
        return
    code, defaults = function.__code__, function.__defaults__ or ()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned yet.
            yield name, cell.cell_contents
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    yield from _named(function.__globals__, mentioned, "")


def _attributes(name: str, value: Any, mentioned: set[str]) -> _Members:
    """Yield an object's submodules, and those of its methods and attributes that may be used."""
    attributes = dict(getattr(value, "__dict__", None) or {})
    methods = {
        key: inspect.unwrap(method)
        for parent in reversed(type(value).__mro__)
        if is_users(parent.__module__)
        for key, method in vars(parent).items()
        if isinstance(method, FunctionType) and isinstance(inspect.unwrap(method), FunctionType)
    }
    used = {"__call__", "forward", *mentioned}
    while (
        more := {n for key in used & methods.keys() for n in _names_in(methods[key].__code__)}
        - used
    ):
        used |= more
    mentioned |= used  # The caller goes on to the attributes with these names.
    yield from _named(methods, used, f"{name}.")
    yield from _named(attributes, used, f"{name}.")
    if isinstance(value, nn.Module):
        yield from ((f"{name}.{key}", child) for key, child in value.named_children())
    elif not is_users(type(value).__module__):
        # A library's code is not read, so any array may matter, as a fitted PCA's components do.
        arrays = {
            k for k, v in attributes.items() if isinstance(v, Tensor | np.ndarray | nn.Module)
        }
        yield from _named(attributes, arrays, f"{name}.")


def _named(values: Mapping[str, Any], names: set[str], prefix: str) -> list[tuple[str, Any]]:
    return [(prefix + name, values[name]) for name in sorted(names & values.keys())]


def _names_in(code: CodeType) -> set[str]:
    """Return the globals, attributes and strings in some code, including its inner functions."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}.union(
        *inner
    )


def _is_users_function(function: FunctionType) -> bool:
    # `__module__` would not do, since a decorator copies it from the function that it wraps.
    return is_users(function.__globals__.get("__name__", ""))


def _parts_of(module: nn.Module) -> set[int]:
    return set(map(id, itertools.chain(module.modules(), module.parameters(), module.buffers())))


def weights_digest(weights: Weights) -> str | None:
    """Return a digest of an array, a tensor or a module's weights, or None if it has none."""
    if isinstance(weights, Tensor):
        return digest(_describe(weights))
    if not isinstance(weights, nn.Module):
        return digest(str(weights.dtype), weights.shape, Hasher(array_bytes(weights)).hexdigest())
    # The buffers are listed as well, since `state_dict` leaves out those that are not persistent.
    tensors = {
        name: _describe(tensor)
        for name, tensor in itertools.chain(weights.named_buffers(), weights.state_dict().items())
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
    }
    return digest(tensors) if tensors else None


def _describe(tensor: Tensor) -> tuple[str, list[int], str]:
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    data = plain.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
    return str(tensor.dtype), list(tensor.shape), Hasher(data).hexdigest()
