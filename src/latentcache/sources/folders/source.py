"""Read a plain folder of videos or numbered images, with the arrays and texts next to them."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from latentcache._util.types import Array
from latentcache.errors import SourceError, require_flag
from latentcache.sources import Episode, EpisodeData, FramesInfo, Location, Source, names
from latentcache.sources.base import FrameTimes, explain_read_errors
from latentcache.sources.clocks import make_clock, time_columns
from latentcache.sources.common import check_fps, check_task, collect_faults, sample_episodes
from latentcache.sources.folders import listing, sidecars
from latentcache.sources.folders.media import MediaIndex
from latentcache.sources.folders.patterns import FolderLayout, MediaFile, find_layout
from latentcache.sources.io.array_source import episode_source
from latentcache.sources.io.arrays import LazyArrays
from latentcache.sources.io.cameras import VideoCamera
from latentcache.sources.io.episode_columns import UsualRows
from latentcache.sources.io.video import measure_video
from latentcache.sources.orientation import Orientation
from latentcache.sources.runs import FrameRun


def detect(
    path: Path,
    *,
    pattern: str | None = None,
    fps: float | None = None,
    task: str | None = None,
    timestamps: bool = False,
    align: str = "position",
) -> Source | None:
    """Open `path` if it is a video, or a folder with videos or numbered images.

    Args:
        path: The folder, or one video.
        pattern: Says which part of a file's path is the episode, the camera and the frame, as in
            `{episode}/{camera}/{frame}.png`. By default, that is guessed.
        fps: The frame rate. By default, it is the most common rate of the videos.
        task: The task text of every episode. By default, each episode's text file is read.
        timestamps: Whether the numbers in the images' names are times, and so may have gaps.
        align: With "time", an episode's cameras and rows may differ in number and in rate.
    """
    root, files = (path, listing.list_media(path)) if path.is_dir() else (path.parent, [path.name])
    if not (layout := find_layout(root, files, None if pattern is None else str(pattern))):
        return None
    require_flag(timestamps=timestamps)
    fps, task = check_fps(fps), check_task(task) or ""
    return FolderSource(path, layout, fps, task, timestamps=timestamps, by_time=align == "time")


class FolderSource:
    """An open folder of videos or images. See `detect` for the options."""

    unit = "episode"

    def __init__(
        self,
        path: Path,
        layout: FolderLayout,
        fps: float | None,
        task: str,
        *,
        timestamps: bool,
        by_time: bool,
    ) -> None:
        self.format = "videos" if names.is_video(layout.files[0].path) else "images"
        self.path, self._task = path, task
        self._root = path if path.is_dir() else path.parent
        self._media = media = MediaIndex(self._root, layout, timestamps=timestamps or by_time)
        self._second, self._by_time, self._stated_fps = layout.second, by_time, fps
        self._rates: Counter[float] = Counter()
        """The number of videos that have each frame rate."""
        self.episodes: Sequence[Episode] = [
            self._measure_episode(name, number) for name, number in media.numbers.items()
        ]
        self.cameras: Sequence[str] = list(media.cameras)
        self.fps = fps or next((rate for rate, _ in self._rates.most_common(1)), None)
        doubts = media.doubts("--source-arg pattern=... says which to read.")
        differ = any(not math.isclose(rate, self.fps or 0, rel_tol=0.02) for rate in self._rates)
        if differ and not fps and self.format == "videos":
            doubts.append(
                f"The videos run at {min(self._rates):g} to {max(self._rates):g} fps, so a window "
                "spans more time in some. Encode them again at one rate."
            )
        self.doubts: Sequence[str] = doubts
        self._usual = self._find_columns()
        self.left_out: Mapping[str, str] = {**self._usual.left_out, **media.left_out}

    def locate(self, episode: Episode, camera: str | None) -> Location:
        if camera is not None:
            return self._media.cameras[camera].locate(episode)
        files = self._sidecar_files(episode)
        selector = (
            [file.name for file in files],
            episode.length,
            self._task,
            self._usual.shortfalls,
        )
        return Location(files, selector)

    def rows(self, episode: Episode) -> EpisodeData:
        arrays = self._arrays(episode)
        self._usual.check(arrays, episode.length)
        source = episode_source(self._root, arrays, episode.length)
        data = source.rows(source.episodes[0])
        task = self._task or sidecars.read_task(self._sidecar_files(episode))
        return data._replace(tasks=[(0, task)]) if task else data

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        return self._media.cameras[camera].probe(episode)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        return self._media.cameras[camera].frames(episode)

    def runs(self, episode: Episode, camera: str, length: int) -> list[FrameRun]:
        found = self._media.cameras[camera]
        return found.runs(episode, length) if isinstance(found, VideoCamera) else []

    def times(self, episode: Episode, camera: str) -> FrameTimes | None:
        return self._media.cameras[camera].times(episode)

    def orientations(self, episode: Episode, camera: str) -> list[Orientation]:
        return self._media.cameras[camera].orientations(episode)

    def close(self) -> None:
        self._media.reader.close()

    def _measure_episode(self, name: str, number: int) -> Episode:
        """Count an episode's frames, and add the frame rates of its videos to `_rates`.

        The episode is as long as its longest camera, so that a camera that lost frames is the
        one to be reported. If it is aligned by time, only its rows' number and rate count.
        """
        measured: list[tuple[int, float | None]] = []
        fault = ""
        for files in self._media.episode_files(number):
            file = self._root / files[0].path
            with collect_faults(file) as faults:
                is_video = names.is_video(file.name)
                measured.append(measure_video(file) if is_video else self._measure_images(files))
            fault = f"{files[0].path}: {faults[0]}" if faults else fault
        length, rate = max(measured, key=lambda camera: camera[0], default=(0, None))
        episode = Episode(number, name, length, self._media.splits.get(name, ()))
        if self._by_time and length:
            length, rate = self._measure_rows(episode, rate) or (length, rate)
            measured = [(length, rate)]
        self._rates.update(rate for _, rate in measured if rate)
        return replace(episode, length=length, fault="" if length else fault)

    def _measure_images(self, files: Sequence[MediaFile]) -> tuple[int, float | None]:
        """Return the number of images, and their rate if they are named by decimal times."""
        times = FrameTimes(np.array([file.frame for file in files], np.float64), self._second)
        clock = make_clock("", times, None) if self._second else None
        return len(files), clock.rate if clock else None

    def _measure_rows(self, episode: Episode, fps: float | None) -> tuple[int, float] | None:
        """Return the number and the rate of an episode's rows, if a column has their times."""
        with suppress(SourceError), explain_read_errors():
            arrays = self._arrays(episode)
            if name := time_columns(arrays, self._media.cameras).get(None):
                times = FrameTimes(arrays[name].read(0, arrays[name].rows))
                if clock := make_clock(name, times, self._stated_fps or fps):
                    return len(clock.seconds), clock.rate
        return None

    def _find_columns(self) -> UsualRows:
        """Decide from a few episodes which sidecar arrays are columns."""
        usual = UsualRows()
        for episode in sample_episodes(self.episodes):
            with suppress(SourceError), explain_read_errors():
                arrays = self._arrays(episode)
                source = episode_source(self._root, arrays, episode.length)
                reason = "it holds frames; to encode those, move the videos and images away"
                frames = dict.fromkeys(source.cameras, reason)
                usual.add(arrays, episode.length, {**source.left_out, **frames})
        return usual

    def _base_paths(self, episode: Episode) -> set[Path]:
        """Return the paths by which an episode's sidecar files are found."""
        paths = (files[0].episode_path for files in self._media.episode_files(episode.number))
        return {self._root / path for path in (episode.name, *paths)}

    def _sidecar_files(self, episode: Episode) -> tuple[Path, ...]:
        return sidecars.find(self._root, self._base_paths(episode), episode.length)

    def _arrays(self, episode: Episode) -> LazyArrays:
        return sidecars.read_arrays(self._sidecar_files(episode), self._base_paths(episode))
