"""Calls the user's factory: the function named in `--encoder file.py:factory`."""

import importlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from latentcache._util import text
from latentcache._util.import_graph import is_installed
from latentcache._util.user_code import PrivateImporter, explain_failure
from latentcache.errors import EncoderError

_files_run: set[Path] = set()


def call_factory(module: Path | str, name: str, args: Mapping[str, Any]) -> Callable[..., Any]:
    """Import a file or module, call its function `name` with `args`, and return the model."""
    importer = _FactoryImporter(module.parent if isinstance(module, Path) else Path.cwd())
    with explain_failure(f"Loading {module}:{name}"), importer.public_names():
        if isinstance(module, Path):
            _files_run.add(module.resolve())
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
    return file.resolve() in _files_run


class _FactoryImporter(PrivateImporter):
    """Imports from a folder in which the user works, as Python would for a script there."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._aliases: list[str] | None = None
        # Last on the path, the folder hides nothing, and libraries still find its modules later.
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        self._original_path = set(sys.path)
        importlib.invalidate_caches()

    def holds(self, module: str) -> bool:
        top = module.partition(".")[0]
        if not (file := top and self._source_file(top)):
            return False
        if f"{self._prefix}.{top}" in sys.modules:
            return True
        # The program and the factory share a library, or a file that both have imported.
        known = sys.modules.get(top)
        if known and (is_installed(known) or Path(str(known.__file__)).resolve() == file.resolve()):
            return False
        # A folder that the code itself has put at the front of `sys.path` comes first.
        added = itertools.takewhile(lambda entry: entry not in self._original_path, sys.path)
        spec = PathFinder.find_spec(top, [*added, str(self._folder), *sys.path])
        return spec is not None and spec.origin in (None, str(file))

    def run_file(self, file: Path) -> ModuleType:
        """Run a file of any name as a new module."""
        module = ModuleType(f"{self._prefix}.__factory__")
        module.__file__, sys.modules[module.__name__] = str(file), module
        importlib.import_module(self._prefix)
        super().exec_module(module)
        return module

    @contextmanager
    def public_names(self) -> Iterator[None]:
        """Meanwhile, let libraries such as pickle and Hydra import the modules by plain names."""
        self._aliases = aliases = list[str]()
        try:
            yield
        finally:
            self._aliases = None
            for name in aliases:
                sys.modules.pop(name, None)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        may_be_alias = self._aliases is not None and (not parent or parent in self._aliases)
        if may_be_alias and self.holds(name) and self._source_file(name):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return super().find_spec(name)

    def exec_module(self, module: ModuleType) -> None:
        if self._aliases is None or (name := module.__name__).startswith(self._prefix):
            return super().exec_module(module)
        self._aliases.append(name)
        sys.modules[name] = importlib.import_module(f"{self._prefix}.{name}")
        return None
