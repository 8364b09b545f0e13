"""Works out which dimensions of a robot's columns a policy reads, and which it predicts.

A dimension is a position on the last axis of a column's row.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from latentcache._util.types import Array
from latentcache.bundle.contract import Contract, FieldSpec
from latentcache.sampling.row_builder import RowBuilder

ObservationKind = Literal["window", "goal"]
"""Whether an observation is that of a step, or a goal."""


class ColumnUse(NamedTuple):
    """The dimensions of one column that matter to a policy."""

    taken: list[int]
    """Those that its fields take, in their order. A robot may give just these."""
    read: list[int]
    """Those whose values affect the actions. The reference of an absolute dimension does not."""
    finite: list[int]
    """Those in which no field replaces NaN and infinity."""


def column_uses(contract: Contract, kind: ObservationKind) -> dict[str, ColumnUse]:
    """Return how the policy uses each column of an observation of this kind."""
    # An executed action is given in the order in which it was predicted, so the target is first.
    taken = [*map(contract.builder, contract.target)] if kind == "window" else []
    read: dict[str, set[int]] = {}
    finite: dict[str, set[int]] = {}
    for field, builder, skipped in _readers(contract, kind):
        taken.append(builder)
        for key, dims in builder.read_dims(skipped).items():
            read.setdefault(key, set()).update(dims)
            is_replaced = field.fill is not None and field not in contract.target
            finite.setdefault(key, set()).update(() if is_replaced else dims)
    columns = [key for key in read if contract.keys[key].kind == "column"]
    return {
        key: ColumnUse(dims_taken(taken, key), sorted(read[key]), sorted(finite[key]))
        for key in columns
    }


def dims_taken(builders: Iterable[RowBuilder], key: str) -> list[int]:
    """Return the dimensions of a key that any of the builders takes, in order of appearance."""
    found: list[int] = []
    for builder in (builder for builder in builders if key in builder.keys):
        # Each element of the key's row holds its dimension, and the other keys hold -1.
        shapes = zip(builder.keys, builder.shapes, strict=True)
        rows = {name: np.full([1, *shape], -1) for name, shape in shapes}
        rows[key][...] = np.arange(rows[key].shape[-1])
        found += builder.build(rows).ravel().tolist()
    return [dim for dim in dict.fromkeys(found) if dim >= 0]


def action_positions(contract: Contract) -> Array:
    """Return where each value of an action lies in the action columns, flattened and joined."""
    shapes = {name: contract.keys[name].shape for name in contract.actions}
    ends = itertools.accumulate(map(math.prod, shapes.values()))
    numbered = {
        name: np.arange(end - math.prod(shape), end).reshape(1, *shape)
        for (name, shape), end in zip(shapes.items(), ends, strict=True)
    }
    return np.concatenate([contract.builder(f).build(numbered).ravel() for f in contract.target])


def width(shape: Sequence[int]) -> int:
    """Return the number of dimensions of a row. A single number has one."""
    return shape[-1] if shape else 1


def _readers(
    contract: Contract, kind: ObservationKind
) -> Iterator[tuple[FieldSpec, RowBuilder, list[int] | None]]:
    """Yield the field, the builder and the unused positions of each read of such an observation."""
    for field in contract.input_fields(kind):
        yield field, contract.builder(field), None
    for field in (*contract.input_fields(), *contract.target) if kind == "window" else ():
        if field.builder and field.builder.reference:
            yield field, field.builder.reference, field.builder.absolute
