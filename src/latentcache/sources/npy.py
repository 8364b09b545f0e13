"""A folder with `frames.npy`, `[episodes, frames, H, W, 3]`, and columns beside it."""

import math
import re
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from latentcache._util import limits
from latentcache._util.export_records import exported_files
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import Source, explain_read_errors
from latentcache.sources.io.array_source import ArraySource
from latentcache.sources.io.arrays import LazyArray, RawFrames

_FRAMES = "frames.npy"


def detect(path: Path) -> Source | None:
    folder = path.parent if path.name == _FRAMES else path
    if not (folder / _FRAMES).is_file():
        return None
    shape = npy_shape(folder / _FRAMES)
    if len(shape) != 5 or not RawFrames.fits(flat_npy(folder / _FRAMES, by_episode=True)):
        raise SourceError(
            f"{folder / _FRAMES} has shape {list(shape)}. Store it as [episodes, frames, height, "
            "width, 3], in uint8."
        )
    episodes, length = shape[:2]
    limits.require_count(episodes, limits.EPISODES, "episodes")
    arrays, left_out = read_folder(folder, episodes, length)
    return ArraySource(
        format="frames-npy",
        path=folder,
        arrays=arrays,
        starts=[number * length for number in range(episodes)],
        lengths=[length] * episodes,
        left_out=left_out,
    )


def read_folder(
    folder: Path, episodes: int, length: int
) -> tuple[dict[str, LazyArray], dict[str, str]]:
    """The arrays that have rows for such episodes, and why each other file is left out."""
    arrays, left_out = {}, {}
    exported = exported_files(folder)
    for file in sorted(folder.glob("*.npy")):
        if file.name.startswith(".") or file.name in exported or _is_latent(file):
            continue
        try:
            found = npy_shape(file)
        except SourceError:
            left_out[file.stem] = "it is truncated, or holds pickled objects"
            continue
        if found[:2] in ((episodes, length), (episodes, length - 1)) and found[1]:
            arrays[file.stem] = flat_npy(file, by_episode=True)
        else:
            left_out[file.stem] = (
                f"its shape, {list(found)}, starts with neither [{episodes}, {length}] "
                f"nor [{episodes}, {length - 1}]"
            )
    return arrays, left_out


def _is_latent(file: Path) -> bool:
    """Posteriors that a trainer keeps beside its frames are an output, not a column."""
    match = re.fullmatch(r"(mu|logvar)(.*)", file.stem)
    if match is None:
        return False
    partners = (
        f"{'logvar' if match[1] == 'mu' else 'mu'}{match[2]}.npy",
        f"latent_meta{match[2]}.json",
    )
    return any(file.with_name(partner).exists() for partner in partners)


def _map(file: Path) -> "np.memmap[tuple[int, ...], np.dtype[np.generic]]":
    try:
        return np.lib.format.open_memmap(file, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise SourceError(
            f"Cannot read {file} ({error}). It must be a whole .npy file of numbers: "
            "copy or save it again."
        ) from error


def is_pickled(file: Path) -> bool:
    with file.open("rb") as opened:
        return _read_header(opened)[2].hasobject


def read_npz(file: Path) -> dict[str, LazyArray]:
    """An array that was saved without a name takes the file's. Pickled ones are left out."""
    arrays = {}
    with explain_read_errors(file), zipfile.ZipFile(file) as archive:
        limits.require_bytes(sum(e.file_size for e in archive.infolist()), limits.READ_BYTES)
        for member in archive.namelist():
            with archive.open(member) as opened:
                shape, is_fortran, dtype = _read_header(opened)
                if shape and not dtype.hasobject:
                    values = np.frombuffer(opened.read(), dtype)
                    name = file.stem if member == "arr_0.npy" else member.removesuffix(".npy")
                    arrays[name] = LazyArray.of(
                        values.reshape(shape, order="F" if is_fortran else "C"), file
                    )
    return arrays


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    npy = np.lib.format
    is_short = npy.read_magic(file) == (1, 0)
    return npy.read_array_header_1_0(file) if is_short else npy.read_array_header_2_0(file)


def npy_shape(file: Path) -> tuple[int, ...]:
    return _map(file).shape


def flat_npy(file: Path, *, by_episode: bool) -> LazyArray:
    """Read rows from a file of `[rows, ...]`, or with `by_episode`, `[episodes, rows, ...]`."""
    mapped = _map(file)
    leading = 2 if by_episode else 1
    outer, shape, dtype = mapped.shape[:leading], mapped.shape[leading:], mapped.dtype

    def fetch(start: int, stop: int) -> Array:
        if not mapped.flags.c_contiguous:
            return np.asarray(mapped[np.unravel_index(np.arange(start, stop), outer)])
        # Plain reads, as pages read through the map would stay resident in this process.
        width = math.prod(shape)
        offset = mapped.offset + start * width * dtype.itemsize
        values = np.fromfile(file, dtype, (stop - start) * width, offset=offset)
        return values.reshape(stop - start, *shape)

    return LazyArray(
        rows=math.prod(outer),
        shape=shape,
        dtype=dtype,
        fetch=fetch,
        files=lambda start, stop: (file,),
        period=outer[1] if by_episode else None,
    )
