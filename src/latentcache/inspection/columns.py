"""Checks a dataset's columns for NaN, for constant values, and for irregular time steps.

A clock is a column that should rise evenly from row to row, such as `timestamp` or `frame_index`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.scan.findings import gap_warning
from latentcache.scan.scanner import CLOCKS, NUMBERING
from latentcache.sources import Source
from latentcache.sources.clocks import GAP_FACTOR, one_second

_FPS_TOLERANCE = 0.02
"""The fraction by which the measured frame rate may differ from the stated one."""


class NonfiniteRows(NamedTuple):
    """The rows that hold NaN or infinity, in one column of one episode."""

    rows: int
    only_at_ends: bool
    """Whether only the first or the last row does."""


class ClockSummary(NamedTuple):
    """The time steps of one clock in one episode, in the clock's own unit."""

    step: float
    """The mean of the steps that are positive and are not gaps, or 0 if there are none."""
    longest_gap: float
    """The length of the longest gap, or 0 if there is none."""
    backwards: bool
    """Whether any step is zero or negative."""


class ColumnSummary(NamedTuple):
    """The values of one column in one episode."""

    dtype: str
    low: Array
    """The smallest finite value of each element of a row."""
    high: Array
    """The largest finite value of each element of a row."""
    nonfinite: NonfiniteRows
    clock: ClockSummary | None
    """None unless the column is a clock with several rows, each of one value."""


ByColumn = dict[str, ColumnSummary]
"""The summaries of one episode's columns, by name."""


def summarise_column(name: str, column: Array) -> ColumnSummary:
    """Summarise one episode's rows of a column. Its name tells whether it is a clock."""
    rows = column.astype(np.float64)
    finite = np.isfinite(rows)
    is_bad_row = np.asarray(~finite.all(tuple(range(1, rows.ndim))))
    only_at_ends = len(rows) > 2 and not is_bad_row[1:-1].any()
    low = rows.min(0, where=finite, initial=math.inf)
    high = rows.max(0, where=finite, initial=-math.inf)
    nonfinite = NonfiniteRows(int(is_bad_row.sum()), only_at_ends)
    clock = _summarise_clock(rows) if name in CLOCKS and rows.size == len(rows) > 1 else None
    return ColumnSummary(column.dtype.name, low, high, nonfinite, clock)


def _summarise_clock(times: Array) -> ClockSummary:
    steps = np.diff(times[np.isfinite(times)])
    forwards = steps[steps > 0]
    backwards = len(forwards) < len(steps)
    if not len(forwards):
        return ClockSummary(0, 0, backwards)
    is_gap = forwards > GAP_FACTOR * np.quantile(forwards, 0.5, method="lower")
    longest_gap = float(forwards[is_gap].max(initial=0))
    return ClockSummary(float(forwards[~is_gap].mean()), longest_gap, backwards)


@dataclass
class _ColumnRange:
    """The range of a column's values over all the episodes in which its rows have one shape."""

    dtypes: set[str]
    low: Array
    high: Array
    episodes: list[int]


