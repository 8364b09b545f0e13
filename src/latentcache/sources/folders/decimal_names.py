"""Recognise images that are named by their time in seconds, such as `1700000000.013000.png`.

Such a name looks like `EPISODE.FRAME.png`, so the numbers have to tell which it is.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from latentcache.sources import names
from latentcache.sources.clocks import CALENDAR_SECONDS

SECOND = 10**9
"""One second in the unit of the numbers that replace the decimals."""
_DECIMAL = re.compile(r"(?<![0-9])([0-9]{1,10}(?=\.)|[0-9]{10}(?=[_-][0-9]{3}))[._-]([0-9]{1,20})$")
"""Finds the seconds and their fraction. Only seconds since 1970 may be followed by `_` or `-`."""
_AFTER_LAST_NUMBER = re.compile(r"[^0-9/]*\.\w+$")
_SMALLEST_FINE_STEP = 1000
"""Digits after the point that rise by this much from image to image do not count frames."""

_Decimal = tuple[int, str]
"""The whole seconds, and the digits after the point."""


def in_nanoseconds(paths: Iterable[str]) -> dict[str, str]:
    """Return a new path for each image that is named by a decimal time, by its real path.

    The new path has the time as one whole number, and so is read like that of any numbered image.
    """
    series: dict[tuple[str, str], dict[str, _Decimal]] = defaultdict(dict)
    for path in paths:
        end = None if names.is_video(path) else _AFTER_LAST_NUMBER.search(path)
        if end and (match := _DECIMAL.search(path, path.rfind("/") + 1, end.start())):
            series[path[: match.start()], end[0]][path] = int(match[1]), match[2]
    # All series are read alike, since a short one may not show what its names are.
    if not (series and _are_times(list(max(series.values(), key=len).values()))):
        return {}
    return {
        path: f"{before}{time}{after}"
        for (before, after), decimals in series.items()
        for path, time in zip(decimals, _times(list(decimals.values())), strict=True)
    }


def _times(decimals: Sequence[_Decimal]) -> list[int]:
    """Convert decimals to nanoseconds.

    If the fractions differ in length, zeros were dropped. `str(1.25)` drops them at the end, but
    `f"{seconds}.{microseconds}"` at the start. The reading with the more even steps is taken.
    """
    width = max(len(digits) for _, digits in decimals)

    def read(zeros_first: bool) -> list[int]:
        padded = (digits.zfill(width if zeros_first else 0) for _, digits in decimals)
        fractions = (int(digits.ljust(9, "0")[:9]) for digits in padded)
        return [whole * SECOND + part for (whole, _), part in zip(decimals, fractions, strict=True)]

    if width not in (3, 6, 9) or len(decimals) < 3:
        return read(False)
    return min(read(False), read(True), key=lambda times: np.diff(sorted(times)).std())


def _are_times(decimals: Sequence[_Decimal]) -> bool:
    """Return whether these are times, and not the numbers of episodes and of their frames."""
    wholes, numbers = np.array(sorted((whole, float(digits)) for whole, digits in decimals)).T
    is_same_second = np.diff(wholes) == 0
    is_date = wholes[0] > CALENDAR_SECONDS
    if not is_same_second.any():
        return bool(is_date or len(set(numbers)) > 1)
    steps = np.diff(sorted(_times(decimals)))
    # Times run on from one second into the next, whereas an episode's frames stop anywhere.
    across, within = steps[~is_same_second], steps[is_same_second]
    runs_on = len(across) > 0 and np.median(across) <= 2.5 * np.median(within)
    number_step = np.median(np.diff(numbers)[is_same_second])
    if number_step == 1:
        return bool(is_date and runs_on)
    return bool(is_date or runs_on or number_step >= _SMALLEST_FINE_STEP)
