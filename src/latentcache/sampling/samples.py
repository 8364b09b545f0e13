"""All samples of some episodes, served in whole batches."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from latentcache import text
from latentcache.errors import UsageError, require_choice, require_whole
from latentcache.sampling import order
from latentcache.sampling.fields import Field, Goal, Window
from latentcache.sampling.gather import Kernel
from latentcache.sampling.index import SampleIndex
from latentcache.sampling.readers import Outputs, Picks, bind, ready
from latentcache.sampling.stats import Stats
from latentcache.store.snapshot import Snapshot
from latentcache.store.tensorfile import Array

if TYPE_CHECKING:
    import torch

Edges = Literal["drop", "pad"]
Missing = Literal["raise", "drop"]

_POSITIONS_AT_A_TIME = 16384
"""Index arithmetic is done for this many at once, which still fits the processor's cache."""


class Samples:
    """Made by `Cache.samples`. Its length is the number of samples in an epoch."""

    fields: Mapping[str, Field]
    stats: Mapping[str, Stats]
    """Of each normalised field."""
    dropped: Mapping[str, int]
    """How many frames are no sample: at `edges`, for `nan`, and in `missing` episodes."""
    unused_episodes: list[int]
    """The episodes that give no sample at all."""

    def __init__(
        self,
        snapshot: Snapshot,
        episodes: Array,
        fields: Mapping[str, Field],
        stats_of: Callable[[str], Stats],
        *,
        edges: Edges,
        missing: Missing,
    ) -> None:
        require_choice("edges", edges, ("drop", "pad"))
        require_choice("missing", missing, ("raise", "drop"))
        _require_fields(fields, pad=edges == "pad")
        self.fields, self._snapshot = dict(fields), snapshot
        rows = {name: snapshot.rows(field.key) for name, field in fields.items()}
        whole = np.all([each.present[episodes] for each in rows.values()], axis=0)
        for each in rows.values():
            if missing == "raise":
                each.require(episodes, ', or pass missing="drop"')
            elif not whole.any():
                each.require(episodes)
            for shard in np.unique(each.shard[episodes[whole]]).tolist():
                each.array(shard)  # A truncated shard should stop a run now, not hours into it.
        self.stats = {
            name: field.normalize if isinstance(field.normalize, Stats) else stats_of(field.key)
            for name, field in fields.items()
            if field.normalize
        }
        self._readers = [
            bind(name, field, rows[name], self.stats.get(name), pad=edges == "pad")
            for name, field in fields.items()
        ]
        lengths = snapshot.lengths[episodes]
        self._index = index = SampleIndex(episodes[whole], lengths[whole], self._readers)
        absent = int(lengths[~whole].sum())
        self.dropped = {"edges": index.at_edges, "nan": index.with_nan, "missing": absent}
        self.unused_episodes = snapshot.numbers[np.union1d(index.unused, episodes[~whole])].tolist()
        if not index.size:
            raise UsageError(self._why_empty(episodes[whole]))

    def __len__(self) -> int:
        return self._index.size

    def __repr__(self) -> str:
        dropped = ", ".join(f"{count:,} for {why}" for why, count in self.dropped.items() if count)
        return f"<{len(self):,} samples of {', '.join(self.fields)}; dropped {dropped or 'none'}>"

    def batches(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        epoch: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        dtype: "torch.dtype | str" = "float32",
        device: "torch.device | str" = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        start: int = 0,
    ) -> Iterator[dict[str, "torch.Tensor"]]:
        """Yield one epoch as dicts of tensors, with each sample's `episode` and `frame`.

        The sample at a position of the epoch, and its goal, depend only on `seed`, `epoch` and
        the position. Each step, all ranks together take the next `batch_size * world_size`
        positions, beginning at `start`. Rank and world size default to `torch.distributed`'s.
        Floats come as `dtype`. A batch is the caller's to keep or change.
        """
        from latentcache.sampling import tensors

        require_whole(1, batch_size=batch_size or 0, world_size=world_size)
        require_whole(0, seed=seed, epoch=epoch, start=start, rank=rank)
        rank, world_size = tensors.place_in_world(rank, world_size)
        if start > len(self):
            raise UsageError(
                f"start is {start:,}. Give a position up to the epoch's {len(self):,}."
            )
        convert, kernel = tensors.converter(dtype, device), tensors.ParallelCopy()
        self._snapshot.require_current()
        chunks = _positions(len(self), start, batch_size, rank, world_size, drop_last=drop_last)

        def serve() -> Iterator[dict[str, "torch.Tensor"]]:
            for positions in chunks:
                samples = order.shuffle(positions, len(self), seed, epoch) if shuffle else positions
                draws = order.draw(order.keys("goal", seed, epoch)[0], positions)
                outputs = self._plan(Picks(*self._index.find(samples), draws), kernel)
                for at in range(0, len(positions), batch_size):
                    these = slice(at, at + batch_size)
                    yield {name: convert(read(these)) for name, read in outputs.items()}

        return serve()

    def _plan(self, picks: Picks, kernel: Kernel) -> Outputs:
        outputs: Outputs = {}
        for reader in self._readers:
            outputs |= reader.plan(picks, kernel)
        numbers = self._snapshot.numbers.take(picks.episodes)
        return outputs | {"episode": ready(numbers), "frame": ready(picks.frames)}

    def _why_empty(self, episodes: Array) -> str:
        if self._index.with_nan:
            return "Every sample would hold NaN or infinity. Leave out the column that has them."
        lengths = self._snapshot.lengths[episodes]
        back = max(0, *(-reader.reach[0] for reader in self._readers))
        short = (int((lengths - r.rows.counts[episodes]).max()) for r in self._readers)
        ahead = max(0, *(r.reach[1] + by for r, by in zip(self._readers, short, strict=True)))
        return (
            f"No episode can serve these fields: they need {back + ahead + 1} frames, and the "
            f"episodes have {lengths.min()} to {lengths.max()}. Shorten the windows or the goal's "
            'stride, or pass edges="pad".'
        )


def _positions(
    size: int, start: int, batch_size: int, rank: int, world_size: int, *, drop_last: bool
) -> Iterator[Array]:
    """Yield one rank's positions, many batches at a time. A short last batch comes alone."""
    step = batch_size * world_size
    steps, rest = divmod(size - start, step)
    own = start + rank * batch_size + np.arange(min(batch_size, size))
    together = max(1, _POSITIONS_AT_A_TIME // batch_size)
    for first in range(0, steps, together):
        yield np.add.outer(np.arange(first, min(first + together, steps)) * step, own).ravel()
    if (share := rest // world_size) and not drop_last:
        yield start + steps * step + rank * share + np.arange(share)


def _require_fields(fields: Any, *, pad: bool) -> None:
    is_sound = isinstance(fields, Mapping) and fields
    if not is_sound or not all(isinstance(field, Window | Goal) for field in fields.values()):
        raise UsageError(
            "Give the fields as a dict of Window and Goal values, such as "
            '{"action": lc.Window("action", range(5))}.'
        )
    names = Counter([*fields, "episode", "frame"])
    names.update(f"{name}_offset" for name, field in fields.items() if isinstance(field, Goal))
    names.update(f"{name}_is_pad" for name in fields if pad)
    if clashes := [name for name, times in names.items() if times > 1]:
        raise UsageError(f"Batches already have {text.listing(clashes)}. Rename that field.")
