"""Which file holds an episode's rows or frames, and where in it they lie."""

import bisect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from latentcache.errors import SourceError
from latentcache.sources import names
from latentcache.sources.base import count_mismatch
from latentcache.sources.io.arrow import to_numpy
from latentcache.sources.io.video import Video, measure_video
from latentcache.sources.lerobot import templates
from latentcache.sources.lerobot.meta import Meta, Record
from latentcache.sources.lerobot.parquet import require_readable


class TimeRange(NamedTuple):
    """An episode's place in its video, in seconds, by the metadata."""

    start: float
    end: float | None
    next_start: float | None
    file_end: float
    """Where the file's last episode ends."""
    is_stated: bool
    """False where the start was summed from the lengths of the episodes before."""


def first_frame(video: Video, span: TimeRange, length: int, fps: float) -> int:
    """The rank of an episode's first frame, if the video has as many for it as it has rows."""
    times, total = video.times, round(span.file_end * fps)
    if not (span.is_stated or len(times) == total):
        raise SourceError(
            f"meta/episodes has no `from_timestamp`, and {video.path.name} has {len(times)} frames "
            f"for {total} rows, so no episode can be placed in it"
        )
    # If all frames are there, it does not matter what the muxer calls the first.
    origin = times[0] if len(times) == total else 0

    def rank(seconds: float) -> int:
        # The metadata's times are sums of floats, so they are rounded to a frame.
        if not span.is_stated:
            return round(seconds * fps)
        return int(np.searchsorted(times, origin + seconds - 0.5 / fps))

    first = rank(span.start)
    stop = len(times) if span.next_start is None else rank(span.next_start)
    if stop - first > length:
        # The surplus may belong to an episode that was deleted from the metadata. Only then is
        # the end time consulted, as LeRobot itself ignores it.
        stop = min(stop, rank(span.end) if span.end and span.end > span.start else first + length)
    if stop - first != length:
        raise count_mismatch(stop - first, length)
    lost = round((origin + span.file_end - times[-1]) * fps) - 1
    if lost and span.is_stated and any(_is_displaced(video, cut, lost) for cut in (first, stop)):
        raise SourceError(
            f"{video.path.name} has {len(times)} frames for {len(times) + lost} rows, and its "
            "keyframes show that this episode's frames are shifted"
        )
    return first


def _is_displaced(video: Video, cut: int, lost: int) -> bool:
    """Episodes are encoded one by one and joined, so each starts at a keyframe.

    When frames were lost before a cut, that keyframe comes early by as many. Evenly spaced
    keyframes are those of a single encode, and tell nothing.
    """
    keyframes = np.flatnonzero(np.isin(video.shown, video.keyframes))
    is_joined = len(keyframes) == 2 or len(set(np.diff(keyframes))) > 1
    return is_joined and cut not in keyframes and cut - lost in keyframes


_CHUNK, _FILE = ("chunk_index", "episode_chunk"), ("file_index", "episode_file")


