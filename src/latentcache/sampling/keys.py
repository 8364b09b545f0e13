"""Look up the keys that a field reads, and the statistics that it is normalised with."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array
from latentcache.errors import NotFoundError, UsageError
from latentcache.sampling.dimensions import make_builder
from latentcache.sampling.fields import Clip, Goal, OffsetField, RowField, Text, Window
from latentcache.sampling.row_builder import RowBuilder
from latentcache.sampling.stats import Method, Stats, map_stats
from latentcache.store.snapshot import Snapshot, StoredKey

Edges = Literal["drop", "pad"]


@dataclasses.dataclass(frozen=True)
class RelativeField:
    """Stands for a relative field's values, which have statistics of their own.

    Two are equal if their names are, so samples that are derived from others find the same
    statistics. A pickle of `Samples` holds this object, so it must not move or change.
    """

    name: str
    field: Window | Goal = dataclasses.field(compare=False)
    edges: Edges = dataclasses.field(compare=False)


GetStats = Callable[[str | RelativeField, Method], Stats]
"""`get_stats(values, method)` returns the statistics of a key, or of a relative field."""


class FieldKeys(NamedTuple):
    """The keys that one field reads, and how it makes a row of them."""

    field: RowField
    """The field's options. Those of a `Text` are all at their defaults."""
    views: list[list[StoredKey]]
    """A list for each of the field's keys: `[rows]`, or `[mean, logvar]` with `draw`."""
    reference: list[StoredKey]
    """The keys of `relative_to`."""
    builder: RowBuilder

    @property
    def all(self) -> list[StoredKey]:
        return [*(stored for view in self.views for stored in view), *self.reference]

    def stats(self, name: str, edges: Edges, get_stats: GetStats) -> Stats | None:
        """Return the statistics that the field `name` asks for, or None if it asks for none."""
        field, builder = self.field, self.builder
        if not isinstance(method := field.normalize, str):
            return method
        if isinstance(field, Window | Goal) and self.reference:
            return get_stats(RelativeField(name, field, edges), method)
        by_key = [get_stats(key, method) for key in builder.keys]
        if builder.is_plain and builder.join is None:
            return by_key[0]

        def build(*arrays: Array) -> Array:
            rows = map(np.broadcast_to, arrays, builder.shapes)
            return np.asarray(builder.build(dict(zip(builder.keys, rows, strict=True))))

        return map_stats(build, *by_key)


def look_up(snapshot: Snapshot, field: RowField | Text) -> FieldKeys:
    """Find a field's keys, and check that it can read and join them."""
    options = RowField(field.key) if isinstance(field, Text) else field
    views = [
        _posterior(snapshot, key) if options.draw else [snapshot.stored_key(key)]
        for key in _listed(field.key)
    ]
    relative_to = field.relative_to if isinstance(field, OffsetField) else None
    reference = [snapshot.stored_key(key) for key in _listed(relative_to)]
    own = [view[0] for view in views]
    for stored in (*own, *reference):
        _require_kind(field, stored)
    return FieldKeys(options, views, reference, make_builder(options, own, reference))


def _listed(keys: str | Sequence[str] | None) -> Sequence[str]:
    return [keys] if isinstance(keys, str) else keys or []


def _posterior(snapshot: Snapshot, key: str) -> list[StoredKey]:
    """Return a posterior's mean and log-variance. `key` names the mean, or its stream."""
    if not (pairs := snapshot.posteriors):
        raise NotFoundError(
            f"draw=True takes a posterior, and the cache has no `mu` with a `logvar`. Leave it out "
            f"for {key!r}, or encode with a VAE."
        )
    mean_keys = {snapshot.keys[each][0]: each for each in pairs} | {each: each for each in pairs}
    mean_key = mean_keys[text.resolve(key, mean_keys, "posterior")]
    mean, logvar = snapshot.stored_key(mean_key), snapshot.stored_key(pairs[mean_key])
    if mean.spec != logvar.spec:
        raise UsageError(
            f"{mean.key} has rows of {mean.spec}, and {logvar.key} of {logvar.spec}, so draw=True "
            "cannot pair them. Take each with a field of its own."
        )
    return [mean, logvar]


def _require_kind(field: RowField | Text, stored: StoredKey) -> None:
    """Check that this type of field can read this kind of stream."""
    kind = stored.stream.kind
    if isinstance(field, Text) != (kind == "texts"):
        remedy = "Take it with lc.Text" if kind == "texts" else "Name a key such as NAME/task"
        raise UsageError(
            f"{stored.key} holds {kind}, which no {type(field).__name__} takes. {remedy}."
        )
    if kind == "clips" and not isinstance(field, Clip):
        raise UsageError(
            f"{stored.key} holds clips, and a slice of a clip's latents is not the latent of those "
            "frames. Take whole clips with lc.Clip, and encode with --clip-frames for shorter ones."
        )
