"""Read a zarr replay buffer, as Diffusion Policy writes it, from a folder or a zip file.

Each array under `data/` has the rows of all episodes. `meta/episode_ends` has the row at which
each episode ends. A "key" here is the path of an array or a file within the buffer.
"""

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
from latentcache.errors import SourceError
from latentcache.sources import Source
from latentcache.sources.io.array_source import ArraySource
from latentcache.sources.io.arrays import LazyArray, RawFrames
from latentcache.sources.names import at_most_one, visible_files

_EPISODE_ENDS = "meta/episode_ends"
_METADATA_FILES = (".zarray", "zarr.json")
"""The name of an array's metadata file in zarr format 2, and in format 3."""
_MAX_DEPTH = 6


def detect(path: Path) -> Source | None:
    """Open `path` if it is a replay buffer, or a folder that contains one."""
    if path.is_file():
        return _open_zip(path) if path.suffix.lower() == ".zip" else None
    if (path / _EPISODE_ENDS).is_dir():
        return _open_buffer(_FolderBuffer(path))
    folders = [f for f in visible_files(path.glob("*.zarr")) if (f / _EPISODE_ENDS).is_dir()]
    inner = at_most_one(folders or visible_files(path.glob("*.zarr.zip")), path, "replay buffers")
    return detect(inner) if inner else None


class _FolderBuffer:
    """The files of a replay buffer that is a folder."""

    prefix = ""
    """The buffer's folder within `store`."""
    signature = ""
    """The `stat_signature` of the file that is kept open, if there is one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.store: Any = path
        """What `zarr.open_array` takes as its store."""

    def has(self, key: str) -> bool:
        return (self.path / key).exists()

    def read_metadata(self, key: str) -> bytes:
        return limits.read_bytes(self.path / key, limits.DESCRIPTION_BYTES)

    def files(self, keys: list[str], *, required: bool) -> tuple[Path, ...]:
        """Return the files that hold `keys`. A missing key is skipped unless it is `required`."""
        return tuple(self.path / key for key in keys if required or self.has(key))

    def count_chunks(self, key: str) -> int:
        """Return how many of an array's chunks are stored."""
        return sum(_is_chunk(file.name) and file.is_file() for file in (self.path / key).rglob("*"))

    def array_keys(self, group: str = "data") -> Iterator[str]:
        """Yield the key of each array in a group and its subgroups."""
        for key in (f"{group}/{inner.name}" for inner in (self.path / group).glob("*/")):
            if _metadata_key(self, key):
                yield key
            elif key.count("/") < _MAX_DEPTH:
                yield from self.array_keys(key)

    def close(self) -> None:
        """Do nothing, because a folder keeps no file open."""


class _ZipBuffer(_FolderBuffer):
    """The files of a replay buffer in a zip file. `sizes` has the bytes of each, by its key."""

    def __init__(self, path: Path, prefix: str, sizes: dict[str, int], signature: str) -> None:
        from zarr.storage import ZipStore

        self.path, self.prefix, self._sizes, self.signature = path, prefix, sizes, signature
        self.store = ZipStore(path, mode="r")
        self._archive = zipfile.ZipFile(path)

    def has(self, key: str) -> bool:
        return key in self._sizes

    def read_metadata(self, key: str) -> bytes:
        limits.require_bytes(self._sizes[key], limits.DESCRIPTION_BYTES, key)
        return self._archive.read(self.prefix + key)

    def files(self, keys: list[str], *, required: bool) -> tuple[Path, ...]:
        if required and (missing := next((key for key in keys if not self.has(key)), None)):
            raise SourceError(f"{self.path.name} lacks the chunk {missing}")
        return (self.path,)

    def count_chunks(self, key: str) -> int:
        inside = (name for name in self._sizes if name.startswith(f"{key}/"))
        return sum(_is_chunk(name.rpartition("/")[2]) for name in inside)

    def array_keys(self, group: str = "data") -> Iterator[str]:
        nodes = (key.rpartition("/")[0] for key in self._sizes if key.endswith(_METADATA_FILES))
        return (key for key in nodes if key.startswith(f"{group}/") and _metadata_key(self, key))

    def close(self) -> None:
        self._archive.close()
        if self.store._is_open:
            self.store.close()


def _open_zip(path: Path) -> Source | None:
    """Open a zip file if it holds exactly one replay buffer."""
    signature = stat_signature([path])
    with zipfile.ZipFile(path) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    markers = tuple(f"{_EPISODE_ENDS}/{name}" for name in _METADATA_FILES)
    # `zip -r` puts the buffer's folder in the archive, whereas zarr puts only its content there.
    prefixes = {name.rpartition(_EPISODE_ENDS)[0] for name in sizes if name.endswith(markers)}
    if len(prefixes) != 1:
        return None
    limits.require_bytes(max(sizes.values()), limits.READ_BYTES, "a chunk")
    [prefix] = prefixes
    sizes = {name.removeprefix(prefix): n for name, n in sizes.items() if name.startswith(prefix)}
    buffer = _ZipBuffer(path, prefix, sizes, signature)
    with ExitStack() as on_error:
        on_error.callback(buffer.close)
        source = _open_buffer(buffer)
        on_error.pop_all()
    return source


