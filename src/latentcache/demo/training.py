"""Trains the demo's policy on cached latents, and measures the speed of training."""

import copy
import itertools
import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from latentcache._util.progress import track
from latentcache.demo.head import Head
from latentcache.sampling.samples import Samples

BATCH_SIZE = 128
Batch = dict[str, Tensor]


def train(head: Head, samples: Samples, steps: int) -> None:
    """Train `head` in place to predict each sample's `action` from its `view`."""
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    with track("Training", steps, "steps", progress=True) as advance:
        for batch in itertools.islice(endless_batches(samples), steps):
            _train_step(head, optimizer, batch)
            schedule.step()
            advance(1)


def endless_batches(samples: Samples) -> Iterator[Batch]:
    for epoch in itertools.count():
        yield from samples.batches(BATCH_SIZE, epoch=epoch)


def measure_rate(head: Head, batches: Iterator[Batch], seconds: float) -> float:
    """Train a copy of `head` for `seconds`, and return the number of samples a second.

    The time includes fetching the batches. It leaves out one first step, which warms up.
    """
    head = copy.deepcopy(head)
    optimizer = torch.optim.AdamW(head.parameters())
    _train_step(head, optimizer, next(batches))
    count = 0
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        batch = next(batches)
        _train_step(head, optimizer, batch)
        count += len(batch["action"])
    return count / elapsed


def _train_step(head: Head, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    optimizer.zero_grad()
    F.mse_loss(head(batch["view"]), batch["action"]).backward()
    optimizer.step()
