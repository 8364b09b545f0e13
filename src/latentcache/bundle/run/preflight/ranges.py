"""Tells whether a robot's columns, or a policy's actions, are outside the range of training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from latentcache._util.types import Array
from latentcache.bundle import columns
from latentcache.bundle.contract import Contract
from latentcache.bundle.run.observations import ColumnRanges
from latentcache.bundle.run.preflight.finding import Finding

_ENDS = "low", "high"
# A margin is a multiple of the widest range of any dimension in the column. A dimension's own range
# is no guide: a joint that stood still in training may rest elsewhere in the next episode.
_LEAST_MARGIN, _ACTION_MARGIN = 0.2, 2.0
_LEAST_WIDTH = 0.05
"""The range of a column that hardly varied counts as this fraction of its largest value."""


@dataclass(frozen=True)
class _Range:
    """The lowest and highest values in training, of some positions in a column's flattened row."""

    name: str
    positions: Array
    low: Array
    high: Array
    width: float
    """The unit of a margin."""

    def excess(self, values: Array) -> Array:
        """Return how far each value is outside, in units of `width`. NaN counts as inside."""
        excess = np.maximum(self.low - values, values - self.high)
        return np.asarray(np.where(np.isfinite(excess), excess, 0) / self.width)

    def finding(self, values: Array, verb: str, remedy: str) -> Finding:
        """Describe the value that is farthest outside, among those of one row or of several."""
        farthest = int(self.excess(values).argmax())
        at = farthest % len(self.positions)
        message = (
            f"{self.name}[{self.positions[at]}] {verb} {values.flat[farthest]:.4g}, and ranged "
            f"from {self.low[at]:.4g} to {self.high[at]:.4g} in training. {remedy}"
        )
        return Finding(self.name, "out_of_range", message)


class RangeCheck:
    """Compares columns and actions with their ranges in training, which had this many episodes."""

    def __init__(self, contract: Contract, ranges: ColumnRanges, episodes: int) -> None:
        # The fewer episodes training had, the farther outside their range a new one may go.
        self._margin = max(_LEAST_MARGIN, episodes**-0.5)

        def range_of(name: str, positions: Array) -> _Range:
            ends = (np.broadcast_to(ranges[name][e], contract.keys[name].shape) for e in _ENDS)
            low, high = (each.ravel()[positions].astype(float) for each in ends)
            widths = np.r_[high - low, _LEAST_WIDTH * np.abs([*low, *high])]
            return _Range(name, positions, low, high, widths[np.isfinite(widths)].max(initial=1e-3))

        self._columns = []
        for name, use in columns.column_uses(contract, "window").items():
            if use.read and name not in contract.actions:
                shape = contract.keys[name].shape
                numbered = np.arange(math.prod(shape)).reshape(-1, columns.width(shape))
                self._columns.append(range_of(name, numbered[:, use.read].ravel()))
        self._actions: list[tuple[Array, _Range]] = []
        """For each action column, where its values are in an action, and their range."""
        positions = columns.action_positions(contract)
        for name in contract.actions:
            size = math.prod(contract.keys[name].shape)
            if len(own := np.flatnonzero((positions >= 0) & (positions < size))):
                self._actions.append((own, range_of(name, positions[own])))
            positions = positions - size

    def find_in_columns(self, arrays: Mapping[str, Array]) -> list[Finding]:
        """Return a finding for each column of an observation that is outside its range."""
        findings = []
        for trained in self._columns:
            values = arrays[trained.name].ravel()[trained.positions].astype(float)
            if remedy := self._remedy(trained, values):
                findings.append(trained.finding(values, "is", remedy))
        return findings

    def find_in_chunk(self, chunk: Array) -> list[Finding]:
        """Return a finding for each action column that is far outside its range in a chunk."""
        remedy = "Check the policy's inputs before the robot executes such an action."
        parts = ((trained, chunk.reshape(len(chunk), -1)[:, own]) for own, trained in self._actions)
        return [
            trained.finding(values, "is predicted as", remedy)
            for trained, values in parts
            if trained.excess(values).max() > _ACTION_MARGIN
        ]

    def _remedy(self, trained: _Range, values: Array) -> str | None:
        """Return what to do about a column's values, or None if they are in range."""

        def fits(converted: Array, margin: float = self._margin) -> bool:
            return bool(trained.excess(converted).max() <= margin)

        def could_be_radians(*angles: Array) -> bool:
            return not (np.abs(angles) > math.tau).any()

        was_radians = could_be_radians(trained.low, trained.high)
        # Radians all lie near 0, which the margin around a range in degrees often covers.
        looks_like_radians = could_be_radians(values) and values.any() and not was_radians
        if looks_like_radians and not fits(values, _LEAST_WIDTH) and fits(np.degrees(values)):
            return "It looks like radians for degrees. Give np.degrees of it."
        if fits(values):
            return None
        if was_radians and not could_be_radians(values) and fits(np.radians(values)):
            return "It looks like degrees for radians. Give np.radians of it."
        return "Check its units, its order and the robot's calibration."
