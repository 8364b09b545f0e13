"""What a saved position belongs to, so that no other samples go on from it."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import Hasher, digest, raw
from latentcache.errors import MismatchError
from latentcache.sampling.fields import Field
from latentcache.sampling.query import SampleQuery

Identity = dict[str, str]
"""A digest of each thing that decides a batch, by the words that a message has for it."""


def identify(bound: SampleQuery) -> Identity:
    """It survives a move of the cache, and versions that change only other streams."""
    spec, episodes = bound.spec, bound.episodes
    snapshot = spec.snapshot
    labels = [(snapshot.tasks(at), snapshot.segments(at)) for at in episodes.tolist()]
    contents = (snapshot.table[name][episodes] for name in ("uid", "content"))
    identity = {
        "the episodes": digest(labels, [Hasher(raw(each)).hexdigest() for each in contents]),
        "edges": spec.edges,
        "training": str(spec.training),
    }
    identity |= {f"the rows of {rows.key}": rows.identity(episodes) for rows in bound.tables}
    for name, field in spec.fields.items():
        values = bound.values.get(name)
        keys = [table.rows.key for table in values.tables] if values else []
        keys += ["joined"] * isinstance(values and values.field.key, tuple)
        identity[f"the field {name}"] = digest(type(field).__name__, keys, _options(field))
        if values and (stats := values.stats):
            # In float32, since sums in float64 differ from one processor to another.
            rounded = np.array([stats.mean, stats.std], np.float32)
            identity[f"the statistics of {name}"] = Hasher(raw(rounded)).hexdigest()
    return identity


def require_same(saved: Mapping[str, Any], identity: Identity) -> None:
    if changed := [name for name in {*saved, *identity} if saved.get(name) != identity.get(name)]:
        raise MismatchError(
            f"This state was saved for other samples. What differs: {text.listing(changed)}. "
            "Open the cache's version of that time with the same fields and split, or begin a new "
            "epoch without the state."
        )


def _options(field: Field) -> dict[str, str]:
    """Less the defaults, so that a release can add an option."""
    chosen = ((option, getattr(field, option.name)) for option in fields(field))
    return {
        option.name: _plain(value)
        for option, value in chosen
        if option.name not in ("key", "normalize") and value != option.default
    }


def _plain(value: object) -> str:
    """The same for 1, 1.0 and NumPy's."""
    if isinstance(value, dict | tuple):
        return str([*map(_plain, value.items() if isinstance(value, dict) else value)])
    return repr(float(value)) if isinstance(value, int | float | np.number) else repr(value)
