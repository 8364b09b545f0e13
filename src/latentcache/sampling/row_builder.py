"""Make a field's row from the rows of its keys: join them, take dimensions, and find the origin.

The sampler and a bundle's runner both use this code, so training and the robot get the same values.
It works on NumPy arrays and on tensors, and does not import torch.
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from latentcache._util.types import Json

Join = Literal["views", "concat"]
Rows = Mapping[str, Any]
"""For each key, an array or a tensor `[..., *row shape]`. All have one type and the same `...`."""

_WIDER_THAN_FLOAT32 = ("float64", "int32", "int64", "uint32", "uint64")
_MAX_RUNS = 4
"""Up to this many ranges of dimensions are copied as slices. Beyond that, indexing is faster."""


@dataclass(frozen=True, kw_only=True)
class RowBuilder:
    """How a field's row is made, with all names resolved.

    Bundles store these attributes, so their names cannot change.
    """

    keys: list[str]
    """The full names of the keys to join."""
    shapes: list[list[int]]
    """The shape of each key's row."""
    join: Join | None = None
    """How the keys are joined, or None for a single key whose row keeps its axes."""
    dims: list[int] | None = None
    """The positions to take from the joined row's last axis, or None for all."""
    reference: "RowBuilder | None" = None
    """The builder of the row that the field is relative to, if any."""
    absolute: list[int] | None = None
    """The positions in the built row from which nothing is subtracted, if any."""

    @classmethod
    def from_json(cls, data: Json) -> "RowBuilder":
        reference = data["reference"] and cls.from_json(data["reference"])
        attributes: Json = data | {"reference": reference}
        return cls(**attributes)

    def to_json(self) -> Json:
        return asdict(self)

    @property
    def is_plain(self) -> bool:
        """Whether the field's row is just its keys' whole rows, one after another in memory."""
        return self.join != "concat" and self.dims is None and self.reference is None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the built row."""
        if self.join is None and self.dims is None:
            return tuple(self.shapes[0])
        leading = self.shapes[0][:-1]
        if self.join == "views":
            tokens, *rest = leading or [1]
            leading = [len(self.keys) * tokens, *rest]
        if self.join == "views" and not self.shapes[0] and self.dims is None:
            return (len(self.keys),)
        return (*leading, len(self._sources))

    def build(self, rows: Rows) -> Any:
        """Return the field's rows `[..., *shape]`. They may use the same memory as `rows`."""
        first = rows[self.keys[0]]
        batch_shape = first.shape[: first.ndim - len(self.shapes[0])]
        parts = [
            rows[key].reshape(*batch_shape, -1, width)
            for key, width in zip(self.keys, self._widths, strict=True)
        ]
        if self.join == "views":
            parts = [_concatenate(parts, -2)]
        if self.dims is not None and len(self._runs) > _MAX_RUNS:
            parts = [_take(_concatenate(parts, -1), self.dims)]
        elif self.dims is not None:
            parts = [parts[part][..., start:stop] for part, start, stop in self._runs]
        return _concatenate(parts, -1).reshape(*batch_shape, *self.shape)

    def origin(self, rows: Rows) -> Any:
        """Return what is subtracted from a relative field's rows, as `[..., *shape]`.

        `rows` are those of the reference's keys at the sample's own frame.
        """
        assert self.reference
        built = self.reference.build(rows)
        if not self.absolute:
            return built
        origin = built.reshape(-1, len(self._sources)) + 0  # The sum is a copy.
        for position in self.absolute:
            origin[:, position] = 0
        return origin.reshape(built.shape)

    def read_dims(self, skip: Collection[int] | None = None) -> dict[str, list[int]]:
        """Return the dimensions that `build` reads of each key, except for the positions `skip`."""
        used: dict[str, set[int]] = {key: set() for key in self.keys}
        for position, (part, dim) in enumerate(self._sources):
            if position not in (skip or ()):
                for key in self.keys if self.join == "views" else [self.keys[part]]:
                    used[key].add(dim)
        return {key: sorted(dims) for key, dims in used.items()}

    def used_dims(self) -> dict[str, list[int]]:
        """Return the dimensions of each key that enter the field, those of the reference too."""
        used = self.read_dims()
        for key, dims in (
            self.reference.read_dims(self.absolute) if self.reference else {}
        ).items():
            used[key] = sorted({*used.get(key, ()), *dims})
        return used

    @cached_property
    def _widths(self) -> list[int]:
        """The length of each key's last axis. A single number counts as one dimension."""
        return [shape[-1] if shape else 1 for shape in self.shapes]

    @cached_property
    def _sources(self) -> list[tuple[int, int]]:
        """For each position of the built row, the index of its key and its dimension there."""
        widths = self._widths if self.join == "concat" else self._widths[:1]
        joined = [(part, dim) for part, width in enumerate(widths) for dim in range(width)]
        return joined if self.dims is None else [joined[dim] for dim in self.dims]

    @cached_property
    def _runs(self) -> list[list[int]]:
        """`_sources` as ranges `[key's index, start, stop]` of neighbouring dimensions."""
        runs: list[list[int]] = []
        for part, dim in self._sources:
            if runs and runs[-1][0] == part and runs[-1][2] == dim:
                runs[-1][2] += 1
            else:
                runs.append([part, dim, dim + 1])
        return runs


def common_dtype(dtypes: set[str], has_arithmetic: bool) -> str:
    """Return a type that holds the values of all these types, and any results of arithmetic."""
    if len(dtypes) == 1 and not has_arithmetic:
        return next(iter(dtypes))
    if has_arithmetic or any("float" in dtype for dtype in dtypes):
        return "float64" if dtypes.intersection(_WIDER_THAN_FLOAT32) else "float32"
    return np.result_type(*dtypes).name


def _take(values: Any, dims: list[int]) -> Any:
    """Return `values[..., dims]` as a contiguous array or tensor."""
    if isinstance(values, np.ndarray):
        return values.take(dims, -1)
    torch = sys.modules["torch"]
    index = torch.tensor(dims, device=values.device).expand(*values.shape[:-1], -1)
    # `gather` lacks some unsigned types, so it moves those as signed ones.
    signed = getattr(torch, str(values.dtype).removeprefix("torch.").removeprefix("u"))
    return values.view(signed).gather(-1, index).view(values.dtype)


def _concatenate(parts: Sequence[Any], axis: int) -> Any:
    """Join arrays or tensors into a contiguous one. A single contiguous part is not copied."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts, axis) if len(parts) > 1 else np.ascontiguousarray(parts[0])
    return sys.modules["torch"].cat(parts, axis) if len(parts) > 1 else parts[0].contiguous()
