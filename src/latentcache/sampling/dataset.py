"""Samples as a map-style dataset, for `DataLoader` and the trainers that are built on it."""

import math
import os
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
from latentcache.sampling.rng import RngContext
from latentcache.sampling.schedule import resolve_rank
from latentcache.sampling.torch_backend import TensorBackend

if TYPE_CHECKING:
    from latentcache.sampling.base import BaseSamples

_NO_EPOCH = -1
"""The epoch until `set_epoch` is first called."""


class NoSuchSampleError(NotFoundError, IndexError):
    """An index is out of range. As an `IndexError`, this ends a plain loop over a dataset."""


class SampleDataset(Dataset[Batch]):
    """A map-style torch `Dataset` of samples, for `DataLoader`, Lightning and Accelerate.

    Get one from `Samples.dataset`. `data[i]` is sample i, in order of episode and then frame, as a
    dict of tensors without a batch axis. Under a `DataLoader`, the dataset gathers each batch in
    one go, so workers seldom help. With `weights`, item i is the i-th of the epoch's draws, so a
    plain shuffling loader follows the weights.

    An item's random draws depend on the seed, the epoch, and how often the item has been read in
    that epoch. They are therefore the same for any number of workers, and new on every pass even
    if nothing calls `set_epoch`. For validation samples, they depend on the seed alone.

    Example:
        data = lc.open("cache").samples({"latent": lc.Window("dino/top")}).dataset(seed=0)
        loader = torch.utils.data.DataLoader(data, 64, shuffle=True, collate_fn=data.collate)
        for epoch in range(2):
            data.set_epoch(epoch)
            for batch in loader:
                print(batch["latent"].shape)
    """

    samples: "BaseSamples"
    """The `Samples` or the `Mixture` that this dataset serves."""

    def __init__(self, samples: "BaseSamples", seed: int, dtype: torch.dtype | str) -> None:
        self.samples, self._seed, self._dtype = samples, seed, dtype
        self._backend = TensorBackend(dtype, samples._readahead, torch.device("cpu"))
        self._parent_rank = 0
        """In a spawned worker, the rank of the process that spawned it."""
        self._items_read = 0
        self._last_pass: tuple[int, ...] = ()
        """The process, the epoch and the pass in which the shards were last examined for edits."""
        # These two are in shared memory, so the workers and their parent see the same values.
        self._epoch: Any = RawArray("q", [_NO_EPOCH])
        self._read_counts: Any = RawArray("H", len(samples) if samples.training else 0)

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be pickled only to spawn a worker. Any other copy gets just the epoch.
        arguments = self.samples, self._seed, self._dtype
        if get_spawning_popen():
            rank, _ = resolve_rank(None, None)
            return type(self), arguments, (self._epoch, self._read_counts, rank)
        return type(self), arguments, ([self._epoch[0]], None, 0)

    def __setstate__(self, state: tuple[Any, Any, int]) -> None:
        epoch, read_counts, _ = state
        if read_counts is None:
            self._epoch[:] = epoch
        else:
            self._epoch, self._read_counts, self._parent_rank = state

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Batch:
        return {name: values[0] for name, values in self._read([index]).items()}

    def __getitems__(self, indices: Sequence[int]) -> "StackedSamples":
        return StackedSamples(self._read(indices))

    @staticmethod
    def collate(items: Sequence[Batch]) -> Batch:
        """Pass on a batch that the dataset has gathered. Use it as a loader's `collate_fn`.

        torch's default function gives the same result more slowly, because it takes the batch
        apart and stacks it again.

        Args:
            items: The samples that the `DataLoader` fetched. A plain list of items also works.

        Returns:
            A dict of tensors `[B, ...]`, like the batches of `Samples.batches`.

        Example:
            data = lc.open("cache").samples({"action": lc.Window("action")}).dataset()
            loader = torch.utils.data.DataLoader(data, 64, collate_fn=data.collate)
            next(iter(loader))["action"].shape  # [64, 2]
        """
        if isinstance(items, StackedSamples):
            return items.batch
        return dict(default_collate(list(items)))

    def set_epoch(self, epoch: int) -> None:
        """Tell the dataset which epoch begins. Call it before each epoch.

        A goal curriculum needs this call, and so does a resumed run that is to repeat the same
        random draws. It reaches workers that are already running. Validation samples ignore it.

        Args:
            epoch: The number of the epoch, counted from 0.

        Raises:
            UsageError: `epoch` is not a whole number of 0 or more.

        Example:
            goal = lc.Goal("dino/top", max_steps={0: 2, 10: 5})
            data = lc.open("cache").samples({"goal": goal}).dataset()
            data.set_epoch(10)  # Goals lie up to 5 steps ahead from here on.
        """
        require_whole(0, epoch=-1 if epoch is None else epoch)
        # Accelerate sets the same epoch again after a pass that was cut short. Keeping the read
        # counts then gives the next pass new draws.
        if self.samples.training and epoch != self._epoch[0]:
            self._epoch[0] = epoch
            np.frombuffer(self._read_counts, np.uint16).fill(0)

    def _read(self, indices: Sequence[int]) -> Batch:
        size = len(self)
        try:
            numbers = np.frombuffer(array("q", indices), np.int64)
            lowest = numbers.min()
        except (TypeError, ValueError):
            raise UsageError("A dataset is indexed by whole numbers. Give one at a time.") from None
        if lowest < -size or numbers.max() >= size:
            raise NoSuchSampleError(f"There are {size:,} samples. Give an index below that.")
        numbers = numbers % size if lowest < 0 else numbers
        self._notice_edits_once_a_pass(len(numbers))
        # Each read of an item gets a position of its own, and so its own random draws.
        reads, epoch = self._count_reads(numbers), max(self._epoch[0], 0)
        positions = numbers + size * reads
        context = RngContext(self._seed, epoch, positions, len(numbers), epoch_size=math.inf)
        numbers = self.samples._unshuffled(numbers, epoch + reads, context)
        batches = self.samples._query.batches(numbers, context, self._backend)
        return self._backend.launch(batches.__next__)()

    def _notice_edits_once_a_pass(self, count: int) -> None:
        """Take a new worker, a new epoch or `len(self)` reads as the start of a pass."""
        this_pass = os.getpid(), self._epoch[0], self._items_read // len(self)
        if this_pass != self._last_pass:
            self.samples._notice_edits()
        self._last_pass, self._items_read = this_pass, self._items_read + count

    def _count_reads(self, numbers: Array) -> Array | int:
        """Count a read of each item, and return how often it was read before in this epoch."""
        if not self.samples.training:
            return 0
        counts = np.frombuffer(self._read_counts, np.uint16)
        before = counts[numbers] + _earlier_occurrences(numbers)
        counts[numbers] = before + 1  # If an index comes twice, NumPy keeps the later value.
        if self._epoch[0] != _NO_EPOCH:
            return before
        if before.all() and self.samples._has_curriculum:
            warn("The curriculum is still at epoch 0. Call the dataset's `set_epoch` each epoch.")
        # Each rank counts only its own reads, and the next pass may give the item to another rank.
        # Starting each rank's counts at another value keeps the two from making the same draws.
        return before + ((resolve_rank(None, None)[0] or self._parent_rank) << 16)


def _earlier_occurrences(numbers: Array) -> Array:
    """Count how often each number occurs earlier in the array, as when drawn with replacement."""
    counts, ordered = np.zeros_like(numbers), np.sort(numbers)
    if (ordered[1:] == ordered[:-1]).any():
        earlier = np.arange(len(numbers)) - np.searchsorted(ordered, ordered)
        counts[np.argsort(numbers, kind="stable")] = earlier
    return counts


class StackedSamples(Sequence[Batch]):
    """A batch that also acts as the list of its samples, which any collate function expects."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return len(self.batch["frame"])

    def __getitem__(self, index: Any) -> Any:
        return self._samples[index]

    @cached_property
    def _samples(self) -> list[Batch]:
        entries = (list(values) for values in self.batch.values())
        return [dict(zip(self.batch, row, strict=True)) for row in zip(*entries, strict=True)]
