"""The training samples of some episodes, from which batches and datasets are made."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from latentcache._util.hashing import Hasher, array_bytes
from latentcache._util.types import Array
from latentcache.errors import UsageError
from latentcache.sampling import rng
from latentcache.sampling.base import BaseSamples
from latentcache.sampling.fields import Field, Goal
from latentcache.sampling.keys import GetStats, RelativeField
from latentcache.sampling.query import SampleQuery, SampleSpec
from latentcache.sampling.rng import RngContext
from latentcache.sampling.stats import Method, Stats
from latentcache.sampling.weights import PerEpisode, SampleWeights, evaluate_weights, evaluate_where


class _Evaluated(NamedTuple):
    """The results of `where` and `weights`. A pickle holds these in place of the functions."""

    kept: Array | None = None
    """A packed bit for each unfiltered sample, which says whether `where` keeps it."""
    weight_ends: Array | None = None
    """The `ends` of a `SampleWeights`."""


class Samples(BaseSamples):
    """All the training samples that some episodes give for a set of fields.

    Get one from `Cache.samples`, then call `batches`, or `dataset` for a `DataLoader`.
    `len(samples)` is the number of samples in an epoch. `Samples` can be pickled and sent to
    another process, which then reads the cache itself.

    Example:
        samples = lc.open("cache").samples({"action": lc.Window("action", range(5))})
        samples.dropped  # {"edges": 24, "nan": 0, "missing": 0}
        for batch in samples.batches(64):
            print(batch["action"].shape)
    """

    fields: Mapping[str, Field]
    """The fields that were given to `Cache.samples`, by name."""
    training: bool
    """Whether the samples use posterior draws, augmented variants, text dropout and curricula."""
    stats: Mapping[str, Stats]
    """The statistics of each normalised field, by the field's name.

    They fit the shape that the field has in a batch, so `stats[name].denormalize` undoes the
    normalisation of `batch[name]`.
    """
    dropped: Mapping[str, int]
    """The number of frames or clips that give no sample, by reason.

    `edges` counts those too near the start or end of their episode, and `nan` those whose sample
    could contain NaN or infinity. `missing` counts the frames of episodes that a key lacks.
    If `where` was given, `where` counts the remaining samples that it removed.
    """
    filled: Mapping[str, int]
    """For each field that replaces NaN and infinity, the number of its rows that contain any."""
    unused_episodes: list[int]
    """The numbers of the episodes that give no sample at all."""

    _query: SampleQuery

    def __init__(
        self,
        spec: SampleSpec,
        get_stats: GetStats,
        where: PerEpisode | None = None,
        weights: PerEpisode | None = None,
        *,
        evaluated: tuple[Array | None, ...] = (),
    ) -> None:
        self._query = query = SampleQuery(spec, get_stats)
        super().__init__(query.stores.values())
        if not query.index.size:
            raise UsageError(_why_empty(query))
        self.fields, self.training = spec.fields, spec.training
        transforms = query.transforms.values()
        self.stats = {t.name: t.stats for t in transforms if t.stats}
        self.filled = {t.name: t.count_nonfinite() for t in transforms if t.field.nan != "drop"}
        index, lengths = query.index, spec.snapshot.lengths
        missing = int(lengths[spec.episodes].sum() - lengths[query.episodes].sum())
        self.dropped = {"edges": index.at_edges, "nan": index.with_nan, "missing": missing}

        kept, weight_ends = _Evaluated(*evaluated)
        if where is not None:
            kept = np.packbits(evaluate_where(where, query))
        if kept is not None:
            query.index = index.select(np.unpackbits(kept, count=index.size))
            self.dropped["where"] = index.size - query.index.size
        if weights is not None:
            weight_ends = evaluate_weights(weights, query)
        self._weights = None if weight_ends is None else SampleWeights(weight_ends)
        self._evaluated = _Evaluated(kept, weight_ends)

        is_used = np.zeros(len(lengths), bool)
        is_used[query.index.episodes] = True
        self.unused_episodes = spec.snapshot.numbers[
            spec.episodes[~is_used[spec.episodes]]
        ].tolist()

    def __len__(self) -> int:
        return self._query.index.size

    def __repr__(self) -> str:
        dropped = ", ".join(f"{count:,} for {why}" for why, count in self.dropped.items() if count)
        return f"<{len(self):,} samples of {', '.join(self.fields)}; dropped {dropped or 'none'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds no rows and no index. It holds the statistics, which are slow to compute.
        return _rebuild, (self._query.spec, self._query.stats, *self._evaluated)

    def _shuffled(self, context: RngContext) -> Array:
        slots = rng.shuffle(context.positions, len(self), context.seed, context.epoch)
        return self._draw(slots, context)

    def _unshuffled(self, indices: Array, epochs: Array | int, context: RngContext) -> Array:
        return self._draw(indices, context)

    def _draw(self, slots: Array, context: RngContext) -> Array:
        """Return the number of the sample in each slot. Without weights, the two are the same."""
        return self._weights.draw(slots, context) if self._weights else slots

    @cached_property
    def _identity(self) -> dict[str, str]:
        options = zip(("`where`", "`weights`"), self._evaluated, strict=True)
        return self._query.identity | {
            name: Hasher(array_bytes(values)).hexdigest()
            for name, values in options
            if values is not None
        }

    @property
    def _has_curriculum(self) -> bool:
        goals = (field for field in self.fields.values() if isinstance(field, Goal))
        return any(isinstance(goal.max_steps, dict) for goal in goals)

    def _require_on_disk(self) -> None:
        self._query.spec.snapshot.require_on_disk()


def _why_empty(query: SampleQuery) -> str:
    """Return the message for fields that no frame or clip can serve."""
    if query.index.with_nan:
        return (
            "Every sample would hold NaN or infinity. Leave out the column that has them, or "
            'give its field nan="mask" or a number.'
        )
    lengths = query.spec.snapshot.lengths[query.episodes]
    ranges = [valid for reader in query.readers.values() if (valid := reader.valid_range())]
    before = max(0, *(valid.first for valid in ranges))
    after = max(0, *(int((lengths - 1 - valid.last[query.episodes]).min()) for valid in ranges))
    if query.clips:
        need = f"No clip begins with the {before} frames before it and {after} after that"
        need += " the fields need"
    else:
        need = f"No episode can serve these fields: they need {before + after + 1} frames"
    return (
        f"{need}, and the episodes have {lengths.min()} to {lengths.max()}. Shorten the windows or "
        'the goal\'s stride, or pass edges="pad".'
    )


def _rebuild(
    spec: SampleSpec,
    stats: Mapping[tuple[str | RelativeField, Method], Stats],
    *evaluated: Array | None,
) -> Samples:
    """Unpickle `Samples`. Users' pickles name this function, so it must not move."""
    return Samples(spec, lambda key, method: stats[key, method], evaluated=evaluated)
