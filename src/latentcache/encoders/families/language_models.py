"""Hugging Face text encoders, as modules from texts to each one's rows."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from latentcache._util.types import Array, Json
from latentcache.encoders.checkpoint import Checkpoint, load_weights
from latentcache.encoders.settings import Settings
from latentcache.errors import EncoderError, UsageError


class TextModel(nn.Module):
    def __init__(
        self, checkpoint: Checkpoint, model_class: str, settings: Settings, *, masked: bool
    ) -> None:
        super().__init__()
        folder = checkpoint.tokenizer_folder
        # Given no vocabulary, transformers makes a tokenizer that reads every word as unknown.
        if not any(any(folder.glob(name)) for name in ("tokenizer.json", "*.model", "vocab.*")):
            raise EncoderError(f"{folder} has no tokenizer. Save the model's own there.")
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        self._tokenizer.padding_side = self._tokenizer.truncation_side = "right"
        self._limit, self._pool, self._masked = settings.max_tokens or 0, settings.pool, masked
        self._keeps_padding = settings.text_padding == "model"
        self.clean: Callable[[str], str] = str
        """Applied to each text before it is tokenized. A family may replace it."""
        dtype = getattr(torch, settings.precision)
        self.model = load_weights(
            transformers, getattr(transformers, model_class), checkpoint.folder, dtype=dtype
        )

    def count_tokens(self, text: str) -> int:
        """Before any are cut."""
        return len(self._tokenizer(self.clean(text), verbose=False).input_ids)

    def forward(self, texts: list[str]) -> Tensor | list[Tensor]:
        tokens = self._tokenizer(
            [self.clean(text) for text in texts],
            padding="max_length" if self._keeps_padding or not self._masked else "longest",
            truncation=True,
            max_length=self._limit,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.model.device)
        mask = tokens.attention_mask
        output = self.model(tokens.input_ids, attention_mask=mask if self._masked else None)
        if self._pool == "cls":
            if (summary := output.get("pooler_output")) is None:
                raise UsageError("This model has no summary token. Use --pool mean or tokens.")
            return torch.as_tensor(summary)
        states = output.last_hidden_state
        real = [rows[:count] for rows, count in zip(states, mask.sum(1).tolist(), strict=True)]
        if self._pool == "mean":
            return torch.stack([rows.float().mean(0) for rows in real])
        return list(states) if self._keeps_padding else real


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
