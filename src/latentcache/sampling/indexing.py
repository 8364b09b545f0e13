"""Reads the numbers, masks and slices with which users name episodes and frames."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import NotFoundError, UsageError, warn


def episode_mask(episodes: Iterable[int], numbers: Array) -> Array:
    """Return which of the episodes with these `numbers` are named, by number or by a mask."""
    mask = _as_index(episodes)
    if mask is None or mask.dtype != bool:
        found = find_episodes(episodes if mask is None else mask, numbers)
        if len(found) == len(numbers) > 2 and set(numbers[found].tolist()) <= {0, 1}:
            warn(
                "These zeros and ones are taken as episode numbers. If they are meant as a mask "
                "over `cache.episodes`, convert them to bools."
            )
        mask = np.isin(np.arange(len(numbers)), found)
    elif mask.shape != numbers.shape:
        raise UsageError(
            f"The mask has {text.count(mask.size, 'value')} for "
            f"{text.count(len(numbers), 'episode')}. Give one bool for each of `cache.episodes`."
        )
    if not mask.any():
        raise UsageError("The list of episodes is empty. Name at least one.")
    return mask


def find_episodes(episodes: Iterable[int], numbers: Array) -> Array:
    """Return the index of each episode's number in the sorted `numbers`."""
    wanted = _as_index(episodes)
    if wanted is None or wanted.ndim != 1:
        raise UsageError(
            f"{episodes!r} does not name episodes. Use the numbers in `cache.episodes`."
        )
    found: Array = np.searchsorted(numbers, wanted).clip(max=len(numbers) - 1)
    if unknown := wanted[numbers[found] != wanted].tolist():
        raise NotFoundError(
            f"There is no {text.episode_list(unknown)} here. Use one of: "
            f"{text.spans(numbers.tolist())}."
        )
    return found


def row_numbers(frames: int | slice | Iterable[int], count: int, owner: str) -> Array:
    """Return the rows that `frames` names among `count` rows. Errors begin with `owner`."""
    try:
        rows = _as_index(range(count)[frames] if isinstance(frames, slice) else frames)
    except (TypeError, ValueError):  # The slice has a fraction, or a step of 0.
        rows = None
    if rows is None or (rows.dtype == bool and rows.shape != (count,)):
        raise UsageError(
            f"frames cannot be {text.shorten(repr(frames))}. Give whole numbers, a slice, or "
            f"a mask of {count} bools."
        )
    if rows.dtype == bool:
        return np.flatnonzero(rows)
    if outside := rows[(rows < -count) | (rows >= count)].tolist():
        raise NotFoundError(f"{owner} has rows 0 to {count - 1}, not {outside[0]}.")
    return rows


def _as_index(values: Any) -> Array | None:
    """Return whole numbers or bools as an array, or None if the values are anything else."""
    values = as_python(values)
    try:
        if not isinstance(values, Iterable):
            return np.array(operator.index(values))
        items = list(map(as_python, values))
        is_mask = bool(items) and all(isinstance(item, bool) for item in items)
        return np.array(items) if is_mask else np.array(list(map(operator.index, items)), np.int64)
    except (TypeError, OverflowError):
        return None


def as_python(value: Any) -> Any:
    """Convert an array or a tensor, on any device, to Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value
