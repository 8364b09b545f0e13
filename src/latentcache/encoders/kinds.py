"""How a model of each kind is called, and the fixed inputs of its canary.

Caches hold the answers to those inputs, so they must never change.
"""

import copy
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from latentcache._util.kinds import Reads
from latentcache._util.types import Array, Json
from latentcache.encoders.base import COUNTS, Batch, Encoder, Model, Outputs, join
from latentcache.encoders.settings import Settings, Size
from latentcache.errors import SourceError

_CANARY_TEXTS = ["Put the  red cube &amp; 2 Äpfel (立方体) in the bowl, then STOP.\n", "wave"]
_CANARY_CLIP_FRAMES = 5


class FrameEncoder(Encoder):
    item = "frame"

    def canary(self, frame_size: Size | None, reads: Reads) -> Batch:
        return torch.from_numpy(_prepared_canary(self, frame_size, reads))

    def _call(self, model: Model, batch: Batch) -> Outputs:
        return self._named(model.call(self._pixels(model, batch)), len(batch))


class ClipEncoder(Encoder):
    """The user's own, which takes a clip at once."""

    item = "clip"

    @property
    def canary_frames(self) -> int:
        return self.settings.clip_frames or _CANARY_CLIP_FRAMES

    def canary(self, frame_size: Size | None, reads: Reads) -> Batch:
        pair = torch.from_numpy(_prepared_canary(self, frame_size, reads))
        frames = [pair[at % 3 // 2].roll(3 * at, -1) for at in range(self.canary_frames)]
        return [torch.stack(frames)]

    def next_chunk(self, done: int, length: int, most: int) -> int:
        """How many frames to encode next, of a clip of `length`."""
        return length

    def encode_chunk(self, prepared: torch.Tensor, state: list[Any]) -> Outputs:
        """Encode a clip's next frames. `state` starts empty, and changes only on success."""
        following = list(state)
        outputs = self._run(lambda model: self._advance(model, prepared, following), exactly=False)
        state[:] = following
        return outputs

    def _call(self, model: Model, batch: Batch) -> Outputs:
        parts = []
        for clip in batch:
            done, state = 0, list[Any]()
            while done < len(clip) and (count := self.next_chunk(done, len(clip), 4)):
                parts.append(self._advance(model, clip[done : done + count], state))
                done += count
        return join(parts)

    def _advance(self, model: Model, prepared: torch.Tensor, state: list[Any]) -> Outputs:
        return self._named(model.call(self._pixels(model, prepared)), None)


class CausalClipEncoder(ClipEncoder):
    """A causal video model: one frame gives the first latent, and `step` more give each next."""

    def __init__(
        self, model: Callable[[], Model], settings: Settings, device: torch.device, step: int
    ) -> None:
        super().__init__(model, settings, device)
        self.step = step

    @property
    def canary_frames(self) -> int:
        return self.settings.clip_frames or 1 + self.step

    def next_chunk(self, done: int, length: int, most: int) -> int:
        return min(max(most, self.step), length - done) // self.step * self.step if done else 1

    def _advance(self, model: Model, prepared: torch.Tensor, state: list[Any]) -> Outputs:
        return {"": model.call(self._pixels(model, prepared), state)}


class TextEncoder(Encoder):
    item = "text"

    def canary(self, frame_size: Size | None, reads: Reads) -> Batch:
        return list(_CANARY_TEXTS)

    def count_tokens(self, text: str) -> int:
        """Before any are cut. The user's own encoder is taken to give one row."""
        return int(self.model().owner.count_tokens(text)) if self.settings.max_tokens else 1

    def count_rows(self, text: str) -> int:
        if self.settings.pool in ("cls", "mean") or not (limit := self.settings.max_tokens):
            return 1
        padded = self.settings.text_padding == "model"
        return limit if padded else min(limit, self.count_tokens(text))

    def _call(self, model: Model, batch: Batch) -> Outputs:
        result = model.call(list(batch))
        if not isinstance(result, list) or len(result) != len(batch):
            return self._named(result, len(batch))
        parts = [self._named(rows, None) for rows in result]
        counts = [len(next(iter(part.values()))) for part in parts]
        return join(parts) | {COUNTS: torch.tensor(counts)}


class Sample(NamedTuple):
    images: list[Array]
    """Each prepared, `[3, H, W]`."""
    labels: Json
    """Those that the model sees."""


class SampleEncoder(Encoder):
    """The user's own."""

    item = "sample"

    def sample(self, images: list[Array], labels: Json) -> Sample:
        if len({image.shape for image in images}) > 1:
            raise SourceError("its images differ in size; pass --size to bring them to one")
        return Sample(images, labels)

    def canary(self, frame_size: Size | None, reads: Reads) -> Batch:
        # A model's own code may count on real labels, and on the number of images.
        pair, example = _prepared_canary(self, frame_size, reads), reads["example"]
        orders = ([pair[(at + n) % 2] for at in range(example["images"])] for n in range(2))
        return [Sample(images, example["labels"]) for images in orders]

    def _call(self, model: Model, batch: Batch) -> Outputs:
        images = [self._pixels(model, torch.from_numpy(np.stack(s.images))) for s in batch]
        labels = [copy.deepcopy(sample.labels) for sample in batch]
        return self._named(model.call(images, labels), len(batch))


class VlmEncoder(SampleEncoder):
    """A Hugging Face model, whose own processor takes the images from here."""

    def sample(self, images: list[Array], labels: Json) -> Sample:
        whole = [i if i.dtype == np.uint8 else np.rint(i).astype(np.uint8) for i in images]
        return Sample(whole, labels)

    def canary(self, frame_size: Size | None, reads: Reads) -> Batch:
        # Prompts of two lengths, so that the check of a batch against its members covers padding.
        pairs = zip(_prepared_canary(self, (96, 128), reads), _CANARY_TEXTS, strict=True)
        return [self.sample([image], {"prompt": words}) for image, words in pairs]

    def _call(self, model: Model, batch: Batch) -> Outputs:
        return {"": model.call([s.images for s in batch], [s.labels for s in batch])}


class HeadEncoder(Encoder):
    item = "row"

    def canary(self, frame_size: Size | None, reads: Reads) -> Batch:
        noise = _noise(2, *reads["row"])
        return torch.from_numpy(((noise - 127.5) / 64).astype(np.float32))

    def _call(self, model: Model, batch: Batch) -> Outputs:
        return self._named(model.call(batch.to(self.device, model.input_dtype)), len(batch))


def _prepared_canary(encoder: Encoder, frame_size: Size | None, reads: Reads) -> Array:
    """Dim colour ramps under fine noise, then coarse blocks that reach black and white."""
    if size := encoder.settings.size_for(reads):
        # Larger than the target and of another shape, so that every resize option shows.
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
    stream = hashlib.shake_128(b"canary").digest(int(np.prod(shape)))
    return np.frombuffer(stream, np.uint8).reshape(shape).astype(np.int64)
