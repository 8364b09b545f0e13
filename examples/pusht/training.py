"""Trains the two halves of the policy on a cache.

The demonstrations record the block's pose. It is the locator's target, and stands in for the
locator's output while the planner trains. The finished policy never gets it.
"""

from collections.abc import Callable
from itertools import islice

import torch
from policy import CHUNK, MOVE, Locator, Planner, Pose, as_points, describe_scene, keypoints_at
from torch import Tensor, nn

import latentcache as lc

FIELDS = {
    "patches": lc.Window("dino/img", normalize="zscore"),
    "pusher": lc.Window("state", [-1, 0], dims=[0, 1]),
    "block": lc.Window("state", dims=[2, 3, 4]),
    "action": lc.Window("action", range(CHUNK), dims=[0, 1], relative_to="state"),
}
NOISE = 1.5  # About the error of the locator, in the table's units.

Batch = dict[str, Tensor]


def samples_of(cache: lc.Cache, *names: str) -> lc.Samples:
    return cache.samples({name: FIELDS[name] for name in names}, edges="pad")


def true_pose(batch: Batch) -> Pose:
    block = batch["block"]
    return as_points(block[:, :2]), torch.exp(1j * block[:, 2])


def locator_errors(locator: Locator, batch: Batch) -> Tensor:
    """Return how far each keypoint is from where the locator finds it."""
    return (locator(batch["patches"]) - keypoints_at(true_pose(batch))).abs()


def planner_errors(planner: Planner, batch: Batch) -> Tensor:
    """Return the squared errors of flow matching."""
    position, direction = true_pose(batch)
    # Noise prepares the planner for the locator's errors. The stem ends 75 units from the middle.
    position = position + NOISE * torch.randn_like(position)
    direction = direction * torch.exp(1j * NOISE / 75 * torch.randn(len(direction)))
    scene = describe_scene((position, direction), batch["pusher"])
    moves = as_points(batch["action"]) / direction[:, None]

    # The block and the table are symmetric, so a mirrored demonstration is as good as a real one.
    mirror = torch.rand(len(scene), 1) < 0.5
    scene = torch.where(mirror, -scene[:, [0, 1, 3, 2, 4, 5]].conj(), scene)
    plan = torch.view_as_real(torch.where(mirror, -moves.conj(), moves)).flatten(1) / MOVE

    noise, time = torch.randn_like(plan), torch.rand(len(plan), 1)
    return (planner(scene, noise.lerp(plan, time), time) - (plan - noise)).square()


def train(
    model: nn.Module,
    errors: Callable[..., Tensor],
    samples: lc.Samples,
    *,
    steps: int,
    batch_size: int,
    rate: float,
) -> None:
    """Minimise the mean of `errors(model, batch)`."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps + 1, pct_start=0.05)
    batches = samples.batches(batch_size, seed=0, epochs=steps)
    for step, batch in enumerate(islice(batches, steps), 1):
        loss = errors(model, batch).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 2000 == 0:
            print(f"    step {step:,} of {steps:,}: loss {loss.item():.3f}", flush=True)
