"""A LeRobot dataset as a source. Row i of an episode goes with its frame i."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from latentcache._util.hashing import digest
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources.base import (
    NO_FILES,
    Episode,
    EpisodeData,
    FramesInfo,
    Location,
    SourceTraits,
    changes,
    count_mismatch,
)
from latentcache.sources.io.arrays import LazyArray, RawFrames
from latentcache.sources.io.images import decode_image, probe_images
from latentcache.sources.io.video import Video, VideoReader
from latentcache.sources.lerobot.locations import FileLocator, first_frame
from latentcache.sources.lerobot.meta import Meta, sort_features
from latentcache.sources.lerobot.parquet import DataFile
from latentcache.sources.names import resolve_camera


class LeRobotSource:
    format = "lerobot"
    unit = "episode"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.meta = meta = Meta(path)
        self.fps: float | None = meta.fps
        self.episodes: Sequence[Episode] = [
            Episode(number, f"episode_{number:06d}", record.length)
            for number, record in sorted(meta.records.items())
        ]
        self._features, left_out = sort_features(meta.features)
        self._visual = {
            *self._features.values(),
            *(n for n in meta.features if n.replace("/", ".") in left_out),
        }
        videos = (c for c, f in self._features.items() if meta.features[f]["dtype"] == "video")
        self._places = {camera: FileLocator(meta, self._features[camera]) for camera in videos}
        self._data_places = FileLocator(meta, None)
        left_out |= {camera: NO_FILES for camera in self._places if not self._has_files(camera)}
        self.cameras: Sequence[str] = [name for name in self._features if name not in left_out]
        self.left_out: Mapping[str, str] = left_out
        self.doubts: Sequence[str] = ()
        self.traits = SourceTraits(version=meta.version, notes=list(_stale_totals(meta)))
        self._videos = VideoReader()
        self._data: dict[int, DataFile] = {}

    def locate(self, episode: Episode, camera: str | None) -> Location:
        meta, record = self.meta, self.meta.records[episode.number]
        which = (camera, episode.number, episode.length)
        if camera is None:
            tasks = [meta.tasks_file] if meta.tasks_file.exists() else []
            selector = (which, record.tasks, record.segments, sorted(self._visual))
            return Location((self._data_places.file(record), *tasks), selector)
        if not self.is_video(camera):
            return Location((self._data_places.file(record),), which)
        places = self._places[camera]
        return Location((places.file(record),), (episode.length, places.span(record), meta.fps))

    def rows(self, episode: Episode) -> EpisodeData:
        data = self._data_file(episode)
        columns = data.columns(data.span(episode.number, episode.length))
        # LeRobot's own reader takes each frame's text from its task index.
        indices = columns["task_index"].ravel().tolist() if "task_index" in columns else []
        record = self.meta.records[episode.number]
        if len(indices) == episode.length and set(indices) <= self.meta.tasks.keys():
            tasks = changes([self.meta.tasks[index] for index in indices])
        else:
            tasks = changes(record.tasks[:1])
        first = tasks[0][1] if tasks else ""
        segments = [(a, b, first if words is None else words) for a, b, words in record.segments]
        # A whole episode under its own task says nothing new.
        return EpisodeData(
            columns, tasks, () if segments == [(0, episode.length, first)] else segments
        )

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        if self.is_video(camera):
            video, first = self.find_frames(episode, camera)
            return video.probe(first, episode.length)
        cells = self._images(episode, camera)
        if isinstance(first_cell := next(cells), bytes):
            return probe_images(chain([first_cell], cells))
        found = [self._pixels(cell).probe(0, 1) for cell in chain([first_cell], cells)]
        if len({frames_info[1:] for frames_info in found}) > 1:
            raise SourceError("its images differ in size")
        return found[0]._replace(digest=digest(found))

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        if self.is_video(camera):
            yield from self._videos.frames(
                camera, *self.find_frames(episode, camera), episode.length
            )
            return
        for cell in self._images(episode, camera):
            is_encoded = isinstance(cell, bytes)
            yield from [decode_image(cell)] if is_encoded else self._pixels(cell).frames(0, 1)

    def close(self) -> None:
        self._videos.close()
        self._data.clear()

    def is_video(self, camera: str) -> bool:
        return camera in self._places

    def files_for(
        self, episodes: Sequence[Episode], cameras: Collection[str] | None
    ) -> set[Path] | None:
        """What must be fetched to read these. None if only the files themselves could tell."""
        declared = [*self._features, *(n for n in self.left_out if n not in self._features)]
        chosen = (
            self._features if cameras is None else [resolve_camera(n, declared) for n in cameras]
        )
        filmed = [
            c for c in chosen if self.is_video(c) and self.meta.lists_video(self._features[c])
        ]
        wanted = [
            (places, self.meta.records[episode.number])
            for places in (self._data_places, *(self._places[camera] for camera in filmed))
            for episode in episodes
        ]
        if not all(places.is_listed(record) for places, record in wanted):
            return None
        return {places.file(record) for places, record in wanted}

    def find_frames(self, episode: Episode, camera: str) -> tuple[Video, int]:
        """An episode's video and the rank of its first frame there, if the count is right."""
        places, record = self._places[camera], self.meta.records[episode.number]
        video = self._videos.video(camera, places.file(record))
        if span := places.span(record):
            return video, first_frame(video, span, episode.length, self.meta.fps)
        if len(video.shown) != episode.length:
            raise count_mismatch(len(video.shown), episode.length)
        return video, 0

    def _images(self, episode: Episode, camera: str) -> Iterator[Any]:
        data = self._data_file(episode)
        return data.images(self._features[camera], data.span(episode.number, episode.length))

    def _data_file(self, episode: Episode) -> DataFile:
        """Each thread keeps the last file that it used."""
        path = self._data_places.file(self.meta.records[episode.number])
        thread = threading.get_ident()
        if thread not in self._data or self._data[thread].path != path:
            self._data[thread] = DataFile(path, self._visual)
        return self._data[thread]

    def _pixels(self, frame: Array) -> RawFrames:
        array = LazyArray.of(frame[None], self.path)
        if frame.dtype.kind == "f" or not RawFrames.fits(array):
            raise SourceError(f"its frames are {frame.dtype} {list(frame.shape)}, not uint8 RGB")
        return RawFrames(array)

    def _has_files(self, camera: str) -> bool:
        places, records = self._places[camera], self.meta.records.values()
        if not self.meta.lists_video(self._features[camera]):
            return False
        if not all(map(places.is_listed, islice(records, 1))):
            return bool(places.all_files())
        return any(places.file(record).exists() for record in records)


def _stale_totals(meta: Meta) -> Iterator[str]:
    lengths = [record.length for record in meta.records.values()]
    for name, found in (("total_episodes", len(lengths)), ("total_frames", sum(lengths))):
        if isinstance(stated := meta.info.get(name), int) and stated != found:
            yield f"meta/info.json has {name} {stated:,}, and lists {found:,}. Totals are not used."
