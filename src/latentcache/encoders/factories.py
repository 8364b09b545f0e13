"""Calls the user's factory: the function named in `--encoder file.py:factory`."""

import importlib
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from latentcache._util import text
from latentcache._util.import_graph import is_installed
from latentcache._util.user_code import PrivateImporter, explain_failure, public_name
from latentcache.errors import EncoderError

_files_run: set[Path] = set()
_hidden_files: set[Path] = set()
"""The factories' neighbours that were passed over for a module earlier on `sys.path`."""


def call_factory(module: Path | str, name: str, args: Mapping[str, Any]) -> Callable[..., Any]:
    """Import a file or module, call its function `name` with `args`, and return the model."""
    importer = _FactoryImporter(module.parent if isinstance(module, Path) else Path.cwd())
    with explain_failure(f"Loading {module}:{name}"), importer.running_factory():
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
    """Imports from a folder in which the user works, as Python would for a script there.

    While the factory runs, each private module also has its plain name in `sys.modules`, unless
    the program uses that name. This alias lets libraries such as pickle and Hydra find it.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._aliases: set[str] = set()
        self._final_path: list[str] | None = None
        """`sys.path` as the factory left it, for later imports. It is None until then."""

    @contextmanager
    def running_factory(self) -> Iterator[None]:
        """Put the folder first on `sys.path` during the block, and remove the aliases after it."""
        folder = str(self._folder)
        # The folder also stays last on the path, where it hides nothing, so that the program and
        # libraries can still import its modules afterwards.
        sys.path[:] = [folder, *sys.path] if folder in sys.path else [folder, *sys.path, folder]
        importlib.invalidate_caches()
        try:
            yield
        finally:
            self._final_path = list(sys.path)
            with suppress(ValueError):
                sys.path.remove(folder)
            while self._aliases:
                sys.modules.pop(self._aliases.pop(), None)

    def holds(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top in self._aliases or f"{self._prefix}.{top}" in sys.modules:
            return True
        if top in ("", "__main__") or not (file := self._source_file(top)):
            return False
        if known := sys.modules.get(top):
            # The factory shares a library with the program, or a file that both import. It also
            # keeps a module that it chose in an earlier run, since it may edit the path only once.
            is_same_file = Path(str(getattr(known, "__file__", ""))).resolve() == file.resolve()
            if is_installed(known) or is_same_file or file in _hidden_files:
                return False
        spec = PathFinder.find_spec(top, self._final_path)
        if spec and spec.origin is None:
            # A package without `__init__.py` may have other parts elsewhere, as `google` does.
            return set(spec.submodule_search_locations or ()) == {str(file.parent)}
        if spec and spec.origin == str(file):
            return True
        _hidden_files.add(file)
        return False

    def run_file(self, file: Path) -> ModuleType:
        """Run a file of any name as a new module."""
        module = ModuleType(f"{self._prefix}.__factory__")
        module.__file__, sys.modules[module.__name__] = str(file), module
        super().exec_module(module)
        return module

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Find a private module, or one that a library asks for by its plain name."""
        if self._may_alias(name) and self.holds(name) and (file := self._source_file(name)):
            return ModuleSpec(name, self, origin=str(file))  # type: ignore[arg-type]
        return super().find_spec(name)

    def exec_module(self, module: ModuleType) -> None:
        name = public_name(module.__name__)
        if name == module.__name__:
            # Python has made an empty module for the plain name. The private one replaces it.
            del sys.modules[name]
            self._aliases.add(name)
            sys.modules[name] = importlib.import_module(f"{self._prefix}.{name}")
            return
        if self._may_alias(name) and name not in sys.modules:
            self._aliases.add(name)
            sys.modules[name] = module
        # `importlib.resources` and `pkgutil` read a package's data files through its loader.
        assert module.__spec__
        module.__spec__.loader = SourceFileLoader(module.__name__, str(module.__file__))
        super().exec_module(module)

    def _may_alias(self, name: str) -> bool:
        parent = name.rpartition(".")[0]
        return self._final_path is None and (not parent or parent in self._aliases)
