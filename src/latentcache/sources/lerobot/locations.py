"""Find the file that holds a LeRobot episode's rows or frames, and its frames within a video."""

import bisect
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latentcache.errors import SourceError
from latentcache.sources.base import count_mismatch
from latentcache.sources.io.arrow import to_numpy
from latentcache.sources.io.video import VideoIndex, measure_video
from latentcache.sources.lerobot import templates
from latentcache.sources.lerobot.meta import EpisodeMeta, LeRobotMeta
from latentcache.sources.lerobot.parquet import open_parquet, require_within_limits
from latentcache.sources.names import in_natural_order

_log = logging.getLogger(__name__)


class TimeRange(NamedTuple):
    """Where the metadata puts an episode in a video that it shares with others, in seconds."""

    start: float
    end: float | None
    """The episode's `to_timestamp`, if it has one."""
    next_start: float | None
    """The start of the next episode in the video, or None for the last episode."""
    file_end: float
    """The end of the video's last episode."""
    is_stated: bool
    """Whether the metadata states `start`. If not, it was computed from the earlier episodes."""


class FileLocator:
    """Finds each episode's video of the camera `feature`, or its data file if that is None."""

    def __init__(self, meta: LeRobotMeta, feature: str | None) -> None:
        self._meta, self._feature = meta, feature
        self._template_key = "video_path" if feature else "data_path"
        self._prefix = f"videos/{feature}/" if feature else "data/"
        """The start of the names of the fields that locate these files in an episode's entry."""
        self._fixed_values = {"video_key": feature} if feature else {}
        self._searched: Mapping[int, Path] | SourceError | None = None
        """What `_search` found for all episodes, or why it failed. It is None until it runs."""
        self._starts: dict[int, float] = {}
        """The time at which each episode starts in its video, by episode number."""
        self._timelines: dict[Path, list[tuple[float, int]]] = {}
        """For each video, the start time and the length of each of its episodes, in order."""

    def file(self, record: EpisodeMeta) -> Path:
        """Return the file that holds an episode. It may not exist."""
        with self._template() as template:
            if not self.is_listed(record):
                return self._search(record)
            return self._meta.root / templates.fill(template, self._values(record, template))

    def is_listed(self, record: EpisodeMeta) -> bool:
        """Return whether the metadata says which file holds an episode. In v3.0 it may not."""
        with self._template() as template:
            needs_index = templates.placeholders(template) & {"file_index", "episode_file"}
        return not (self._meta.is_v3 and needs_index and self._field(record, "file_index") is None)

    def all_files(self) -> list[Path]:
        """Return the existing files that match the path template, in natural order."""
        with self._template() as template:
            found = self._meta.root.glob(templates.as_glob(template, self._fixed_values))
            visible = (str(file) for file in found if not file.name.startswith("."))
            return list(map(Path, in_natural_order(visible)))

    def time_range(self, record: EpisodeMeta) -> TimeRange | None:
        """Return where an episode is in its video, or None if each has a video of its own."""
        if not self._meta.is_v3:
            return None
        if not self._timelines:
            self._build_timelines()
        start, timeline = self._starts[record.number], self._timelines[self.file(record)]
        later = bisect.bisect_right(timeline, (start, math.inf))
        # Two episodes may have the same start only if one of them is empty.
        if later > 1 and timeline[later - 2][0] == start and timeline[later - 2][1]:
            raise SourceError(f"another episode starts at the same {start:g} s of its video")
        return TimeRange(
            start=start,
            end=self._field(record, "to_timestamp"),
            next_start=timeline[later][0] if later < len(timeline) else None,
            file_end=self._end_of(timeline),
            is_stated=self._field(record, "from_timestamp") is not None,
        )

    def _build_timelines(self) -> None:
        """Fill `_starts` and `_timelines`. An episode that states no start follows the previous."""
        timelines: dict[Path, list[tuple[float, int]]] = {}
        for number, record in sorted(self._meta.records.items()):
            timeline = timelines.setdefault(self.file(record), [])
            stated = self._field(record, "from_timestamp")
            self._starts[number] = self._end_of(timeline) if stated is None else stated
            timeline.append((self._starts[number], record.length))
        self._timelines = {file: sorted(timeline) for file, timeline in timelines.items()}

    def _end_of(self, timeline: list[tuple[float, int]]) -> float:
        """Return the time at which the last episode of a timeline ends."""
        start, length = timeline[-1] if timeline else (0.0, 0)
        return start + length / self._meta.fps

    def _field(self, record: EpisodeMeta, name: str) -> float | None:
        """Return a number that an episode's entry gives for these files, if it is valid."""
        value = record.fields.get(self._prefix + name)
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None

    def _values(self, record: EpisodeMeta, template: str) -> dict[str, int | str]:
        """Return the values for the path template.

        Datasets mix the placeholders of v2 and v3, so the names of both versions are filled in.
        """
        number = record.number
        stated_chunk = self._field(record, "chunk_index")
        chunk = number // self._meta.chunk_size if stated_chunk is None else int(stated_chunk)
        values: dict[str, int | str] = {"episode_index": number, **self._fixed_values}
        values["chunk_index"] = values["episode_chunk"] = chunk
        if (file_index := self._field(record, "file_index")) is not None:
            values["file_index"] = values["episode_file"] = int(file_index)
        elif isinstance(stated_file := record.fields.get("episode_file"), int | str):
            values["episode_file"] = stated_file
        else:
            # Without a number format, the placeholder stands for the whole name of the file.
            is_name = "{episode_file}" in template
            values["episode_file"] = f"episode_{number:06d}" if is_name else number
        return values

    def _search(self, record: EpisodeMeta) -> Path:
        """Find an episode's file by reading all the files. They are read once, even on failure."""
        if self._searched is None:
            _log.info("The metadata has no %sfile_index. Searching the files", self._prefix)
            try:
                self._searched = self._search_videos() if self._feature else self._search_data()
            except SourceError as error:
                self._searched = error
        if isinstance(self._searched, SourceError):
            raise SourceError(str(self._searched))
        if record.number not in self._searched:
            raise SourceError("meta/episodes names no data file for it, and none has its rows")
        return self._searched[record.number]

    def _search_data(self) -> dict[int, Path]:
        """Return the data file of each episode number, from the files' `episode_index` column."""
        found: dict[int, Path] = {}
        for file in self.all_files():
            with open_parquet(file) as parquet:
                require_within_limits(parquet, ["episode_index"])
                column = parquet.read(["episode_index"])["episode_index"]
            for number in np.unique(to_numpy(column)).tolist():
                if found.setdefault(number, file) != file:
                    raise SourceError(f"{found[number].name} and {file.name} share an episode")
        return found

    def _search_videos(self) -> dict[int, Path]:
        """Return the video of each episode number, assuming that episodes fill them in order.

        That is certain only if every video ends exactly where an episode does.
        """
        found, spare_frames = {}, 0
        unassigned = sorted(self._meta.records.items(), reverse=True)
        for file in self.all_files():
            spare_frames = measure_video(file)[0]
            while unassigned and unassigned[-1][1].length <= spare_frames:
                number, record = unassigned.pop()
                found[number] = file
                spare_frames -= record.length
            if spare_frames:
                break
        if spare_frames or unassigned:
            raise SourceError(
                f"meta/episodes has no `{self._prefix}file_index`, and the videos' frames do not "
                "add up to the episodes, so none can be placed; fetch or convert the dataset again"
            )
        return found

    @contextmanager
    def _template(self) -> Iterator[str]:
        """Yield the path template, and turn a `BadTemplate` from its use into a `SourceError`."""
        try:
            template = self._meta.info.get(self._template_key)
            if not (template and isinstance(template, str)):
                raise templates.BadTemplate("is missing")
            yield template
        except templates.BadTemplate as fault:
            file = self._meta.root / "meta" / "info.json"
            raise SourceError(f"`{self._template_key}` in {file} {fault}. Correct it.") from None


