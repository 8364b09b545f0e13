"""A folder's videos or images as a source, with the arrays and texts that lie beside them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from latentcache import limits, text
from latentcache.errors import SourceError
from latentcache.hashing import stamp
from latentcache.sources import names
from latentcache.sources.arrays import ArraySource, one_episode
from latentcache.sources.base import (
    Array,
    Episode,
    Footage,
    Location,
    Reel,
    Rows,
    Unverifiable,
    explain_read_errors,
)
from latentcache.sources.flat import Flat
from latentcache.sources.folders.naming import Arrangement, Shot
from latentcache.sources.jsonfiles import parsing, read_text
from latentcache.sources.npy import flat_npy, is_pickled, read_npz
from latentcache.sources.reels import ImageReel, VideoReel
from latentcache.sources.video import VideoReader, measure_video

_TASK_FILES = ("task.txt", "instruction.txt")
_OF_ONE_FRAME = re.compile(r"^[0-9]+$|[0-9]{3}")


class Shelf:
    """The files by camera and episode number."""

    def __init__(self, root: Path, arranged: Arrangement, *, counted: bool) -> None:
        listed = names.in_natural_order({shot.episode for shot in arranged.shots})
        self.numbers = dict(zip(listed, names.numbers(listed), strict=True))
        self.shots: dict[str, dict[int, list[Shot]]] = {}
        for shot in sorted(arranged.shots):
            own = self.shots.setdefault(shot.camera, {})
            own.setdefault(self.numbers[shot.episode], []).append(shot)
        self.left_out = dict.fromkeys(filter(names.is_depth, self.shots), names.NAMED_AS_DEPTH)
        self.shots = {c: own for c, own in sorted(self.shots.items()) if c not in self.left_out}
        self.doubts = [
            f"{text.count(len(arranged.others), 'file')}, such as {example}, fit no episode and "
            "camera. --source-arg pattern=... says which files to read."
            for example in arranged.others[:1]
        ]
        self.reader = VideoReader()
        firsts = {n: min(own[0].frame for own in self.of(n)) for n in self._filmed()}
        self.reels: dict[str, Reel] = {}
        for camera, own in self.shots.items():
            if arranged.is_video:
                files = {number: root / _only(root, shots) for number, shots in own.items()}
                self.reels[camera] = VideoReel(camera, self.reader, files)
            else:
                series = {
                    n: [(shot.frame, shot.file) for shot in shots] for n, shots in own.items()
                }
                self.reels[camera] = ImageReel(root, series, firsts if counted else None)

    def of(self, number: int) -> list[list[Shot]]:
        """An episode's files, for each camera that has some."""
        return [own[number] for own in self.shots.values() if number in own]

    def _filmed(self) -> set[int]:
        return {number for own in self.shots.values() for number in own}


def _only(root: Path, shots: Sequence[Shot]) -> str:
    if len(shots) > 1:
        raise SourceError(
            f"In {root}, {shots[0].file} and {shots[1].file} are of one episode and camera. Remove "
            "one, or give a --source-arg pattern=... that tells them apart."
        )
    return shots[0].file


