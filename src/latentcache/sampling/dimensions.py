"""Check a field's `dims`, `join`, `relative_to` and `absolute` against the keys that it reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from latentcache._util import text
from latentcache.errors import NotFoundError, UsageError, warn
from latentcache.sampling.fields import OffsetField, RowField
from latentcache.sampling.row_builder import Join, RowBuilder
from latentcache.store.snapshot import StoredKey


class JoinedKeys:
    """One or more keys whose rows are joined, and the dimensions of the joined row's last axis."""

    def __init__(self, keys: Sequence[StoredKey], join: Join | None) -> None:
        _require_joinable(keys, join)
        self.label = " + ".join(stored.key for stored in keys)
        shapes = [list(stored.spec.shape) for stored in keys]
        self.builder = RowBuilder(keys=[stored.key for stored in keys], shapes=shapes, join=join)
        self._stored_names = keys[0].snapshot.manifest.about("dimensions")
        self.names: list[str | None] = []
        """The dataset's name for each dimension, or None where it has none."""
        for stored in keys if join == "concat" else keys[:1]:
            width = stored.spec.shape[-1] if stored.spec.shape else 1
            names = self._stored_names.get(stored.key, ())
            self.names += names if len(names) == width else [None] * width

    def find(self, dims: Any) -> list[int]:
        """Return the position of each dimension. `dims` is a slice, or has numbers and names."""
        if not isinstance(dims, slice):
            return [self._named(dim) if isinstance(dim, str) else self._at(dim) for dim in dims]
        if not (positions := list(range(len(self.names))[dims])):
            raise UsageError(f"{self._describe()}, and {dims} takes none. Give another slice.")
        return positions

    def names_at(self, positions: list[int] | None) -> list[str | None]:
        return self.names if positions is None else [self.names[at] for at in positions]

    def _describe(self) -> str:
        return f"{self.label} has {text.count(len(self.names), 'dimension')}"

    def _at(self, number: int) -> int:
        width = len(self.names)
        if not -width <= number < width:
            raise NotFoundError(
                f"{self._describe()}, so there is no dimension {number}. Give numbers from 0 to "
                f"{width - 1}."
            )
        return number % width

    def _named(self, name: str) -> int:
        found = [position for position, each in enumerate(self.names) if each == name]
        if len(found) == 1:
            return found[0]
        numbers = f"numbers from 0 to {len(self.names) - 1}"
        if found:
            raise NotFoundError(
                f"Dimensions {text.spans(found)} of {self.label} are all named {name!r}. Give the "
                "number of the one that you mean."
            )
        if names := ", ".join(filter(None, self.names)):
            remedy = f"Use {numbers}, or one of: {names}."
        elif not self._stored_names:
            remedy = (
                f"The cache holds no names of dimensions, so give {numbers}. If the dataset has "
                "names, an older latentcache made this cache: run `latentcache encode` again, "
                "which adds them and keeps the latents."
            )
        else:
            remedy = f"The dataset does not name its dimensions, so give {numbers}."
        raise NotFoundError(f"{self.label} has no dimension {name!r}. {remedy}")


def make_builder(
    field: RowField, keys: Sequence[StoredKey], reference_keys: Sequence[StoredKey]
) -> RowBuilder:
    """Resolve a field's options. `reference_keys` are those of its `relative_to`, if any."""
    own = JoinedKeys(keys, _join(field, field.key))
    builder = own.builder if field.dims is None else replace(own.builder, dims=own.find(field.dims))
    if not (isinstance(field, OffsetField) and field.relative_to):
        return builder
    other = JoinedKeys(reference_keys, _join(field, field.relative_to))
    reference = replace(other.builder, dims=_reference_dims(field.dims, own, other))
    if reference.shape != builder.shape:
        raise UsageError(
            f"{own.label} cannot be relative to {other.label}, because their rows differ in width: "
            f"they are {list(builder.shape)} and {list(reference.shape)}. Give dims= the "
            "dimensions that both have, or name another key."
        )
    _warn_of_other_order(own, builder.dims, other, reference.dims)
    absolute = None
    if field.absolute is not None:
        taken, wanted = builder.dims or range(len(own.names)), own.find(field.absolute)
        if unknown := set(wanted) - set(taken):
            raise UsageError(
                f"absolute names dimension {text.spans(unknown)} of {own.label}, which dims leaves "
                f"out. Number it as in the dataset, among: {text.spans(taken)}."
            )
        absolute = [position for position, dim in enumerate(taken) if dim in wanted]
    return replace(builder, reference=reference, absolute=absolute)


def _join(field: RowField, key: str | Sequence[str]) -> Join | None:
    return None if isinstance(key, str) and field.join == "views" else field.join


def _reference_dims(dims: Any, own: JoinedKeys, other: JoinedKeys) -> list[int] | None:
    """Apply a field's `dims` to its reference."""
    if dims is None:
        return None
    # Datasets often name an action and a state differently, such as "dx" and "x". If they are
    # equally wide, their dimensions then correspond by position.
    names = [] if isinstance(dims, slice) else [dim for dim in dims if isinstance(dim, str)]
    if len(own.names) == len(other.names) and not set(names) <= set(other.names):
        return own.find(dims)
    return other.find(dims)


def _warn_of_other_order(
    own: JoinedKeys, dims: list[int] | None, other: JoinedKeys, other_dims: list[int] | None
) -> None:
    """Warn if a dimension would be made relative to the wrong one of its reference."""
    names, other_names = own.names_at(dims), other.names_at(other_dims)
    if names != other_names and None not in names and set(names) == set(other_names):
        warn(
            f"{own.label} and {other.label} have the same dimensions in different orders, and "
            f"relative_to pairs them by position. Give dims={names} to pair them by name."
        )


def _require_joinable(keys: Sequence[StoredKey], join: Join | None) -> None:
    first, *others = keys
    for stored in others:
        is_alike = (stored.stream.kind == "clips") == (first.stream.kind == "clips")
        can_concat = is_alike and stored.spec.shape[:-1] == first.spec.shape[:-1]
        if not (can_concat if join == "concat" else is_alike and stored.spec == first.spec):
            concat = ', or join them along the last axis with join="concat"' if can_concat else ""
            raise UsageError(
                f"{first.key} has {first.stream.kind} of {first.spec}, and {stored.key} has "
                f"{stored.stream.kind} of {stored.spec}. Give each a field of its own{concat}."
            )
