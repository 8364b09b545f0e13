"""All samples of some episodes, served in whole batches."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcache.errors import UsageError, require_whole
from latentcache.sampling.backend import Backend
from latentcache.sampling.batches import Batches, Cursor
from latentcache.sampling.fields import Field
from latentcache.sampling.query import SampleQuery, SampleSpec, StatsOf
from latentcache.sampling.readahead import Readahead
from latentcache.sampling.schedule import Schedule, place_in_world
from latentcache.sampling.state import Identity, identify
from latentcache.sampling.stats import Method, Stats

if TYPE_CHECKING:
    import torch

    from latentcache.sampling.dataset import SampleDataset
    from latentcache.sampling.torch_backend import Residents

_PREFETCH_TO_A_DEVICE = 2


class Samples:
    """Made by `Cache.samples`. Its length is the number of samples in an epoch."""

    fields: Mapping[str, Field]
    training: bool
    """Whether posteriors and variants are drawn, texts dropped, and curricula followed."""
    stats: Mapping[str, Stats]
    """Of each normalised field."""
    dropped: Mapping[str, int]
    """How many frames or clips are no sample: at `edges`, for `nan`, and in `missing` episodes."""
    filled: Mapping[str, int]
    """Of each field that fills or masks NaN, how many of its rows hold some."""
    unused_episodes: list[int]
    """The episodes that give no sample at all."""

    def __init__(self, spec: SampleSpec, stats_of: StatsOf) -> None:
        self._bound = bound = SampleQuery(spec, stats_of)
        self.fields, self.training, index = spec.fields, spec.training, bound.index
        self.stats = {name: values.stats for name, values in bound.values.items() if values.stats}
        self.filled = {n: v.count_gaps() for n, v in bound.values.items() if v.field.nan != "drop"}
        lengths, numbers = spec.snapshot.lengths, spec.snapshot.numbers
        absent = int(lengths[spec.episodes].sum() - lengths[bound.episodes].sum())
        self.dropped = {"edges": index.at_edges, "nan": index.with_nan, "missing": absent}
        self.unused_episodes = numbers[
            spec.episodes[~np.isin(spec.episodes, index.episodes)]
        ].tolist()
        if not index.size:
            raise UsageError(self._why_empty())
        self._pager = Readahead(bound.tables.values())
        self._residents: dict[torch.device, Residents] = {}

    def __len__(self) -> int:
        return self._bound.index.size

    def __repr__(self) -> str:
        dropped = ", ".join(f"{count:,} for {why}" for why, count in self.dropped.items() if count)
        return f"<{len(self):,} samples of {', '.join(self.fields)}; dropped {dropped or 'none'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process gets no rows and no index, and measures nothing again.
        return _rebuild, (self._bound.spec, self._bound.stats)

    def batches(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        epoch: int = 0,
        epochs: int = 1,
        start: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        dtype: "torch.dtype | str" = "float32",
        device: "torch.device | str" = "cpu",
        numpy: bool = False,
        prefetch: int | None = None,
        resident: bool = False,
        reuse: bool = False,
    ) -> Batches:
        """Iterate over dicts of tensors, with each sample's `episode` and `frame`.

        The sample at a position of an epoch, and all its draws, depend only on `seed`, the epoch
        and the position. Each step, all ranks together take the next `batch_size * world_size`
        positions, beginning at `start`. Rank and world size default to `torch.distributed`'s.

        Floats come as `dtype`. `numpy` gives arrays, and imports no torch. A thread keeps
        `prefetch` batches ahead: by default 2 for an accelerator, and none for the CPU. `resident`
        copies all the rows to `device`, once. A batch is the caller's to keep or change, unless
        `reuse` lets the next one overwrite it.
        """
        require_whole(1, batch_size=batch_size or 0, epochs=epochs or 0, world_size=world_size)
        require_whole(0, seed=seed, epoch=epoch, start=start, rank=rank, prefetch=prefetch)
        rank, world_size = place_in_world(rank, world_size)
        schedule = Schedule(
            size=len(self),
            batch_size=int(batch_size),
            rank=int(rank),
            world_size=int(world_size),
            shuffle=bool(shuffle),
            drop_last=drop_last,
            rows=sum(reader.rows for reader in self._bound.readers.values()),
        )
        self._bound.spec.snapshot.require_current()
        if not numpy:
            backend = self._tensor_backend(dtype, device, resident=resident)
        elif resident or str(device) != "cpu":
            raise UsageError("numpy=True gives plain arrays. Leave out device and resident.")
        else:
            backend = Backend(dtype, self._pager)
        if prefetch is None:
            prefetch = 0 if backend.on_cpu else _PREFETCH_TO_A_DEVICE
        if reuse:
            backend.reuse(prefetch + 1)
        place = Cursor(seed or 0, epoch or 0, int(start or 0))
        return Batches(
            self._bound,
            lambda: self._identity,
            backend,
            schedule,
            place,
            epochs=epochs,
            prefetch=prefetch,
        )

    def dataset(self, *, seed: int = 0, dtype: "torch.dtype | str" = "float32") -> "SampleDataset":
        """The samples as a map-style `Dataset`. Give a `DataLoader` its `collate`."""
        from latentcache.sampling.dataset import SampleDataset

        require_whole(0, seed=seed)
        return SampleDataset(self, seed, dtype)

    @cached_property
    def _identity(self) -> Identity:
        return identify(self._bound)

    def _tensor_backend(self, dtype: Any, device: Any, *, resident: bool) -> Backend:
        from latentcache.sampling import torch_backend

        target = torch_backend.find_device(device)
        if not resident:
            return torch_backend.TensorBackend(dtype, self._pager, target)
        backend = torch_backend.ResidentBackend(dtype, self._pager, target)
        backend.load(self._bound.tables.values(), self._residents.setdefault(target, {}))
        return backend

    def _why_empty(self) -> str:
        bound = self._bound
        if bound.index.with_nan:
            return (
                "Every sample would hold NaN or infinity. Leave out the column that has them, or "
                'give its field nan="mask" or a number.'
            )
        lengths = bound.spec.snapshot.lengths[bound.episodes]
        reaches = list(filter(None, (reader.reach() for reader in bound.readers.values())))
        back = max(0, *(reach.back for reach in reaches))
        ahead = max(0, *(int((lengths - 1 - r.last[bound.episodes]).min()) for r in reaches))
        if bound.clips:
            need = f"No clip begins with the {back} frames before it and {ahead} after that"
        else:
            need = f"No episode can serve these fields: they need {back + ahead + 1} frames"
        return (
            f"{need}{' the fields need' if bound.clips else ''}, and the episodes have "
            f"{lengths.min()} to {lengths.max()}. Shorten the windows or the goal's stride, or "
            'pass edges="pad".'
        )


def _rebuild(spec: SampleSpec, stats: Mapping[tuple[str, Method], Stats]) -> Samples:
    return Samples(spec, lambda key, method: stats[key, method])
