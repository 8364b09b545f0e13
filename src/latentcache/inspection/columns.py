"""What is odd about the columns: NaN, constants, and timestamps that skip."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.scan.scanner import CLOCKS, NUMBERING
from latentcache.sources import Source

_GAP = 1.5
"""A step that is this many times the usual one has room for a lost frame."""
_SAME_RATE = 0.02
_LIKELY_FPS = 20
_SECONDS = (1, 1e3, 1e6, 1e9)


class Nonfinite(NamedTuple):
    rows: int
    is_at_an_end: bool
    """Whether those are only the first or the last."""


class ValueSummary(NamedTuple):
    """One column in one episode."""

    dtype: str
    low: Array
    high: Array
    """Of each element's finite values."""
    nonfinite: Nonfinite


class Ticks(NamedTuple):
    """One clock in one episode."""

    step: float
    """The mean of those that are no gap."""
    longest_gap: float
    backwards: bool


class EpisodeColumns(NamedTuple):
    values: dict[str, ValueSummary]
    clocks: dict[str, Ticks]


def examine(columns: Mapping[str, Array]) -> EpisodeColumns:
    clocks = (name for name in columns.keys() & CLOCKS if columns[name].size == len(columns[name]))
    return EpisodeColumns(
        {name: _values(rows) for name, rows in columns.items()},
        {name: _ticks(columns[name].ravel()) for name in clocks if len(columns[name]) > 1},
    )


def _values(column: Array) -> ValueSummary:
    rows = column.astype(np.float64)
    finite = np.isfinite(rows)
    spoilt = np.asarray(~finite.all(tuple(range(1, rows.ndim))))
    return ValueSummary(
        dtype=column.dtype.name,
        low=rows.min(0, where=finite, initial=math.inf),
        high=rows.max(0, where=finite, initial=-math.inf),
        nonfinite=Nonfinite(int(spoilt.sum()), len(rows) > 2 and not spoilt[1:-1].any()),
    )


def _ticks(times: Array) -> Ticks:
    steps = np.diff(times[np.isfinite(times)].astype(np.float64))
    if not len(forwards := steps[steps > 0]):
        return Ticks(0, 0, backwards=bool(len(steps)))
    is_gap = forwards > _GAP * np.quantile(forwards, 0.5, method="lower")
    longest = forwards[is_gap].max(initial=0)
    return Ticks(float(forwards[~is_gap].mean()), float(longest), len(forwards) < len(steps))


@dataclass
class _Range:
    dtypes: set[str]
    low: Array
    high: Array
    episodes: list[int]


