"""Read NumPy files, and the format that consists of them.

That format is a folder with a `frames.npy` of shape `[episodes, frames, height, width, 3]`, and
one more `.npy` file for each column.
"""

import math
import re
from pathlib import Path

import numpy as np

from latentcache._util import limits
from latentcache._util.export_records import exported_files
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import Source, explain_read_errors
from latentcache.sources.io import lfs
from latentcache.sources.io.array_source import ArraySource, camera_arrays
from latentcache.sources.io.arrays import LazyArray, LazyArrays
from latentcache.sources.io.npz import open_npz, read_header


def detect(path: Path) -> Source | None:
    """Open `path` if it is a `frames.npy`, or a folder that has one."""
    folder = path.parent if path.name == "frames.npy" else path
    frames_file = folder / "frames.npy"
    if not frames_file.is_file():
        return None
    shape = npy_shape(frames_file)
    if len(shape) != 5 or not camera_arrays({"frames": open_npy(frames_file, by_episode=True)}):
        raise SourceError(
            f"{frames_file} has shape {list(shape)}. Store it as [episodes, frames, height, "
            "width, 3], in uint8."
        )
    episodes, length = shape[:2]
    limits.require_count(episodes, limits.EPISODES, "episodes")
    arrays, left_out = open_npy_folder(folder, episodes, length)
    return ArraySource(
        format="frames-npy",
        path=folder,
        arrays=arrays,
        starts=[number * length for number in range(episodes)],
        lengths=[length] * episodes,
        left_out=left_out,
    )


def open_npy_folder(folder: Path, episodes: int, length: int) -> tuple[LazyArrays, dict[str, str]]:
    """Open the `.npy` files whose shape starts with `[episodes, length]`, or one row fewer.

    Return those arrays by name, and for each other file the reason why it is left out. Hidden
    files, latents, and files that `export` wrote are ignored.
    """
    arrays, left_out = {}, {}
    exported = exported_files(folder)
    for file in sorted(folder.glob("*.npy")):
        if file.name.startswith(".") or file.name in exported or _is_posterior(file):
            continue
        try:
            shape = npy_shape(file)
        except SourceError:
            damage = "it is truncated, or holds pickled objects"
            left_out[file.stem] = lfs.POINTER_CAUSE if lfs.is_pointer(file) else damage
            continue
        if shape[:2] in ((episodes, length), (episodes, length - 1)) and shape[1]:
            arrays[file.stem] = open_npy(file, by_episode=True)
        else:
            left_out[file.stem] = (
                f"its shape, {list(shape)}, starts with neither [{episodes}, {length}] "
                f"nor [{episodes}, {length - 1}]"
            )
    return arrays, left_out


def open_npy(file: Path, *, by_episode: bool) -> LazyArray:
    """Open a `.npy` file of shape `[rows, ...]`, or with `by_episode`, `[episodes, rows, ...]`.

    Either way, the result has a single axis of rows, in which the episodes follow one another.
    """
    mapped = _memory_map(file)
    row_axes = 2 if by_episode else 1
    outer_shape, row_shape = mapped.shape[:row_axes], mapped.shape[row_axes:]

    def fetch(start: int, stop: int) -> Array:
        if not mapped.flags.c_contiguous:
            return np.asarray(mapped[np.unravel_index(np.arange(start, stop), outer_shape)])
        # Read from the file, because pages read through the map would stay in this process's RAM.
        row_size = math.prod(row_shape)
        offset = mapped.offset + start * row_size * mapped.itemsize
        values = np.fromfile(file, mapped.dtype, (stop - start) * row_size, offset=offset)
        return values.reshape(stop - start, *row_shape)

    return LazyArray(
        rows=math.prod(outer_shape),
        shape=row_shape,
        dtype=mapped.dtype,
        fetch=fetch,
        files=lambda start, stop: (file,),
        episode_rows=outer_shape[1] if by_episode else None,
    )


def read_npz(file: Path) -> LazyArrays:
    """Read the arrays of an `.npz` file into memory, by the names that `open_npz` gives them."""
    with explain_read_errors(file), open_npz(file) as arrays:
        limits.require_bytes(sum(a.rows * a.row_bytes for a in arrays.values()), limits.READ_BYTES)
        return {
            name: array if array.fault else LazyArray.in_memory(array.fetch(0, array.rows), file)
            for name, array in arrays.items()
        }


def npy_shape(file: Path) -> tuple[int, ...]:
    return _memory_map(file).shape


def is_pickled(file: Path) -> bool:
    """Return whether a `.npy` file holds Python objects, which would have to be unpickled."""
    with file.open("rb") as opened:
        return read_header(opened)[2].hasobject


def _is_posterior(file: Path) -> bool:
    """Return whether a file holds the `mu` or `logvar` latents that some trainers keep here."""
    if not (match := re.fullmatch(r"(mu|logvar)(.*)", file.stem)):
        return False
    other_half = "logvar" if match[1] == "mu" else "mu"
    partners = (f"{other_half}{match[2]}.npy", f"latent_meta{match[2]}.json")
    return any(file.with_name(partner).exists() for partner in partners)


def _memory_map(file: Path) -> "np.memmap[tuple[int, ...], np.dtype[np.generic]]":
    try:
        return np.lib.format.open_memmap(file, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise SourceError(
            f"Cannot read {file} ({error}). It must be a whole .npy file of numbers: "
            "copy or save it again."
        ) from error
