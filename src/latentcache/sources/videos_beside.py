"""Join a store of rows that has no frames, such as a replay buffer, with the videos beside it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from latentcache._util.hashing import digest
from latentcache._util.types import Array
from latentcache.errors import SourceError
from latentcache.sources import Episode, EpisodeData, FramesInfo, Location, Source, names
from latentcache.sources.base import FrameTimes, explain_read_errors, traits_of
from latentcache.sources.common import first_columns, sample_episodes
from latentcache.sources.folders.patterns import MediaFile, find_layout
from latentcache.sources.io.cameras import VideoCamera
from latentcache.sources.io.video import VideoIndex, VideoReader, measure_video
from latentcache.sources.orientation import Orientation
from latentcache.sources.walk import is_dataset, walk_without_exports

_DIFFUSION_POLICY = re.compile(r"videos/([0-9]+)/([0-9]+)\.mp4")
"""Matches the video of one episode and one camera in Diffusion Policy's real-robot recordings."""

Videos = Mapping[str, Mapping[int, Path]]
"""The videos by camera, and then by episode number."""


def join_videos(rows: Source, folder: Path, pattern: str | None) -> Source | None:
    """Return `rows` with the videos in `folder` as its cameras, or None if none belong to it."""
    listed = walk_without_exports(folder, lambda inner: not is_dataset(folder / inner))
    paths = [prefix + name for prefix, files in listed for name in files if names.is_video(name)]
    matches = [] if pattern else list(filter(None, map(_DIFFUSION_POLICY.fullmatch, paths)))
    files = [MediaFile(match[1], f"camera_{match[2]}", 0, match[0], "") for match in matches]
    if not files and (layout := find_layout(folder, paths, pattern)):
        files = layout.files
    numbers = _match_episodes({file.episode for file in files}, rows.episodes)
    videos: dict[str, dict[int, Path]] = defaultdict(dict)
    for file in files:
        if file.episode in numbers and not names.is_depth(file.camera):
            videos[file.camera][numbers[file.episode]] = folder / file.path
    if not videos:
        return None
    surplus, fps = _measure(rows.episodes, videos)
    columns = first_columns(rows)
    if matches and surplus != 0 and "timestamp" in columns:
        step = float(np.median(np.diff(columns["timestamp"].ravel())))
        fps = round(1 / step, 3) if step > 0 else None
        return RowsWithVideos(rows, folder, videos, fps, by_time=True)
    # A column may have one row fewer than there are frames, but not two.
    is_final_frame = surplus == 1 and len({len(column) for column in columns.values()}) == 1
    if surplus and not is_final_frame and rows.format == "hdf5":
        return None  # Nothing but their numbers connects these videos with this file.
    return RowsWithVideos(rows, folder, videos, fps, extra_frames=int(is_final_frame))


class RowsWithVideos:
    """The episodes and columns of the source `rows`, with one video for each episode and camera.

    Each video has `extra_frames` more frames than its episode has rows. With `by_time`, it has
    any number, and each row gets the frame that was recorded at its `timestamp`.
    """

    unit = "episode"

    def __init__(
        self,
        rows: Source,
        folder: Path,
        videos: Videos,
        fps: float | None,
        *,
        extra_frames: int = 0,
        by_time: bool = False,
    ) -> None:
        self.format, self.path, self.fps = rows.format, folder, rows.fps or fps
        self.left_out, self.doubts, self.traits = rows.left_out, rows.doubts, traits_of(rows)
        self._rows, self._reader = rows, VideoReader()
        self._stored = {episode.number: episode for episode in rows.episodes}
        self.episodes: Sequence[Episode] = [
            replace(episode, length=episode.length and episode.length + extra_frames)
            for episode in rows.episodes
        ]
        self.cameras: Sequence[str] = sorted(videos)
        self._cameras: dict[str, VideoCamera] = {
            name: _VideoByTime(name, self._reader, files, rows)
            if by_time
            else VideoCamera(name, self._reader, files)
            for name, files in videos.items()
        }
        if by_time:
            note = "Its videos have more frames than it has rows, so each row gets the frame at "
            note += "its timestamp, as in Diffusion Policy's own loader."
            self.traits = self.traits._replace(notes=[*self.traits.notes, note])

    def locate(self, episode: Episode, camera: str | None) -> Location:
        if camera is None:
            return self._rows.locate(self._stored[episode.number], None)
        return self._cameras[camera].locate(episode)

    def rows(self, episode: Episode) -> EpisodeData:
        return self._rows.rows(self._stored[episode.number])

    def probe(self, episode: Episode, camera: str) -> FramesInfo:
        return self._cameras[camera].probe(episode)

    def frames(self, episode: Episode, camera: str) -> Iterator[Array]:
        return self._cameras[camera].frames(episode)

    def times(self, episode: Episode, camera: str) -> FrameTimes | None:
        return self._cameras[camera].times(episode)

    def orientations(self, episode: Episode, camera: str) -> list[Orientation]:
        return self._cameras[camera].orientations(episode)

    def close(self) -> None:
        self._reader.close()
        self._rows.close()


