"""The user's source files that a module needs, found by reading its imports."""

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
    """Installed libraries are named, and not taken."""

    def __init__(self) -> None:
        self.files: dict[Path, bytes] = {}
        """Laid out by the modules' names."""
        self.libraries: set[str] = set()
        self._roots = [Path.cwd()]
        """Where modules are looked for first."""

    def add(self, module: Path | str) -> str:
        """Take a file, or a module by its name, and all that it imports. Returns its name."""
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
            self._take_package(root, parts)
        return ".".join(parts).removesuffix(".__init__")

    def add_files(self, paths: Iterable[str | Path], *, but: Path) -> None:
        """Take files and folders that no import statement names, less what lies under `but`."""
        for path in map(absolute, paths):
            path = path.parent.resolve() / path.name
            root = next((root for root in self._roots if path.is_relative_to(root)), None)
            if root is None or not path.exists():
                raise UsageError(
                    f"files names {path}, which does not exist under {self._roots[0]}. Name files "
                    "beside the policy's source."
                )
            for file in files_under(path):
                if not file.is_relative_to(but):
                    self._take(file, root)

    def home(self) -> Path | None:
        """A folder of this machine that holds them all as they are."""
        for root in self._roots if self.files else ():
            places = {root / name: content for name, content in self.files.items()}
            if all(file.is_file() and file.read_bytes() == places[file] for file in places):
                return root
        return None

    def write(self, folder: Path) -> None:
        """The folder may already hold some of them."""
        for name, content in self.files.items():
            if (target := folder / name).exists():
                _require_same(name, content, target.read_bytes())
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)

    def _add_module(self, name: str) -> bool:
        parts = name.split(".")
        if parts[0] in sys.stdlib_module_names:
            return True
        if (root := self._root_of(parts)) is None:
            return False
        if is_library(root, parts[0]):
            self.libraries.add(parts[0])
        else:
            self._take_package(root, parts)
        return True

    def _root_of(self, parts: list[str]) -> Path | None:
        """As in Python, a folder without `__init__.py` comes after every other kind of module."""
        for root in self._roots:
            if not is_library(root, parts[0]) and _file(root / parts[0]):
                return root
        spec = None
        with suppress(ValueError, ImportError):
            spec = importlib.util.find_spec(parts[0])
        if spec and spec.origin:
            return Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
        elsewhere = (Path(each).parent for each in (spec and spec.submodule_search_locations) or ())
        places = ((root, root.joinpath(*parts)) for root in (*self._roots, *elsewhere))
        return next((root for root, place in places if _file(place) or place.is_dir()), None)

    def _take_package(self, root: Path, parts: Iterable[str]) -> None:
        """The module, and the packages above it."""
        place = root
        for part in parts:
            if file := _file(place := place / part):
                self._take(file, root)

    def _take(self, file: Path, root: Path) -> None:
        name = file.relative_to(root)
        content = file.read_bytes()
        if name in self.files:
            return _require_same(name, content, self.files[name])
        self.files[name] = content
        for level, parts in _imports(content, file) if file.suffix == ".py" else ():
            if not level:
                self._add_module(".".join(parts))
            elif level <= len(name.parts):
                self._take_package(root, [*name.parts[:-level], *parts])
        return None


def _require_same(name: Path, content: bytes, other: bytes) -> None:
    if content != other:
        raise UsageError(f"Two different files would both be {name} in one folder. Rename one.")


def is_library(root: Path, top: str) -> bool:
    """Whether another machine is expected to install the package `top`, which lies in `root`."""
    return top == "latentcache" or top in sys.stdlib_module_names or _has_installs(root)


def is_installed(module: ModuleType | None) -> bool:
    if (file := getattr(module, "__file__", None)) is None:
        return module is not None
    parts = str(getattr(module, "__name__", "")).split(".")
    depth = len(parts) - (Path(file).stem != "__init__")
    return is_library(Path(file).absolute().parents[depth], parts[0])


@cache
def _has_installs(root: Path) -> bool:
    return any(root.glob("*.dist-info"))


def _file(place: Path) -> Path | None:
    return next(filter(Path.is_file, (place / "__init__.py", Path(f"{place}.py"))), None)


def _imports(content: bytes, file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the leading dots and the parts of every name that may be a module."""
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
