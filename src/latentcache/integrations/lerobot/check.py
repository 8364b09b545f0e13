"""Compares a training step from the cache with one from real pixels, and times both."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentcache.encoders.devices import without_tf32
from latentcache.errors import MismatchError
from latentcache.integrations.lerobot.encoders import tensors_of
from latentcache.integrations.lerobot.lookup import Lookup
from latentcache.integrations.lerobot.method import Call
from latentcache.integrations.lerobot.options import Comparison
from latentcache.integrations.lerobot.refusals import refusal
from latentcache.integrations.lerobot.step import Batch, Step, relative_error, seeded
from latentcache.integrations.lerobot.tracing import Tracer

_SECONDS_OF_TIMING = 1.0
_MOST_TIMINGS = 3
_WEIGHTS_FOR_EACH_TIMED = 7


@dataclass(frozen=True)
class Loaded:
    """One batch, as a reader gives it."""

    batch: Batch
    seconds: float


def load(step: Step, reader: Any, batch_size: int) -> Loaded:
    """Read samples from all over a dataset. Its first and last ones have padded windows."""
    indices = np.linspace(0, len(reader) - 1, batch_size).astype(int).tolist()
    reader.get_items(indices[:1])  # The first read opens the files.
    with seeded(step.device, 0):  # Both readers then augment alike.
        started = time.perf_counter()
        return Loaded(step.collate(reader.get_items(indices)), time.perf_counter() - started)


def require_same_samples(stock: Batch, cached: Batch, replaced: list[str]) -> None:
    """Require that the readers agree exactly, on all but the cameras that latents replace."""
    for key in stock.keys() - replaced:
        expected, found = stock[key], cached.get(key)
        if isinstance(expected, Tensor) and isinstance(found, Tensor):
            is_alike = (found.dtype, found.shape) == (expected.dtype, expected.shape)
            if is_alike and torch.allclose(found, expected, rtol=0, atol=0, equal_nan=True):
                continue
        elif repr(found) == repr(expected):
            continue
        raise MismatchError(
            f"The cache gives other values of {key} than LeRobot reads, so nothing was trained. "
            "Check the cache with `latentcache verify`, or name a new folder with --cache."
        )


def require_same_rows(
    tracer: Tracer, lookup: Lookup, stock: Batch, cached: Batch, training: bool
) -> None:
    """Require that each call gets what the real method gives, and that nothing else needs pixels.

    The loss alone would not show this, because an untrained policy barely looks at its images.
    """
    step, method = tracer.step, tracer.method
    errors: list[float] = []

    def compare(call: Call, answer: Any) -> None:
        errors.append(relative_error(tensors_of(answer), tensors_of(call.run())))

    with_pixels = cached | {camera: stock[camera] for camera in tracer.steps}
    unhandled = method.unhandled_calls
    with without_tf32(step.device):
        with lookup.watched_by(compare):
            expected = _run(step, lookup.preprocess, with_pixels, training)
        if method.unhandled_calls > unhandled:
            raise refusal(
                f"The backward pass calls {method.path} again, when its cached rows are gone.",
                "Pass --policy.gradient_checkpointing=false",
            )
        found = _run(step, lookup.preprocess, cached, training)
    is_exact = _is_float32(step)
    if not max(errors) <= (1e-3 if is_exact else 0.05):
        raise refusal(
            f"The cached rows differ from what {method.path} gives for a real batch (relative "
            f"error {max(errors):.2g}), so it may depend on more than one frame's pixels.",
            "Check the cache with `latentcache verify`, name another method with --frozen",
        )
    loss_error, gradient_error = _errors(found, expected)
    if loss_error > 1e-6 or gradient_error > (1e-4 if is_exact else 0.05):
        raise refusal(
            f"The policy also uses its images outside {method.path}, so cached rows give another "
            f"loss (relative error {max(loss_error, gradient_error):.2g}).",
            "Name a method that all pixels go through with --frozen",
        )


def compare_steps(
    step: Step, lookup: Lookup | None, stock: Loaded, cached: Loaded, workers: int
) -> Comparison:
    """Require the same loss and gradients from both batches, and estimate the time of a step."""
    expected, stock_seconds = _timed(step, step.preprocess, stock.batch)
    found, cached_seconds = _timed(
        step, lookup.preprocess if lookup else step.preprocess, cached.batch
    )
    loss_error, gradient_error = _errors(found, expected)
    is_exact = _is_float32(step) and step.device.type == "cpu"  # A GPU may round to TF32.
    if max(loss_error, gradient_error) > (0.01 if is_exact else 0.25):
        raise MismatchError(
            f"The cache gives another result than real pixels do, by a relative error of "
            f"{loss_error:.2g} in the loss and {gradient_error:.2g} in the gradients, so nothing "
            "was trained. Check the cache with `latentcache verify`, or train with lerobot-train."
        )
    del expected
    update = _update_seconds(found[1:])

    def whole_step(computing: float, loaded: Loaded) -> float:
        if workers:  # They load the next batches while the policy runs.
            return max(computing + update, loaded.seconds / workers)
        return computing + update + loaded.seconds

    times = whole_step(stock_seconds, stock), whole_step(cached_seconds, cached)
    return Comparison(loss_error, gradient_error, *times)


def _update_seconds(gradients: list[Tensor]) -> float:
    """Estimate the optimizer's time, by running AdamW on stand-ins for a part of the weights."""
    if not (part := gradients[::_WEIGHTS_FOR_EACH_TIMED]):
        return 0.0
    weights = [torch.zeros_like(gradient) for gradient in part]
    for weight, gradient in zip(weights, part, strict=True):
        weight.grad = gradient
    optimizer = torch.optim.AdamW(weights)
    for _ in range(2):  # The first update also allocates the optimizer's state.
        started = time.perf_counter()
        optimizer.step()
        weights[-1].sum().item()  # This waits until the device has finished.
    fraction = sum(map(torch.numel, part)) / sum(map(torch.numel, gradients))
    return (time.perf_counter() - started) / max(fraction, 1 / _WEIGHTS_FOR_EACH_TIMED)


