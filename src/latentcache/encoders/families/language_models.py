"""Hugging Face text encoders and vision-language models, wrapped as torch modules."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from latentcache._util.plugins import import_extra
from latentcache._util.types import Array, Json
from latentcache.encoders import layers
from latentcache.encoders.checkpoint import Checkpoint, load_weights
from latentcache.encoders.settings import Settings
from latentcache.errors import EncoderError, UsageError


class TextModel(nn.Module):
    """Encodes each text to one row per token, or to one pooled row.

    `model_class` names a class in transformers. If `masked` is false, the model gets no attention
    mask, and every text is padded to `settings.max_tokens`.
    """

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
        self._settings, self._masked = settings, masked
        self._keeps_padding = settings.text_padding == "model"
        self.clean: Callable[[str], str] = str
        """This is applied to each text before it is tokenized. A family may replace it."""
        self.model = _load_model(model_class, checkpoint, settings)
        layers.drop_later_layers(self.model, settings.layer)

    def count_tokens(self, text: str) -> int:
        """Return the number of tokens in a text, before it is cut to `max_tokens`."""
        return len(self._tokenizer(self.clean(text), verbose=False).input_ids)

    def forward(self, texts: list[str]) -> Tensor | list[Tensor]:
        """Return `[N, D]` if the tokens are pooled, and otherwise `[tokens, D]` for each text."""
        tokens = self._tokenizer(
            [self.clean(text) for text in texts],
            padding="max_length" if self._keeps_padding or not self._masked else "longest",
            truncation=True,
            max_length=self._settings.max_tokens or 0,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.model.device)
        mask = tokens.attention_mask
        inputs = {"input_ids": tokens.input_ids, "attention_mask": mask if self._masked else None}
        if self._settings.pool == "cls":
            if (summary := self.model(**inputs).get("pooler_output")) is None:
                raise UsageError("This model has no summary token. Use --pool mean or tokens.")
            return torch.as_tensor(summary)
        states = layers.hidden_states(self.model, self._settings.layer, **inputs)
        unpadded = [rows[:count] for rows, count in zip(states, mask.sum(1).tolist(), strict=True)]
        if self._settings.pool == "mean":
            return torch.stack([rows.float().mean(0) for rows in unpadded])
        return list(states) if self._keeps_padding else unpadded


class VlmPooler(nn.Module):
    """Encodes each labelled sample to a belief: a vision-language model's pooled hidden state."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__()
        self._processor = _load_processor(checkpoint)
        # Padding on the left would move a sample's positions with the length of its batch.
        self._processor.tokenizer.padding_side = "right"
        self._pool, self._layer = settings.pool, settings.layer
        self.model = _load_model("AutoModelForImageTextToText", checkpoint, settings)
        layers.drop_later_layers(self.model.get_decoder(), settings.layer)

    def forward(self, images: list[list[Array]], labels: list[Json]) -> Tensor:
        """Map each sample's uint8 images `[3, H, W]` and its `prompt` to one row of `[N, D]`."""
        pairs = zip(images, labels, strict=True)
        texts = [self._conversation(len(own), label["prompt"]) for own, label in pairs]
        # A chat template may already begin with this token, and it must not appear twice.
        start = self._processor.tokenizer.bos_token
        inputs = self._processor(
            text=texts,
            images=[[Image.fromarray(i.transpose(1, 2, 0)) for i in own] for own in images],
            padding=True,
            add_special_tokens=not (start and texts[0].startswith(start)),
            return_tensors="pt",
        ).to(self.model.device, self.model.dtype)
        states = layers.hidden_states(self.model.base_model, self._layer, **inputs, use_cache=False)
        counts = inputs["attention_mask"].sum(1).tolist()
        unpadded = [rows[:count].float() for rows, count in zip(states, counts, strict=True)]
        return torch.stack([own[-1] if self._pool == "last" else own.mean(0) for own in unpadded])

    def _conversation(self, images: int, prompt: str) -> str:
        """Return the text of one user's turn with that many images, up to the model's answer."""
        if not self._processor.chat_template:
            return str(self._processor.image_token) * images + prompt
        content = [*[{"type": "image"}] * images, {"type": "text", "text": prompt}]
        turn = {"role": "user", "content": content}
        return str(self._processor.apply_chat_template([turn], add_generation_prompt=True))


def _load_processor(checkpoint: Checkpoint) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(checkpoint.folder)
    except (ImportError, ValueError) as error:
        # Only some processors need these, and transformers names the one that it misses.
        for module in ("torchvision", "num2words"):
            if module in str(error).lower():
                import_extra(module, "vlm", "This model's processor", EncoderError)
        raise


def _load_model(class_name: str, checkpoint: Checkpoint, settings: Settings) -> Any:
    """Load the weights in the compute type, since language models are large in float32."""
    model_class, dtype = getattr(transformers, class_name), getattr(torch, settings.precision)
    return load_weights(transformers, model_class, checkpoint.folder, dtype=dtype)
