"""Read `features.json`, which gives the type and shape of each value in an RLDS episode."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from latentcache._util import limits
from latentcache._util.types import Array, Json
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.common import is_image
from latentcache.sources.io.array_source import TASK_NAMES
from latentcache.sources.io.json_files import parsing, read_json
from latentcache.sources.rlds.records import ValueList

STEPS = "steps/"
_TASK_NAMES = ("natural_language_instruction", *TASK_NAMES)


@dataclass(frozen=True, slots=True)
class Feature:
    """One value that every step has."""

    key: str
    """Its name in a record, such as `steps/observation/image`."""
    dtype: str
    shape: tuple[int, ...]
    encoding: str
    """`"image"` for a JPEG or PNG, and otherwise `"none"`, `"bytes"` or `"zlib"`."""

    def count(self, file: BinaryIO, values: ValueList) -> int:
        """Return the number of steps that have a value."""
        return len(self.rows(file, values) if self.encoding == "none" else values.items(file))

    def rows(self, file: BinaryIO, values: ValueList) -> Array:
        """Read a numeric feature as `[steps, ...]`."""
        dtype, size = np.dtype(self.dtype), math.prod(self.shape)
        if self.encoding == "none":
            flat = values.floats(file) if dtype.kind == "f" else values.integers(file)
        else:
            items, nbytes = values.items(file), size * dtype.itemsize
            limits.require_bytes(len(items) * nbytes, limits.READ_BYTES, self.key)
            content = b"".join([self._unpack(item.read(file), nbytes) for item in items])
            flat = np.frombuffer(content, dtype)
        if len(flat) % size:
            raise self._wrong_size()
        return flat.astype(dtype).reshape(-1, *self.shape)

    def _unpack(self, content: bytes, nbytes: int) -> bytes:
        if self.encoding == "zlib":
            content = zlib.decompressobj().decompress(content, nbytes + 1)
        if len(content) != nbytes:
            raise self._wrong_size()
        return content

    def _wrong_size(self) -> SourceError:
        return SourceError(f"its {self.key} does not have the shape {list(self.shape)}")


@dataclass
class Features:
    """A dataset's features, sorted by their use. The names have `.` for `/`, and no `steps`."""

    cameras: dict[str, Feature] = field(default_factory=dict)
    columns: dict[str, Feature] = field(default_factory=dict)
    task: str | None = None
    """The key of the task text, which each step or the whole episode has."""
    left_out: dict[str, str] = field(default_factory=dict)
    metadata: list[str] = field(default_factory=list)
    """The features that describe a whole episode."""

    def add(self, key: str, entry: Json) -> None:
        name = key.removeprefix(STEPS).replace("/", ".")
        tensor = entry.get("tensor") or entry.get("image") or {}
        is_text = "text" in entry or tensor.get("dtype") == "string"
        if is_text and self.task is None and key.rpartition("/")[2] in _TASK_NAMES:
            self.task = key
        elif not key.startswith(STEPS):
            self.metadata.append(key.rpartition("/")[2])
        elif is_text:
            self.left_out[name] = "it is text, and not the task"
        elif "classLabel" in entry:
            self.columns[name] = Feature(key, "int64", (), "none")
        elif not tensor:
            self.left_out[name] = "it is neither a tensor nor an image"
        else:
            shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
            encoding = "image" if "image" in entry else tensor.get("encoding") or "none"
            self._add_array(name, Feature(key, tensor["dtype"], shape, encoding))

    def _add_array(self, name: str, feature: Feature) -> None:
        is_encoded, shape = feature.encoding == "image", feature.shape
        if is_encoded or is_image(shape):
            if feature.dtype != "uint8" or not (is_encoded or shape[2:] == (3,)):
                self.left_out[name] = f"its images are {feature.dtype} {list(shape)}, and not RGB"
            elif names.is_depth(name):
                self.left_out[name] = names.NAMED_AS_DEPTH
            else:
                self.cameras[name] = feature
        elif min(shape, default=1) < 1:
            self.left_out[name] = "its rows are empty or differ in length"
        elif feature.dtype not in np.sctypeDict or np.dtype(feature.dtype).kind not in "biuf":
            self.left_out[name] = f"its type, {feature.dtype}, is not a plain number"
        else:
            self.columns[name] = feature


def read_features(file: Path) -> Features:
    features = Features()
    with parsing(file):
        for key, entry in _leaves(read_json(file), ""):
            features.add(key, entry)
    if not (features.cameras or features.columns):
        raise SourceError(
            f"{file} describes no `steps` with images or numbers, so this is a TensorFlow dataset "
            "but not RLDS. Name a dataset of episodes."
        )
    return features


def _leaves(entry: Json, key: str) -> Iterator[tuple[str, Json]]:
    """Yield each feature that is no dict of others, with its key in a record."""
    if key == STEPS:
        entry = entry["sequence"]["feature"]
    if "featuresDict" not in entry:
        yield key.removesuffix("/"), entry
        return
    for name, inner in sorted(entry["featuresDict"].get("features", {}).items()):
        yield from _leaves(inner, f"{key}{name}/")