def _timed(
    step: Step, preprocess: Callable[[Batch], Batch], batch: Batch
) -> tuple[list[Tensor], float]:
    """Return the result of a step, and its shortest time. A quick step is run a few times."""
    times: list[float] = []
    least = 1 if step.device.type == "cpu" else 2  # An accelerator needs warming up.
    while len(times) < least or (len(times) < _MOST_TIMINGS and sum(times) < _SECONDS_OF_TIMING):
        result: list[Tensor] = []  # This frees the last gradients before the next are made.
        started = time.perf_counter()
        result = _run(step, preprocess, batch, training=True)
        times.append(time.perf_counter() - started)
    return result, min(times)


def _run(
    step: Step, preprocess: Callable[[Batch], Batch], batch: Batch, training: bool
) -> list[Tensor]:
    """Return the loss of a batch, followed in training by the gradients."""
    with step.trial(training=training), torch.set_grad_enabled(training):
        # Some policies change a batch's tensors in place.
        copy = {key: x.clone() if isinstance(x, Tensor) else x for key, x in batch.items()}
        loss = step.loss(preprocess(copy))
        if training:
            loss.backward()
        gradients = [weight.grad for weight in step.policy.parameters() if weight.grad is not None]
        return [loss.detach().cpu(), *gradients]  # The copy waits until the device has finished.


def _errors(found: list[Tensor], expected: list[Tensor]) -> tuple[float, float]:
    return relative_error(found[:1], expected[:1]), relative_error(found[1:], expected[1:])


def _is_float32(step: Step) -> bool:
    weights = (weight for weight in step.policy.parameters() if weight.is_floating_point())
    return step.accelerator.mixed_precision == "no" and all(w.itemsize >= 4 for w in weights)
