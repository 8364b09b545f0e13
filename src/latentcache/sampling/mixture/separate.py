"""Read a field from each dataset of a mixture in turn, and put the values in the samples' order."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.backend import AnyArray, Backend, BatchEntries, SampleIndices
from latentcache.sampling.readers.base import Reader

_CHUNK_BYTES = 8 << 20
"""Batches are made together up to this many stored bytes, to spread the cost of each dataset."""


class SeparateReader(Reader):
    """Lets each dataset's own reader read its samples. That suits every field, but copies twice."""

    def __init__(
        self, name: str, readers: Sequence[Reader], first_episodes: Array, row_bytes: int
    ) -> None:
        """`first_episodes` has the mixture's number for each dataset's first episode."""
        self.suffixes = readers[0].suffixes
        self.rows_per_sample = max(reader.rows_per_sample for reader in readers)
        self._names = [name + suffix for suffix in ("", *self.suffixes)]
        self._readers, self._first_episodes = readers, first_episodes
        self._sample_bytes = max(1, self.rows_per_sample * row_bytes)

    def plan(self, indices: SampleIndices, backend: Backend) -> BatchEntries:
        backend = backend.without_reuse()  # The datasets would all write into one buffer.
        size = indices.context.batch_size
        step = size * max(1, _CHUNK_BYTES // (size * self._sample_bytes))

        # All entries of a chunk are made together, for whichever asks first.
        @lru_cache(maxsize=1)
        def read_chunk(start: int) -> BatchEntries:
            return self._read(indices, slice(start, start + step), backend)

        def batches_of(name: str) -> Iterator[AnyArray]:
            for start in range(0, len(indices.frames), step):
                yield from read_chunk(start)[name]

        return {name: batches_of(name) for name in self._names}

    def _read(self, indices: SampleIndices, chunk: slice, backend: Backend) -> BatchEntries:
        assert indices.datasets is not None
        datasets, size = indices.datasets[chunk], indices.context.batch_size
        # NumPy sorts small integer types in linear time.
        narrow = datasets.astype(np.min_scalar_type(len(self._readers)))
        by_dataset = np.argsort(narrow, kind="stable")
        order = np.empty_like(by_dataset)
        order[by_dataset] = np.arange(len(order))
        by_dataset += chunk.start

        parts: dict[str, list[AnyArray]] = {name: [] for name in self._names}
        bounds = [0, *np.cumsum(np.bincount(datasets)).tolist()]
        for dataset, (start, stop) in enumerate(itertools.pairwise(bounds)):
            if start < stop:
                own = self._own_indices(indices, by_dataset[start:stop], dataset)
                for name, [values] in self._readers[dataset].plan(own, backend).items():
                    parts[name].append(values)
        return {name: _in_order(parts[name], order, size, backend) for name in self._names}

    def _own_indices(self, indices: SampleIndices, samples: Array, dataset: int) -> SampleIndices:
        """Return some samples of one dataset as a single batch, in that dataset's numbering."""
        positions = indices.context.positions.take(samples)
        return SampleIndices(
            indices.context._replace(positions=positions, batch_size=len(samples)),
            indices.blocks.take(samples) - self._first_episodes[dataset],
            indices.frames.take(samples),
            None if indices.clips is None else indices.clips.take(samples),
        )


def _in_order(parts: list[AnyArray], order: Array, size: int, backend: Backend) -> list[AnyArray]:
    """Join the datasets' values, take them in `order`, and split them into batches of `size`."""
    if isinstance(parts[0], list):
        texts = np.fromiter(itertools.chain(*parts), object, len(order))
        return list(texts.take(order).reshape(-1, size).tolist())
    return backend.split(backend.take(backend.xp.concatenate(parts), backend.put(order)), size)
