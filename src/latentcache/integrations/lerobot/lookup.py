"""Answers a policy's calls to its frozen method with the cached rows that came with the batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from latentcache.integrations.lerobot.encoders import tensors_of
from latentcache.integrations.lerobot.method import Call
from latentcache.integrations.lerobot.reader import rows_key
from latentcache.integrations.lerobot.refusals import refusal
from latentcache.integrations.lerobot.step import Batch
from latentcache.integrations.lerobot.tracing import CONSTANT, Route, Tracer

_ANSWERS = "latentcache.answers"


class Lookup:
    """Replaces the frozen method during each forward pass whose batch has cached rows.

    Any other call reaches the real method, such as those of an evaluation in a simulator.
    """

    def __init__(self, tracer: Tracer, outputs: Mapping[str, int]) -> None:
        """`outputs` has the number of tensors that are cached for each camera."""
        self._tracer, self._outputs = tracer, outputs
        self._pending: Iterator[tuple[Route, Any]] = iter(())
        self._watcher: Callable[[Call, Any], None] | None = None
        tracer.step.policy.register_forward_pre_hook(self._begin)
        tracer.step.policy.register_forward_hook(self._end, always_call=True)

    def preprocess(self, batch: Batch) -> Batch:
        """Preprocess a batch of the cached reader, and attach the answer to each call.

        The policy gets placeholders as its images, unless the batch has real ones.
        """
        tracer, batch = self._tracer, dict(batch)
        step, samples = tracer.step, len(batch["index"])
        rows = {
            camera: [
                batch.pop(rows_key(camera, output)).to(step.device, non_blocking=True).flatten(0, 1)
                for output in range(count)
            ]
            for camera, count in self._outputs.items()
        }
        # The policy's own mode would mislead, since the trainer sets it only after preprocessing.
        training = torch.is_grad_enabled()
        answers = [
            (route, self._answer(training, call, rows, samples))
            for call, route in enumerate(tracer.routes(training, samples))
        ]
        # An iterator passes unchanged through wrappers that copy a batch's lists and tuples.
        return step.preprocess(tracer.placeholders(samples) | batch) | {_ANSWERS: iter(answers)}

    @contextmanager
    def watched_by(self, watcher: Callable[[Call, Any], None]) -> Iterator[None]:
        """Show each call and its answer to `watcher`, within the block."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def _answer(
        self, training: bool, call: int, rows: Mapping[str, list[Tensor]], samples: int
    ) -> Any:
        """Arrange cached rows as the method would return them from the call of this number."""
        tracer = self._tracer
        route, example = tracer.routes(training, samples)[call], tracer.examples(training)[call]
        likes = tensors_of(example)
        outputs = [like.new_empty((len(route.images), *like.shape[1:])) for like in likes]
        for camera in tracer.steps:
            if (own := tracer.rows_of(camera, route, samples)).any():
                if camera not in rows:
                    raise self._other_calls()
                images = route.images[own] - tracer.numbers(camera, samples).start
                for output, cached in zip(outputs, rows[camera], strict=True):
                    output[own.nonzero().flatten()] = cached[images].to(output.dtype)
        if (constant := route.images == CONSTANT).any():
            # The policy has made these images up, so the real sample's call had them too.
            images_of_example = tracer.routes(training, 1)[call].images.tolist()
            if CONSTANT not in images_of_example:
                raise self._other_calls()
            for output, like in zip(outputs, likes, strict=True):
                output[constant.nonzero().flatten()] = like[images_of_example.index(CONSTANT)]
        remaining = iter(outputs)
        return tree_map_only(Tensor, lambda _: next(remaining), example)

    def _begin(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not (args and isinstance(args[0], dict) and _ANSWERS in args[0]):
            return None
        batch = dict(args[0])
        self._pending = batch.pop(_ANSWERS)
        self._tracer.method.handler = self._next_answer
        return (batch, *args[1:])

    def _next_answer(self, call: Call) -> Any:
        route, answer = next(self._pending, (None, None))
        if not route or (route.target, len(route.images)) != (call.target, len(call.pixels)):
            raise self._other_calls()
        if self._watcher:
            self._watcher(call, answer)
        return answer

    def _end(self, _: nn.Module, args: Any, output: Any) -> None:
        if self._tracer.method.handler == self._next_answer:
            self._tracer.method.handler = None
            if output is not None and next(self._pending, None):
                raise self._other_calls()

    def _other_calls(self) -> Exception:
        return refusal(
            f"The policy calls {self._tracer.method.path} in ways that vary from batch to batch, "
            "so cached rows cannot be matched with the calls.",
            "Name another method with --frozen",
        )
