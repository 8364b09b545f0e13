"""A Hugging Face checkpoint's files, read without loading the model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from latentcache._util.hashing import DigestCache, digest
from latentcache._util.kinds import Kind
from latentcache._util.types import Json
from latentcache.encoders.settings import Interpolation, Size
from latentcache.errors import EncoderError

IMAGE_VAE, VIDEO_VAE, VLM = "AutoencoderKL", "AutoencoderKLWan", "vision-language models"
WEIGHTS = (
    "model*.safetensors",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model-*.safetensors",
    "pytorch_model*.bin",
    "diffusion_pytorch_model.bin",
)
TOKENIZER_FILES = (
    "*token*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "*processor_config.json",
)
_NOT_THE_MODEL = (
    "transformers_version",
    "_diffusers_version",
    "_name_or_path",
    "id2label",
    "label2id",
)
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_CENTRED = [0.5] * 3, [0.5] * 3
_USUAL_NORMALIZATION = {"clip": _CLIP, "siglip": _CENTRED, "vit": _CENTRED}
_PILLOW_BILINEAR = 2


@dataclass(frozen=True)
class Checkpoint:
    """One model's folder, or a diffusers pipeline's, which stands for its `vae`."""

    folder: Path

    @property
    def model_folder(self) -> Path:
        is_pipeline = (self.folder / "vae").is_dir() and not (self.folder / "config.json").exists()
        return self.folder / "vae" if is_pipeline else self.folder

    @property
    def text_encoder(self) -> "Checkpoint | None":
        """That of a Wan pipeline."""
        folder = self.folder / "text_encoder"
        return Checkpoint(folder) if self.model_type == VIDEO_VAE and folder.is_dir() else None

    @property
    def tokenizer_folder(self) -> Path:
        beside = self.folder.with_name("tokenizer")
        return beside if self.folder.name == "text_encoder" and beside.is_dir() else self.folder

    @property
    def config(self) -> Json:
        if not (self.model_folder / "config.json").is_file():
            raise EncoderError(
                f"{self.model_folder} has no config.json. Name a folder that `save_pretrained` "
                "wrote, or load the model in a factory: --encoder file.py:factory."
            )
        return self._read("config.json")

    @property
    def model_type(self) -> str:
        config = self.config
        classes = " ".join(config.get("architectures") or ())
        if "vision_config" in config and "ForConditionalGeneration" in classes:
            return VLM
        return str(config.get("model_type") or config.get("_class_name"))

    @property
    def processor(self) -> Json:
        nested = self._read("processor_config.json").get("image_processor")
        return nested or self._read("preprocessor_config.json")

    def weight_files(self) -> list[Path]:
        return next(filter(None, (sorted(self.model_folder.glob(name)) for name in WEIGHTS)), [])

    def identity(self, kind: Kind, digest_cache: DigestCache) -> Json:
        config = {key: value for key, value in self.config.items() if key not in _NOT_THE_MODEL}
        if not (files := self.weight_files()):
            raise EncoderError(
                f"{self.model_folder} has no weights, such as model.safetensors. Fetch or save it "
                "again."
            )
        identity = {
            "weights": digest([digest_cache.file(file) for file in files]),
            "config": config,
        }
        if kind in ("texts", "samples"):
            found = {f for name in TOKENIZER_FILES for f in self.tokenizer_folder.glob(name)}
            return identity | {
                "tokenizer": {file.name: digest_cache.file(file) for file in sorted(found)}
            }
        if self.model_type == VIDEO_VAE:
            text = self.text_encoder
            return identity | {"text_encoder": text and text.identity("texts", digest_cache)}
        if self.model_type == IMAGE_VAE:
            return identity
        mean, std = self.normalization()
        return identity | {"normalize": {"mean": mean, "std": std}}

    def normalization(self) -> tuple[Sequence[float], Sequence[float]]:
        """A backbone's mean and deviation for pixels in 0..1."""
        processor = self.processor
        if not processor.get("do_normalize", True):
            return [0.0] * 3, [1.0] * 3
        mean, std = _USUAL_NORMALIZATION.get(self.model_type.partition("_")[0], _IMAGENET)
        return processor.get("image_mean") or mean, processor.get("image_std") or std

    def trained_interpolation(self) -> Interpolation:
        return "bilinear" if self.processor.get("resample") == _PILLOW_BILINEAR else "bicubic"

    def trained_size(self) -> Size:
        processor, config = self.processor, self.config
        size = processor.get("crop_size") if processor.get("do_center_crop") else None
        size = (
            size or processor.get("size") or config.get("vision_config", config).get("image_size")
        )
        if isinstance(size, dict):
            size = (size["height"], size["width"]) if "height" in size else size["shortest_edge"]
        return (size[0], size[1]) if isinstance(size, tuple | list) else (size or 224, size or 224)

    def pixels_per_latent(self) -> int:
        """Along a side, for a VAE. A frame's sides must be multiples of it."""
        config = self.config
        if self.model_type == VIDEO_VAE:
            return int(config.get("patch_size") or 1) << len(config["dim_mult"]) - 1
        return 1 << len(config["block_out_channels"]) - 1 if self.model_type == IMAGE_VAE else 1

    def frames_per_latent(self) -> int | None:
        """For a causal video VAE, after its first latent, which has one frame."""
        return 4 if self.model_type == VIDEO_VAE else None

    def _read(self, name: str) -> Json:
        file = self.model_folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise EncoderError(f"Cannot read {file}: {error}. Fetch or save it again.") from error
