"""Zarr replay buffers, as Diffusion Policy writes them: `data/*` and `meta/episode_ends`."""

import itertools
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from latentcache._util import limits
from latentcache._util.hashing import stat_signature
from latentcache._util.plugins import import_extra
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.base import Source
from latentcache.sources.io.array_source import ArraySource
from latentcache.sources.io.arrays import LazyArray, RawFrames

_ENDS = "meta/episode_ends"
_DESCRIPTIONS = (".zarray", "zarr.json")
_DEEPEST = 6


def detect(path: Path) -> Source | None:
    if path.is_file():
        return _open_zip(path) if path.suffix.lower() == ".zip" else None
    if (path / _ENDS).is_dir():
        return _open(_FolderStore(path))
    found = [folder for folder in names.visible(path.glob("*.zarr")) if (folder / _ENDS).is_dir()]
    inner = names.only(found or names.visible(path.glob("*.zarr.zip")), path, "replay buffers")
    return detect(inner) if inner else None


class _FolderStore:
    """A buffer's files, by their keys."""

    prefix = opened = ""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.store: Any = path

    def has(self, key: str) -> bool:
        return (self.path / key).exists()

    def read(self, key: str) -> bytes:
        return limits.read_bytes(self.path / key, limits.DESCRIPTION_BYTES)

    def files(self, keys: list[str], *, required: bool) -> tuple[Path, ...]:
        return tuple(self.path / key for key in keys if required or self.has(key))

    def count(self, array: str) -> int:
        """How many chunks an array has stored."""
        return sum(
            _is_chunk(file.name) and file.is_file() for file in (self.path / array).rglob("*")
        )

    def arrays(self, group: str = "data") -> Iterator[str]:
        for key in (f"{group}/{inner.name}" for inner in (self.path / group).glob("*/")):
            if _description(self, key):
                yield key
            elif key.count("/") < _DEEPEST:
                yield from self.arrays(key)

    def close(self) -> None:
        pass


class _ZipStore(_FolderStore):
    def __init__(self, path: Path, prefix: str, sizes: dict[str, int], opened: str) -> None:
        from zarr.storage import ZipStore

        self.path, self.prefix, self.opened, self._sizes = path, prefix, opened, sizes
        self.store = ZipStore(path, mode="r")
        self._archive = zipfile.ZipFile(path)

    def has(self, key: str) -> bool:
        return key in self._sizes

    def read(self, key: str) -> bytes:
        limits.require_bytes(self._sizes[key], limits.DESCRIPTION_BYTES, key)
        return self._archive.read(self.prefix + key)

    def files(self, keys: list[str], *, required: bool) -> tuple[Path, ...]:
        if required and (absent := next((key for key in keys if not self.has(key)), None)):
            raise SourceError(f"{self.path.name} lacks the chunk {absent}")
        return (self.path,)

    def count(self, array: str) -> int:
        own = (key for key in self._sizes if key.startswith(f"{array}/"))
        return sum(_is_chunk(key.rpartition("/")[2]) for key in own)

    def arrays(self, group: str = "data") -> Iterator[str]:
        described = (key.rpartition("/")[0] for key in self._sizes if key.endswith(_DESCRIPTIONS))
        return (key for key in described if key.startswith("data/") and _description(self, key))

    def close(self) -> None:
        self._archive.close()
        if self.store._is_open:
            self.store.close()


def _open_zip(path: Path) -> Source | None:
    opened = stat_signature([path])
    with zipfile.ZipFile(path) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    marks = tuple(f"{_ENDS}/{name}" for name in _DESCRIPTIONS)
    # `zip -r` puts the buffer's folder in the archive, and zarr only what is in that.
    prefixes = {name.rpartition(_ENDS)[0] for name in sizes if name.endswith(marks)}
    if len(prefixes) != 1:
        return None
    limits.require_bytes(max(sizes.values()), limits.READ_BYTES, "a chunk")
    [prefix] = prefixes
    own = {name.removeprefix(prefix): n for name, n in sizes.items() if name.startswith(prefix)}
    with ExitStack() as on_error:
        on_error.callback((buffer := _ZipStore(path, prefix, own, opened)).close)
        source = _open(buffer)
        on_error.pop_all()
    return source


