"""How a policy or an encoder is made again: a function, its arguments, and the files they name."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from latentcache._util.hashing import digest, file_digest, files_under
from latentcache._util.user_code import BundleImporter
from latentcache.bundle import serialization
from latentcache.bundle.checksums import inside
from latentcache.encoders.spec import as_json, as_path
from latentcache.errors import BundleError

_FILE, _TUPLE, _PAIRS = "<file>", "<tuple>", "<pairs>"
"""A dict of only one of these keys is a path in the bundle, a tuple, or a dict with other keys."""
_LARGEST_SIDE_FILE = 16 << 20
_CONVERTED = ".converted.safetensors"
_PICKLES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl", ".pickle")


@dataclass(frozen=True)
class FactoryCall:
    maker: str
    """`module:name`."""
    args: dict[str, Any]

    @classmethod
    def store(
        cls, maker: str, args: Mapping[str, Any], root: Path, *, all_files: bool
    ) -> "FactoryCall":
        """Without `all_files`, a path of data or of a run's folder keeps only its name."""
        return cls(maker, {name: _store(name, args[name], root, all_files) for name in args})

    @property
    def has_files(self) -> bool:
        return repr(_FILE) in repr(self.args)

    def make(self, runtime: BundleImporter, root: Path) -> Any:
        args = {name: _locate(value, root) for name, value in self.args.items()}
        maker = runtime.find(self.maker)
        with _reading_converted_checkpoints():
            return maker(**args)


def _store(name: str, value: Any, root: Path, all_files: bool) -> Any:
    if isinstance(value, list | tuple):
        items = [_store(name, item, root, all_files) for item in value]
        return items if isinstance(value, list) else {_TUPLE: items}
    if isinstance(value, Mapping):
        pairs = [[as_json(name, key), _store(name, value[key], root, all_files)] for key in value]
        return dict(pairs) if all(isinstance(key, str) for key in value) else {_PAIRS: pairs}
    if (path := as_path(value)) is None:
        return as_json(name, value)
    if not (all_files or _is_of_a_model(path)):
        return path.name
    files = {f: f.relative_to(path.parent) for f in files_under(path) if f.is_file()}
    folder = Path("files", digest([(str(own), file_digest(f)) for f, own in files.items()])[:12])
    (root / folder).mkdir(parents=True, exist_ok=True)
    if _is_pickle(path):
        _convert(name, path, root / (place := folder / f"{path.stem}{_CONVERTED}"))
        return {_FILE: place.as_posix()}
    for file, own in files.items():
        if not _is_pickle(file):
            (root / folder / own).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, root / folder / own)
    return {_FILE: (folder / path.name).as_posix()}


def _locate(value: Any, root: Path) -> Any:
    if isinstance(value, dict) and value.keys() == {_FILE}:
        return str(inside(root, value[_FILE]))
    if isinstance(value, dict) and len(value) == 1 and value.keys() & {_TUPLE, _PAIRS}:
        [items] = value.values()
        return (tuple if _TUPLE in value else dict)(_locate(items, root))
    if isinstance(value, dict):
        return {key: _locate(item, root) for key, item in value.items()}
    return [_locate(item, root) for item in value] if isinstance(value, list) else value


def _is_of_a_model(path: Path) -> bool:
    if path.is_dir():
        return (path / "config.json").is_file() and any(path.glob("*.safetensors"))
    return path.suffix in (*_PICKLES, ".safetensors") or path.stat().st_size < _LARGEST_SIDE_FILE


def _is_pickle(path: Path) -> bool:
    if not (path.is_file() and path.suffix in _PICKLES):
        return False
    with path.open("rb") as file:
        return file.read(2).startswith((b"PK", b"\x80"))


def _convert(name: str, checkpoint: Path, target: Path) -> None:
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
    """The user's code calls `torch.load` on its argument, which is no longer a pickle."""
    original: Callable[..., Any] = torch.load

    def load(f: Any, *args: Any, **options: Any) -> Any:
        name = os.fspath(f) if isinstance(f, os.PathLike) else getattr(f, "name", f)
        is_ours = isinstance(name, str) and name.endswith(_CONVERTED)
        return serialization.read(Path(name)) if is_ours else original(f, *args, **options)

    torch.load = load
    try:
        yield
    finally:
        torch.load = original
