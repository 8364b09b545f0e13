"""Collect an episode's clocks, and put them on one time axis so that they can be compared.

A clock is a series of times: those of a video's frames, those in the names of images, or those in a
column. Clocks differ in their unit and in the moment from which they count, and state neither.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.sources.base import Episode, FrameTimes, Source

GAP_FACTOR = 1.5
"""A time step over this many times the usual one is a gap, in which a frame may have been lost."""
CALENDAR_SECONDS = 1e8
"""A time above this is taken to count from 1970."""
_TIME_NAMES = ("timestamp", "timestamps", "time", "times", "t")
"""The names of the column with the rows' times, the most preferred first."""
_TIME_UNITS = (1, 1e3, 1e6, 1e9)
"""One second in each unit that times may have: s, ms, µs and ns."""
_TYPICAL_FPS = 20
"""The frame rate that is assumed to guess the unit of times, if the dataset states none."""
_MUXER_DELAY = 2.5
"""A video may start this many frames late only because its frames are stored out of order."""


class Clock(NamedTuple):
    """The times of one camera's frames, or of an episode's rows."""

    name: str
    """The name of the camera, or of the column that has the rows' times."""
    seconds: Array
    step: float
    """The usual number of seconds from one time to the next."""
    is_video: bool = False

    @property
    def rate(self) -> float:
        """The number of steps in a second, apart from gaps, to three digits."""
        steps = np.diff(self.seconds)
        return float(f"{1 / steps[(steps > 0) & (steps <= GAP_FACTOR * self.step)].mean():.3g}")


Clocks = dict[str | None, Clock]
"""An episode's clocks by camera. The key None is for the rows."""


def read_clocks(
    source: Source, episode: Episode, cameras: Iterable[str], columns: Mapping[str, Array]
) -> Clocks:
    """Return the clocks of an episode's `columns` and `cameras`, on one time axis.

    A camera's times are those of the column that is named after it, or else those of the source's
    optional method `times(episode, camera)`, which returns `FrameTimes` or None.
    """
    names, times_of = time_columns(columns, source.cameras), getattr(source, "times", None)
    found: dict[str | None, Clock | None] = {}
    if None in names:
        found[None] = make_clock(names[None], FrameTimes(columns[names[None]]), source.fps)
    for camera in cameras:
        if camera in names and len(columns[names[camera]]) == episode.length:
            found[camera] = make_clock(camera, FrameTimes(columns[names[camera]]), source.fps)
        elif callable(times_of) and (times := times_of(episode, camera)):
            found[camera] = make_clock(camera, times, source.fps)
    return _on_one_axis({key: clock for key, clock in found.items() if clock})


def time_columns(columns: Iterable[str], cameras: Collection[str]) -> dict[str | None, str]:
    """Return the name of each camera's column of times, such as `wrist_timestamp`.

    The key None is for the column that has the rows' times.
    """

    def rank(name: str) -> tuple[int, int, str]:
        last = name.rpartition(".")[2].lower()
        return (*_TIME_NAMES, last).index(last), len(name), name

    found: dict[str | None, str] = {}
    candidates = (name for name in columns if name == "t" or "time" in name.lower())
    for name in sorted(candidates, key=rank):
        words = _spaced(name)
        owners = [camera for camera in cameras if _spaced(camera.rpartition(".")[2]) in words]
        if owners and re.search(" time(stamp)?s? ", words):
            # `left_wrist_time` belongs to `left_wrist`, even if there is also a `wrist`.
            owners.sort(key=lambda camera: (_spaced(camera) in words, len(camera)))
            found.setdefault(owners[-1], name)
        elif " timestamp" in words or rank(name)[0] < len(_TIME_NAMES):
            found.setdefault(None, name)
    return found


def make_clock(name: str, times: FrameTimes, fps: float | None) -> Clock | None:
    """Convert times to seconds. Return None unless they are single numbers that mostly rise."""
    if not times.values.size == len(times.values) > 1:
        return None
    values = times.values.ravel().astype(np.float64)
    if not np.isfinite(values).all() or (step := usual_step(values)) <= 0:
        return None
    # Numbers that rise by one count frames.
    second = times.second or ((fps or 1) if step == 1 else one_second(step, fps))
    return Clock(name, values / second, step / second, times.is_video)


def usual_step(times: Array) -> float:
    """Return the median step between at least two times. Of two middle ones, it is the lower."""
    steps = np.sort(np.diff(times))
    return float(steps[(len(steps) - 1) // 2])


def one_second(step: float, fps: float | None) -> float:
    """Return a second in the unit of times that are `step` apart, which best fits `fps`."""
    estimate = (fps or _TYPICAL_FPS) * step or 1
    return min(_TIME_UNITS, key=lambda second: abs(math.log(second / estimate)))


def _spaced(name: str) -> str:
    """Return a name's words in lower case, with a space before and after each."""
    return re.sub(r"[\W_]+", " ", f" {name.lower()} ")


def _on_one_axis(clocks: Clocks) -> Clocks:
    """Shift the clocks that count from different moments, so that they start together."""
    videos = _join({key: clock for key, clock in clocks.items() if clock.is_video})
    others = _join({key: clock for key, clock in clocks.items() if not clock.is_video})
    if videos and others:
        video = min(videos.values(), key=lambda clock: clock.seconds[0])
        other = next(iter(others.values()))
        delay = video.seconds[0] - other.seconds[0]
        # Most videos count from their own first frame, so only a late start says anything.
        if delay < _MUXER_DELAY * video.step or not _share_origin(video, other):
            videos = {key: c._replace(seconds=c.seconds - delay) for key, c in videos.items()}
    return {key: (videos | others)[key] for key in clocks}


def _join(clocks: Clocks) -> Clocks:
    """Start each clock together with the first one, unless both count from the same moment."""
    joined: Clocks = {}
    for key, clock in clocks.items():
        first = next(iter(joined.values()), clock)
        shift = 0 if _share_origin(first, clock) else first.seconds[0] - clock.seconds[0]
        joined[key] = clock._replace(seconds=clock.seconds + shift)
    return joined


def _share_origin(one: Clock, other: Clock) -> bool:
    """Return whether two clocks count from the same moment: they overlap, or both tell the date."""
    starts, ends = (one.seconds[0], other.seconds[0]), (one.seconds[-1], other.seconds[-1])
    return bool(max(starts) < min(ends) or min(starts) > CALENDAR_SECONDS)
