"""One `Encoder` for each kind of input: how its model is called, and its canary's fixed input.

Existing caches store the outputs for these fixed inputs, so the inputs must never change.
"""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from latentcache._util.kinds import Reads
from latentcache._util.types import Array, Json
from latentcache.encoders.base import (
    COUNTS,
    DeviceModel,
    Encoder,
    EncoderBatch,
    Outputs,
    concatenate,
)
from latentcache.encoders.settings import Size
from latentcache.errors import SourceError

_CANARY_TEXTS = ["Put the  red cube &amp; 2 Äpfel (立方体) in the bowl, then STOP.\n", "wave"]
_CANARY_CLIP_FRAMES = 5


class FrameEncoder(Encoder):
    """Calls a model on a batch of frames, `[N, 3, H, W]`."""

    item = "frame"

    def canary(self, frame_size: Size | None, reads: Reads) -> EncoderBatch:
        return torch.from_numpy(_prepared_canary(self, frame_size, reads))

    def _call(self, model: DeviceModel, batch: EncoderBatch) -> Outputs:
        return self._to_outputs(model.call(self._pixels(model, batch)), len(batch))


class ClipEncoder(Encoder):
    """Calls a model on one whole clip at a time, `[T, 3, H, W]`. A batch is a list of clips."""

    item = "clip"

    @property
    def canary_frames(self) -> int:
        """The number of frames in the canary's clip."""
        return self.settings.clip_frames or _CANARY_CLIP_FRAMES

    def canary(self, frame_size: Size | None, reads: Reads) -> EncoderBatch:
        pair = torch.from_numpy(_prepared_canary(self, frame_size, reads))
        # Every third frame is the second image, and each frame is shifted further sideways.
        frames = [pair[at % 3 // 2].roll(3 * at, -1) for at in range(self.canary_frames)]
        return [torch.stack(frames)]

    def next_chunk(self, done: int, length: int, most: int) -> int:
        """Return how many frames to encode next, after `done` of a clip's `length` frames.

        `most` is the preferred limit, which a model that needs more frames at once exceeds.
        """
        return length

    def encode_chunk(self, prepared: torch.Tensor, state: list[Any]) -> Outputs:
        """Encode a clip's next frames.

        `state` is empty at the start of a clip. It changes only if the call succeeds, so the
        caller can try again with fewer frames after running out of memory.
        """
        new_state = list(state)
        outputs = self._run(lambda m: self._call_on_chunk(m, prepared, new_state), float32=False)
        state[:] = new_state
        return outputs

    def _call(self, model: DeviceModel, batch: EncoderBatch) -> Outputs:
        parts = []
        for clip in batch:
            done, state = 0, list[Any]()
            while done < len(clip) and (count := self.next_chunk(done, len(clip), 4)):
                parts.append(self._call_on_chunk(model, clip[done : done + count], state))
                done += count
        return concatenate(parts)

    def _call_on_chunk(
        self, model: DeviceModel, prepared: torch.Tensor, state: list[Any]
    ) -> Outputs:
        return self._to_outputs(model.call(self._pixels(model, prepared)), None)


@dataclass(eq=False)
class CausalClipEncoder(ClipEncoder):
    """Calls a causal video model on a clip in chunks, and carries its state between them."""

    step: int
    """The number of frames for each latent after the first, which has one frame."""

    @property
    def canary_frames(self) -> int:
        return self.settings.clip_frames or 1 + self.step

    def next_chunk(self, done: int, length: int, most: int) -> int:
        return min(max(most, self.step), length - done) // self.step * self.step if done else 1

    def _call_on_chunk(
        self, model: DeviceModel, prepared: torch.Tensor, state: list[Any]
    ) -> Outputs:
        return {"": model.call(self._pixels(model, prepared), state)}


class TextEncoder(Encoder):
    """Calls a model on a list of texts. Each text gives one row, or one row for each token."""

    item = "text"

    def canary(self, frame_size: Size | None, reads: Reads) -> EncoderBatch:
        return list(_CANARY_TEXTS)

    def count_tokens(self, text: str) -> int:
        """Return a text's number of tokens before it is cut, or 1 for a user's own encoder."""
        return int(self.model().owner.count_tokens(text)) if self.settings.max_tokens else 1

    def count_rows(self, text: str) -> int:
        """Return the number of rows that a text will take, without encoding it."""
        limit = self.settings.max_tokens
        if not limit or self.settings.pool in ("cls", "mean"):
            return 1
        padded = self.settings.text_padding == "model"
        return limit if padded else min(limit, self.count_tokens(text))

    def _call(self, model: DeviceModel, batch: EncoderBatch) -> Outputs:
        result = model.call(list(batch))
        if not isinstance(result, list) or len(result) != len(batch):
            return self._to_outputs(result, len(batch))
        parts = [self._to_outputs(rows, None) for rows in result]
        counts = [len(next(iter(part.values()))) for part in parts]
        return concatenate(parts) | {COUNTS: torch.tensor(counts)}


class PreparedSample(NamedTuple):
    """One labelled sample, prepared for a model."""

    images: list[Array]
    """The images after preprocessing, each `[3, H, W]` in 0..255."""
    labels: Json
    """The labels that the model is given."""


class SampleEncoder(Encoder):
    """Calls a user's model on a list of tensors `[images, 3, H, W]` and a list of label dicts."""

    item = "sample"

    def sample(self, images: list[Array], labels: Json) -> PreparedSample:
        """Make one item of a batch from prepared images, which must all have the same size."""
        if len({image.shape for image in images}) > 1:
            raise SourceError("its images differ in size; pass --size to bring them to one")
        return PreparedSample(images, labels)

    def canary(self, frame_size: Size | None, reads: Reads) -> EncoderBatch:
        # The user's code may rely on real labels and on the number of images, so copy an example.
        pair, example = _prepared_canary(self, frame_size, reads), reads["example"]
        orders = ([pair[(at + n) % 2] for at in range(example["images"])] for n in range(2))
        return [PreparedSample(images, example["labels"]) for images in orders]

    def _call(self, model: DeviceModel, batch: EncoderBatch) -> Outputs:
        images = [self._pixels(model, torch.from_numpy(np.stack(s.images))) for s in batch]
        labels = [copy.deepcopy(sample.labels) for sample in batch]
        return self._to_outputs(model.call(images, labels), len(batch))


class VlmEncoder(SampleEncoder):
    """Calls a vision-language model, whose own processor takes uint8 images of any size."""

    def sample(self, images: list[Array], labels: Json) -> PreparedSample:
        rounded = [i if i.dtype == np.uint8 else np.rint(i).astype(np.uint8) for i in images]
        return PreparedSample(rounded, labels)

    def canary(self, frame_size: Size | None, reads: Reads) -> EncoderBatch:
        # The prompts differ in length, so comparing the batch with single items tests the padding.
        pairs = zip(_prepared_canary(self, (96, 128), reads), _CANARY_TEXTS, strict=True)
        return [self.sample([image], {"prompt": words}) for image, words in pairs]

    def _call(self, model: DeviceModel, batch: EncoderBatch) -> Outputs:
        return {"": model.call([s.images for s in batch], [s.labels for s in batch])}


class HeadEncoder(Encoder):
    """Calls a head on the cached rows of its parent, `[N, ...]`."""

    item = "row"

    def canary(self, frame_size: Size | None, reads: Reads) -> EncoderBatch:
        noise = _noise(2, *reads["row"])
        return torch.from_numpy(((noise - 127.5) / 64).astype(np.float32))

    def _call(self, model: DeviceModel, batch: EncoderBatch) -> Outputs:
        return self._to_outputs(model.call(batch.to(self.device, model.input_dtype)), len(batch))


def _prepared_canary(encoder: Encoder, frame_size: Size | None, reads: Reads) -> Array:
    """Return the two fixed images, preprocessed to `[2, 3, H, W]`.

    The first has dim colour ramps under fine noise. The second has coarse blocks that reach black
    and white.
    """
    if size := encoder.settings.size_for(reads):
        # Start from a larger size with another aspect ratio, so that every resize option matters.
        frame_size = size[0] * 4 // 3 + 3, size[1] * 5 // 3 + 7
    assert frame_size
    height, width = frame_size
    noise = _noise(height, width, 3)
    y, x = np.mgrid[:height, :width]
    down, across = y * 128 // height, x * 128 // width
    ramps = np.stack([across, down, 127 - (across + down) // 2], axis=-1) + noise // 4 + 24
    blocks = noise[y * 7 // height, x * 5 // width] * 2 - 128 + noise // 8
    return encoder.prepare(np.stack([ramps, blocks]).clip(0, 255).astype(np.uint8), reads)


def _noise(*shape: int) -> Array:
    """Return fixed pseudo-random integers in 0..255, which are the same in every NumPy version."""
    random_bytes = hashlib.shake_128(b"canary").digest(int(np.prod(shape)))
    return np.frombuffer(random_bytes, np.uint8).reshape(shape).astype(np.int64)