class ColumnChecks:
    """Sums up the episodes' entries, which may come in any order."""

    def __init__(self, source: Source) -> None:
        self._fps, self._unit = source.fps, source.unit
        self._numbers: set[int] = set()
        self._ranges: dict[str, dict[tuple[int, ...], _Range]] = defaultdict(dict)
        self._nonfinite: dict[str, dict[int, Nonfinite]] = defaultdict(dict)
        self._clocks: dict[str, dict[int, Ticks]] = defaultdict(dict)

    def add(self, number: int, entry: EpisodeColumns | None) -> None:
        if entry is None:
            return
        self._numbers.add(number)
        for name, own in entry.values.items():
            known = self._ranges[name].setdefault(
                own.low.shape, _Range(set(), own.low, own.high, [])
            )
            known.low, known.high = np.minimum(known.low, own.low), np.maximum(known.high, own.high)
            known.dtypes.add(own.dtype)
            known.episodes.append(number)
            if own.nonfinite.rows:
                self._nonfinite[name][number] = own.nonfinite
        for name, ticks in entry.clocks.items():
            self._clocks[name][number] = ticks

    def describe(self) -> dict[str, Json]:
        described = {}
        for name, usual in self._usual().items():
            low, high = float(usual.low.min()), float(usual.high.max())
            described[name] = {
                "dtype": np.result_type(*usual.dtypes).name,
                "shape": list(usual.low.shape),
                "min": low if low <= high else None,
                "max": high if low <= high else None,
            }
        return described

    def measured_fps(self) -> float | None:
        step = self._usual_step()
        return float(f"{self._second() / step:.4g}") if step else None

    def _usual_step(self) -> float:
        return median([t.step for t in self._clocks["timestamp"].values() if t.step] or [0])

    def _second(self) -> float:
        """In the timestamps' unit, which is taken to be the one that gives the likeliest rate."""
        likely = (self._fps or _LIKELY_FPS) * self._usual_step() or 1
        return min(_SECONDS, key=lambda second: abs(math.log(second / likely)))

    def warnings(self) -> Iterator[str]:
        yield from self._of_clocks()
        usual = self._usual()
        for name in sorted(self._ranges):
            if name not in usual:
                yield f"{name} is left out: its rows differ in length, or are empty. Pad them."
                continue
            if odd := self._numbers - set(usual[name].episodes):
                yield (
                    f"{name} is absent, or has another shape, in {self._name(odd)}. To train on "
                    'it, leave those out with missing="drop".'
                )
            if name in self._nonfinite:
                yield self._of_nan(name, self._nonfinite[name])
        yield from self._of_constants(usual)

    def _of_constants(self, usual: Mapping[str, _Range]) -> Iterator[str]:
        found = []
        for name in sorted(usual.keys() - NUMBERING - CLOCKS):
            same = np.flatnonzero(usual[name].low == usual[name].high).tolist()
            part = "" if len(same) == usual[name].low.size else text.some_episodes(same, "element")
            found += [f"{name} ({part})" if part else name] * bool(same)
        if found and (self._unit == "episode" or len(self._numbers) > 1):
            yield (
                f"Constant: {'; '.join(found)}. Check the sensors, or leave these out of training, "
                "as normalising would magnify any change on the robot."
            )

    def _usual(self) -> dict[str, _Range]:
        """Each column in the shape that most episodes give it, as `encode` copies it."""
        usual: dict[str, _Range] = {}
        for name, shapes in sorted(self._ranges.items()):
            if filled := [own for shape, own in shapes.items() if all(shape)]:
                usual[name] = max(filled, key=lambda own: len(own.episodes))
        return usual

    def _of_nan(self, name: str, found: Mapping[int, Nonfinite]) -> str:
        rows = text.count(sum(each.rows for each in found.values()), "row")
        is_habit = all(each.is_at_an_end for each in found.values())
        where = "only the first or last row of" if is_habit else f"{rows} of"
        return (
            f"{name} has NaN or infinity in {where} {self._name(found)}. Samples that would hold "
            "any are dropped, unless the field's nan= fills them in."
        )

    def _of_clocks(self) -> Iterator[str]:
        measured = self.measured_fps()
        if measured and self._fps and not math.isclose(measured, self._fps, rel_tol=_SAME_RATE):
            yield (
                f"Its timestamps run at {measured:g} fps, and it states {self._fps:g}. Row i still "
                "goes with frame i. Find out which rate is true before a robot runs at it."
            )
        for name, clocks in sorted(self._clocks.items()):
            if gaps := {n: ticks.longest_gap for n, ticks in clocks.items() if ticks.longest_gap}:
                longest = max(gaps.values())
                size = (
                    f"{longest / self._second():.3g} s" if name == "timestamp" else f"{longest:g}"
                )
                yield (
                    f"{name} has gaps in {self._name(gaps)}, of up to {size}. A window across one "
                    "spans more time than it seems to: split those episodes there, or leave them "
                    "out with --episodes."
                )
            if backwards := [number for number, ticks in clocks.items() if ticks.backwards]:
                yield (
                    f"{name} stands still or runs backwards in {self._name(backwards)}. Check that "
                    "their rows are in order, or leave them out with --episodes."
                )

    def _name(self, numbers: Iterable[int]) -> str:
        return text.some_episodes(numbers, self._unit)
