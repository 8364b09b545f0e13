"""Hides the exporting machine's files and the network from a bundle's code.

The process that replays a new bundle does this, to fail as a robot would if the code needs
something that the bundle lacks. It finds mistakes, and is no defence against hostile code.
"""

import errno
import functools
import os
import pkgutil
import site
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import latentcache

_SYSTEM_FOLDERS = ("/etc", "/lib", "/proc", "/sys", "/usr/lib", "/usr/local/cuda", "/usr/share")
_NATIVE_READERS = (
    "torch:UntypedStorage.from_file",
    "torch:jit.load",
    "safetensors.numpy:load_file",
)
"""Functions that open a file without Python's `open`. safetensors reads tensors with the first."""


class Confinement:
    """Decides what the code of the bundle at `root` may open."""

    def __init__(self, root: Path) -> None:
        self._root = root
        with_packages = (entry for entry in sys.path if any(Path(entry).glob("*.dist-info")))
        installed = sys.prefix, sys.base_prefix, site.getusersitepackages(), *with_packages
        folders = str(root), os.curdir, *installed, *latentcache.__path__, *_SYSTEM_FOLDERS
        self._readable = [os.path.abspath(folder) for folder in folders]
        self._importable = [os.path.abspath(entry) for entry in sys.path]

    def install(self) -> None:
        """Apply it for the rest of this process."""
        for reference in _NATIVE_READERS:
            module, _, path = reference.partition(":")
            owner, _, name = path.rpartition(".")
            holder = pkgutil.resolve_name(f"{module}:{owner}")
            setattr(holder, name, self._checked(getattr(holder, name)))
        sys.addaudithook(self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
            self._require_readable(args[0])
        elif event == "socket.getaddrinfo" and self._is_called_by_bundle():
            raise OSError(errno.ENETUNREACH, "A bundle must load without the network", args[0])

    def _checked(self, read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def checked(*args: Any, **options: Any) -> Any:
            self._require_readable(next(iter((*args, *options.values())), None))
            return read(*args, **options)

        return checked

    def _require_readable(self, file: object) -> None:
        if not isinstance(file, str | bytes | os.PathLike):
            return
        path = Path(os.path.abspath(os.fsdecode(file)))
        folders = self._readable + (self._importable if path.suffix in (".py", ".pyc") else [])
        is_outside = not any(map(path.is_relative_to, folders)) and path.is_file()
        if is_outside and self._is_called_by_bundle():
            raise FileNotFoundError(
                errno.ENOENT, "A robot lacks files outside the bundle", str(path)
            )

    def _is_called_by_bundle(self) -> bool:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        return any(Path(file).is_relative_to(self._root) for file in files)
