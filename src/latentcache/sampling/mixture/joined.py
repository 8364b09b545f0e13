"""Read a field from all the caches of a mixture at once, as if they were one cache."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace

import numpy as np

from latentcache._util.types import Array
from latentcache.sampling.backend import AnyArray, Backend, SampleIndices, Take
from latentcache.sampling.fields import Goal, Window
from latentcache.sampling.query import SampleQuery
from latentcache.sampling.readers.base import OffsetReader
from latentcache.sampling.row_builder import RowBuilder
from latentcache.sampling.row_store import Extent, RowStore, ShardView
from latentcache.sampling.stats import Stats
from latentcache.sampling.transform import FieldTransform, KeyView

JoinStores = Callable[[tuple[RowStore, ...]], RowStore]
"""Takes a store of each dataset, and returns their `JoinedStore`."""

_RESOLVED_OPTIONS = ("key", "dims", "relative_to", "absolute", "normalize")
"""Datasets may spell these options of a field differently, and still read their rows alike."""


def joined_reader(
    name: str, queries: Sequence[SampleQuery], join_stores: JoinStores
) -> OffsetReader | None:
    """Return one reader of a field for all the datasets, or None if they do not read it alike."""
    first, *others = (_layout(name, query) for query in queries)
    if first is None or any(layout != first for layout in others):
        return None
    transform = JoinedTransform([query.transforms[name] for query in queries], join_stores)
    readers = [r for query in queries if isinstance(r := query.readers[name], OffsetReader)]
    return readers[0].joined(readers[1:], transform)


def _layout(name: str, query: SampleQuery) -> object:
    """Return all that datasets must share to read a field together, or None if they never can."""
    field = query.spec.fields[name]
    if not isinstance(field, Window | Goal) or field.draw:
        return None
    if isinstance(field, Goal) and isinstance(field.mix, Mapping) and "random" in field.mix:
        return None  # Such a goal is drawn from the sample's own dataset.
    options = (o.name for o in dataclasses.fields(field) if o.name not in _RESOLVED_OPTIONS)
    transform = query.transforms[name]
    return (
        {option: getattr(field, option) for option in options},
        query.spec.training,
        _without_names(transform.builder),
        [(store.spec, store.variants) for store in (*transform.stores, *transform.reference)],
        transform.stats is None,
    )


def _without_names(builder: RowBuilder) -> RowBuilder:
    """Replace each key with the position at which it first occurs."""
    keys = [str(builder.keys.index(key)) for key in builder.keys]
    reference = builder.reference and _without_names(builder.reference)
    return dataclasses.replace(builder, keys=keys, reference=reference)


class JoinedStore(RowStore):
    """The rows of several stores, whose episodes are numbered one after another."""

    def __init__(self, stores: tuple[RowStore, ...]) -> None:
        self._stores, first = stores, stores[0]
        self.spec, self.width, self.variants = first.spec, first.width, first.variants
        self.counts = np.concatenate([store.counts for store in stores])
        self._firsts = np.cumsum([0, *(len(store.counts) for store in stores[:-1])])
        pairs = zip(stores, self._firsts, strict=True)
        self.blocks = np.concatenate([store.blocks + first for store, first in pairs])
        self._known_starts = np.full(len(self.counts), -1)
        """The unit at which each block begins, or -1 until its store has checked it."""

    @cached_property
    def shard_view(self) -> ShardView:
        """One array over the memory of all the stores' own views."""
        views = [store.shard_view for store in self._stores]
        addresses = [view.units.ctypes.data for view in views]
        low = min(addresses)
        high = max(view.units.ctypes.data + view.units.nbytes for view in views)
        unit = math.gcd(*(view.units.shape[1] for view in views), *(a - low for a in addresses))
        interface = {"data": (low, False), "shape": ((high - low) // unit, unit), "typestr": "|u1"}
        units = np.asarray(SimpleNamespace(__array_interface__=interface, views=views))
        starts = _JoinedStarts(views, self._firsts, self._known_starts, units)
        return ShardView(units, starts, self.spec.nbytes // unit)

    def notice_edits(self) -> None:
        for store in self._stores:
            store.notice_edits()
        self._known_starts.fill(-1)

    def extents(self) -> Iterator[Extent]:
        for store in self._stores:
            yield from store.extents()

    def scan(self) -> Iterator[Array]:
        for store in self._stores:
            yield from store.scan()


class _JoinedStarts:
    """Asks a block's own view where it begins when it is first read, so that the view checks it."""

    def __init__(self, views: list[ShardView], firsts: Array, known: Array, units: Array) -> None:
        self._views, self._firsts, self._known, self._units = views, firsts, known, units

    def take(self, blocks: Array, /) -> Array:
        starts = self._known.take(blocks)
        while starts.min() < 0:
            self._learn(np.unique(blocks[starts < 0]))
            starts = self._known.take(blocks)
        return starts

    def _learn(self, blocks: Array) -> None:
        parts = np.split(blocks, np.searchsorted(blocks, self._firsts[1:]))
        for view, first, own in zip(self._views, self._firsts, parts, strict=True):
            if len(own):
                offset = view.units.ctypes.data - self._units.ctypes.data
                nbytes = offset + view.starts.take(own - first) * view.units.shape[1]
                self._known[own] = nbytes // self._units.shape[1]


class JoinedTransform(FieldTransform):
    """Makes a field's values from joined stores. Each sample gets its own dataset's statistics."""

    def __init__(self, transforms: Sequence[FieldTransform], join_stores: JoinStores) -> None:
        first = transforms[0]
        stores = zip(*(transform.stores for transform in transforms), strict=True)
        views = [KeyView(join_stores(each)) for each in stores]
        references = zip(*(transform.reference for transform in transforms), strict=True)
        reference = list(map(join_stores, references))
        super().__init__(first.name, first.field, first.builder, views, reference, first.stats)
        self._all_stats = [transform.stats for transform in transforms if transform.stats]
        self._shares_stats = all(
            np.array_equal(stats.mean, other.mean) and np.array_equal(stats.std, other.std)
            for stats, other in zip(self._all_stats, self._all_stats[1:], strict=False)
        )

    def _normalized(
        self,
        take: Take,
        stats: Stats,
        part: int,
        indices: SampleIndices,
        rows: int,
        backend: Backend,
    ) -> Take:
        if self._shares_stats:
            return super()._normalized(take, stats, part, indices, rows, backend)
        assert indices.datasets is not None
        dtype, datasets = self._compute_dtype(backend), backend.put(indices.datasets)

        def table(name: str) -> Array:
            """Return a row for each dataset, which covers a whole sample."""
            statistics = (getattr(each, name) for each in self._all_stats)
            return np.array([self._repeated(each, part, rows, dtype) for each in statistics])

        mean = backend.constant((self, part, "means"), lambda: table("mean"))
        std = backend.constant((self, part, "stds"), lambda: table("std"))

        def normalized(start: int, stop: int, _: None) -> AnyArray:
            values = backend.cast(take(start, stop, None), dtype).reshape(stop - start, -1)
            values -= backend.take(mean, datasets[start:stop])
            values /= backend.take(std, datasets[start:stop])
            return values

        return normalized
