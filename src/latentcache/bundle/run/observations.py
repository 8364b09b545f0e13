"""Checks the names, types, shapes and ranges in a robot's observations."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_args

import numpy as np
from torch import Tensor

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.bundle.columns import ColumnUse, ObservationKind, column_uses, width
from latentcache.bundle.contract import Contract, KeySpec
from latentcache.errors import NotFoundError, UsageError
from latentcache.store.tensorfile import numpy_dtype

Observation = Mapping[str, Any]
ColumnRanges = Mapping[str, Mapping[str, Array]]
"""Each column's `low`, `mean` and `high` in training."""

_ENDS = "low", "high"
_RANGE_FACTOR = 10
"""A value is refused if it is this many times larger than any in training.

Degrees given for radians are 57 times too large, while no new pose is 10 times too large.
"""


@dataclass(frozen=True)
class ObservationChecker:
    """Checks observations against a contract. `load_bundle` explains the last three attributes."""

    contract: Contract
    ranges: ColumnRanges
    any_size: bool
    any_range: bool
    rename: Mapping[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        inputs = {key.input for key in self.contract.keys.values()}
        for name in filter(None, self.rename.values()):
            self._full_name(name, inputs)  # A wrong name is reported before the first step.

    def check(
        self, observation: Any, keys: Iterable[str], kind: ObservationKind
    ) -> dict[str, Array]:
        """Check the cameras and columns that `keys` need, and return them by their full names.

        A step may leave out the actions. Raises `UsageError` or `NotFoundError` for bad input.
        """
        actions = self.contract.actions if kind == "window" else []
        # A field may join a column and then take none of its dimensions.
        unused = {name for name, use in self._uses[kind].items() if not use.taken} - {*actions}
        optional = {*actions, *unused}
        wanted = {self.contract.keys[key].input: self.contract.root_key(key) for key in keys}
        needed = text.listing(wanted.keys() - optional)
        if not isinstance(observation, Mapping):
            raise UsageError(f"This is a {type(observation).__name__}. Give a dict of: {needed}.")
        names = self._without_ignored(observation)
        given = {self._full_name(names[name], wanted): observation[name] for name in names}
        if len(given) < len(names):
            raise UsageError(f"Two of {text.listing(names)} mean the same. Give one.")
        if lacking := wanted.keys() - given.keys() - optional:
            raise NotFoundError(
                f"The observation lacks {text.listing(lacking)}. The policy needs: {needed}."
            )
        arrays = {name: np.zeros(wanted[name].shape) for name in unused & wanted.keys()}
        for name in wanted.keys() & given.keys():
            value, key = given[name], wanted[name]
            value = value.detach().cpu().numpy() if isinstance(value, Tensor) else value
            if key.encoder:
                arrays[name] = self._as_frame(value, key)
            else:
                arrays[name] = self._as_row(value, key, self._uses[kind][name])
        return arrays

    def split(self, observation: Any, count: int) -> list[Observation]:
        """Divide the observation of `count` environments along the first axis of each value."""
        if not isinstance(observation, Mapping):
            raise UsageError(
                f"This is a {type(observation).__name__}. Give a dict whose values have a first "
                f"axis of {count}, with an entry for each environment."
            )
        names = self._without_ignored(observation)
        for name in names:
            value = observation[name]
            shape = [len(value)] if isinstance(value, list | tuple) else list(np.shape(value))
            if shape[:1] != [count]:
                raise UsageError(
                    f"{name} has the shape {shape}. Give it a first axis of {count}, with an entry "
                    "for each environment."
                )
        return [{name: observation[name][at] for name in names} for at in range(count)]

    @cached_property
    def _uses(self) -> dict[ObservationKind, dict[str, ColumnUse]]:
        return {kind: column_uses(self.contract, kind) for kind in get_args(ObservationKind)}

    def _without_ignored(self, observation: Observation) -> dict[str, str]:
        """Map the observation's names to their new ones, without those that are renamed to None."""
        renamed = {name: self.rename.get(name, str(name)) for name in observation}
        return {name: new for name, new in renamed.items() if new is not None}

    def _full_name(self, name: str, wanted: Collection[str]) -> str:
        """Return the dataset's name for a camera or column, which may have been shortened.

        Those that this policy does not use are accepted too, so that one observation serves every
        policy of a comparison set.
        """
        name = name.replace("/", ".")
        if name in self.contract.names:
            return name
        matches = [full for full in self.contract.names if full.endswith(f".{name}")]
        if matches and not any(full in wanted for full in matches):
            return matches[0]
        return text.resolve(name, wanted, "camera or column")

    def _as_frame(self, value: Any, key: KeySpec) -> Array:
        """Check a camera's frame, and return it as an array."""
        frame = np.asarray(value)
        height, width = key.frame_size or (0, 0)
        expected = f"uint8 RGB in 0..255, of shape [{height}, {width}, 3]"
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
            raise UsageError(f"{key.input} is {frame.dtype} {list(frame.shape)}. Give {expected}.")
        if frame.shape[:2] != (height, width):
            can_resize = self.contract.encoders[str(key.encoder)]["recipe"].get("size")
            if not (can_resize and self.any_size):
                alternative = ", or load with any_size=True to resize it as training's were"
                keys = self.contract.keys.values()
                others = {k.input for k in keys if k.frame_size == list(frame.shape[:2])}
                swap = f" It has the size of {text.listing(others)}, so the cameras may be swapped."
                raise UsageError(
                    f"{key.input} is {frame.shape[0]}x{frame.shape[1]}, and was {height}x{width} "
                    f"in training. Give frames of that size{alternative if can_resize else ''}."
                    f"{swap if others else ''}"
                )
        if not self.any_range and frame.max() == 1:
            raise UsageError(
                f"The values of {key.input} are all 0 or 1, as floats become when they are cast. "
                f"Give {expected}, or load with any_range=True."
            )
        return frame

    def _as_row(self, value: Any, key: KeySpec, use: ColumnUse) -> Array:
        """Check a column's value, and return it with the dtype and the shape of the cache's row."""
        row = _whole_row(value, key, use.taken).reshape(-1, width(key.shape))
        if not np.isfinite(row[:, use.finite]).all():
            raise UsageError(f"{key.input} holds NaN or infinity. Give finite numbers.")
        if use.read and not self.any_range:
            trained = (np.broadcast_to(self.ranges[key.input][end], key.shape) for end in _ENDS)
            lows, highs = (ends.reshape(row.shape)[:, use.read] for ends in trained)
            low, high, values = float(lows.min()), float(highs.max()), row[:, use.read]
            largest = np.abs(values[np.isfinite(values)].astype(float)).max(initial=0)
            if largest > _RANGE_FACTOR * max(-low, high) > 0:
                raise UsageError(
                    f"{key.input} holds a value of size {largest:.4g}, and ranged from {low:.4g} "
                    f"to {high:.4g} in training. Check its units, or load with any_range=True."
                )
        return row.astype(numpy_dtype(key.dtype)).reshape(key.shape)


def _whole_row(value: Any, key: KeySpec, taken: list[int]) -> Array:
    """Return a column's row, given all of it or just the dimensions `taken`. Others become 0."""
    try:
        row = np.asarray(value)
    except ValueError:  # The value is ragged. An array of objects is refused below.
        row = np.asarray(None)

    def fits(shape: list[int]) -> bool:
        # A column of booleans or integers takes no floats.
        kinds = "biu" if numpy_dtype(key.dtype).kind in "biu" else "biuf"
        has_shape = row.shape == tuple(shape) or row.size == 1 == np.prod(shape)
        return bool(has_shape) and row.dtype.kind in kinds

    if fits(key.shape):
        return row
    part = [*key.shape[:-1], len(taken)]
    is_partial = len(taken) < width(key.shape)
    if not (is_partial and fits(part)):
        alternative = f", or {part} with just its dimensions {taken}" if is_partial else ""
        raise UsageError(
            f"{key.input} is {row.dtype} {list(row.shape)}. Give {key.dtype} "
            f"{key.shape}{alternative}."
        )
    whole = np.zeros(key.shape, row.dtype)
    whole[..., taken] = row.reshape(part)
    return whole
