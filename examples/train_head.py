"""Train a small head to predict actions from cached latents, and score it on held-out episodes.

python examples/train_head.py CACHE --latents dino/img
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import latentcache as lc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache")
    parser.add_argument(
        "--latents", required=True, help="the latents to train on, such as dino/top"
    )
    parser.add_argument("--action", default="action", help="the column to predict")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    train, val = lc.open(options.cache).split(val=0.2, seed=0)
    fields = {
        "view": lc.Window(options.latents, normalize="zscore"),
        "action": lc.Window(options.action, normalize="zscore"),
    }
    training, held_out = train.samples(fields), val.samples(fields)

    torch.manual_seed(0)
    example = next(training.batches(1))
    head = nn.Sequential(
        nn.Flatten(),
        nn.Linear(example["view"].numel(), 256),
        nn.GELU(),
        nn.Linear(256, example["action"].numel()),
    )
    optimizer = torch.optim.AdamW(head.parameters(), 3e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    for epoch in range(options.epochs):
        for batch in training.batches(256, epoch=epoch):
            optimizer.zero_grad()
            F.mse_loss(head(batch["view"]), batch["action"]).backward()
            optimizer.step()
        schedule.step()

    with torch.no_grad():
        pairs = [(head(batch["view"]), batch["action"]) for batch in held_out.batches(1024)]
    predicted, actual = (torch.cat(side) for side in zip(*pairs, strict=True))
    print(f"Mean squared error of z-scored actions, on {len(val.episodes)} held-out episodes:")
    print(f"  head           {F.mse_loss(predicted, actual):.3f}")
    print(f"  training mean  {actual.square().mean():.3f}")
    print(f"  held-out mean  {actual.var(0, correction=0).mean():.3f}")


if __name__ == "__main__":
    main()
