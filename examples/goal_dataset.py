"""Train a small head on goal-conditioned samples from a folder of `flat-npy` files.

python examples/goal_dataset.py FOLDER
"""

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import latentcache as lc

FRAMESKIP = 5
CURRICULUM = (2, 3, 5)


class GoalDataset(Dataset):
    """Goal-conditioned samples from the `flat-npy` files in `root`, imported into `root/cache`.

    A step is five frames. With latents of width D and actions of width A, each item is a dict of:

    - `context` `[3, D]`: the latents two steps ago, one step ago and now.
    - `past_actions` `[2, 5 * A]`: the normalised actions of the last two steps.
    - `real_action` `[5 * A]`: the normalised actions of the next step.
    - `goal` `[D]`: the latent of a random frame from 1 to `max_offset` steps ahead.
    - `goal_offset`: how many steps ahead that frame is.
    """

    def __init__(
        self,
        root: str | Path,
        max_offset: int = 5,
        episodes: Iterable[int] | None = None,
        horizon: int = 5,  # Unused. It is accepted because existing trainers pass it.
        in_memory: bool = False,
    ) -> None:
        whole = open_folder(Path(root))
        cache = whole if episodes is None else whole.select(episodes)
        for episode in cache.episodes if in_memory else ():
            cache.read("latents", episode)  # Fills the page cache, which all workers share.
        # `set_max_offset` must reach running workers, and the dataset's epoch does. So the goal
        # gets a curriculum in which epoch k allows k steps, and setting the epoch sets the limit.
        stages = range(max(map(cache.length, cache.episodes)) // FRAMESKIP + 1)
        stats = whole.stats("action")
        past = [-2 * FRAMESKIP, -FRAMESKIP]
        self.samples = cache.samples(
            {
                "context": lc.Window("latents", [*past, 0]),
                "past_actions": lc.Window("action", past, block=FRAMESKIP, normalize=stats),
                "real_action": lc.Window("action", 0, block=FRAMESKIP, normalize=stats),
                "goal": lc.Goal("latents", max_steps={k: k or 1 for k in stages}, stride=FRAMESKIP),
            }
        )
        if short := self.samples.unused_episodes:
            print(f"{len(short)} episodes give no sample, such as {short[0]}.", file=sys.stderr)
        self._data, self.max_offset = self.samples.dataset(), None
        self.collate = self._data.collate
        self.set_max_offset(max_offset)

    def set_max_offset(self, max_offset: int) -> None:
        if max_offset < 1:
            raise ValueError(f"max_offset is {max_offset}. Give 1 or more.")
        if max_offset != self.max_offset:
            self.max_offset = max_offset
            self.rewind()

    def rewind(self) -> None:
        """Make the next pass draw the same goals as the first. Normally, each draws new ones."""
        for stage in (0, self.max_offset):
            self._data.set_epoch(stage)

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self._data[index]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[dict[str, Tensor]]:
        return self._data.__getitems__(indices)


def open_folder(root: Path) -> lc.Cache:
    lc.import_latents(root, root / "cache", format="flat-npy", replace=True, prune=True)
    return lc.open(root / "cache")


def split_episodes(
    num_episodes: int, val_fraction: float = 0.05, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training and validation episodes, split as existing trainers split them.

    Use this to reproduce an earlier run. Unlike `Cache.split`, it moves episodes between training
    and validation when more are added.
    """
    order = np.random.default_rng(seed).permutation(num_episodes)
    held_out = max(1, int(num_episodes * val_fraction))
    return order[held_out:], order[:held_out]


def features(batch: Mapping[str, Tensor]) -> Tensor:
    way = (batch["goal"] - batch["context"][:, -1]).flatten(1) / batch["goal_offset"][:, None]
    return torch.cat([batch["context"].flatten(1), batch["past_actions"].flatten(1), way], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", type=Path, help="a folder of flat-npy files")
    parser.add_argument("--epochs", type=int, default=5, help="epochs per curriculum stage")
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(0)
    cache = open_folder(args.root)
    # A new run should use `Cache.split`, which keeps each episode in its split as data is added.
    train, val = (GoalDataset(args.root, episodes=side.episodes) for side in cache.split(0.05))
    loader = DataLoader(
        train,
        256,
        shuffle=True,
        collate_fn=train.collate,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
    )
    head = nn.Sequential(
        nn.LazyLinear(256), nn.GELU(), nn.Linear(256, train[0]["real_action"].numel())
    )
    head(features(train.collate([train[0]])))
    optimizer = torch.optim.AdamW(head.parameters(), 1e-3)
    for max_offset in CURRICULUM:
        train.set_max_offset(max_offset)
        for _ in range(args.epochs):
            for batch in loader:
                optimizer.zero_grad()
                F.mse_loss(head(features(batch)), batch["real_action"]).backward()
                optimizer.step()
        val.rewind()
        with torch.no_grad():
            batches = DataLoader(val, 1024, collate_fn=val.collate)
            pairs = [(head(features(batch)), batch["real_action"]) for batch in batches]
        predicted, actual = (torch.cat(side) for side in zip(*pairs, strict=True))
        print(
            f"Goals up to {max_offset} steps: held-out error {F.mse_loss(predicted, actual):.3f}, "
            f"and {actual.square().mean():.3f} for the mean action."
        )


if __name__ == "__main__":
    try:
        main()
    except lc.LatentCacheError as error:
        sys.exit(f"error: {error}")