class _VideoByTime(VideoCamera):
    """A camera whose video starts at the `timestamp` of the first row, and runs at its own rate."""

    def __init__(
        self, name: str, reader: VideoReader, files: Mapping[int, Path], rows: Source
    ) -> None:
        super().__init__(name, reader, files)
        self._rows = rows

    def locate(self, episode: Episode) -> Location:
        video, rows = super().locate(episode), self._rows.locate(episode, None)
        return Location(video.files + rows.files, ("by time", rows.selector))

    def probe(self, episode: Episode) -> FramesInfo:
        video, wanted = self._choose_frames(episode)
        info = video.probe(0, int(wanted[-1]) + 1)
        return info._replace(digest=digest(info.digest, wanted.tolist()))

    def frames(self, episode: Episode) -> Iterator[Array]:
        video, wanted = self._choose_frames(episode)
        first = 0
        for piece in self._reader.frames(self._name, video, 0, int(wanted[-1]) + 1):
            inside = wanted[(first <= wanted) & (wanted < first + len(piece))]
            if len(inside):
                yield piece[inside - first]
            first += len(piece)

    def times(self, episode: Episode) -> FrameTimes:
        video, wanted = self._choose_frames(episode)
        return FrameTimes(video.times[wanted], second=1, is_video=True)

    def orientations(self, episode: Episode) -> list[Orientation]:
        return [self._choose_frames(episode)[0].orientation()]

    def _choose_frames(self, episode: Episode) -> tuple[VideoIndex, Array]:
        """Return an episode's video, and the number of the frame nearest to each row's time."""
        video = self._reader.video(self._name, *self._find_video(episode))
        stamps = self._rows.rows(episode).columns["timestamp"].ravel().astype(np.float64)
        times, shown = stamps - stamps[0], video.times - video.times[0]
        wanted = np.searchsorted((shown[1:] + shown[:-1]) / 2, times)
        tolerance = 0.75 * float(np.median(np.diff(shown))) if len(shown) > 1 else 0
        is_near = np.abs(shown[wanted] - times) <= tolerance
        is_near[1:] &= np.diff(wanted) > 0
        if not is_near.all():
            row = int(is_near.argmin())
            raise SourceError(
                f"its video of {shown[-1]:.2f} s has no frame for row {row}, at {times[row]:.2f} s"
            )
        return video, wanted


def _match_episodes(video_names: set[str], episodes: Sequence[Episode]) -> dict[str, int]:
    """Return the number of the episode that each video's episode name stands for.

    Names match if they are equal, or have the same folder, or end in the same number. Their order
    is never used, because one missing video would then shift all later ones.
    """
    keys: list[Callable[[str], str]] = [
        lambda name: name,
        lambda name: name.rpartition("/")[0] or name,
        lambda name: "".join(re.findall("0*([0-9]+)", name)[-1:]),
    ]
    for key in keys:
        numbers = {key(episode.name): episode.number for episode in episodes}
        matched = {name: numbers[key(name)] for name in video_names if key(name) in numbers}
        is_unique = len(numbers) == len(episodes) and len(set(matched.values())) == len(matched)
        # Videos that count from 1 would otherwise be given to rows that count from 0.
        is_shifted = len(matched) < len(video_names) and episodes[0].number not in matched.values()
        if matched and is_unique and not is_shifted:
            return matched
    return {}


def _measure(episodes: Sequence[Episode], videos: Videos) -> tuple[int | None, float | None]:
    """Return by how many frames most videos exceed their episode's rows, and their frame rate."""
    found: Counter[tuple[int | None, float | None]] = Counter()
    for episode in sample_episodes(episodes):
        for files in videos.values():
            if episode.number in files:
                with suppress(SourceError), explain_read_errors():
                    frames, rate = measure_video(files[episode.number])
                    found[frames - episode.length, rate] += 1
    return max(found, key=lambda each: (found[each], each[0] == 0), default=(None, None))
