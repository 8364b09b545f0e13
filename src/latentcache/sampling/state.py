"""Identify the samples that a saved position belongs to, so that no others resume from it.

Users' checkpoints store these names and digests. Changing a string in `identify`, or what goes into
a digest, would make every saved state unusable.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcache._util import text
from latentcache._util.hashing import Hasher, digest, raw
from latentcache.errors import MismatchError
from latentcache.sampling.fields import Field

if TYPE_CHECKING:
    from latentcache.sampling.query import SampleQuery


def identify(query: "SampleQuery") -> dict[str, str]:
    """Digest each thing that decides a batch, under the words that an error message uses for it.

    The result stays the same if the cache moves, or if a new version changes only other streams.
    """
    snapshot, episodes = query.spec.snapshot, query.episodes
    texts = [(snapshot.tasks(episode), snapshot.segments(episode)) for episode in episodes.tolist()]
    contents = (snapshot.table[name][episodes] for name in ("uid", "content"))
    identity = {
        "the episodes": digest(texts, [Hasher(raw(each)).hexdigest() for each in contents]),
        "edges": query.spec.edges,
        "training": str(query.spec.training),
    }
    identity |= {f"the rows of {stored.key}": stored.identity(episodes) for stored in query.stores}
    for name, field in query.spec.fields.items():
        transform = query.values.get(name)
        keys = [store.rows.key for store in transform.stores] if transform else []
        if transform and isinstance(transform.field.key, tuple):
            keys.append("joined")
        identity[f"the field {name}"] = digest(type(field).__name__, keys, _options(field))
        if transform and transform.stats:
            # Round to float32, because sums in float64 differ from one processor to another.
            rounded = np.array([transform.stats.mean, transform.stats.std], np.float32)
            identity[f"the statistics of {name}"] = Hasher(raw(rounded)).hexdigest()
    return identity


def require_same_samples(saved: Mapping[str, Any], current: Mapping[str, str]) -> None:
    """Compare two results of `identify`, and raise an error that names what differs."""
    if changed := [name for name in {*saved, *current} if saved.get(name) != current.get(name)]:
        raise MismatchError(
            f"This state was saved for other samples. What differs: {text.listing(changed)}. "
            "Open the cache's version of that time with the same fields and split, or begin a new "
            "epoch without the state."
        )


def _options(field: Field) -> dict[str, str]:
    """Return a field's options without those at their default, so that a release can add one."""
    values = ((option, getattr(field, option.name)) for option in fields(field))
    return {
        option.name: _canonical(value)
        for option, value in values
        if option.name not in ("key", "normalize") and value != option.default
    }


def _canonical(value: object) -> str:
    """Write a value as text that is the same for 1, 1.0 and NumPy's numbers."""
    if isinstance(value, dict | tuple):
        return str([*map(_canonical, value.items() if isinstance(value, dict) else value)])
    return repr(float(value)) if isinstance(value, int | float | np.number) else repr(value)
