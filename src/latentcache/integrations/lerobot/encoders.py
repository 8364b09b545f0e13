"""The models that fill the cache: one that runs a policy's frozen method, and one for frames.

`camera_encoders` also refuses a method whose output a cache could not stand in for.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from latentcache.encoders.base import Uint8Model
from latentcache.integrations.lerobot.method import Call
from latentcache.integrations.lerobot.refusals import refusal
from latentcache.integrations.lerobot.step import relative_error
from latentcache.integrations.lerobot.tracing import Tracer

_SEEDS_TRIED = 8


class DecodedFrames(Uint8Model):
    """Returns frames as they are, for `--frames`."""

    def forward(self, frames: Tensor) -> Tensor:
        return frames


class PolicyEncoder(Uint8Model):
    """Passes pixels through the policy's own preprocessing and frozen method.

    Its parameters are only the weights that the method uses, so its recipe stays the same while
    the rest of the policy trains. Call it within `Step.trial`.
    """

    def __init__(self, weights: list[Tensor], example: Any) -> None:
        """`example` is what the method returns for a real sample."""
        super().__init__()
        shared = (nn.Parameter(weight.detach(), requires_grad=False) for weight in weights)
        self.weights = nn.ParameterList(shared)
        outputs = tensors_of(example)
        dtypes = {output.dtype for output in outputs}
        stored = dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else torch.float32
        self.storage_type = str(stored).removeprefix("torch.")
        """The type that the method returns, so that storing its rows rounds nothing."""
        self.bytes_per_frame = sum(output[0].numel() for output in outputs) * stored.itemsize


class CameraEncoder(PolicyEncoder):
    """Encodes the frames of one camera, each on its own."""

    def __init__(self, tracer: Tracer, camera: str, call: int, weights: list[Tensor]) -> None:
        super().__init__(weights, tracer.examples(True)[call])
        self._tracer, self._camera, self._call = tracer, camera, call

    def forward(self, frames: Tensor) -> Tensor | dict[str, Tensor]:
        tracer, camera, samples = self._tracer, self._camera, len(frames)
        images = {}
        for name, real in tracer.real_images().items():
            pixels = real.to(frames.device)
            if name == camera:  # Each observation step of a sample shows the same frame.
                pixels = frames.view(samples, *[1] * (real.ndim - 4), *frames.shape[1:])
            images[name] = pixels.expand(samples, *real.shape[1:-2], *pixels.shape[-2:])
        with torch.autocast(frames.device.type, enabled=False):
            route = tracer.routes(True, samples)[self._call]
        call = tracer.calls(images, training=True, count=self._call + 1)[-1]
        rows = tracer.rows_of(camera, route, samples).nonzero().flatten()
        owners = (route.images[rows] - tracer.numbers(camera, samples).start) // tracer.steps[
            camera
        ]
        row_of_sample = dict(zip(owners.tolist(), rows.tolist(), strict=True))
        pixels = call.pixels[[row_of_sample[at] for at in range(samples)]]
        outputs = tensors_of(call.run(pixels))
        return outputs[0] if len(outputs) == 1 else {str(at): x for at, x in enumerate(outputs)}


def tensors_of(output: Any) -> list[Tensor]:
    """Return the tensors in what the method has returned, which may be a dict or a tuple."""
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def camera_encoders(tracer: Tracer, how_to_freeze: str) -> dict[str, CameraEncoder]:
    """Return an encoder for each camera that reaches the frozen method, or refuse the method."""
    path, weights = tracer.method.path, _frozen_weights(tracer, how_to_freeze)
    if not weights:
        raise refusal(
            f"The policy does not call {path} in training.", "Name its vision module with --frozen"
        )
    _require_no_augmentation(tracer)
    tracer.shrink_placeholders()
    routes, encoders = tracer.routes(True, 1), {}
    for camera in tracer.steps:
        calls = [at for at, route in enumerate(routes) if tracer.rows_of(camera, route, 1).any()]
        if len({routes[at].target for at in calls}) > 1:
            raise refusal(
                f"{camera} goes through several of the modules at {path}.",
                "Name a method that runs them all with --frozen",
            )
        if calls:
            encoders[camera] = CameraEncoder(
                tracer, camera, calls[0], weights[routes[calls[0]].target]
            )
    if not encoders:
        raise refusal(
            f"No camera's frames reach {path}.", "Name the policy's vision module with --frozen"
        )
    return encoders


def _frozen_weights(tracer: Tracer, how_to_freeze: str) -> dict[int, list[Tensor]]:
    """Return the weights of each copy of the method. Refuse one that training would change."""
    method, weights = tracer.method, dict[int, list[Tensor]]()

    def examine(call: Call) -> Any:
        if call.target in weights:
            return call.run()
        first, used = call.run_and_list_weights(tracer.step.policy)
        if call.pixels.requires_grad or any(weight.requires_grad for weight in used):
            raise refusal(
                f"Weights that {method.path} depends on are being trained, so its cached output "
                "would be stale after one step.",
                how_to_freeze,
            )
        outputs = tensors_of(first)
        if not outputs or any(output.shape[:1] != call.pixels.shape[:1] for output in outputs):
            raise refusal(
                f"{method.path} does not return one row for each image.",
                "Name a method that does with --frozen",
            )
        before = [
            (weight, weight.clone()) for weight in used if not isinstance(weight, nn.Parameter)
        ]
        error = relative_error(tensors_of(call.run()), outputs)
        if error > 1e-5 or not all(torch.equal(weight, values) for weight, values in before):
            raise refusal(
                f"{method.path} changes from one call to the next, as dropout and batch "
                "statistics do in training mode.",
                "Pass --freeze to hold its module in eval mode",
            )
        weights[call.target] = used
        return first

    with tracer.step.trial():
        tracer.run(tracer.real_images(), examine)
    return weights


def _require_no_augmentation(tracer: Tracer) -> None:
    """Refuse a policy that gives the method other pixels when the random generators differ."""
    # A real frame may be of one colour, in which a crop would not show.
    images = {camera: noise_like(real) for camera, real in tracer.real_images().items()}

    def pixels(seed: int) -> list[Tensor]:
        with tracer.step.trial(seed=seed):
            return [call.pixels for call in tracer.calls(images, training=True)]

    first = pixels(0)
    if any(relative_error(pixels(seed), first) > 0 for seed in range(1, _SEEDS_TRIED)):
        crops = getattr(tracer.step.policy.config, "crop_is_random", False)
        raise refusal(
            f"The policy changes its images at random before {tracer.method.path}, and a cache "
            "holds one latent for each frame.",
            "Pass --policy.crop_is_random=false" if crops else "Turn off the policy's augmentation",
        )


def noise_like(image: Tensor) -> Tensor:
    """Return fixed random pixels of the same shape and type."""
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0))
    return (noise if image.is_floating_point() else noise * 255).to(image.dtype)
