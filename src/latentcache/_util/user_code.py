"""Finds, imports and runs the user's own code: encoder factories and the policies in bundles.

The user's modules are imported under private names. When such code says `import models`, it gets
the `models` in its own folder. The running program's `models` neither hides that module nor is
replaced by it.
"""

import builtins
import importlib
import itertools
import operator
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import latentcache
from latentcache._util.paths import absolute
from latentcache._util.signals import Terminated
from latentcache.errors import EncoderError, LatentCacheError

_PRIVATE = re.compile(r"_latentcache_private_\d+\.")
_numbers = itertools.count()


def parse_reference(
    written: str, error: type[LatentCacheError], where: str
) -> tuple[Path | str, str] | None:
    """Split `file.py:name` or `package.module:name` into the file or module, and the name.

    Returns None for any other text. If the file does not exist, raises `error` with a message
    that asks the user to check the path `where`, such as "before the colon".
    """
    module, _, name = written.rpartition(":")
    if module.endswith(".py") and name:
        if not os.path.isfile(file := absolute(module)):
            raise error(f"There is no file {file}. Check the path {where}.")
        return file, name
    return (module, name) if re.fullmatch(r"\w+(\.\w+)*", module) and name else None


class PrivateImporter:
    """Imports the modules in one folder under a private prefix, and writes no bytecode.

    It implements Python's finder and loader interfaces. Each module that it loads gets its own
    `__import__`, so imports inside functions stay private too.
    """

    importing: ClassVar[list[str]] = []
    """The names of the files whose top-level code is running now."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._prefix = folder, f"_latentcache_private_{next(_numbers)}"
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self.import_module, __getattr__=importlib.__getattribute__
        )
        sys.meta_path.insert(0, self)

    def holds(self, module: str) -> bool:
        """Return whether an import of `module` should come from this folder."""
        return bool(top := module.partition(".")[0]) and self._source_file(top) is not None

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        """Import a module from this folder if it is there, and otherwise in the usual way."""
        private = f"{self._prefix}.{name}" if self.holds(name) else name
        return importlib.import_module(private, package)

    def find(self, reference: str) -> Any:
        """Return the object that `module:name` refers to."""
        module, _, name = reference.partition(":")
        return operator.attrgetter(name)(self.import_module(module))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        prefix, _, public = name.partition(".")
        if prefix != self._prefix:
            return None
        if not public:
            return ModuleSpec(name, None, is_package=True)
        if (file := self._source_file(public)) is None:
            return None
        spec = ModuleSpec(name, self, origin=str(file))  # type: ignore[arg-type]
        spec.has_location = True
        spec.submodule_search_locations = [str(file.parent)] if file.stem == "__init__" else None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        file = Path(str(module.__file__))
        vars(module)["__builtins__"] = self._builtins()
        self.importing.append(file.name)
        try:
            # Always compiled afresh: cached bytecode misses an edit that keeps the file's size
            # and falls within the same second.
            exec(compile(self._read(file) or b"", file, "exec", dont_inherit=True), vars(module))
        finally:
            self.importing.pop()

    def _builtins(self) -> dict[str, Any]:
        return vars(builtins) | {"__import__": self._import}

    def _source_file(self, module: str) -> Path | None:
        """Return a module's file. A folder counts as a package even without `__init__.py`."""
        path = self._folder.joinpath(*module.split("."))
        package, plain = path / "__init__.py", Path(f"{path}.py")
        if self._read(package) is None and self._read(plain) is not None:
            return plain
        return package if self._is_folder(path) else None

    def _read(self, file: Path) -> bytes | None:
        return file.read_bytes() if os.path.isfile(file) else None

    def _is_folder(self, path: Path) -> bool:
        return os.path.isdir(path)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if not level and self.holds(name):
            module = __import__(f"{self._prefix}.{name}", globals, locals, fromlist)
            return module if fromlist else self.import_module(name.partition(".")[0])
        module = __import__(name, globals, locals, fromlist, level)
        return self._importlib if module is importlib else module


class BundleImporter(PrivateImporter):
    """Reads all source files at once, so a running policy is safe from a later export."""

    def __init__(self, folder: Path) -> None:
        self._code = {file: file.read_bytes() for file in folder.rglob("*.py")}
        self._folders = {parent for file in self._code for parent in file.parents}
        super().__init__(folder)

    def _read(self, file: Path) -> bytes | None:
        return self._code.get(file)

    def _is_folder(self, path: Path) -> bool:
        return path in self._folders


def public_name(module: str) -> str:
    """Remove the private prefix from a module's name, or from the names in a message."""
    return _PRIVATE.sub("", module)


@contextmanager
def explain_failure(
    doing: str,
    kind: type[LatentCacheError] = EncoderError,
    remedy: str = "Correct the encoder or its options, then run the command again.",
) -> Iterator[None]:
    """Turn an exception in the user's code into an error that names the file and the line."""
    try:
        yield
    except (LatentCacheError, Terminated):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = (sys.prefix, sys.base_prefix, *latentcache.__path__, "<")
        frame = next((f for f in frames[::-1] if not f.filename.startswith(libraries)), frames[-1])
        raise kind(
            f"{doing} failed at {frame.filename}:{frame.lineno} with {type(error).__name__}: "
            f"{public_name(str(error))}\n{remedy}"
        ) from error
