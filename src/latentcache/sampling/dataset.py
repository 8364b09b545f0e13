"""Samples as a map-style dataset, for `DataLoader` and the trainers that are built on it."""

import math
from array import array
from collections.abc import Sequence
from functools import cached_property
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from latentcache._util.types import Array
from latentcache.errors import NotFoundError, UsageError, require_whole, warn
from latentcache.sampling.backend import Batch
from latentcache.sampling.fields import Goal
from latentcache.sampling.rng import RngContext
from latentcache.sampling.schedule import place_in_world
from latentcache.sampling.torch_backend import TensorBackend

if TYPE_CHECKING:
    from latentcache.sampling.samples import Samples

_UNSET = -1


class NoSuchSampleError(NotFoundError, IndexError):
    """An `IndexError`, which ends a plain loop over a dataset."""


class SampleDataset(Dataset[Batch]):
    """Item i is the i-th sample, by episode and then by frame.

    Its draws depend on the seed, the epoch, and how often it has been read in that epoch. So they
    are fresh even where nothing calls `set_epoch`, and the same for any number of workers.
    """

    def __init__(self, samples: "Samples", seed: int, dtype: torch.dtype | str) -> None:
        self.samples, self._seed, self._dtype = samples, seed, dtype
        self._backend = TensorBackend(dtype, samples._pager, torch.device("cpu"))
        self._rank = 0
        """That of the process that spawned this one."""
        # Workers share these with the process that made the dataset.
        self._epoch: Any = RawArray("q", [_UNSET])
        self._reads: Any = RawArray("H", len(samples) if samples.training else 0)

    def __reduce__(self) -> tuple[Any, ...]:
        made = type(self), (self.samples, self._seed, self._dtype)
        if get_spawning_popen():
            return *made, (self._epoch, self._reads, place_in_world(None, None)[0])
        return *made, ([self._epoch[0]], None, 0)

    def __setstate__(self, state: tuple[Any, Any, int]) -> None:
        if state[1] is None:
            self._epoch[:] = state[0]
        else:
            self._epoch, self._reads, self._rank = state

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Batch:
        return {name: values[0] for name, values in self._read([index]).items()}

    def __getitems__(self, indices: Sequence[int]) -> "Stacked":
        return Stacked(self._read(indices))

    @staticmethod
    def collate(items: Sequence[Batch]) -> Batch:
        """Hand on the batch as it was gathered. torch's own function takes it apart first."""
        return items.batch if isinstance(items, Stacked) else dict(default_collate(list(items)))

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch. It reaches running workers too, and validation ignores it."""
        require_whole(0, epoch=-1 if epoch is None else epoch)
        # Accelerate repeats its epoch after a pass that was cut short.
        if self.samples.training and epoch != self._epoch[0]:
            self._epoch[0] = epoch
            np.frombuffer(self._reads, np.uint16).fill(0)

    def _read(self, indices: Sequence[int]) -> Batch:
        try:
            numbers, size = np.frombuffer(array("q", indices), np.int64), len(self)
            least = numbers.min()
        except (TypeError, ValueError):
            raise UsageError("A dataset is indexed by whole numbers. Give one at a time.") from None
        if least < -size or numbers.max() >= size:
            raise NoSuchSampleError(f"There are {size:,} samples. Give an index below that.")
        numbers = numbers % size if least < 0 else numbers
        positions = numbers + size * self._count_reads(numbers)
        epoch = max(self._epoch[0], 0)
        moment = RngContext(
            seed=self._seed,
            epoch=epoch,
            positions=positions,
            batch_size=len(numbers),
            size=math.inf,
        )
        batches = self.samples._bound.batches(numbers, moment, self._backend)
        return self._backend.launch(batches.__next__)()

    def _count_reads(self, numbers: Array) -> Array | int:
        if not self.samples.training:
            return 0
        reads = np.frombuffer(self._reads, np.uint16)
        before = reads[numbers] + _repeats(numbers)
        reads[numbers] = before + 1  # Of an index that comes twice, the later count stays.
        if self._epoch[0] != _UNSET:
            return before
        if self._has_curriculum and before.all():
            warn("The curriculum is still at epoch 0. Call the dataset's `set_epoch` each epoch.")
        # Each rank counts only its own reads, and the next pass may give the item to another.
        return before + ((place_in_world(None, None)[0] or self._rank) << 16)

    @cached_property
    def _has_curriculum(self) -> bool:
        goals = (field for field in self.samples.fields.values() if isinstance(field, Goal))
        return any(isinstance(goal.max_steps, dict) for goal in goals)


def _repeats(numbers: Array) -> Array:
    """How often each has come before, as under a sampler that draws with replacement."""
    counts, ordered = np.zeros_like(numbers), np.sort(numbers)
    if (ordered[1:] == ordered[:-1]).any():
        earlier = np.arange(len(numbers)) - np.searchsorted(ordered, ordered)
        counts[np.argsort(numbers, kind="stable")] = earlier
    return counts


class Stacked(Sequence[Batch]):
    """A batch that passes for the list of its samples, which any collate function expects."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return len(self.batch["frame"])

    def __getitem__(self, index: Any) -> Any:
        return self._samples[index]

    @cached_property
    def _samples(self) -> list[Batch]:
        columns = (values.unbind() for values in self.batch.values())
        return [dict(zip(self.batch, row, strict=True)) for row in zip(*columns, strict=True)]
