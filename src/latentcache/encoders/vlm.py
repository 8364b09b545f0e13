"""A Hugging Face vision-language model, as a module from samples to one belief each."""

from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from latentcache._util.types import Array, Json
from latentcache.encoders.checkpoint import Checkpoint
from latentcache.encoders.pretrained import load_weights
from latentcache.encoders.settings import Settings


class VlmPooler(nn.Module):
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__()
        self._processor: Any = transformers.AutoProcessor.from_pretrained(checkpoint.folder)
        # Padding on the left would move a sample's positions with the length of its batch.
        self._processor.tokenizer.padding_side = "right"
        self._pool = settings.pool
        self.model = load_weights(
            transformers,
            transformers.AutoModelForImageTextToText,
            checkpoint.folder,
            dtype=getattr(torch, settings.precision),
        )

    def forward(self, images: list[list[Array]], labels: list[Json]) -> Tensor:
        pairs = zip(images, labels, strict=True)
        texts = [self._conversation(len(own), seen["prompt"]) for own, seen in pairs]
        start = self._processor.tokenizer.bos_token
        inputs = self._processor(
            text=texts,
            images=[[Image.fromarray(i.transpose(1, 2, 0)) for i in own] for own in images],
            padding=True,
            add_special_tokens=not (start and texts[0].startswith(start)),
            return_tensors="pt",
        ).to(self.model.device, self.model.dtype)
        states: Tensor = self.model.base_model(**inputs, use_cache=False).last_hidden_state
        counts = inputs["attention_mask"].sum(1).tolist()
        real = [rows[:count].float() for rows, count in zip(states, counts, strict=True)]
        return torch.stack([rows[-1] if self._pool == "last" else rows.mean(0) for rows in real])

    def _conversation(self, images: int, prompt: str) -> str:
        """One turn of the user's, up to where the model would answer."""
        if not self._processor.chat_template:
            return str(self._processor.image_token) * images + prompt
        content = [*[{"type": "image"}] * images, {"type": "text", "text": prompt}]
        turn = {"role": "user", "content": content}
        return str(self._processor.apply_chat_template([turn], add_generation_prompt=True))