class FolderSource:
    unit = "episode"

    def __init__(
        self, path: Path, arranged: Arrangement, fps: float | None, task: object, *, counted: bool
    ) -> None:
        self.format, self.path = "videos" if arranged.is_video else "images", path
        self._root = path if path.is_dir() else path.parent
        self._shelf = shelf = Shelf(self._root, arranged, counted=counted)
        self._task = "" if task is None else str(task)
        self._rates: Counter[float] = Counter()
        self.episodes: Sequence[Episode] = [
            self._measure(name, number, arranged.is_video) for name, number in shelf.numbers.items()
        ]
        self.cameras: Sequence[str] = list(shelf.reels)
        self.fps = fps or next((rate for rate, _ in self._rates.most_common(1)), None)
        self.doubts: Sequence[str] = shelf.doubts
        if not fps and any(not math.isclose(r, self.fps or 0, rel_tol=0.02) for r in self._rates):
            span = f"{min(self._rates):g} to {max(self._rates):g}"
            doubt = f"The videos run at {span} fps, so a window spans more time in some."
            self.doubts = [*self.doubts, f"{doubt} Encode them again at one rate."]
        self.left_out: Mapping[str, str] = shelf.left_out
        for first in [episode for episode in self.episodes if episode.length][:1]:
            with suppress(SourceError), explain_read_errors():
                self.left_out = {**self._arrays(first).left_out, **shelf.left_out}

    def locate(self, episode: Episode, camera: str | None) -> Location:
        if camera is not None:
            return self._shelf.reels[camera].locate(episode)
        files = self._beside(episode)
        return Location(files, ([file.name for file in files], episode.length, self._task))

    def rows(self, episode: Episode) -> Rows:
        arrays, task = self._arrays(episode), self._task
        for file in self._beside(episode):
            if file.suffix == ".txt" and not task:
                with parsing(file):
                    task = read_text(file).strip()
        rows = arrays.rows(arrays.episodes[0])
        return rows._replace(tasks=[(0, task)]) if task else rows

    def probe(self, episode: Episode, camera: str) -> Footage:
        return self._shelf.reels[camera].probe(episode)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        return self._shelf.reels[camera].frames(episode)

    def close(self) -> None:
        self._shelf.reader.close()

    def _measure(self, name: str, number: int, is_video: bool) -> Episode:
        """It is as long as its longest camera, so that one which lost frames stands out."""
        lengths, fault = [0], ""
        for shots in self._shelf.of(number):
            file = self._root / shots[0].file
            try:
                with explain_read_errors():
                    length, rate = measure_video(file) if is_video else (len(shots), None)
            except Unverifiable as error:
                raise SourceError(
                    f"In {file}, {error}. Make it readable, or move it away."
                ) from error
            except SourceError as error:
                fault = f"{shots[0].file}: {error}"
            else:
                lengths.append(length)
                self._rates.update([rate] if rate else [])
        return Episode(number, name, max(lengths), fault="" if max(lengths) else fault)

    def _beside(self, episode: Episode) -> tuple[Path, ...]:
        """The arrays and the text that bear the episode's name, or lie in its folder."""
        places = {self._root / episode.name}
        for shots in self._shelf.of(episode.number):
            before, name, _ = shots[0].file.partition(episode.name)
            places.add(self._root / (before + name) if name else self._root)
        found: list[Path] = []
        for own in sorted(places):
            named = [Path(f"{own}.npz"), Path(f"{own}.txt")] * (own != self._root)
            found += filter(Path.exists, [*named, *(own / name for name in _TASK_FILES)])
            arrays = names.visible(own.glob("*.np[yz]"))
            found += [file for file in arrays if not _OF_ONE_FRAME.search(file.stem)]
        return tuple(found)

    def _arrays(self, episode: Episode) -> ArraySource:
        arrays: dict[str, Flat] = {}
        for file in self._beside(episode):
            if file.suffix == ".npy" and not is_pickled(file):
                arrays[file.stem] = flat_npy(file, by_episode=False)
            elif file.suffix == ".npz":
                arrays |= read_npz(file)
        return one_episode(self._root, arrays, episode.length, bgr=False)


def open_swm(path: Path, arranged: Arrangement, fps: float | None, task: object) -> ArraySource:
    """stable-worldmodel's folders have an `.npz` for each column, with the rows of all episodes."""
    files, shelf = names.visible(path.glob("*.npz")), Shelf(path, arranged, counted=True)
    opened = stamp(files)
    arrays = {name: array for file in files for name, array in read_npz(file).items()}
    if "ep_offset" not in arrays:
        raise SourceError(f"{path} has ep_len.npz without ep_offset.npz. Fetch that too.")
    bounds = [arrays.pop(name) for name in ("ep_offset", "ep_len")]
    limits.require_count(bounds[1].rows, limits.EPISODES, "episodes")
    starts, lengths = (array.read(0, array.rows).astype(int).tolist() for array in bounds)
    source = ArraySource(
        format="swm-folder",
        path=path,
        arrays=arrays,
        starts=starts,
        lengths=lengths,
        reels=shelf.reels,
        tasks=dict.fromkeys(range(len(lengths)), str(task)) if task is not None else None,
        opened=opened,
        left_out=shelf.left_out,
        doubts=shelf.doubts,
        close=shelf.reader.close,
    )
    source.fps = fps
    return source
