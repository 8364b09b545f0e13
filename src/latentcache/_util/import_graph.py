"""Collects the user's source files that a module needs, by reading its import statements.

Bundles and Ray workers use this to take the user's code to another machine.
"""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

from latentcache._util.hashing import files_under
from latentcache._util.paths import absolute
from latentcache.errors import UsageError


class SourceFiles:
    """A set of the user's files, with the names of the installed libraries that they import."""

    def __init__(self) -> None:
        self.files: dict[Path, bytes] = {}
        """The content of each file, by its path relative to the folder that it is imported from."""
        self.paths: list[Path] = []
        """Where each of `files` was read from."""
        self.libraries: set[str] = set()
        """The top-level names of the imported libraries, whose files are not collected."""
        self._roots = [Path.cwd()]
        """The folders in which modules are looked for before `sys.path`."""

    def add(self, module: Path | str) -> str:
        """Add a file or a named module, and all that it imports. Returns its module name."""
        if isinstance(module, str):
            if not self._add_module(module):
                raise UsageError(
                    f"There is no module {module!r}. Check the name, or give a path: file.py:name."
                )
            return module
        file = module.parent.resolve() / module.name
        root = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
        self._roots[:0] = root, file.parent
        parts = file.relative_to(root).with_suffix("").parts
        if len(parts) == 1 or not is_library(root, parts[0]):
            self._add_with_packages(root, parts)
        return ".".join(parts).removesuffix(".__init__")

    def add_files(self, paths: Iterable[str | Path], *, exclude: Path) -> None:
        """Add files and folders that no import statement names, except those under `exclude`."""
        for path in map(absolute, paths):
            path = path.parent.resolve() / path.name
            root = next((root for root in self._roots if path.is_relative_to(root)), None)
            if root is None or not path.exists():
                raise UsageError(
                    f"files names {path}, which does not exist under {self._roots[0]}. Name files "
                    "beside the policy's source."
                )
            for file in files_under(path):
                if not file.is_relative_to(exclude):
                    self._add_file(file, root)

    def local_root(self) -> Path | None:
        """Return a folder on this machine that has all the files unchanged, if there is one."""
        for root in self._roots if self.files else ():
            expected = {root / name: content for name, content in self.files.items()}
            if all(file.is_file() and file.read_bytes() == expected[file] for file in expected):
                return root
        return None

    def write(self, folder: Path) -> None:
        """Write the files into a folder. Any that it already holds must have the same content."""
        for name, content in self.files.items():
            if (target := folder / name).exists():
                _require_same(name, content, target.read_bytes())
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)

    def _add_module(self, name: str) -> bool:
        """Add a module, or note its library. Returns False if the module does not exist."""
        parts = name.split(".")
        if parts[0] in sys.stdlib_module_names:
            return True
        if (root := self._root_of(parts)) is None:
            return False
        if is_library(root, parts[0]):
            self.libraries.add(parts[0])
        else:
            self._add_with_packages(root, parts)
        return True

    def _root_of(self, parts: list[str]) -> Path | None:
        """Return the folder from which the module with these dotted parts would be imported.

        As in Python, a folder without `__init__.py` counts only if no other module has its name.
        """
        for root in self._roots:
            if not is_library(root, parts[0]) and _module_file(root / parts[0]):
                return root
        spec = None
        with suppress(ValueError, ImportError):
            spec = importlib.util.find_spec(parts[0])
        if spec and spec.origin:
            return Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
        locations = (spec and spec.submodule_search_locations) or ()
        roots = [*self._roots, *(Path(location).parent for location in locations)]
        paths = {root: root.joinpath(*parts) for root in roots}
        return next((r for r, path in paths.items() if _module_file(path) or path.is_dir()), None)

    def _add_with_packages(self, root: Path, parts: Iterable[str]) -> None:
        """Add a module's file, and the `__init__.py` of each package above it."""
        path = root
        for part in parts:
            path = path / part
            if file := _module_file(path):
                self._add_file(file, root)

    def _add_file(self, file: Path, root: Path) -> None:
        """Add one file, and then everything that it imports."""
        name = file.relative_to(root)
        content = file.read_bytes()
        if name in self.files:
            _require_same(name, content, self.files[name])
            return
        self.files[name] = content
        self.paths.append(file)
        for level, parts in _imports(content, file) if file.suffix == ".py" else ():
            if not level:
                self._add_module(".".join(parts))
            elif level <= len(name.parts):
                self._add_with_packages(root, [*name.parts[:-level], *parts])


def _require_same(name: Path, content: bytes, other: bytes) -> None:
    if content != other:
        raise UsageError(f"Two different files would both be {name} in one folder. Rename one.")


def is_library(root: Path, top: str) -> bool:
    """Return whether the package `top` in `root` is one that another machine must install."""
    return top == "latentcache" or top in sys.stdlib_module_names or _has_installs(root)


def is_installed(module: ModuleType | None) -> bool:
    """Return whether an imported module is built in or a library's, and so not the user's code."""
    if (file := getattr(module, "__file__", None)) is None:
        return module is not None
    parts = str(getattr(module, "__name__", "")).split(".")
    depth = len(parts) if Path(file).stem == "__init__" else len(parts) - 1
    return is_library(Path(file).absolute().parents[depth], parts[0])


def is_users(module: str) -> bool:
    """Return whether the module of this name is the user's code. A notebook's has no file."""
    return module == "__main__" or not is_installed(sys.modules.get(module))


@cache
def _has_installs(root: Path) -> bool:
    """Return whether pip has installed packages in this folder, as it has in site-packages."""
    return any(root.glob("*.dist-info"))


def _module_file(path: Path) -> Path | None:
    """Return `path/__init__.py` or else `path.py`, or None if neither exists."""
    return next(filter(Path.is_file, (path / "__init__.py", Path(f"{path}.py"))), None)


def _imports(content: bytes, file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each imported name that may be a module, as its number of leading dots and its parts.

    In `from a import b`, both `a` and `a.b` may be modules.
    """
    try:
        tree = ast.parse(content, file)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{file} is not valid Python: {error}. Correct it.") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = node.module.split(".") if node.module else []
            yield node.level, parts
            yield from ((node.level, [*parts, alias.name]) for alias in node.names)
