"""Find and read HDF5 files: their datasets as arrays, and their groups as episodes.

In this module, a "dataset" is what HDF5 calls one: a single array in a file. h5py is imported
inside the functions, so that it is not loaded for a path without HDF5 files.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from latentcache._util import limits
from latentcache._util.export_records import exported_files
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources import Episode, EpisodeData, FramesInfo, Location, names
from latentcache.sources.base import SourceTraits, explain_read_errors
from latentcache.sources.common import check_fps, sample_episodes
from latentcache.sources.io.array_source import ArraySource, episode_source
from latentcache.sources.io.arrays import LazyArray, LazyArrays

_SUFFIXES = (".h5", ".hdf5")
_MAGIC_BYTES = b"\x89HDF\r\n\x1a\n"
_MAX_DEPTH = 4


def hdf5_files(path: Path, *, exported: bool = False) -> list[Path]:
    """Return `[path]` if it is an HDF5 file, or the HDF5 files in it if it is a folder.

    In a folder, `exported` chooses between the files that `export` wrote and all the others.
    """
    if path.is_file():
        with path.open("rb") as file:
            is_hdf5 = path.suffix.lower() in _SUFFIXES or file.read(8) == _MAGIC_BYTES
        return [path] if is_hdf5 else []
    files = names.visible_files(file for file in path.glob("*") if file.suffix.lower() in _SUFFIXES)
    exports = exported_files(path)
    return [file for file in files if (file.name in exports) == exported]


def open_file(path: Path) -> Any:
    import h5py
    import hdf5plugin  # noqa: F401  (registers Blosc and other compression filters)

    return h5py.File(path, "r")


def is_group(node: object) -> bool:
    import h5py

    return isinstance(node, h5py.Group)


def root_names(files: list[Path]) -> list[str]:
    """Return the names at the root of the first file that opens. A group's name ends with `/`."""
    for file in files:
        try:
            with open_file(file) as root:
                return [f"{name}/" if is_group(root.get(name)) else name for name in root]
        except OSError:
            if file == files[-1]:
                raise
    return []


def arrays_in(group: Any, file: Path, skip: Collection[str] = (), prefix: str = "") -> LazyArrays:
    """Return the datasets in a group of `file` and in its subgroups, by `prefix` and their path.

    Scalars are left out, and so are the datasets and groups whose paths are in `skip`.
    """
    arrays = {}
    # h5py's own `visit` would leave out links to datasets.
    for name in group:
        node = None if prefix + name in skip else group.get(name)
        if getattr(node, "shape", None):
            arrays[prefix + name] = _lazy_array(node, file)
        elif is_group(node) and prefix.count("/") < _MAX_DEPTH:
            arrays |= arrays_in(node, file, skip, f"{prefix}{name}/")
    return arrays


def read_list(dataset: Any) -> list[Any]:
    """Read a whole dataset that has at most one entry for each episode."""
    limits.require_count(dataset.size, limits.EPISODES, "episodes")
    return list(_lazy_array(dataset, Path()).read(0, len(dataset)).ravel()) if dataset.size else []


def episode_length(group: Any, file: Path, actions: str) -> int:
    """Return the number of rows in the dataset named `actions`, or else in the longest dataset."""
    if shape := getattr(group.get(actions), "shape", None):
        length = int(shape[0])
    else:
        length = max((array.rows for array in arrays_in(group, file).values()), default=0)
    limits.require_count(length, limits.FRAMES, "frames in an episode")
    return length


def _lazy_array(dataset: Any, file: Path) -> LazyArray:
    # A linked, virtual or external dataset keeps its bytes in other files, which can change while
    # this one does not.
    parts = dataset.virtual_sources() if dataset.is_virtual else []
    others = [file.parent / part.file_name for part in parts if part.file_name != "."]
    others += [Path(name).absolute() for name, _, _ in dataset.external or ()]
    files = tuple(dict.fromkeys([file, Path(dataset.file.filename), *others]))
    chunk_shape = dataset.chunks or (1,)

    def fetch(start: int, stop: int) -> Any:
        chunk_bytes = math.prod(chunk_shape) * dataset.dtype.itemsize
        limits.require_bytes(chunk_bytes, limits.READ_BYTES, "a chunk")
        return dataset[start:stop]

    return LazyArray(
        rows=dataset.shape[0],
        shape=dataset.shape[1:],
        dtype=dataset.dtype,
        fetch=fetch,
        files=lambda start, stop: files,
        chunk_rows=chunk_shape[0],
    )