class ColumnChecks:
    """Collects the summaries of the episodes' columns, in any order, and warns about them."""

    def __init__(self, source: Source) -> None:
        self._fps, self._unit = source.fps, source.unit
        self._episodes: set[int] = set()
        # These are keyed by column name, and then by the shape of a row or by episode number.
        self._ranges: dict[str, dict[tuple[int, ...], _ColumnRange]] = defaultdict(dict)
        self._nonfinite: dict[str, dict[int, NonfiniteRows]] = defaultdict(dict)
        self._clocks: dict[str, dict[int, ClockSummary]] = defaultdict(dict)

    def add(self, number: int, columns: ByColumn) -> None:
        """Add the episode with this number."""
        self._episodes.add(number)
        for name, (dtype, low, high, nonfinite, clock) in columns.items():
            total = self._ranges[name].setdefault(low.shape, _ColumnRange(set(), low, high, []))
            total.low, total.high = np.minimum(total.low, low), np.maximum(total.high, high)
            total.dtypes.add(dtype)
            total.episodes.append(number)
            if nonfinite.rows:
                self._nonfinite[name][number] = nonfinite
            if clock:
                self._clocks[name][number] = clock

    def describe(self) -> dict[str, Json]:
        """Return the value for `Inspection.columns`."""
        described = {}
        for name, column in self._copied_columns().items():
            low, high = float(column.low.min()), float(column.high.max())
            described[name] = {
                "dtype": np.result_type(*column.dtypes).name,
                "shape": list(column.low.shape),
                # Without any finite value, `low` is infinity and `high` is minus infinity.
                "min": low if low <= high else None,
                "max": high if low <= high else None,
            }
        return described

    def measured_fps(self) -> float | None:
        """Return the frame rate of the timestamps, to four digits, or None if there are none."""
        step = self._median_step()
        return float(f"{one_second(step, self._fps) / step:.4g}") if step else None

    def warnings(self) -> Iterator[str]:
        """Yield the warnings about clocks, about incomplete or NaN columns, and about constants."""
        yield from self._clock_warnings()
        copied = self._copied_columns()
        for name in sorted(self._ranges):
            if name not in copied:
                yield f"{name} is left out: its rows differ in length, or are empty. Pad them."
                continue
            if absent := self._episodes - set(copied[name].episodes):
                yield (
                    f"{name} is absent, or has another shape, in {self._list(absent)}. To train on "
                    'it, leave those out with missing="drop".'
                )
            if name in self._nonfinite:
                yield self._nan_warning(name, self._nonfinite[name])
        yield from self._constant_warnings(copied)

    def _copied_columns(self) -> dict[str, _ColumnRange]:
        """Return the columns as `encode` copies them: in the shape that most episodes have."""
        copied: dict[str, _ColumnRange] = {}
        for name, by_shape in sorted(self._ranges.items()):
            if nonempty := [column for shape, column in by_shape.items() if all(shape)]:
                copied[name] = max(nonempty, key=lambda column: len(column.episodes))
        return copied

    def _median_step(self) -> float:
        """Return the median of the episodes' timestamp steps, or 0 if there are none."""
        return median([c.step for c in self._clocks["timestamp"].values() if c.step] or [0])

    def _clock_warnings(self) -> Iterator[str]:
        measured = self.measured_fps()
        if measured and self._fps and not math.isclose(measured, self._fps, rel_tol=_FPS_TOLERANCE):
            yield (
                f"Its timestamps run at {measured:g} fps, and it states {self._fps:g}. Row i still "
                "goes with frame i. Find out which rate is true before a robot runs at it."
            )
        for name, clocks in sorted(self._clocks.items()):
            gaps = {n: clock.longest_gap for n, clock in clocks.items() if clock.longest_gap}
            if gaps and name != "timestamp":  # The scan has found the gaps in times.
                yield gap_warning(name, gaps, unit="")
            if backwards := [number for number, clock in clocks.items() if clock.backwards]:
                yield (
                    f"{name} stands still or runs backwards in {self._list(backwards)}. Check that "
                    "their rows are in order, or leave them out with --episodes."
                )

    def _nan_warning(self, name: str, by_episode: Mapping[int, NonfiniteRows]) -> str:
        rows = text.count(sum(each.rows for each in by_episode.values()), "row")
        only_at_ends = all(each.only_at_ends for each in by_episode.values())
        where = "only the first or last row" if only_at_ends else rows
        return (
            f"{name} has NaN or infinity in {where} of {self._list(by_episode)}. Samples that "
            "would hold any are dropped, unless the field's nan= fills them in."
        )

    def _constant_warnings(self, columns: Mapping[str, _ColumnRange]) -> Iterator[str]:
        constants = []
        for name in sorted(columns.keys() - NUMBERING - CLOCKS):
            elements = np.flatnonzero(columns[name].low == columns[name].high).tolist()
            if len(elements) == columns[name].low.size:
                constants.append(name)
            elif elements:
                constants.append(f"{name} ({text.some_episodes(elements, 'element')})")
        # A single labelled sample has one row, so all of its columns would seem constant.
        if constants and (self._unit == "episode" or len(self._episodes) > 1):
            yield (
                f"Constant: {'; '.join(constants)}. Check the sensors, or leave these out of "
                "training, since a policy cannot learn what a change in them means."
            )

    def _list(self, episodes: Iterable[int]) -> str:
        """Name these episodes in a message."""
        return text.some_episodes(episodes, self._unit)
