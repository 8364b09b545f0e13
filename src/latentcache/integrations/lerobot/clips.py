"""Caches the video latents of a world-action model, which encodes a clip for each sample.

A sample's clip starts at its own frame, and its latents depend on all of the clip's frames and
cameras. So the cache holds one row for each frame of the dataset: the latents of that frame's clip.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from latentcache.integrations.lerobot.encoders import PolicyEncoder, noise_like
from latentcache.integrations.lerobot.method import Call, FrozenMethod, resolve
from latentcache.integrations.lerobot.refusals import VideoModel, refusal
from latentcache.integrations.lerobot.step import Item, Step
from latentcache.integrations.lerobot.tracing import Enough, Route, Tracer


class ClipTracer(Tracer):
    """Runs a policy up to its VAE. That is called once in a step, with a row for each sample."""

    def __init__(
        self, step: Step, method: FrozenMethod, item: Item, cameras: list[str], model: VideoModel
    ) -> None:
        super().__init__(step, method, item, cameras)
        self.steps = dict.fromkeys(cameras, 1)  # A sample's whole clip counts as one image.
        if model.load:  # Whatever is loaded within a trial would be dropped at its end.
            getattr(*resolve(step.policy, model.load)[0])()
        [self._text_method] = resolve(step.policy, model.text)
        self._text_embedding: Any = None
        with step.trial():
            real = self.real_images()
            vae = getattr(*resolve(step.policy, model.vae)[0])
            latents, self.weights = self.first_call(real).run_and_list_weights(vae)
            others = {c: self.first_call(real | {c: noise_like(real[c])}).run() for c in cameras}
        self.cameras = [camera for camera in cameras if not torch.equal(others[camera], latents)]
        """The cameras that the latents depend on. The cached rows go by the name of the first."""
        if not self.cameras:
            raise refusal(f"No camera's frames reach {method.path}.", "Correct --rename_map")

    def first_call(self, images: Mapping[str, Tensor]) -> Call:
        """Return the call that the policy makes for one sample's images, within `Step.trial`."""
        calls, embed_text = list[Call](), getattr(*self._text_method)

        def record(call: Call) -> None:
            calls.append(call)
            raise Enough

        def embed_once(*args: Any, **kwargs: Any) -> Any:
            # The policy first runs its text encoder, which is far larger than its VAE.
            if self._text_embedding is None:
                self._text_embedding = embed_text(*args, **kwargs)
            return self._text_embedding

        with suppress(Enough), torch.no_grad(), patch.object(*self._text_method, embed_once):
            self.run(images, record)
        return calls[0]

    def _trace(self, training: bool, samples: int) -> list[Route]:
        with self.step.trial(training=training):
            self.first_call(self.placeholders(1))  # This raises if the placeholders are too small.
        return [Route(0, torch.tensor(self.numbers(self.cameras[0], samples)))]


class TileEncoder(PolicyEncoder):
    """Takes a clip of the tiled cameras apart, and passes it through the policy up to its VAE."""

    def __init__(self, tracer: ClipTracer) -> None:
        super().__init__(tracer.weights, tracer.examples(True)[0])
        self._tracer = tracer

    def forward(self, clip: Tensor) -> Tensor:
        tracer, left = self._tracer, 0
        images = tracer.real_images()
        for camera in tracer.cameras:
            height, width = images[camera].shape[-2:]
            images[camera] = clip[None, :, :, :height, left : left + width].contiguous()
            left += width
        latents: Tensor = tracer.first_call(images).run()
        return latents


def clip_options(offsets: Mapping[str, Sequence[int]], cameras: list[str]) -> dict[str, Any]:
    """Return the options of `encode` for the clips of the samples, given each camera's offsets."""
    first, *others = (list(offsets.get(camera, ())) for camera in cameras)
    stride = max(1, first[1] if len(first) > 1 else 1)
    is_even = len(first) > 1 and first == list(range(0, len(first) * stride, stride))
    if not is_even or any(other != first for other in others):
        raise refusal(
            "The cameras of a sample do not all have evenly spaced frames that start at its own.",
            "Train with lerobot-train",
        )
    return {"kind": "clips", "clip_frames": len(first), "stride": stride, "clip_step": 1}