def _open_buffer(buffer: _FolderBuffer) -> Source:
    ends_array = _lazy_array(buffer, _EPISODE_ENDS, _open_array(buffer, _EPISODE_ENDS))
    limits.require_count(ends_array.rows, limits.EPISODES, "episodes")
    ends = ends_array.read(0, ends_array.rows).astype(int).tolist() if ends_array.rows else []
    starts = [0, *ends][:-1]
    arrays, doubts = {}, []
    for key in sorted(buffer.array_keys()):
        name, array = key.removeprefix("data/"), _open_array(buffer, key)
        if not array.shape:
            continue
        arrays[name] = _lazy_array(buffer, key, array)
        chunks = math.prod(_chunk_grid(array))
        # A camera's missing chunk needs no warning, because it makes its episodes bad.
        if not RawFrames.fits(arrays[name]) and (missing := chunks - buffer.count_chunks(key)) > 0:
            doubts.append(
                f"{name} lacks {missing:,} of its {chunks:,} chunks, which zarr reads as "
                f"{array.fill_value}. If the copy is incomplete, fetch it again."
            )
    return ArraySource(
        format="zarr",
        path=buffer.path,
        arrays=arrays,
        doubts=doubts,
        starts=starts,
        lengths=[end - start for start, end in zip(starts, ends, strict=True)],
        opened=buffer.signature,
        close=buffer.close,
    )


def _metadata_key(buffer: _FolderBuffer, key: str) -> str | None:
    """Return the key of an array's metadata file, or None if `key` is not an array."""
    found = next(filter(buffer.has, (f"{key}/{name}" for name in _METADATA_FILES)), None)
    # In format 3, a group has a `zarr.json` too, but one without a shape.
    is_array = found and (found.endswith(".zarray") or b'"shape"' in buffer.read_metadata(found))
    return found if is_array else None


def _is_chunk(file_name: str) -> bool:
    return file_name[:1].isdigit() or file_name.startswith("c.")


def _open_array(buffer: _FolderBuffer, key: str) -> Any:
    """Open a zarr array, first registering the `imagecodecs` codecs if it uses one."""
    import zarr

    if b"imagecodecs_" in buffer.read_metadata(_metadata_key(buffer, key) or f"{key}/.zarray"):
        purpose = f"Reading {key} in {buffer.path}"
        codecs = import_extra("imagecodecs.numcodecs", "imagecodecs", purpose, SourceError)
        codecs.register_codecs(verbose=False)
    return zarr.open_array(buffer.store, path=buffer.prefix + key, mode="r")


def _chunk_grid(array: Any) -> list[int]:
    """Return the number of chunk files along each axis of a zarr array."""
    sides = zip(array.shape, array.shards or array.chunks, strict=True)
    return [-(-side // chunk) for side, chunk in sides]


def _lazy_array(buffer: _FolderBuffer, key: str, array: Any) -> LazyArray:
    """Wrap the zarr array at `key`, so that it also tells which files hold which rows."""
    rows_per_file = (array.shards or array.chunks)[0]
    other_axes = [range(chunks) for chunks in _chunk_grid(array)[1:]]
    chunks_per_row = math.prod(axis.stop for axis in other_axes)
    metadata_files = buffer.files([_metadata_key(buffer, key) or ""], required=True)
    chunk_name: Callable[[tuple[int, ...]], str] = array.metadata.encode_chunk_key

    def files(start: int, stop: int) -> tuple[Path, ...]:
        limits.require_count(chunks_per_row, limits.CHUNKS, "chunks in a row")
        first_axis = range(start // rows_per_file, -(-stop // rows_per_file))
        indices = itertools.islice(itertools.product(first_axis, *other_axes), limits.FRAMES + 1)
        keys = [f"{key}/{chunk_name(index)}" for index in indices]
        limits.require_count(len(keys), limits.FRAMES, "chunks or more in an episode")
        # Zarr does not store a chunk that is all zeros, and reads a missing one as zeros. That is
        # normal for a column. For a camera, an incomplete download is far more likely.
        return *metadata_files, *buffer.files(keys, required=RawFrames.fits(lazy))

    def fetch(start: int, stop: int) -> Any:
        limits.require_count(chunks_per_row, limits.CHUNKS, "chunks in a row")
        chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
        limits.require_bytes(chunk_bytes, limits.READ_BYTES, "a chunk")
        return array[start:stop]

    lazy = LazyArray(
        rows=array.shape[0],
        shape=array.shape[1:],
        dtype=array.dtype,
        fetch=fetch,
        files=files,
        chunk_rows=array.chunks[0],
    )
    return lazy
