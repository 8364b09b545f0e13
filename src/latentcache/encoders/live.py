"""A cache's encoder, for input that is not in the cache."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from latentcache._util import text
from latentcache._util.kinds import Reads
from latentcache._util.types import Array, Json
from latentcache.encoders.base import COUNTS, Outputs
from latentcache.encoders.kinds import Sample, SampleEncoder
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.prompts import visible_labels
from latentcache.errors import SourceError, UsageError


class LiveEncoder:
    """Gives an input the rows that the cache would hold for it, rounding included."""

    def __init__(
        self, loaded: LoadedEncoder, cameras: Mapping[str, Reads], unseen: Collection[str]
    ) -> None:
        """`cameras` says what the encoder reads of each, and `unseen` labels are no metadata."""
        self._loaded, self._cameras, self._unseen = loaded, cameras, unseen

    def __call__(
        self, value: Any, labels: Mapping[str, Any] | None = None, *, camera: str | None = None
    ) -> torch.Tensor | dict[str, torch.Tensor]:
        """Encode one input to float32 on the encoder's device, or to a dict of named outputs.

        Frames are uint8 RGB `[..., H, W, 3]`. A clip is `[T, H, W, 3]`, already at its stride, and
        needs its `camera` if their sizes differ. A text is a str. A sample is its images and its
        `labels`. A head takes `[N, ...]` rows.
        """
        outputs = {
            name: rows.float() if rows.is_floating_point() else rows
            for name, rows in self._encode(value, dict(labels or {}), camera).items()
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
            outputs = encoder.encode([_sample(encoder, value, labels, metadata, reads)])
            return {name: rows[0] for name, rows in outputs.items()}
        pixels = _pixels(value)
        frames = pixels.reshape(-1, *pixels.shape[-3:])
        if kind == "clips":
            step = reads.get("step", 1)
            if pixels.ndim > 4 or (len(frames) - 1) % step:
                lengths = f", where T is {step}k+1" if step > 1 else ""
                raise UsageError(
                    f"This clip has shape {list(pixels.shape)}. Give one of [T, H, W, 3]{lengths}."
                )
            return encoder.encode([torch.from_numpy(encoder.prepare(frames, reads))])
        [outputs] = self._loaded.encode_frames([(frames, reads)])
        return {
            n: rows.reshape((*pixels.shape[:-3], *rows.shape[1:])) for n, rows in outputs.items()
        }

    def _reads(self, camera: str | None) -> Reads:
        if camera is not None:
            return self._cameras[text.resolve(camera, self._cameras, "camera")]
        if len({str(reads.get("size")) for reads in self._cameras.values()}) > 1:
            raise UsageError(
                f"The cameras have sizes of their own. Pass camera=: {text.listing(self._cameras)}."
            )
        return next(iter(self._cameras.values()), Reads())


def _sample(
    encoder: SampleEncoder, images: Any, labels: Json, metadata: list[str], reads: Reads
) -> Sample:
    prepared = [encoder.prepare(_pixels(image)[None], reads)[0] for image in images]
    try:
        return encoder.sample(prepared, visible_labels(labels, metadata, reads))
    except SourceError as error:
        raise UsageError(f"This sample cannot be encoded: {error}.") from None


def _pixels(frames: Any) -> Array:
    pixels = frames.cpu().numpy() if isinstance(frames, torch.Tensor) else np.asarray(frames)
    if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[-1] != 3 or not pixels.size:
        raise UsageError(
            f"These frames are {pixels.dtype} {list(pixels.shape)}. Give uint8 RGB in 0..255, "
            "of shape [H, W, 3] or [N, H, W, 3], as the camera delivers them."
        )
    return pixels