class FileLocator:
    """Of the data files, or with a `camera`, of its videos."""

    def __init__(self, meta: Meta, camera: str | None) -> None:
        self._meta, self._camera = meta, camera
        self._key = "video_path" if camera else "data_path"
        self._prefix = f"videos/{camera}/" if camera else "data/"
        self._known = {"video_key": camera} if camera else {}
        self._found: Mapping[int, Path] | SourceError | None = None
        self._starts: dict[int, float] = {}
        self._neighbours: dict[Path, list[tuple[float, int]]] = {}

    def file(self, record: Record) -> Path:
        with self._using_template() as template:
            if not self.is_listed(record):
                return self._search(template, record)
            return self._meta.root / templates.fill(template, self._values(record, template))

    def is_listed(self, record: Record) -> bool:
        """Whether the metadata says which file it is. Some v3.0 datasets leave that out."""
        with self._using_template() as template:
            needed = templates.placeholders(template) & {*_FILE}
        return not (
            self._meta.shares_files and needed and self._field(record, "file_index") is None
        )

    def all_files(self) -> list[Path]:
        with self._using_template() as template:
            found = self._meta.root.glob(templates.as_glob(template, self._known))
            shown = (str(file) for file in found if not file.name.startswith("."))
            return list(map(Path, names.in_natural_order(shown)))

    def span(self, record: Record) -> TimeRange | None:
        """None where each episode has a video of its own."""
        if not self._meta.shares_files:
            return None
        if not self._neighbours:
            self._list_neighbours()
        start, entries = self._starts[record.number], self._neighbours[self.file(record)]
        after = bisect.bisect_right(entries, (start, math.inf))
        if after > 1 and entries[after - 2][0] == start and entries[after - 2][1]:
            raise SourceError(f"another episode starts at the same {start:g} s of its video")
        return TimeRange(
            start=start,
            end=self._field(record, "to_timestamp"),
            next_start=entries[after][0] if after < len(entries) else None,
            file_end=entries[-1][0] + entries[-1][1] / self._meta.fps,
            is_stated=self._field(record, "from_timestamp") is not None,
        )

    def _list_neighbours(self) -> None:
        """An episode that states no start follows the one before it."""
        by_file: dict[Path, list[tuple[float, int]]] = {}
        for number, record in sorted(self._meta.records.items()):
            entries, start = by_file.setdefault(self.file(record), []), 0.0
            if (stated := self._field(record, "from_timestamp")) is not None:
                start = stated
            elif entries:
                start = entries[-1][0] + entries[-1][1] / self._meta.fps
            self._starts[number] = start
            entries.append((start, record.length))
        self._neighbours = {file: sorted(entries) for file, entries in by_file.items()}

    def _field(self, record: Record, name: str) -> float | None:
        value = record.fields.get(self._prefix + name)
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None

    def _values(self, record: Record, template: str) -> dict[str, int | str]:
        number, chunk = record.number, self._field(record, "chunk_index")
        chunk = number // self._meta.chunk_size if chunk is None else int(chunk)
        values: dict[str, int | str] = {"episode_index": number, **dict.fromkeys(_CHUNK, chunk)}
        if (file := self._field(record, "file_index")) is not None:
            values |= dict.fromkeys(_FILE, int(file))
        elif isinstance(own := record.fields.get("episode_file"), int | str):
            values["episode_file"] = own
        else:
            is_name = "{episode_file}" in template
            values["episode_file"] = f"episode_{number:06d}" if is_name else number
        return values | self._known

    def _search(self, template: str, record: Record) -> Path:
        if self._found is None:
            try:
                self._found = self._by_frames() if self._camera else self._by_rows()
            except SourceError as error:
                self._found = error
        if isinstance(self._found, SourceError):
            raise SourceError(str(self._found))
        if record.number not in self._found:
            raise SourceError("meta/episodes names no data file for it, and none has its rows")
        return self._found[record.number]

    def _by_rows(self) -> dict[int, Path]:
        found: dict[int, Path] = {}
        for file in self.all_files():
            with pq.ParquetFile(file) as parquet:
                require_readable(parquet, ["episode_index"])
                column = parquet.read(["episode_index"])["episode_index"]
            for number in np.unique(to_numpy(column)).tolist():
                if found.setdefault(number, file) != file:
                    raise SourceError(f"{found[number].name} and {file.name} share an episode")
        return found

    def _by_frames(self) -> dict[int, Path]:
        """Episodes fill the videos in order. That is certain only if each ends with an episode."""
        found, waiting = {}, sorted(self._meta.records.items(), reverse=True)
        for file in self.all_files():
            left = measure_video(file)[0]
            while waiting and waiting[-1][1].length <= left:
                number, record = waiting.pop()
                found[number], left = file, left - record.length
            if left:
                break
        else:
            if not waiting:
                return found
        raise SourceError(
            f"meta/episodes has no `{self._prefix}file_index`, and the videos' frames do not add "
            "up to the episodes, so none can be placed; fetch or convert the dataset again"
        )

    @contextmanager
    def _using_template(self) -> Iterator[str]:
        try:
            if not isinstance(template := self._meta.info.get(self._key), str) or not template:
                raise templates.BadTemplate("is missing")
            yield template
        except templates.BadTemplate as fault:
            file = self._meta.root / "meta" / "info.json"
            raise SourceError(f"`{self._key}` in {file} {fault}. Correct it.") from None
