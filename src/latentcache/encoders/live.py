"""Runs a cache's encoder on new input, such as the frames from a robot's camera."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from latentcache._util import text
from latentcache._util.kinds import Reads
from latentcache._util.types import Array, Json, to_builtin
from latentcache.encoders.base import COUNTS, Outputs
from latentcache.encoders.kinds import PreparedSample, SampleEncoder
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.preprocess import prepare_cameras
from latentcache.encoders.prompts import visible_labels
from latentcache.errors import SourceError, UsageError


class LiveEncoder:
    """A cache's encoder, loaded to encode new input exactly as the cached input was encoded.

    `Cache.encoder` returns one, and you call it like a function. It applies the same flip,
    rotation and resize as `encode` did, and rounds the result to the cache's storage type.

    Example:
        encoder = lc.open("cache").encoder("dino", device="cpu")
        frame = np.zeros((96, 96, 3), np.uint8)
        latent = encoder(frame)  # A float32 tensor [16, D].
    """

    def __init__(self, loaded: LoadedEncoder, cameras: dict[str, Reads], unseen: set[str]) -> None:
        """Wrap a verified encoder. Use `Cache.encoder` instead of calling this yourself.

        Args:
            loaded: The encoder, after its recipe and canary have been checked.
            cameras: The options of each camera's stream, such as its size, by camera name.
            unseen: The names of the labels that were not metadata in the label file, and so are
                hidden from a model that does not ask for them.
        """
        self._loaded, self._cameras, self._unseen = loaded, cameras, unseen

    def __call__(
        self, value: Any, labels: Mapping[str, Any] | None = None, *, camera: str | None = None
    ) -> torch.Tensor | dict[str, torch.Tensor]:
        """Encode frames, a clip, a text, a labelled sample, or the rows of a head's parent.

        Args:
            value: The input, which depends on the encoder's kind. Pixels are uint8 RGB arrays or
                tensors, oriented as the dataset stores them. Frames are `[H, W, 3]`, or a batch
                `[..., H, W, 3]`. A clip is `[T, H, W, 3]`, with the stride already applied, and
                for Wan `T` must be 4k+1. A text is a `str`, which Wan also takes if it has a text
                model. A labelled sample is a sequence of images `[H, W, 3]`. A head takes its
                parent's latents, `[N, ...]`. With `--tile`, give a dict with each camera's pixels
                by its name, or a list of them from left to right.
            labels: The labels of a labelled sample, such as the fields that its prompt names. By
                default it has none. Other kinds of encoder ignore this.
            camera: The camera that the pixels come from. It is needed only if the cameras were
                encoded at different sizes.

        Returns:
            A float32 tensor on the encoder's device, or a dict of them if the encoder has named
            outputs such as `mu` and `logvar`. Integer outputs keep their type. Frames give
            `[..., *row]` with their own leading axes, where `row` is the shape of one cached row.
            A clip gives `[latents, *row]`, a text `[rows, *row]`, a labelled sample one row, and
            a head `[N, *row]`.

        Raises:
            UsageError: If the input has the wrong type or shape, a label that the prompt needs
                is missing, or `camera` is needed and not given.
            NotFoundError: If the encoder has no such camera.
            EncoderError: If the model fails on this input.

        Example:
            encoder = lc.open("cache").encoder("dino", device="cpu")
            frames = np.zeros((2, 96, 96, 3), np.uint8)
            print(encoder(frames).shape)  # [2, 16, D]
        """
        outputs = {
            name: rows.float() if rows.is_floating_point() else rows
            for name, rows in self._encode(value, to_builtin(labels or {}), camera).items()
            if name != COUNTS
        }
        return outputs.get("", outputs)

    def _encode(self, value: Any, labels: Json, camera: str | None) -> Outputs:
        kind = self._loaded.settings.kind
        if isinstance(value, str) and (kind == "texts" or self._loaded.settings.max_tokens):
            return self._loaded.text_encoder().encode([value])
        if kind == "texts":
            raise UsageError(f"This encoder takes a text, not a {type(value).__name__}.")
        encoder, reads = self._loaded.encoder(kind), self._reads(camera)
        if kind == "rows":
            return encoder.encode(torch.as_tensor(value))
        if isinstance(encoder, SampleEncoder):
            metadata = [name for name in labels if name not in self._unseen]
            outputs = encoder.encode([_prepare_sample(encoder, value, labels, metadata, reads)])
            return {name: rows[0] for name, rows in outputs.items()}
        cameras = _tiled_pixels(value, reads) if "tile" in reads else [_checked_pixels(value)]
        pixels, settings = cameras[0], self._loaded.settings
        frames = [each.reshape(-1, *each.shape[-3:]) for each in cameras]
        prepared = torch.from_numpy(prepare_cameras(frames, settings.size_for(reads), settings))
        if kind == "clips":
            step = reads.get("step", 1)
            if pixels.ndim > 4 or (len(prepared) - 1) % step:
                lengths = f", where T is {step}k+1" if step > 1 else ""
                raise UsageError(
                    f"This clip has shape {list(pixels.shape)}. Give one of [T, H, W, 3]{lengths}."
                )
            return encoder.encode([prepared])
        outputs, leading = encoder.encode(prepared), pixels.shape[:-3]
        return {name: rows.reshape((*leading, *rows.shape[1:])) for name, rows in outputs.items()}

    def _reads(self, camera: str | None) -> Reads:
        """Return the options of a camera's stream, or those that all cameras have in common."""
        if camera is not None:
            return self._cameras[text.resolve(camera, self._cameras, "camera")]
        if len({str(reads.get("size")) for reads in self._cameras.values()}) > 1:
            raise UsageError(
                f"The cameras have sizes of their own. Pass camera=: {text.listing(self._cameras)}."
            )
        return next(iter(self._cameras.values()), Reads())


def _prepare_sample(
    encoder: SampleEncoder, images: Any, labels: Json, metadata: list[str], reads: Reads
) -> PreparedSample:
    prepared = [encoder.prepare(_checked_pixels(image)[None], reads)[0] for image in images]
    try:
        return encoder.sample(prepared, visible_labels(labels, metadata, reads))
    except SourceError as error:
        raise UsageError(f"This sample cannot be encoded: {error}.") from None


def _tiled_pixels(value: Any, reads: Reads) -> list[Array]:
    """Return the pixels of each of a tile's cameras, from left to right."""
    names = reads["tile"]
    if isinstance(value, Mapping):
        by_name = {text.resolve(name, names, "camera"): value[name] for name in value}
        value = [by_name[name] for name in names if name in by_name]
    cameras = list(map(_checked_pixels, value)) if isinstance(value, list | tuple) else []
    if len(cameras) != len(names) or len({pixels.shape[:-3] for pixels in cameras}) > 1:
        raise UsageError(
            f"This encoder was run with --tile {','.join(names)}. Give a dict or a list with "
            "equally many frames of each of those cameras."
        )
    return cameras


def _checked_pixels(frames: Any) -> Array:
    pixels = frames.cpu().numpy() if isinstance(frames, torch.Tensor) else np.asarray(frames)
    if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[-1] != 3 or not pixels.size:
        raise UsageError(
            f"These frames are {pixels.dtype} {list(pixels.shape)}. Give uint8 RGB in 0..255, "
            "of shape [H, W, 3] or [N, H, W, 3], as the camera delivers them."
        )
    return pixels
