"""Importing bundled source under a private name.

Its `import models` gets the bundle's `models`. The robot's own neither shadows that, nor is
shadowed by it.
"""

import builtins
import importlib
import itertools
import operator
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

_PRIVATE = re.compile(r"_latentcache_bundle_\d+\.")
_numbers = itertools.count()


class PrivateImporter:
    """A finder and loader. It reads the source at once, and leaves no bytecode in the bundle."""

    importing: ClassVar[list[str]] = []
    """The bundled modules whose top level is running."""

    def __init__(self, folder: Path) -> None:
        self._prefix = f"_latentcache_bundle_{next(_numbers)}"
        self._folder, self._code = folder, {f: f.read_bytes() for f in folder.rglob("*.py")}
        self._places = {"": folder}
        for file in self._code:
            parts = file.relative_to(folder).with_suffix("").parts
            for count in range(1, len(parts)):
                self._places[".".join(parts[:count])] = folder.joinpath(*parts[:count])
            self._places.setdefault(".".join(parts), file)
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self.import_module, __getattr__=importlib.__getattribute__
        )
        sys.meta_path.insert(0, self)

    def holds(self, module: str) -> bool:
        return bool(top := module.partition(".")[0]) and top in self._places

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        private = f"{self._prefix}.{name}" if self.holds(name) else name
        return importlib.import_module(private, package)

    def find(self, reference: str) -> Any:
        """What `module:name` refers to."""
        module, _, name = reference.partition(":")
        return operator.attrgetter(name)(self.import_module(module))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        prefix, _, own = name.partition(".")
        if prefix != self._prefix or (place := self._places.get(own)) is None:
            return None
        is_package = place not in self._code
        file = place / "__init__.py" if is_package else place
        spec = ModuleSpec(name, self, origin=str(file))  # type: ignore[arg-type]
        spec.has_location, spec.submodule_search_locations = True, [] if is_package else None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        file = Path(str(module.__file__))
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        self.importing.append(file.name)
        try:
            exec(compile(self._code.get(file, b""), file, "exec", dont_inherit=True), vars(module))
        finally:
            self.importing.pop()

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if not level and self.holds(name):
            module = __import__(f"{self._prefix}.{name}", globals, locals, fromlist)
            return module if fromlist else self.import_module(name.partition(".")[0])
        module = __import__(name, globals, locals, fromlist, level)
        return self._importlib if module is importlib else module


def public_name(module: str) -> str:
    """The name that a module has outside the bundle."""
    return _PRIVATE.sub("", module)
