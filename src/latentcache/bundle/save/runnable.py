"""Checks that a robot can execute a policy's target, and has its inputs when it acts."""

import itertools
from collections.abc import Mapping

from latentcache._util import text
from latentcache.bundle.columns import width
from latentcache.bundle.contract import FieldSpec, KeySpec
from latentcache.errors import UsageError


def require_runnable(
    inputs: list[list[FieldSpec]], target: list[FieldSpec], keys: Mapping[str, KeySpec]
) -> None:
    """Raise `UsageError` unless a runner can serve these fields."""
    _require_executable(target, keys)
    for group in (*inputs, target):
        layouts = {(tuple(field.shape[:-1]), len(field.shape), *field.offsets) for field in group}
        if len(group) > 1 and (len(layouts) > 1 or not group[0].shape):
            raise UsageError(
                f"{text.listing(field.name for field in group)} cannot be joined along their last "
                "axis. Give them the same offsets, and block=1 to make each row a vector."
            )
    predicted: dict[str, set[int]] = {}
    for field in target:
        for key, dims in _dims(field, keys).items():
            predicted.setdefault(key, set()).update(dims)
    for field in itertools.chain(*inputs, target):
        if actions := predicted.keys() & field.reference_keys:
            raise UsageError(
                f"{field.name!r} is relative to {text.listing(actions)}, which the policy has yet "
                "to predict when it acts. Make it relative to a column that the robot measures."
            )
    for field in itertools.chain(*inputs):
        if field.kind == "window":
            _require_known(field, predicted, keys)


def _require_executable(target: list[FieldSpec], keys: Mapping[str, KeySpec]) -> None:
    chunk = target[0].chunk
    is_even = chunk and chunk == [step * max(1, *chunk[:2]) for step in range(len(chunk))]
    for field in target:
        is_one_row = len(field.keys) == 1 or (field.builder and field.builder.join == "concat")
        is_column = is_one_row and all(keys[key].kind == "column" for key in field.keys)
        if not (is_column and is_even and field.kind == "window" and not field.mask):
            raise UsageError(
                f"{field.name!r} cannot be executed. Give as target a Window of one column, or of "
                'several with join="concat", whose offsets go on evenly from 0, such as range(8).'
            )


def _require_known(
    field: FieldSpec, predicted: Mapping[str, set[int]], keys: Mapping[str, KeySpec]
) -> None:
    """Raise unless an input window reads only what has been observed or predicted before."""
    # The current frame's action is the one that the policy is about to predict.
    latest = -1 if predicted.keys() & field.keys else 0
    if max(field.offsets) > latest:
        raise UsageError(
            f"The input {field.name!r} reaches offset {max(field.offsets)}, which a robot "
            f"has not seen when it acts. Give it offsets up to {latest}."
        )
    for key, dims in _dims(field, keys).items():
        if key in predicted and (unknown := sorted({*dims} - predicted[key])):
            raise UsageError(
                f"The input {field.name!r} takes the dimensions {unknown} of past actions in "
                f"{key}, and the policy does not predict them. Give it the target's `dims`."
            )


def _dims(field: FieldSpec, keys: Mapping[str, KeySpec]) -> dict[str, list[int]]:
    """Return the dimensions that a field takes from each of its keys."""
    if field.builder:
        return field.builder.read_dims()
    return {key: list(range(width(keys[key].shape))) for key in field.keys}
