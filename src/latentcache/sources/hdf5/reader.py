"""An HDF5 file's datasets as arrays, and its groups as episodes."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import hdf5plugin  # noqa: F401  (registers Blosc and other filters)

from latentcache._util import limits
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.base import (
    Episode,
    EpisodeData,
    FramesInfo,
    Location,
    SourceTraits,
    explain_read_errors,
    read_fps,
    some_of,
)
from latentcache.sources.io.array_source import ArraySource, one_episode
from latentcache.sources.io.arrays import LazyArray

_DEEPEST = 4


def open_file(path: Path) -> Any:
    return h5py.File(path, "r")


def is_group(node: object) -> bool:
    return isinstance(node, h5py.Group)


def arrays_in(group: Any, path: Path, skip: Collection[str] = ()) -> dict[str, LazyArray]:
    def datasets(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        """Follows links to datasets, which h5py's own walk leaves out."""
        for name in group:
            node = None if prefix + name in skip else group.get(name)
            if isinstance(node, h5py.Dataset) and node.shape:
                yield prefix + name, node
            elif is_group(node) and prefix.count("/") < _DEEPEST:
                yield from datasets(node, f"{prefix}{name}/")

    return {name: _flat(path, node) for name, node in datasets(group, "")}


def read_listing(dataset: Any) -> list[Any]:
    """A dataset with an entry for each episode."""
    limits.require_count(dataset.size, limits.EPISODES, "episodes")
    return list(_flat(Path(), dataset).read(0, len(dataset)).ravel()) if dataset.size else []


def _flat(path: Path, dataset: Any) -> LazyArray:
    # The bytes may lie in other files, which can change while this one does not.
    pieces = dataset.virtual_sources() if dataset.is_virtual else []
    others = [path.parent / piece.file_name for piece in pieces if piece.file_name != "."]
    others += [Path(name).absolute() for name, _, _ in dataset.external or ()]
    files = tuple(dict.fromkeys([path, Path(dataset.file.filename), *others]))
    chunks = dataset.chunks or (1,)

    def fetch(start: int, stop: int) -> Array:
        nbytes = math.prod(chunks) * dataset.dtype.itemsize
        limits.require_bytes(nbytes, limits.READ_BYTES, "a chunk")
        rows: Array = dataset[start:stop]
        return rows

    return LazyArray(
        rows=dataset.shape[0],
        shape=dataset.shape[1:],
        dtype=dataset.dtype,
        fetch=fetch,
        files=lambda start, stop: files,
        chunk=chunks[0],
    )


class EpisodeGroup(NamedTuple):
    """Where an episode lies, and what its file says of it."""

    name: str
    files: tuple[Path, ...]
    """The file to open, and then any that its group is linked to."""
    group: str
    length: int
    task: str | None = None
    splits: tuple[str, ...] = ()
    fault: str = ""


def count_steps(group: Any, file: Path, actions: str) -> int:
    """As many as there are actions, or without those, rows in the longest array."""
    if getattr(node := group.get(actions), "shape", None):
        length = int(node.shape[0])
    else:
        length = max((array.rows for array in arrays_in(group, file).values()), default=0)
    limits.require_count(length, limits.FRAMES, "frames in an episode")
    return length


class GroupSource:
    unit = "episode"
    doubts: Sequence[str] = ()

    def __init__(
        self,
        *,
        format: str,
        path: Path,
        takes: Sequence[EpisodeGroup],
        fps: float | None,
        skip: Collection[str],
        traits: SourceTraits,
        bgr: bool = False,
    ) -> None:
        self.format, self.path, self.fps, self.traits = format, path, read_fps(fps), traits
        self._skip, self._bgr = skip, bgr
        self._takes = dict(zip(names.numbers([take.name for take in takes]), takes, strict=True))
        self.episodes: Sequence[Episode] = [
            Episode(number, take.name, take.length, take.splits, take.fault)
            for number, take in self._takes.items()
        ]
        cameras: set[str] = set()
        left_out: dict[str, str] = {}
        for episode in some_of(self.episodes):
            with suppress(SourceError), explain_read_errors(), self._open(episode) as own:
                cameras.update(own.cameras)
                left_out = {**own.left_out, **left_out}
        self.cameras: Sequence[str] = sorted(cameras)
        self.left_out: Mapping[str, str] = {n: r for n, r in left_out.items() if n not in cameras}

    def locate(self, episode: Episode, camera: str | None) -> Location:
        take = self._takes[episode.number]
        return Location(take.files, (take.group, take.length, camera or take.task, self._bgr))

    def rows(self, episode: Episode) -> EpisodeData:
        task = self._takes[episode.number].task
        with self._open(episode) as own:
            rows = own.rows(self._watched(own, episode, None))
        return rows._replace(tasks=[(0, task)]) if task else rows

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        with self._open(episode) as own:
            return own.probe(self._watched(own, episode, camera), camera)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        with self._open(episode) as own:
            yield from own.frames(self._watched(own, episode, camera), camera)

    def close(self) -> None:
        pass

    @contextmanager
    def _open(self, episode: Episode) -> Iterator[ArraySource]:
        take = self._takes[episode.number]
        with open_file(take.files[0]) as root:
            arrays = arrays_in(root[take.group], take.files[0], self._skip)
            yield one_episode(take.files[0], arrays, take.length, bgr=self._bgr)

    def _watched(self, own: ArraySource, episode: Episode, camera: str | None) -> Episode:
        """The episode as `own` knows it, if it lies in files whose changes will be noticed."""
        if camera is not None and camera not in own.cameras:
            raise SourceError(own.left_out.get(camera, "the episode has no such frames"))
        files = own.locate(own.episodes[0], camera).files
        if others := set(files) - set(self._takes[episode.number].files):
            raise SourceError(
                f"it links to an array in {min(others).name}; link whole episodes, or copy it in"
            )
        return own.episodes[0]
