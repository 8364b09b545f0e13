"""Read a LeRobot dataset. Row `i` of an episode belongs to its frame `i`, whatever its time."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import digest
from latentcache._util.types import Array, Json
from latentcache.errors import SourceError
from latentcache.sources import Episode, EpisodeData, FramesInfo, Location, names
from latentcache.sources.base import (
    NO_VIDEO_FILES,
    FrameTimes,
    SourceTraits,
    count_mismatch,
    explain_read_errors,
)
from latentcache.sources.common import sample_episodes, task_changes
from latentcache.sources.io.arrays import LazyArray, RawFrames
from latentcache.sources.io.images import decode_image, probe_images
from latentcache.sources.io.video import VideoIndex, VideoReader
from latentcache.sources.lerobot import language
from latentcache.sources.lerobot.locations import FileLocator, count_frames, first_frame
from latentcache.sources.lerobot.meta import LeRobotMeta, dimension_names, find_cameras
from latentcache.sources.lerobot.parquet import ParquetDataFile
from latentcache.sources.orientation import Orientation
from latentcache.sources.runs import FrameRun


class LeRobotSource:
    """An open LeRobot dataset. A camera's frames are either in videos or in the data files."""

    format = "lerobot"
    unit = "episode"

    def __init__(self, path: Path, *, subtasks: bool = True) -> None:
        self.path = path
        self.meta = meta = LeRobotMeta(path)
        self.fps: float | None = meta.fps
        self.episodes: Sequence[Episode] = [
            Episode(number, f"episode_{number:06d}", record.length)
            for number, record in sorted(meta.records.items())
        ]
        self._feature_of, left_out = find_cameras(meta.features)
        self._image_features = set(self._feature_of.values())
        """All features that hold images, RGB or not. They are never read as columns."""
        self._image_features |= {f for f in meta.features if f.replace("/", ".") in left_out}
        videos = {c: f for c, f in self._feature_of.items() if meta.features[f]["dtype"] == "video"}
        self._video_locators = {camera: FileLocator(meta, f) for camera, f in videos.items()}
        self._data_locator = FileLocator(meta, None)
        left_out |= {camera: NO_VIDEO_FILES for camera in videos if not self._has_videos(camera)}
        self.cameras: Sequence[str] = [name for name in self._feature_of if name not in left_out]
        self.left_out: Mapping[str, str] = (
            language.text_features(meta.features, subtasks=subtasks) | left_out
        )
        self._has_subtasks = subtasks and language.PERSISTENT in meta.features
        self.traits = SourceTraits(
            version=meta.version,
            notes=list(_wrong_totals(meta)),
            dimensions=dimension_names(meta.features),
        )
        self._reader = VideoReader()
        self._data_files: dict[int, ParquetDataFile] = {}
        """The data file that each thread used last."""
        self.doubts: Sequence[str] = self._annotation_warnings()

    def locate(self, episode: Episode, camera: str | None) -> Location:
        meta, record = self.meta, self.meta.records[episode.number]
        if camera is not None and self.is_video(camera):
            locator = self._video_locators[camera]
            file = locator.file(record)
            return Location((file,), (episode.length, locator.time_range(record), meta.fps))
        file = self._data_locator.file(record)
        rows = (camera, episode.number, episode.length)
        if camera is not None:
            return Location((file,), rows)
        files = (file, meta.tasks_file) if meta.tasks_file.exists() else (file,)
        selector = (rows, record.tasks, record.segments, sorted(self._image_features))
        return Location(files, (selector, "subtasks") if self._has_subtasks else selector)

    def rows(self, episode: Episode) -> EpisodeData:
        data = self._data_file(episode)
        columns = data.columns(data.episode_rows(episode.number, episode.length))
        # LeRobot's own reader takes each frame's text from its task index, so that is preferred.
        indices = columns["task_index"].ravel().tolist() if "task_index" in columns else []
        record = self.meta.records[episode.number]
        if len(indices) == episode.length and set(indices) <= self.meta.tasks.keys():
            tasks = task_changes([self.meta.tasks[index] for index in indices])
        else:
            tasks = task_changes(record.tasks[:1])
        task = tasks[0][1] if tasks else ""
        segments = [(a, b, task if words is None else words) for a, b, words in record.segments]
        if self._has_subtasks and not segments:
            times = columns.get("timestamp", np.arange(episode.length) / self.meta.fps).ravel()
            segments = language.subtask_segments(self._annotations(episode), times, task)
        # One segment that covers the whole episode with the episode's own task adds nothing.
        is_trivial = segments == [(0, episode.length, task)]
        return EpisodeData(columns, tasks, () if is_trivial else segments)

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        if self.is_video(camera):
            video, first = self.find_frames(episode, camera)
            return video.probe(first, episode.length)
        images = self._embedded_images(episode, camera)
        if isinstance(first_image := next(images), bytes):
            return probe_images(chain([first_image], images))
        infos = [self._raw_frame(image).probe(0, 1) for image in chain([first_image], images)]
        if len({(info.height, info.width) for info in infos}) > 1:
            raise SourceError("its images differ in size")
        return infos[0]._replace(digest=digest(infos))

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        if self.is_video(camera):
            video, first = self.find_frames(episode, camera)
            yield from self._reader.frames(camera, video, first, episode.length)
            return
        for image in self._embedded_images(episode, camera):
            is_encoded = isinstance(image, bytes)
            yield from [decode_image(image)] if is_encoded else self._raw_frame(image).frames(0, 1)

    def times(self, episode: Episode, camera: str) -> FrameTimes | None:
        if not self.is_video(camera):
            return None
        locator, record = self._video_locators[camera], self.meta.records[episode.number]
        video = self._reader.video(camera, locator.file(record))
        if not (span := locator.time_range(record)):
            return FrameTimes(video.times, second=1, is_video=True)
        try:
            count = episode.length
            first = first_frame(video, span, count, self.meta.fps)
        except SourceError:
            # If the video's times show where frames were lost, the rest can be aligned by time.
            count = count_frames(video, span, self.meta.fps)
            first = first_frame(video, span, count, self.meta.fps)
        origin = video.times[first] if count == episode.length else span.start
        return FrameTimes(video.times[first : first + count] - origin, second=1, is_video=True)

    def orientations(self, episode: Episode, camera: str) -> list[Orientation]:
        if self.is_video(camera):
            return [self.find_frames(episode, camera)[0].orientation()]
        return []

    def runs(self, episode: Episode, camera: str, length: int) -> list[FrameRun]:
        if not self.is_video(camera):
            return []
        video, first = self.find_frames(episode, camera)
        return self._reader.runs(camera, video, first, episode.length, length)

    def close(self) -> None:
        self._reader.close()
        self._data_files.clear()

    def is_video(self, camera: str) -> bool:
        """Return whether a camera's frames are in videos, and not in the data files."""
        return camera in self._video_locators

    def files_for(
        self, episodes: Sequence[Episode], cameras: Collection[str] | None
    ) -> set[Path] | None:
        """Return the files that hold these episodes of `cameras`, or of all if that is None.

        The files need not exist yet, as this is used to decide what to download. Return None if
        the metadata does not say which files they are.
        """
        known = {*self._feature_of, *self.left_out}
        chosen = known if cameras is None else {names.resolve_camera(c, known) for c in cameras}
        locators = [self._data_locator]
        for camera, locator in self._video_locators.items():
            if camera in chosen and self.meta.lists_video(self._feature_of[camera]):
                locators.append(locator)
        records = [self.meta.records[episode.number] for episode in episodes]
        if not all(locator.is_listed(record) for locator in locators for record in records):
            return None
        return {locator.file(record) for locator in locators for record in records}

    def find_frames(self, episode: Episode, camera: str) -> tuple[VideoIndex, int]:
        """Return an episode's video, and the number of the episode's first frame in it.

        It is an error unless the video has exactly one frame for each of the episode's rows.
        """
        locator, record = self._video_locators[camera], self.meta.records[episode.number]
        video = self._reader.video(camera, locator.file(record))
        if span := locator.time_range(record):
            return video, first_frame(video, span, episode.length, self.meta.fps)
        if len(video.frame_packets) != episode.length:
            raise count_mismatch(len(video.frame_packets), episode.length)
        return video, 0

    def _annotations(self, episode: Episode) -> list[Json]:
        """Return the entries of an episode's `language_persistent`."""
        data = self._data_file(episode)
        first_row = data.episode_rows(episode.number, episode.length).start
        return list(data.cell(language.PERSISTENT, first_row) or ())

    def _annotation_warnings(self) -> list[str]:
        """Name the annotations that are not subtasks, as far as a few episodes show them."""
        styles: set[str] = set()
        for episode in sample_episodes(self.episodes) if self._has_subtasks else ():
            with suppress(SourceError), explain_read_errors():
                styles |= language.other_styles(self._annotations(episode))
        left_out = (
            f"Of {language.PERSISTENT}, only the subtasks are read. These styles are left out"
        )
        return [f"{left_out}: {text.listing(styles)}."] if styles else []

    def _embedded_images(self, episode: Episode, camera: str) -> Iterator[Any]:
        """Return the frames in an episode's data file, as encoded bytes or arrays of pixels."""
        data = self._data_file(episode)
        rows = data.episode_rows(episode.number, episode.length)
        return data.images(self._feature_of[camera], rows)

    def _data_file(self, episode: Episode) -> ParquetDataFile:
        """Open an episode's data file, unless it is the one that this thread used last."""
        path = self._data_locator.file(self.meta.records[episode.number])
        thread = threading.get_ident()
        if thread not in self._data_files or self._data_files[thread].path != path:
            self._data_files[thread] = ParquetDataFile(path, self._image_features)
        return self._data_files[thread]

    def _raw_frame(self, pixels: Array) -> RawFrames:
        """Wrap one embedded array of pixels as a sequence of one frame."""
        array = LazyArray.in_memory(pixels[None], self.path)
        if pixels.dtype.kind == "f" or not RawFrames.fits(array):
            raise SourceError(f"its frames are {pixels.dtype} {list(pixels.shape)}, not uint8 RGB")
        return RawFrames(array)

    def _has_videos(self, camera: str) -> bool:
        """Return whether at least one of a camera's videos exists."""
        locator, records = self._video_locators[camera], self.meta.records.values()
        if not self.meta.lists_video(self._feature_of[camera]):
            return False
        # The first episode shows whether the metadata names the files.
        if not all(map(locator.is_listed, islice(records, 1))):
            return bool(locator.all_files())
        return any(locator.file(record).exists() for record in records)


def _wrong_totals(meta: LeRobotMeta) -> Iterator[str]:
    """Yield a note for each total in `meta/info.json` that disagrees with the list of episodes."""
    lengths = [record.length for record in meta.records.values()]
    for name, found in (("total_episodes", len(lengths)), ("total_frames", sum(lengths))):
        if isinstance(stated := meta.info.get(name), int) and stated != found:
            yield f"meta/info.json has {name} {stated:,}, and lists {found:,}. Totals are not used."
