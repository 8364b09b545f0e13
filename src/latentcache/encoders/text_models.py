"""Hugging Face text encoders, as modules from texts to each one's rows."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from latentcache.encoders.checkpoint import Checkpoint
from latentcache.encoders.pretrained import load_weights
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