class EpisodeGroup(NamedTuple):
    """The HDF5 group that holds one episode, and what its file says about that episode."""

    name: str
    files: tuple[Path, ...]
    """The file to open. If the group is a link into another file, that file follows."""
    key: str
    """The path of the group within the file."""
    length: int
    task: str | None = None
    splits: tuple[str, ...] = ()
    fault: str = ""


class GroupSource:
    """A source in which each episode is one HDF5 group. No file stays open between reads.

    `skip` has the datasets and subgroups to ignore in each group. `bgr` says whether red and blue
    are swapped in JPEG and PNG frames.
    """

    unit = "episode"
    doubts: Sequence[str] = ()

    def __init__(
        self,
        format: str,
        path: Path,
        groups: Sequence[EpisodeGroup],
        fps: float | None,
        traits: SourceTraits,
        *,
        skip: Collection[str],
        bgr: bool = False,
    ) -> None:
        self.format, self.path, self.traits = format, path, traits
        self.fps = check_fps(fps)
        self._skip, self._bgr = skip, bgr
        numbers = names.episode_numbers([group.name for group in groups])
        self._groups = dict(zip(numbers, groups, strict=True))
        self.episodes: Sequence[Episode] = [
            Episode(number, group.name, group.length, group.splits, group.fault)
            for number, group in self._groups.items()
        ]
        cameras: set[str] = set()
        left_out: dict[str, str] = {}
        for episode in sample_episodes(self.episodes):
            with suppress(SourceError), explain_read_errors(), self._open(episode) as source:
                cameras.update(source.cameras)
                left_out = {**source.left_out, **left_out}
        self.cameras: Sequence[str] = sorted(cameras)
        self.left_out: Mapping[str, str] = {n: r for n, r in left_out.items() if n not in cameras}

    def locate(self, episode: Episode, camera: str | None) -> Location:
        group = self._groups[episode.number]
        return Location(group.files, (group.key, group.length, camera or group.task, self._bgr))

    def rows(self, episode: Episode) -> EpisodeData:
        task = self._groups[episode.number].task
        with self._open(episode) as source:
            data = source.rows(self._check_input(source, episode, None))
        return data._replace(tasks=[(0, task)]) if task else data

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        with self._open(episode) as source:
            return source.probe(self._check_input(source, episode, camera), camera)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        with self._open(episode) as source:
            yield from source.frames(self._check_input(source, episode, camera), camera)

    def close(self) -> None:
        """Do nothing, because no file stays open."""

    @contextmanager
    def _open(self, episode: Episode) -> Iterator[ArraySource]:
        """Open an episode's group as a source that has only this episode."""
        group = self._groups[episode.number]
        with open_file(group.files[0]) as root:
            arrays = arrays_in(root[group.key], group.files[0], self._skip)
            yield episode_source(group.files[0], arrays, group.length, bgr=self._bgr)

    def _check_input(self, source: ArraySource, episode: Episode, camera: str | None) -> Episode:
        """Return the one episode of a `source` from `_open`, after checking the input to be read.

        The input must exist, and must be stored only in the files that `locate` returns. A
        change to any other file would go unnoticed.
        """
        if camera is not None and camera not in source.cameras:
            raise SourceError(source.left_out.get(camera, "the episode has no such frames"))
        files = source.locate(source.episodes[0], camera).files
        if others := set(files) - set(self._groups[episode.number].files):
            raise SourceError(
                f"it links to an array in {min(others).name}; link whole episodes, or copy it in"
            )
        return source.episodes[0]
