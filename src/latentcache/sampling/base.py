"""What `Samples` and `Mixture` have in common: they serve batches, and act as a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from latentcache._util.types import Array
from latentcache.errors import UsageError, require_whole
from latentcache.sampling.backend import Backend, Batch
from latentcache.sampling.batches import Batches, Cursor
from latentcache.sampling.readahead import Readahead
from latentcache.sampling.readers.base import Reader
from latentcache.sampling.rng import RngContext
from latentcache.sampling.row_store import RowStore
from latentcache.sampling.schedule import Schedule, resolve_rank

if TYPE_CHECKING:
    import torch

    from latentcache.sampling.dataset import SampleDataset
    from latentcache.sampling.torch_backend import ResidentRows

_ACCELERATOR_PREFETCH = 2


class Query(Protocol):
    """Turns sample numbers into batches."""

    @property
    def readers(self) -> Mapping[str, Reader]:
        """The reader of each field."""

    def batches(self, numbers: Array, context: RngContext, backend: Backend) -> Iterator[Batch]:
        """Yield the samples with these numbers, in batches of `context.batch_size`."""


class BaseSamples(ABC):
    """Numbered samples. A subclass says which of them comes at each position of an epoch."""

    training: bool
    _query: Query

    def __init__(self, stores: Collection[RowStore]) -> None:
        """`stores` are those that the query copies rows from."""
        self._stores = stores
        self._readahead = Readahead(stores)
        self._resident_rows: dict[torch.device, ResidentRows] = {}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _shuffled(self, context: RngContext) -> Array:
        """Return the number of the sample at each of these positions of a shuffled epoch."""

    @abstractmethod
    def _unshuffled(self, indices: Array, epochs: Array | int, context: RngContext) -> Array:
        """Return the number of the sample at each index of an unshuffled epoch.

        Under a `DataLoader`, each further read of an index counts as a further epoch.
        """

    @property
    @abstractmethod
    def _identity(self) -> dict[str, str]:
        """The digests by which a saved state recognises the samples, as in `SampleQuery`."""

    @property
    @abstractmethod
    def _has_curriculum(self) -> bool:
        """Whether a goal's reach depends on the epoch."""

    @abstractmethod
    def _require_on_disk(self) -> None:
        """Raise `CacheError` if the files that the samples come from are gone."""

    def _notice_edits(self) -> None:
        for store in self._stores:
            store.notice_edits()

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
        """Iterate over the samples in batches.

        A batch is a dict with a tensor `[B, ...]` for each field. It also has `episode` and
        `frame`, int64 `[B]`, which say where each sample comes from. You may keep a batch or change
        it in place, unless you pass `reuse`.

        The seed, the epoch and a position in that epoch decide which sample comes there, and all
        of its random draws. Nothing else does, and the result is the same in every release.

        With several ranks, each step takes the next `batch_size * world_size` samples of the epoch,
        and every rank gets the same number of batches. A shuffled epoch drops the samples that do
        not divide evenly among the ranks. An unshuffled epoch serves them all, so the ranks' last
        batches can differ in size by one, and can be empty.

        Args:
            batch_size: The number of samples in a batch, for each rank.
            seed: The seed of the order and of all random draws. Use the same on every rank.
            epoch: The number of the first epoch to serve, counted from 0.
            epochs: The number of epochs to serve.
            start: The position in the first epoch at which to begin, counted in samples.
            shuffle: Whether to shuffle. If false, samples come in order of episode and frame.
            drop_last: Whether to drop an epoch's last batch unless it is full.
            rank: This process's number, from 0 to `world_size - 1`. The default is its rank in
                `torch.distributed`, or 0 if that is not initialised.
            world_size: The number of processes that divide each epoch among them. The default is
                that of `torch.distributed`, or 1 if that is not initialised.
            dtype: The type of floating-point values: float16, bfloat16, float32 or float64.
                Integers keep their type unless they are normalised.
            device: The torch device to put the batches on. Rows are copied there in their stored
                type, then cast and normalised.
            numpy: Whether batches hold NumPy arrays instead of tensors. If so, torch is not
                imported.
            prefetch: The number of batches that a background thread keeps ready. The default is 2
                for an accelerator, and 0 for the CPU.
            resident: Whether to copy all the rows to `device` once, and gather the batches there.
            reuse: Whether the next batch may overwrite this one's memory. That is faster for large
                rows on the CPU.

        Returns:
            A `Batches` iterator, which can save its position and resume from it.

        Raises:
            UsageError: An argument has a value that cannot be used, the device is not available,
                or resident rows do not fit on it. With float16, the iterator also raises this if a
                value is too large for that type.
            CacheError: `gc` has removed this version of the cache.

        Example:
            samples = lc.open("cache").samples({"context": lc.Window("dino/top", [-1, 0])})
            for epoch in range(2):
                for batch in samples.batches(64, seed=0, epoch=epoch):
                    print(batch["context"].shape)  # [64, 2, 16, D], or smaller at an epoch's end
        """
        require_whole(1, batch_size=batch_size or 0, epochs=epochs or 0, world_size=world_size)
        require_whole(0, seed=seed, epoch=epoch, start=start, rank=rank, prefetch=prefetch)
        rank, world_size = resolve_rank(rank, world_size)
        cursor = Cursor(seed or 0, epoch or 0, int(start or 0))
        schedule = Schedule(
            epoch_size=len(self),
            stop_epoch=cursor.epoch + epochs,
            batch_size=int(batch_size),
            rank=int(rank),
            world_size=int(world_size),
            shuffle=bool(shuffle),
            drop_last=drop_last,
            rows_per_sample=sum(reader.rows_per_sample for reader in self._query.readers.values()),
        )
        self._require_on_disk()
        if not numpy:
            backend = self._tensor_backend(dtype, device, resident=resident)
        elif resident or str(device) != "cpu":
            raise UsageError("numpy=True gives plain arrays. Leave out device and resident.")
        else:
            backend = Backend(dtype, self._readahead)
        if prefetch is None:
            prefetch = 0 if backend.on_cpu else _ACCELERATOR_PREFETCH
        if reuse and backend.on_cpu:  # An accelerator's allocator reuses memory safely by itself.
            backend.reuse(prefetch + 1)
        return Batches(self, backend, schedule, cursor, prefetch)

    def dataset(self, *, seed: int = 0, dtype: "torch.dtype | str" = "float32") -> "SampleDataset":
        """Wrap the samples as a map-style torch `Dataset`, for a trainer that needs one.

        Here the `DataLoader` decides the order. Give it the dataset's `collate` as `collate_fn`.

        Args:
            seed: The seed of the samples' random draws.
            dtype: The type of floating-point values, as for `batches`.

        Returns:
            A `SampleDataset` with one item for each sample.

        Raises:
            UsageError: `seed` is not a whole number of 0 or more, or `dtype` is not floating-point.

        Example:
            data = lc.open("cache").samples({"latent": lc.Window("dino/top")}).dataset(seed=0)
            loader = torch.utils.data.DataLoader(data, 64, shuffle=True, collate_fn=data.collate)
            next(iter(loader))["latent"].shape  # [64, 16, D]
        """
        from latentcache.sampling.dataset import SampleDataset

        require_whole(0, seed=seed)
        return SampleDataset(self, seed, dtype)

    def _tensor_backend(self, dtype: Any, device: Any, *, resident: bool) -> Backend:
        from latentcache.sampling import torch_backend

        device = torch_backend.find_device(device)
        if not resident:
            return torch_backend.TensorBackend(dtype, self._readahead, device)
        backend = torch_backend.ResidentBackend(dtype, self._readahead, device)
        backend.load(self._stores, self._resident_rows.setdefault(device, {}))
        return backend
