"""Stores the call that builds a policy or an encoder, with the files that its arguments name."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from latentcache._util.hashing import digest, file_digest, files_under
from latentcache._util.user_code import BundleImporter
from latentcache.bundle import serialization
from latentcache.bundle.checksums import path_inside
from latentcache.encoders.spec import as_json, as_path
from latentcache.errors import BundleError

# JSON cannot express a path in the bundle, a tuple, or a dict whose keys are not all text. Each is
# stored as a dict with just one of these keys.
_FILE, _TUPLE, _PAIRS = "<file>", "<tuple>", "<pairs>"
_SMALL_FILE_BYTES = 16 << 20
_CONVERTED_SUFFIX = ".converted.safetensors"
_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl", ".pickle")


@dataclass(frozen=True)
class FactoryCall:
    """A class or function with its keyword arguments. The attribute names are keys in JSON."""

    maker: str
    """The class or function, as `module:name`."""
    args: dict[str, Any]
    """The arguments, in the form in which JSON can hold them."""

    @classmethod
    def store(cls, maker: str, args: Mapping[str, Any], root: Path, *, all_files: bool) -> Self:
        """Record a call, and copy the files that `args` names into `root / "files"`.

        Without `all_files`, only weights, model folders and small files are copied. Any other
        path, such as that of a dataset or of a run's folder, is cut down to its last component.
        """
        return cls(maker, {name: _store(name, args[name], root, all_files) for name in args})

    @property
    def has_files(self) -> bool:
        """Whether any file was copied for the arguments."""
        return repr(_FILE) in repr(self.args)

    def run(self, importer: BundleImporter, root: Path) -> Any:
        """Make the call and return its result. `root` is the folder that `store` was given."""
        args = {name: _restore(value, root) for name, value in self.args.items()}
        factory = importer.find(self.maker)
        with _reading_converted_checkpoints():
            return factory(**args)


def _store(name: str, value: Any, root: Path, all_files: bool) -> Any:
    """Return the argument `name`, or a part of it, as JSON."""
    if isinstance(value, list | tuple):
        items = [_store(name, item, root, all_files) for item in value]
        return items if isinstance(value, list) else {_TUPLE: items}
    if isinstance(value, Mapping):
        pairs = [[as_json(name, key), _store(name, value[key], root, all_files)] for key in value]
        return dict(pairs) if all(isinstance(key, str) for key in value) else {_PAIRS: pairs}
    if (path := as_path(value)) is None:
        return as_json(name, value)
    if all_files or _belongs_to_a_model(path):
        return {_FILE: _copy_files(name, path, root).as_posix()}
    return path.name


def _copy_files(name: str, path: Path, root: Path) -> Path:
    """Copy a file or a folder into the bundle, and return its path relative to `root`.

    A bundle holds no pickle. One that `path` itself names is converted, and those in a folder are
    left out.
    """
    files = {file: file.relative_to(path.parent) for file in files_under(path) if file.is_file()}
    folder = Path("files", digest([(str(files[file]), file_digest(file)) for file in files])[:12])
    (root / folder).mkdir(parents=True, exist_ok=True)
    if _is_pickle(path):
        converted = folder / f"{path.stem}{_CONVERTED_SUFFIX}"
        _convert_checkpoint(name, path, root / converted)
        return converted
    for file, relative in files.items():
        if not _is_pickle(file):
            (root / folder / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, root / folder / relative)
    return folder / path.name


def _restore(value: Any, root: Path) -> Any:
    """Undo `_store`. A copied file becomes the absolute path of the copy."""
    if not isinstance(value, dict):
        return [_restore(item, root) for item in value] if isinstance(value, list) else value
    if value.keys() == {_FILE}:
        return str(path_inside(root, value[_FILE]))
    if value.keys() == {_TUPLE}:
        return tuple(_restore(value[_TUPLE], root))
    if value.keys() == {_PAIRS}:
        return dict(_restore(value[_PAIRS], root))
    return {key: _restore(item, root) for key, item in value.items()}


def _belongs_to_a_model(path: Path) -> bool:
    """Return whether `path` is a model folder, a file of weights, or small enough for a config."""
    if path.is_dir():
        return (path / "config.json").is_file() and any(path.glob("*.safetensors"))
    is_weights = path.suffix in (*_PICKLE_SUFFIXES, ".safetensors")
    return is_weights or path.stat().st_size < _SMALL_FILE_BYTES


def _is_pickle(path: Path) -> bool:
    if not (path.is_file() and path.suffix in _PICKLE_SUFFIXES):
        return False
    with path.open("rb") as file:
        # `torch.save` writes a zip archive, and a plain pickle begins with its protocol's opcode.
        return file.read(2).startswith((b"PK", b"\x80"))


def _convert_checkpoint(name: str, checkpoint: Path, target: Path) -> None:
    """Write the content of a torch checkpoint to `target` as safetensors."""
    try:
        serialization.write(target, torch.load(checkpoint, "cpu", weights_only=True))
    except OSError:
        raise
    except Exception as error:
        raise BundleError(
            f"The argument {name} names {checkpoint}, a pickle of more than tensors and plain "
            "values, and a bundle holds no pickle. Save just those with `torch.save`."
        ) from error


@contextmanager
def _reading_converted_checkpoints() -> Iterator[None]:
    """Let `torch.load` read converted checkpoints, which the user's code takes for pickles."""
    original: Callable[..., Any] = torch.load

    def load(f: Any, *args: Any, **options: Any) -> Any:
        name = os.fspath(f) if isinstance(f, os.PathLike) else getattr(f, "name", f)
        is_converted = isinstance(name, str) and name.endswith(_CONVERTED_SUFFIX)
        return serialization.read(Path(name)) if is_converted else original(f, *args, **options)

    torch.load = load
    try:
        yield
    finally:
        torch.load = original
