"""Reads a Hugging Face checkpoint's files. Only `load_weights` needs torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from latentcache._util.hashing import DigestCache, digest
from latentcache._util.types import Json
from latentcache.errors import EncoderError

VLM = "vision-language models"
"""The `model_type` of every model that generates text from images, whatever its config says."""
TIMM = "timm"
"""The `model_type` of timm's models, whose configs state none."""
WEIGHTS = (
    "model*.safetensors",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model-*.safetensors",
    "pytorch_model*.bin",
    "diffusion_pytorch_model.bin",
)
"""The patterns of weight files, in order of preference."""
TOKENIZER_FILES = (
    "*token*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "*processor_config.json",
)
_IRRELEVANT = "transformers_version", "_diffusers_version", "_name_or_path", "id2label", "label2id"
"""The entries of a config that cannot change the model's output."""


@dataclass(frozen=True)
class Checkpoint:
    """The folder of one pretrained Hugging Face model, read without loading the model.

    Every method of a `Family` receives one. The folder of a diffusers pipeline stands for the VAE
    in its subfolder `vae`.

    Args:
        folder: The folder that `save_pretrained` wrote, or a snapshot in the Hub's local cache.

    Example:
        from pathlib import Path

        from latentcache.encoders import Checkpoint

        folder = Path("my-model")
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text('{"model_type": "pixels", "grid": 4}')
        checkpoint = Checkpoint(folder)
        print(checkpoint.model_type, checkpoint.config["grid"])  # pixels 4
    """

    folder: Path
    """The folder of the model or the pipeline."""

    @property
    def model_folder(self) -> Path:
        """The folder that holds the model's `config.json` and weights."""
        is_pipeline = (self.folder / "vae").is_dir() and not (self.folder / "config.json").exists()
        return self.folder / "vae" if is_pipeline else self.folder

    @property
    def tokenizer_folder(self) -> Path:
        """The folder that holds the tokenizer. A pipeline keeps it beside `text_encoder`."""
        beside = self.folder.with_name("tokenizer")
        return beside if self.folder.name == "text_encoder" and beside.is_dir() else self.folder

    @property
    def config(self) -> Json:
        """The contents of `config.json`. Raises `EncoderError` if it is missing or unreadable."""
        if not (self.model_folder / "config.json").is_file():
            raise EncoderError(
                f"{self.model_folder} has no config.json. Name a folder that `save_pretrained` "
                "wrote, or load the model in a factory: --encoder file.py:factory."
            )
        return self._read("config.json")

    @property
    def model_type(self) -> str:
        """The config's `model_type`, a diffusers class's name, or "timm". It selects the family."""
        config = self.config
        classes = " ".join(config.get("architectures") or ())
        if "vision_config" in config and "ForConditionalGeneration" in classes:
            return VLM
        if "model_type" not in config and {"architecture", "pretrained_cfg"} <= config.keys():
            return TIMM
        return str(config.get("model_type") or config.get("_class_name"))

    @property
    def processor(self) -> Json:
        """The image or video processor's config, which is empty if the checkpoint has none."""
        nested = self._read("processor_config.json").get("image_processor")
        images = nested or self._read("preprocessor_config.json")
        return images or self._read("video_preprocessor_config.json")

    def weight_files(self) -> list[Path]:
        """Find the files that hold the weights, preferring safetensors to pickles.

        Returns:
            The paths in sorted order, or an empty list if the folder has no weights.
        """
        return next(filter(None, (sorted(self.model_folder.glob(name)) for name in WEIGHTS)), [])

    def tokenizer_files(self) -> list[Path]:
        """Find the files of the tokenizer, the chat template and the processor.

        Returns:
            The paths of those that exist in `tokenizer_folder`, in sorted order.
        """
        return sorted({f for name in TOKENIZER_FILES for f in self.tokenizer_folder.glob(name)})

    def identity(self, digests: DigestCache) -> Json:
        """Identify the model by its weights and its config, as a recipe stores them.

        Args:
            digests: The cache of file digests that `Family.identity` was given. With it, unchanged
                weights are read only once.

        Returns:
            A dict with `weights`, a digest of the weight files, and `config`, the entries of
            `config.json` that can change the model's output.

        Raises:
            EncoderError: If the folder has no weights, or no readable `config.json`.
        """
        config = {key: value for key, value in self.config.items() if key not in _IRRELEVANT}
        if not (files := self.weight_files()):
            raise EncoderError(
                f"{self.model_folder} has no weights, such as model.safetensors. Fetch or save it "
                "again."
            )
        return {"weights": digest([digests.file(file) for file in files]), "config": config}

    def _read(self, name: str) -> Json:
        file = self.model_folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise EncoderError(f"Cannot read {file}: {error}. Fetch or save it again.") from error


def load_weights(library: ModuleType, model_class: Any, folder: Path, **options: Any) -> Any:
    """Call `from_pretrained` quietly, and raise `EncoderError` if the checkpoint lacks a weight.

    `library` is the module transformers or diffusers, whichever defines `model_class`.
    """
    # Loading half of CLIP, or a classifier's backbone, would print pages about the unused weights.
    logging = library.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
    # Both libraries fill a missing weight with random numbers, and only log it.
    if missing := sorted(key for key in report["missing_keys"] if "mask_token" not in key):
        raise EncoderError(
            f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            f"Fetch or save it again. If {library.__name__} {library.__version__} names its layers "
            "otherwise, install the version that saved it."
        )
    return model
