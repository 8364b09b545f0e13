"""Read episodes that are each a group of arrays, in HDF5 or `.npz` files."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources import Episode, EpisodeData, FramesInfo, Location, names
from latentcache.sources.base import SourceTraits, explain_read_errors
from latentcache.sources.common import check_fps, sample_episodes
from latentcache.sources.hdf5 import reader
from latentcache.sources.io.array_source import (
    EPISODE_TASK_NAMES,
    ArraySource,
    Swapped,
    episode_source,
)
from latentcache.sources.io.arrays import LazyArrays
from latentcache.sources.io.episode_columns import UsualRows
from latentcache.sources.io.npz import open_npz
from latentcache.sources.orientation import Orientation


class EpisodeGroup(NamedTuple):
    """The group of arrays that holds one episode, and what its file says about that episode."""

    name: str
    files: tuple[Path, ...]
    """The file to open. If the group is a link into another file, that file follows."""
    key: str
    """The path of the group within the file. It is `/` for a whole file."""
    length: int
    task: str | None = None
    splits: tuple[str, ...] = ()
    fault: str = ""


@contextmanager
def open_group(file: Path, key: str, skip: Collection[str]) -> Iterator[LazyArrays]:
    """Open the arrays of the group `key`, except the arrays and subgroups named in `skip`."""
    if names.is_npz(file.name):
        with open_npz(file) as arrays:
            yield {name: a for name, a in arrays.items() if name.partition("/")[0] not in skip}
    else:
        with reader.open_file(file) as root:
            yield reader.arrays_in(root[key], file, skip)


class GroupSource:
    """A source in which each episode is one group of arrays. No file stays open between reads.

    Args:
        format: The name of the format.
        path: The dataset's folder or file.
        groups: The episodes, in order.
        fps: The frame rate, if it is known.
        traits: What else is known of the dataset.
        skip: The arrays and subgroups to ignore in each group.
        bgr: The kinds of frames in which red and blue are swapped.
        check_rows: Whether an episode is bad if a column's length is unusual. That is needed if
            an episode's length is that of its cameras, which then cannot disagree with it.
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
        bgr: Swapped = (),
        check_rows: bool = False,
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
        self.encoded_cameras: set[str] = set()
        """The cameras whose frames are JPEGs or PNGs."""
        usual = UsualRows()
        for episode in sample_episodes(self.episodes):
            with suppress(SourceError), explain_read_errors(), self._open(episode) as opened:
                source, arrays = opened
                cameras.update(source.cameras)
                self.encoded_cameras.update(source.encoded_cameras)
                others = {k: a for k, a in arrays.items() if k.replace("/", ".") not in cameras}
                usual.add(others, episode.length, source.left_out)
        self._usual = usual if check_rows else UsualRows()
        self.cameras: Sequence[str] = sorted(cameras)
        self.left_out: Mapping[str, str] = {
            name: reason for name, reason in usual.left_out.items() if name not in cameras
        }

    def locate(self, episode: Episode, camera: str | None) -> Location:
        group = self._groups[episode.number]
        # The digest cache knows the frames of ALOHA and robomimic files by a flag.
        bgr = self._bgr if "raw" in self._bgr else bool(self._bgr)
        selector = (group.key, group.length, camera or group.task, bgr)
        shortfalls = {} if camera else self._usual.shortfalls
        return Location(group.files, (selector, shortfalls) if shortfalls else selector)

    def rows(self, episode: Episode) -> EpisodeData:
        task = self._groups[episode.number].task
        with self._open(episode) as (source, arrays):
            if source.cameras or not self.cameras:  # Otherwise its length is only a guess.
                self._usual.check(arrays, episode.length)
            data = source.rows(self._check_input(source, episode, None))
        return data._replace(tasks=[(0, task)]) if task else data

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        with self._open(episode) as (source, _):
            return source.probe(self._check_input(source, episode, camera), camera)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        with self._open(episode) as (source, _):
            yield from source.frames(self._check_input(source, episode, camera), camera)

    def orientations(self, episode: Episode, camera: str) -> Sequence[Orientation]:
        if camera not in self.encoded_cameras:
            return ()
        with self._open(episode) as (source, _):
            return source.orientations(self._check_input(source, episode, camera), camera)

    def close(self) -> None:
        """Do nothing, because no file stays open."""

    @contextmanager
    def _open(self, episode: Episode) -> Iterator[tuple[ArraySource, LazyArrays]]:
        """Open an episode's group. Yield a source that has only this episode, and its arrays."""
        group = self._groups[episode.number]
        with open_group(group.files[0], group.key, self._skip) as found:
            # A task text of one row holds for the whole episode, and is already in `group.task`.
            arrays = {
                key: array
                for key, array in found.items()
                if not (group.task and array.rows == 1 and key in EPISODE_TASK_NAMES)
            }
            yield episode_source(group.files[0], arrays, group.length, bgr=self._bgr), arrays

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
