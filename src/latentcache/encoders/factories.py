"""Calls the user's factory: the function named in `--encoder file.py:factory`."""

import builtins
import importlib
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from latentcache._util import text
from latentcache._util.hashing import digest, file_digest
from latentcache._util.import_graph import is_installed, is_users
from latentcache._util.user_code import PrivateImporter, explain_failure, public_name
from latentcache.errors import EncoderError

_neighbours: dict[str, tuple[Path, str]] = {}
"""The modules that factories have imported from their folders, each with its file and digest."""
_imported_by_factories: set[str] = set()
"""Every module that was first imported while a factory ran, and so is not the program's own."""


def call_factory(module: Path | str, name: str, args: Mapping[str, Any]) -> Callable[..., Any]:
    """Import a file or module, call its function `name` with `args`, and return the model."""
    importer = _FactoryImporter(module.parent if isinstance(module, Path) else Path.cwd())
    with explain_failure(f"Loading {module}:{name}"), importer.running_factory():
        if isinstance(module, Path):
            loaded = importer.run_file(module)
        else:
            loaded = importlib.import_module(module)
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
    """Return whether this process has already been asked to run a factory from that file."""
    return _module_name(file) in sys.modules


def _module_name(file: Path) -> str:
    return f"_latentcache_encoder_{digest(str(file.resolve()))[:8]}"


def _forget_neighbours() -> None:
    """Drop the neighbours from `sys.modules`, unless the program uses one and none was edited.

    Pickle refuses an object whose class is not the one that `sys.modules` leads to.
    """
    is_edited = any(_content_digest(file) != known for file, known in _neighbours.values())
    if _neighbours and not is_edited and any(map(_comes_from_a_neighbour, _programs_variables())):
        _imported_by_factories.difference_update(_neighbours)
        return
    while _neighbours:
        sys.modules.pop(_neighbours.popitem()[0], None)


def _content_digest(file: Path) -> str:
    return file_digest(file) if file.is_file() else ""


def _programs_variables() -> Iterator[object]:
    """Yield the local and global variables of the user's functions that have led to this call."""
    for frame, _ in traceback.walk_stack(None):
        name = frame.f_globals.get("__name__", "")
        if is_users(name) and name not in _neighbours:
            yield from (*frame.f_locals.values(), *frame.f_globals.values())


def _comes_from_a_neighbour(value: object) -> bool:
    """Return whether a value is a neighbour, one of its classes, or an instance of one."""
    if issubclass(kind := type(value), ModuleType):
        return vars(value).get("__name__") in _neighbours
    return getattr(value if issubclass(kind, type) else kind, "__module__", None) in _neighbours


class _FactoryImporter(PrivateImporter):
    """Imports a factory's neighbours, which are the other modules in its folder.

    A neighbour keeps its plain name, by which pickle and Hydra look it up. It gets a private name
    only if the program has already imported another file under the plain one.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._taken: set[str] = set()
        self._is_running = False

    @contextmanager
    def running_factory(self) -> Iterator[None]:
        """Forget earlier factories' neighbours, and let the block import those of this folder."""
        _forget_neighbours()
        before = set(sys.modules)
        self._taken = set(filter(self._is_taken, before - _imported_by_factories))
        # The folder stays on the path, since an encoder may import only when it is first called.
        folder = str(self._folder)
        sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
        importlib.invalidate_caches()
        self._is_running = True
        try:
            yield
        finally:
            self._is_running = False
            _imported_by_factories.update(imported := sys.modules.keys() - before)
            for name in filter(self._is_neighbour, imported):
                file = Path(str(sys.modules[name].__file__))
                _neighbours[name] = file, _content_digest(file)
            if not self._taken:
                sys.meta_path.remove(self)

    def run_file(self, file: Path) -> ModuleType:
        """Run a file of any name as a new module."""
        module = ModuleType(_module_name(file))
        module.__file__, sys.modules[module.__name__] = str(file), module
        super().exec_module(module)
        return module

    def holds(self, module: str) -> bool:
        return module.partition(".")[0] in self._taken

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        """Find a private module, or while the factory runs, a neighbour by its plain name."""
        if not (self._is_running and (file := self._source_file(name))):
            return super().find_spec(name)
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin != str(file):
            return None
        spec.loader = self  # type: ignore[assignment]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        # `importlib.resources` and `pkgutil` read a package's data files through its loader.
        spec: Any = module.__spec__
        spec.loader = module.__loader__ = SourceFileLoader(spec.name, spec.origin)
        super().exec_module(module)

    def _builtins(self) -> dict[str, Any]:
        return super()._builtins() if self._taken else vars(builtins)

    def _is_neighbour(self, name: str) -> bool:
        """Return whether an imported module's file is the one of that name in this folder."""
        file = self._source_file(public_name(name))
        return file is not None and getattr(sys.modules[name], "__file__", None) == str(file)

    def _is_taken(self, name: str) -> bool:
        """Return whether the program uses a neighbour's name for another file of its own."""
        file = None if "." in name or name == "__main__" else self._source_file(name)
        if not (file and file.is_file() and (module := sys.modules[name])) or is_installed(module):
            return False
        return Path(str(module.__file__)).resolve() != file.resolve()