def _open(buffer: _FolderStore) -> Source:
    listing = _flat(buffer, _ENDS, _array(buffer, _ENDS))
    limits.require_count(listing.rows, limits.EPISODES, "episodes")
    ends = listing.read(0, listing.rows).astype(int).tolist() if listing.rows else []
    starts = [0, *ends][:-1]
    arrays, doubts = {}, []
    for key in sorted(buffer.arrays()):
        if (node := _array(buffer, key)).shape:
            arrays[name := key.removeprefix("data/")] = _flat(buffer, key, node)
            count = math.prod(_grid(node))
            if not RawFrames.fits(arrays[name]) and (absent := count - buffer.count(key)) > 0:
                doubts.append(
                    f"{name} lacks {absent:,} of its {count:,} chunks, which zarr reads as "
                    f"{node.fill_value}. If the copy is incomplete, fetch it again."
                )
    return ArraySource(
        format="zarr",
        path=buffer.path,
        arrays=arrays,
        doubts=doubts,
        starts=starts,
        lengths=[end - start for start, end in zip(starts, ends, strict=True)],
        opened=buffer.opened,
        close=buffer.close,
    )


def _description(buffer: _FolderStore, key: str) -> str | None:
    """The key of an array's own description. None for a group."""
    found = next(filter(buffer.has, (f"{key}/{name}" for name in _DESCRIPTIONS)), None)
    is_array = found and (found.endswith(".zarray") or b'"shape"' in buffer.read(found))
    return found if is_array else None


def _is_chunk(name: str) -> bool:
    return name[:1].isdigit() or name.startswith("c.")


def _array(buffer: _FolderStore, key: str) -> Any:
    import zarr

    if b"imagecodecs_" in buffer.read(_description(buffer, key) or f"{key}/.zarray"):
        user = f"Reading {key} in {buffer.path}"
        codecs = import_extra("imagecodecs.numcodecs", "imagecodecs", user, SourceError)
        codecs.register_codecs(verbose=False)
    return zarr.open_array(buffer.store, path=buffer.prefix + key, mode="r")


def _grid(array: Any) -> list[int]:
    """How many files lie along each axis."""
    sides = zip(array.shape, array.shards or array.chunks, strict=True)
    return [-(-side // chunk) for side, chunk in sides]


def _flat(buffer: _FolderStore, key: str, array: Any) -> LazyArray:
    stored, across = (array.shards or array.chunks)[0], list(map(range, _grid(array)[1:]))
    description = buffer.files([_description(buffer, key) or ""], required=True)
    encode: Callable[[tuple[int, ...]], str] = array.metadata.encode_chunk_key

    def require_few_chunks() -> None:
        limits.require_count(math.prod(map(len, across)), limits.CHUNKS, "chunks in a row")

    def files(start: int, stop: int) -> tuple[Path, ...]:
        require_few_chunks()
        places = itertools.product(range(start // stored, -(-stop // stored)), *across)
        keys = [f"{key}/{encode(place)}" for place in itertools.islice(places, limits.FRAMES + 1)]
        limits.require_count(len(keys), limits.FRAMES, "chunks or more in an episode")
        # Zarr leaves out a chunk that is all zeros, and reads an absent one as zeros. That is
        # normal for a column. For a camera it is far more likely a partial download.
        return *description, *buffer.files(keys, required=RawFrames.fits(flat))

    def fetch(start: int, stop: int) -> Array:
        require_few_chunks()
        nbytes = math.prod(array.chunks) * array.dtype.itemsize
        limits.require_bytes(nbytes, limits.READ_BYTES, "a chunk")
        rows: Array = array[start:stop]
        return rows

    flat = LazyArray(
        rows=array.shape[0],
        shape=array.shape[1:],
        dtype=array.dtype,
        fetch=fetch,
        files=files,
        chunk=array.chunks[0],
    )
    return flat