def first_frame(video: VideoIndex, span: TimeRange, length: int, fps: float) -> int:
    """Return the number of an episode's first frame in a video that it shares with others.

    It is an error unless the video has exactly `length` frames for the episode.
    """
    times, total_rows = video.times, round(span.file_end * fps)
    is_complete = len(times) == total_rows
    if not (span.is_stated or is_complete):
        raise SourceError(
            f"meta/episodes has no `from_timestamp`, and {video.path.name} has {len(times)} frames "
            f"for {total_rows} rows, so no episode can be placed in it"
        )
    # If no frame is missing, the first frame is time 0, whatever timestamp the muxer gave it.
    origin = times[0] if is_complete else 0

    def frame_at(seconds: float) -> int:
        # The metadata's times are sums of floats, so take the nearest frame.
        if not span.is_stated:
            return round(seconds * fps)
        return int(np.searchsorted(times, origin + seconds - 0.5 / fps))

    first = frame_at(span.start)
    stop = len(times) if span.next_start is None else frame_at(span.next_start)
    if stop - first > length:
        # The extra frames may belong to an episode that was deleted from the metadata. The end
        # time is used only in this case, because LeRobot itself ignores it.
        end = frame_at(span.end) if span.end and span.end > span.start else first + length
        stop = min(stop, end)
    if stop - first != length:
        raise count_mismatch(stop - first, length)
    lost = round((origin + span.file_end - times[-1]) * fps) - 1
    if lost and span.is_stated and any(_is_shifted(video, frame, lost) for frame in (first, stop)):
        raise SourceError(
            f"{video.path.name} has {len(times)} frames for {len(times) + lost} rows, and its "
            "keyframes show that this episode's frames are shifted"
        )
    return first


def count_frames(video: VideoIndex, span: TimeRange, fps: float) -> int:
    """Return the number of frames whose times are within an episode's range of a shared video."""
    end = span.end or span.next_start or span.file_end
    first, stop = np.searchsorted(video.times, np.array([span.start, end]) - 0.5 / fps)
    if not (span.is_stated and first < stop):
        raise SourceError(f"none of the frames of {video.path.name} can be placed in it")
    return int(stop - first)


def _is_shifted(video: VideoIndex, boundary: int, lost: int) -> bool:
    """Return whether the keyframes show that the `lost` frames were lost before `boundary`.

    LeRobot encodes episodes separately and joins them, so each starts at a keyframe. If frames
    were lost before the frame number at which an episode should start, its keyframe is early by
    that many. Evenly spaced keyframes come from encoding the video in one go, and show nothing.
    """
    keyframes = np.flatnonzero(np.isin(video.frame_packets, video.keyframes))
    is_joined = len(keyframes) == 2 or len(set(np.diff(keyframes))) > 1
    return is_joined and boundary not in keyframes and boundary - lost in keyframes
