"""Measures how fast goal-conditioned samples are drawn from a dataset of PushT's size.

The samples are shuffled, normalised and delivered as float32 in batches of 1024. Each holds 3
context latents, 10 past and 5 future actions, and a goal latent up to 5 steps of 5 frames ahead.
Every contender runs in this process, on data that is already in memory, and is a generator that
yields the size of each batch.
"""

import itertools
import json
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import latentcache as lc
from benchmarks.compare import print_table, rate_of, take_turns
from benchmarks.datasets import reference_latents

BATCH = 1024
FIELDS = {
    "context": lc.Window("latents", [-10, -5, 0]),
    "past_actions": lc.Window("action", range(-10, 0), normalize="zscore"),
    "real_action": lc.Window("action", range(5), normalize="zscore"),
    "goal": lc.Goal("latents", max_steps=5, stride=5),
}


class PerItem(Dataset):
    """A typical hand-written dataset, which holds arrays in RAM and normalises actions up front."""

    def __init__(self, root: Path) -> None:
        self.latents = np.load(root / "latents.npy")
        stats = json.loads((root / "stats.json").read_text())
        self.mean, self.std = (np.float32(stats[f"action_{name}"]) for name in ("mean", "std"))
        self.actions = (np.load(root / "actions.npy") - self.mean) / self.std
        self.lengths, self.offsets = np.load(root / "ep_len.npy"), np.load(root / "ep_offset.npy")
        ends = self.offsets + self.lengths
        self.rows = np.concatenate(
            [np.arange(a + 10, b - 5) for a, b in zip(self.offsets, ends, strict=True)]
        )
        self.last_rows = np.repeat(ends - 1, self.lengths - 15)
        self.rng = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.rows)

    def read_actions(self, start: int, stop: int) -> np.ndarray:
        return self.actions[start:stop]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = int(self.rows[index])
        steps = int(self.rng.integers(1, min(5, (self.last_rows[index] - row) // 5) + 1))
        return {
            "context": torch.from_numpy(self.latents[row - 10 : row + 1 : 5].astype(np.float32)),
            "past_actions": torch.from_numpy(self.read_actions(row - 10, row).reshape(2, -1)),
            "real_action": torch.from_numpy(self.read_actions(row, row + 5).reshape(-1)),
            "goal": torch.from_numpy(self.latents[row + 5 * steps].astype(np.float32)),
            "goal_offset": torch.tensor(steps),
        }


class PerItemMapped(PerItem):
    """`PerItem` for data that need not fit in RAM. It maps the files and normalises each read."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.latents = np.load(root / "latents.npy", mmap_mode="r")
        self.actions = np.load(root / "actions.npy", mmap_mode="r")

    def read_actions(self, start: int, stop: int) -> np.ndarray:
        return (self.actions[start:stop] - self.mean) / self.std


def per_item(data: PerItem) -> Iterator[int]:
    while True:
        yield from (len(batch["goal"]) for batch in DataLoader(data, BATCH, shuffle=True))


def ours(cache: Path) -> Iterator[int]:
    yield from endless(lc.open(cache).samples(FIELDS))


def endless(samples: "lc.Samples | lc.Mixture") -> Iterator[int]:
    for epoch in itertools.count():
        yield from (len(batch["goal"]) for batch in samples.batches(BATCH, epoch=epoch))


def through_loader(cache: Path) -> Iterator[int]:
    data = lc.open(cache).samples(FIELDS).dataset()
    loader = DataLoader(data, BATCH, shuffle=True, collate_fn=data.collate)
    for epoch in itertools.count():
        data.set_epoch(epoch)
        yield from (len(batch["goal"]) for batch in loader)


def bare_gather(data: PerItem) -> Iterator[int]:
    """Only copy and cast the two fields of latents, from rows chosen beforehand.

    This is the upper limit for any sampler.
    """
    chosen = data.rng.permutation(len(data))[: 1000 * BATCH].reshape(-1, BATCH)
    rows = data.rows[chosen]
    steps = data.rng.integers(1, np.minimum(5, (data.last_rows[chosen] - rows) // 5) + 1)
    context = torch.from_numpy(rows[..., None] + np.array([-10, -5, 0])).flatten(1)
    latents = torch.from_numpy(data.latents)
    for fields in itertools.cycle(zip(context, torch.from_numpy(rows + 5 * steps), strict=True)):
        batch = [latents.index_select(0, indices).float() for indices in fields]
        yield len(batch[1])


def ogbench(data: PerItem) -> Iterator[int]:
    """Sample as OGBench's `GCDataset` does, from arrays in RAM. Its package omits that class.

    Like our samples, these have 4 latents: a frame, the next frame, and one goal each for a critic
    and an actor. Unlike ours, they are drawn with replacement, have only one action, and are not
    cast to float32.
    """
    rng, lasts = data.rng, data.offsets + data.lengths - 1
    starts = np.delete(np.arange(len(data.latents)), lasts)
    while True:
        rows = starts[rng.integers(len(starts), size=BATCH)]
        last = lasts[np.searchsorted(lasts, rows)]
        ahead = np.minimum(rows + rng.geometric(0.01, BATCH), last)
        anywhere = starts[rng.integers(len(starts), size=BATCH)]
        critic = np.choose(np.searchsorted([0.2, 0.7], rng.random(BATCH)), [rows, ahead, anywhere])
        taken = rows, rows + 1, critic, rng.integers(rows + 1, last + 1)
        batch = [data.actions[rows], critic == rows, *(data.latents[each] for each in taken)]
        yield len(batch[0])


def torchrl(data: PerItem, scratch: Path) -> Iterator[int]:
    """Sample slices of 4 neighbouring rows with TorchRL.

    A slice has as many latents as our sample, but touches fewer of the CPU's cache lines.
    """
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, ReplayBuffer, SliceSampler

    rows = len(data.latents)
    columns = {
        "latents": data.latents,
        "action": data.actions,
        "episode": np.repeat(np.arange(len(data.lengths)), data.lengths),
    }
    buffer = ReplayBuffer(
        storage=LazyMemmapStorage(rows, scratch_dir=scratch),
        sampler=SliceSampler(slice_len=4, traj_key="episode", cache_values=True),
        batch_size=4 * BATCH,
    )
    buffer.extend(TensorDict({k: torch.from_numpy(v) for k, v in columns.items()}, [rows]))
    while True:
        yield len(buffer.sample()["latents"].float()) // 4


def stable_worldmodel(data: PerItem, file: Path) -> Iterator[int]:
    """Sample with stable-worldmodel's HDF5 reader, with both columns cached in RAM.

    A sample has 4 latents that are 5 frames apart, and 20 actions.
    """
    import h5py
    from stable_worldmodel.data.formats.hdf5 import HDF5Dataset

    with h5py.File(file, "w") as root:
        root["ep_len"], root["ep_offset"] = data.lengths, data.offsets
        root["latents"], root["action"] = data.latents, data.actions
    clips = HDF5Dataset(path=file, frameskip=5, num_steps=4, keys_to_cache=["latents", "action"])
    while True:
        yield from (len(b["latents"].float()) for b in DataLoader(clips, BATCH, shuffle=True))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        files = reference_latents(root / "flat")
        lc.import_latents(files, root / "cache", format="flat-npy")
        data = PerItem(files)
        streams = {
            "latentcache": ours(root / "cache"),
            "latentcache through `DataLoader`": through_loader(root / "cache"),
            "OGBench's method, in RAM": ogbench(data),
            "per-item `Dataset`, mapped": per_item(PerItemMapped(files)),
            "per-item `Dataset`, in RAM and normalised beforehand": per_item(data),
            "limit: bare gather and cast": bare_gather(data),
        }
        peers = {
            "torchrl": ("TorchRL `SliceSampler`", torchrl(data, root / "torchrl")),
            "stable_worldmodel": (
                "stable-worldmodel, in RAM",
                stable_worldmodel(data, root / "swm.h5"),
            ),
        }
        for module, (name, stream) in peers.items():
            if find_spec(module):
                streams[name] = stream
            else:
                print(f"Leaving out {module}, which is not installed. `make bench` installs it.")
        results = take_turns({name: rate_of(stream) for name, stream in streams.items()}, rounds=9)
        print_table(results, "latentcache", "samples/s")
        loaded = {name: rates for name, rates in results.items() if "Data" in name}
        print_table(loaded, "latentcache through `DataLoader`", "samples/s")


if __name__ == "__main__":
    main()
