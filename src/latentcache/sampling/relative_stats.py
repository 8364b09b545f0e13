"""Compute the statistics of a relative field, from the values that it serves."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from latentcache._util.hashing import digest
from latentcache._util.types import Array
from latentcache.sampling.compute_stats import Values, stats_of
from latentcache.sampling.keys import RelativeField
from latentcache.sampling.query import SampleSpec
from latentcache.sampling.samples import Samples
from latentcache.sampling.stats import Method, Stats
from latentcache.store.snapshot import Snapshot

_CHUNK_BYTES = 2 << 20


def relative_stats(
    snapshot: Snapshot, episodes: Array, relative: RelativeField, method: Method
) -> Stats:
    """Return the statistics of a field's rows at all offsets, in every sample that it alone gives.

    Other fields, `where` and `weights` do not enter, so that samples which differ in those are
    still normalised alike. Neither do augmentation, noise, and the values that replace NaN.
    """
    nan: Literal["drop", "mask"] = "drop" if relative.field.nan == "drop" else "mask"
    field = replace(relative.field, normalize=None, draw=False, nan=nan)
    spec = SampleSpec(snapshot, episodes, {"values": field}, relative.edges, "drop", False)
    samples = Samples(spec, _no_stats)
    query = samples._query
    builder = query.transforms["values"].builder
    width = math.prod(builder.shape)
    sample_bytes = query.readers["values"].rows_per_sample * width * 8

    def scan() -> Iterator[Array]:
        size = max(1, _CHUNK_BYTES // sample_bytes)
        for batch in samples.batches(
            size, shuffle=False, rank=0, world_size=1, dtype="float64", numpy=True
        ):
            if nan == "mask":
                batch["values"][batch["values_is_nan"]] = np.nan
            yield batch["values"].reshape(-1, width)

    def identity() -> tuple[str, ...]:
        return digest(query.identity), digest(builder.to_json())

    label = f"the relative field {relative.name!r}"
    values = Values(label, builder.shape, len(samples) * sample_bytes, scan, identity)
    return stats_of(values, method, snapshot)


def _no_stats(values: object, method: Method) -> Stats:
    raise AssertionError("A field without `normalize` needs no statistics.")
