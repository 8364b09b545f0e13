"""A LeRobot dataset as a source. Row i of an episode goes with its frame i."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from latentcache.errors import SourceError
from latentcache.hashing import Hasher, digest
from latentcache.sources.base import (
    Array,
    Episode,
    Footage,
    Location,
    Rows,
    changes,
    count_mismatch,
    is_image,
)
from latentcache.sources.images import decode_image, open_image
from latentcache.sources.lerobot.meta import Json, Meta
from latentcache.sources.lerobot.parquet import DataFile
from latentcache.sources.lerobot.spans import first_frame
from latentcache.sources.video import Video, VideoReader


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
        self._visual = {n for n, f in meta.features.items() if f.get("dtype") in ("video", "image")}
        self._features: dict[str, str] = {}
        left_out = {}
        for feature in sorted(self._visual):
            camera = feature.replace("/", ".")
            if _is_depth(meta.features[feature]):
                left_out[camera] = "it is a depth map, not an RGB camera"
            elif self._is_video(feature) and not self._has_files(feature):
                left_out[camera] = "it is declared in meta/info.json, but has no video files"
            else:
                self._features[camera] = feature
        for feature, entry in meta.features.items():
            looks_visual = is_image(entry.get("shape") or ()) or (
                "shape" not in entry and ".images." in feature
            )
            if feature not in self._visual and looks_visual:
                left_out[feature] = (
                    f"it looks like a camera, but its dtype in meta/info.json is "
                    f"{entry.get('dtype')!r}, not 'video' or 'image'"
                )
                self._visual.add(feature)
        self.cameras: Sequence[str] = list(self._features)
        self.left_out: Mapping[str, str] = left_out
        self.doubts: Sequence[str] = ()
        self._videos = VideoReader()
        self._data: dict[int, DataFile] = {}

    def locate(self, episode: Episode, camera: str | None) -> Location:
        meta, record = self.meta, self.meta.records[episode.number]
        which = (camera, episode.number, episode.length)
        if camera is None:
            tasks = [meta.tasks_file] if meta.tasks_file.exists() else []
            selector = (which, record.tasks, record.segments, sorted(self._visual))
            return Location((meta.data_file(record), *tasks), selector)
        feature = self._features[camera]
        if not self._is_video(feature):
            return Location((meta.data_file(record),), which)
        frames = (episode.length, meta.span(record, feature), meta.fps)
        return Location((meta.video_file(record, feature),), frames)

    def rows(self, episode: Episode) -> Rows:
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
        return Rows(columns, tasks, () if segments == [(0, episode.length, first)] else segments)

    def probe(self, episode: Episode, camera: str) -> Footage:
        if self.is_video(camera):
            video, first = self.find_frames(episode, camera)
            return video.probe(first, episode.length)
        hasher, sizes = Hasher(), set()
        for encoded in self._images(episode, camera):
            hasher.update(Hasher(encoded).digest())
            sizes.add(open_image(encoded).size)
        if len(sizes) > 1:
            raise SourceError("its images differ in size")
        width, height = sizes.pop()
        return Footage(digest("images", hasher.hexdigest()), height, width)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        if self.is_video(camera):
            video, first = self.find_frames(episode, camera)
            yield from self._videos.frames(camera, video.path, first, episode.length)
        else:
            for encoded in self._images(episode, camera):
                yield decode_image(encoded)

    def close(self) -> None:
        self._videos.close()
        self._data.clear()

    def is_video(self, camera: str) -> bool:
        return self._is_video(self._features[camera])

    def find_frames(self, episode: Episode, camera: str) -> tuple[Video, int]:
        """An episode's video and the rank of its first frame there, if the count is right."""
        meta, feature = self.meta, self._features[camera]
        record = meta.records[episode.number]
        video = self._videos.video(camera, meta.video_file(record, feature))
        if span := meta.span(record, feature):
            return video, first_frame(video, span, episode.length, meta.fps)
        if len(video.shown) != episode.length:
            raise count_mismatch(len(video.shown), episode.length)
        return video, 0

    def _images(self, episode: Episode, camera: str) -> Iterator[bytes]:
        data = self._data_file(episode)
        return data.images(self._features[camera], data.span(episode.number, episode.length))

    def _data_file(self, episode: Episode) -> DataFile:
        """Each thread keeps the last file that it used."""
        path = self.meta.data_file(self.meta.records[episode.number])
        thread = threading.get_ident()
        if thread not in self._data or self._data[thread].path != path:
            self._data[thread] = DataFile(path, self._visual)
        return self._data[thread]

    def _is_video(self, feature: str) -> bool:
        return bool(self.meta.features[feature]["dtype"] == "video")

    def _has_files(self, feature: str) -> bool:
        return self.meta.lists_video(feature) and any(
            self.meta.video_file(record, feature).exists() for record in self.meta.records.values()
        )


def _is_depth(feature: Json) -> bool:
    info = feature.get("info") or feature.get("video_info") or {}
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))
