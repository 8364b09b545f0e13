"""Turn the sample numbers of a mixture into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.backend import Backend, Batch
from latentcache.sampling.mixture.joined import JoinedStore, joined_reader
from latentcache.sampling.mixture.separate import SeparateReader
from latentcache.sampling.query import SampleQuery, make_batches
from latentcache.sampling.readers.base import Reader
from latentcache.sampling.rng import RngContext
from latentcache.sampling.row_store import RowStore


class MixtureQuery:
    """The queries of several datasets, whose episodes and samples are numbered one after another.

    They must give batches with the same entries, in the same shapes.
    """

    def __init__(self, queries: Sequence[SampleQuery]) -> None:
        numbers = [query.spec.snapshot.numbers for query in queries]
        counts = list(map(len, numbers))
        first_episodes = np.cumsum(counts) - counts
        self._episode_numbers = np.concatenate(numbers)
        self._datasets = np.repeat(np.arange(len(queries)), counts)
        """The dataset of each episode."""
        indexes: list[Any] = [query.index for query in queries]
        self._index = indexes[0].concatenate(indexes[1:], first_episodes)
        clips = [query.clips.numbers for query in queries if query.clips]
        self._clip_numbers = np.concatenate(clips) if clips else None
        self._first_clips = np.cumsum([0, *map(len, clips)])

        self.readers: dict[str, Reader] = {}
        self.stores: dict[RowStore, None] = {}
        """The stores that the readers copy from, each once."""
        join_stores = cache(JoinedStore)
        for name in queries[0].readers:
            if joined := joined_reader(name, queries, join_stores):
                self.readers[name], transforms = joined, [joined.transform]
            else:
                transforms = [q.transforms[name] for q in queries if name in q.transforms]
                sizes = (sum(store.spec.nbytes for store in t.stores) for t in transforms)
                readers = [query.readers[name] for query in queries]
                row_bytes = max(sizes, default=0)
                self.readers[name] = SeparateReader(name, readers, first_episodes, row_bytes)
            self.stores |= dict.fromkeys(s for t in transforms for s in (*t.stores, *t.reference))

    def batches(self, numbers: Array, context: RngContext, backend: Backend) -> Iterator[Batch]:
        """Yield the samples with these numbers, in batches of `context.batch_size`."""
        indices = self._index.find(numbers, context)
        datasets = self._datasets.take(indices.blocks)
        origins = {"episode": self._episode_numbers.take(indices.blocks), "frame": indices.frames}
        if self._clip_numbers is not None:
            origins["clip"] = self._clip_numbers[indices.clips + self._first_clips[datasets]]
        # The fields of later batches still need the datasets, and a user may change a batch's.
        origins["dataset"] = datasets.copy()
        return make_batches(self.readers, replace(indices, datasets=datasets), origins, backend)
