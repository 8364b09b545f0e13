"""Finds out which image of a batch each row of each call to the frozen method comes from.

Policies differ in this. One calls the method once for each camera, another joins all cameras and
observation steps in one call, and a third adds calls for cameras that the dataset lacks. So instead
of describing each policy, the tracer changes some images and watches which rows change.

The images of a batch are numbered by camera, then by sample, and then by observation step.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from latentcache.integrations.lerobot.method import Call, FrozenMethod
from latentcache.integrations.lerobot.refusals import refusal
from latentcache.integrations.lerobot.step import Batch, Item, Step

CONSTANT = -1
"""The number of a row that no image of the batch affects."""
_PLACEHOLDER_SIZE = (8, 8)


@dataclass(frozen=True)
class Route:
    """Where the rows of one call come from."""

    target: int
    images: Tensor
    """The number of each row's image, or `CONSTANT`."""


class Enough(BaseException):
    """Ends a forward pass early. It is no `Exception`, so that the policy cannot catch it."""


class Tracer:
    """Runs a policy up to its frozen method, on copies of one real sample."""

    def __init__(self, step: Step, method: FrozenMethod, item: Item, cameras: list[str]) -> None:
        self.step, self.method, self.item = step, method, item
        self.steps = {camera: math.prod(item[camera].shape[:-3]) for camera in cameras}
        """The number of observation steps of each camera."""
        self._placeholder_size: tuple[int, int] | None = None
        self.examples = cache(self._examples)
        """Returns what each call gives for the real sample, in training or in evaluation."""
        self.routes = cache(self._trace)
        """Returns the route of each call, for a mode and a number of samples."""

    def shrink_placeholders(self) -> None:
        """Use tiny placeholders from now on, unless the policy needs images of the real size."""
        expected = [route.images.tolist() for route in self.routes(True, 1)]
        self._placeholder_size = _PLACEHOLDER_SIZE
        with suppress(Exception):
            if [route.images.tolist() for route in self._trace(True, 1)] == expected:
                return
        self._placeholder_size = None

    def placeholders(self, samples: int) -> dict[str, Tensor]:
        """Return black images for each camera, to take the place of those that are not decoded."""
        images = {}
        for camera in self.steps:
            real = self.item[camera]
            size = self._placeholder_size or real.shape[-2:]
            images[camera] = torch.zeros((samples, *real.shape[:-2], *size), dtype=real.dtype)
        return images

    def numbers(self, camera: str, samples: int) -> range:
        """Return the numbers of one camera's images in a batch."""
        before = list(self.steps.values())[: list(self.steps).index(camera)]
        return range(sum(before) * samples, (sum(before) + self.steps[camera]) * samples)

    def rows_of(self, camera: str, route: Route, samples: int) -> Tensor:
        """Return a mask of the rows of a call that come from this camera."""
        numbers = self.numbers(camera, samples)
        return (route.images >= numbers.start) & (route.images < numbers.stop)

    def calls(
        self, images: Mapping[str, Tensor], *, training: bool, count: int | None = None
    ) -> list[Call]:
        """Return the first `count` calls that the policy makes for these images, or all of them.

        The real method does not run. Call this within `Step.trial`.
        """
        examples, calls = self.examples(training), list[Call]()

        def record(call: Call) -> Any:
            calls.append(call)
            if len(calls) == (count or len(examples)):
                raise Enough
            rows = len(call.pixels)
            return tree_map_only(
                Tensor, lambda x: x.new_zeros((rows, *x.shape[1:])), examples[len(calls) - 1]
            )

        with suppress(Enough), torch.no_grad():
            self.run(images, record)
        return calls

    def real_images(self) -> dict[str, Tensor]:
        """Return the real sample's images, as a batch of one."""
        return {camera: self.item[camera][None] for camera in self.steps}

    def run(self, images: Mapping[str, Tensor], handler: Callable[[Call], Any]) -> None:
        """Run the policy on a batch with these images, and let `handler` answer the calls."""
        samples = len(next(iter(images.values())))
        rest = {key: value for key, value in self.item.items() if key not in images}
        batch: Batch = self.step.collate([rest] * samples) | dict(images)
        with torch.autocast(self.step.device.type, enabled=False):
            preprocessed = self.step.preprocess(batch)
            with self.method.handled_by(handler):
                self.step.loss(preprocessed)

    def _examples(self, training: bool) -> list[Any]:
        outputs: list[Any] = []

        def record(call: Call) -> Any:
            outputs.append(call.run())
            return tree_map_only(Tensor, torch.clone, outputs[-1])

        with self.step.trial(training=training), torch.no_grad():
            self.run(self.real_images(), record)
        return outputs

    def _trace(self, training: bool, samples: int) -> list[Route]:
        """Read each row's image number bit by bit, by changing the images that have that bit."""
        black = self.placeholders(samples)
        numbers = torch.arange(sum(self.steps.values()) * samples)
        with self.step.trial(training=training):
            baseline = self.calls(black, training=training)

        def changed_rows(chosen: Tensor) -> Tensor:
            images = {}
            for camera, pixels in black.items():
                own = chosen[self.numbers(camera, samples)].view(*pixels.shape[:-3], 1, 1, 1)
                ramp = torch.linspace(0.3, 1, pixels.shape[-1])
                bright = ramp if pixels.is_floating_point() else ramp * 255
                images[camera] = torch.where(own, bright.to(pixels.dtype), pixels)
            with self.step.trial(training=training):
                calls = self.calls(images, training=training)
            if [call.pixels.shape for call in calls] != [call.pixels.shape for call in baseline]:
                raise self._not_single_images()
            pairs = zip(calls, baseline, strict=True)
            return torch.cat([(a.pixels != b.pixels).flatten(1).any(1).cpu() for a, b in pairs])

        has_image = changed_rows(numbers >= 0)
        found = torch.zeros(len(has_image), dtype=torch.int64)
        for bit in range((len(numbers) - 1).bit_length()):
            has_bit = (numbers >> bit) % 2 == 1
            ones, zeros = changed_rows(has_bit), changed_rows(~has_bit)
            if not torch.equal(ones ^ zeros, has_image):
                raise self._not_single_images()
            found |= ones.long() << bit
        by_call = found.where(has_image, CONSTANT).split([len(call.pixels) for call in baseline])
        return [Route(call.target, rows) for call, rows in zip(baseline, by_call, strict=True)]

    def _not_single_images(self) -> Exception:
        return refusal(
            f"A row that {self.method.path} is given depends on several frames, and a cache holds "
            "one latent for each frame.",
            "Name a method that takes single frames with --frozen",
        )
