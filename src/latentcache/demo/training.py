"""Training the head on the cache, through the public interface."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from latentcache._util.progress import track
from latentcache.demo.head import Head
from latentcache.sampling.samples import Samples

BATCH_SIZE = 128
Batch = dict[str, Tensor]


def train(head: Head, samples: Samples, steps: int) -> None:
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    with track("Training", steps, "steps", progress=True) as advance:
        for batch in itertools.islice(forever(samples), steps):
            _step(head, optimizer, batch)
            schedule.step()
            advance(1)


def forever(samples: Samples) -> Iterator[Batch]:
    for epoch in itertools.count():
        yield from samples.batches(BATCH_SIZE, epoch=epoch)


def training_rate(make_head: Callable[[], Head], batches: Iterable[Batch], seconds: float) -> float:
    """Samples a second through whole training steps, fetching included, after a first step."""
    head = make_head()
    optimizer = torch.optim.AdamW(head.parameters())
    stream = iter(batches)
    _step(head, optimizer, next(stream))
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        batch = next(stream)
        _step(head, optimizer, batch)
        count += len(batch["action"])
    return count / elapsed


def _step(head: Head, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    optimizer.zero_grad()
    F.mse_loss(head(batch["view"]), batch["action"]).backward()
    optimizer.step()
