"""Importing and calling the user's own factory."""

import importlib
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from latentcache._util import text
from latentcache._util.hashing import digest
from latentcache._util.signals import Terminated
from latentcache.errors import EncoderError, LatentCacheError

_siblings: set[str] = set()
"""The modules that the last encoder file imported from its own folder."""


def call_factory(module: Path | str, name: str, args: Mapping[str, Any]) -> Callable[..., Any]:
    folder = module.parent if isinstance(module, Path) else Path.cwd()
    with explain_failure(f"Loading {module}:{name}"), _importing_from(folder):
        loaded = _run_file(module) if isinstance(module, Path) else importlib.import_module(module)
        try:
            factory = operator.attrgetter(name)(loaded)
        except AttributeError:
            found = (key for key, value in vars(loaded).items() if callable(value))
            raise EncoderError(
                f"{module} has no {name!r}. After the colon, name one of: {text.listing(found)}."
            ) from None
        model: Callable[..., Any] = factory(**args)
    if not callable(model):
        raise EncoderError(
            f"{module}:{name} returned a {type(model).__name__}. Return a module or a callable."
        )
    return model


def has_run(file: Path) -> bool:
    """Whether this process has been asked to run an encoder from that file."""
    return _module_name(file) in sys.modules


def _module_name(file: Path) -> str:
    return f"_latentcache_encoder_{digest(str(file.resolve()))[:8]}"


def _run_file(file: Path) -> ModuleType:
    # Compiled afresh: cached bytecode misses an edit that keeps the size and the second.
    module = ModuleType(_module_name(file))
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let code import its neighbours, and not a previous encoder's modules of the same names."""
    while _siblings:
        sys.modules.pop(_siblings.pop(), None)
    # The folder stays on the path, since an encoder may import only when it is first called.
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()
    before, bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = bytecode
        for name in sys.modules.keys() - before:
            file = vars(sys.modules[name]).get("__file__") if sys.modules[name] else None
            top = folder / name.partition(".")[0]
            if file and (Path(file).is_relative_to(top) or Path(file) == top.with_suffix(".py")):
                _siblings.add(name)


@contextmanager
def explain_failure(
    doing: str,
    kind: type[LatentCacheError] = EncoderError,
    remedy: str = "Correct the encoder or its options, then run the command again.",
) -> Iterator[None]:
    """Report an error in a model's code with its place, in one line."""
    try:
        yield
    except (LatentCacheError, Terminated):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
        place = next((f for f in frames[::-1] if not f.filename.startswith(libraries)), frames[-1])
        raise kind(
            f"{doing} failed at {place.filename}:{place.lineno} with {type(error).__name__}: "
            f"{error}\n{remedy}"
        ) from error
