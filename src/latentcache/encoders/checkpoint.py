"""A Hugging Face checkpoint's files, read without loading the model."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentcache import text
from latentcache.encoders.settings import Settings, Size
from latentcache.errors import EncoderError
from latentcache.hashing import Memo, digest
from latentcache.plugins import plugins

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Json = dict[str, Any]

_FAMILIES = {
    "dinov2": "dino",
    "dinov2_with_registers": "dino",
    "dinov3_vit": "dino",
    "vit": "vit",
    "clip": "clip",
    "clip_vision_model": "clip",
    "siglip": "siglip",
    "siglip_vision_model": "siglip",
    "resnet": "resnet",
}
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_NOT_THE_MODEL = ("transformers_version", "_name_or_path", "id2label", "label2id")
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_CENTRED = [0.5] * 3, [0.5] * 3
_USUAL_NORMALIZATION = {"clip": _CLIP, "siglip": _CENTRED, "vit": _CENTRED}
_PILLOW_BILINEAR = 2


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @property
    def config(self) -> Json:
        if not (self.folder / "config.json").is_file():
            raise EncoderError(
                f"{self.folder} has no config.json. Name a folder that `save_pretrained` wrote, "
                "or load the model in a factory: --encoder file.py:factory."
            )
        return self._read("config.json")

    @property
    def processor(self) -> Json:
        nested = self._read("processor_config.json").get("image_processor")
        return nested or self._read("preprocessor_config.json")

    def family(self) -> "EntryPoint":
        built_in = {
            kind: f"latentcache.encoders.backbones:{name}" for kind, name in _FAMILIES.items()
        }
        families = plugins("latentcache.encoders", built_in)
        if (kind := self.config.get("model_type")) not in families:
            raise EncoderError(
                f"{self.folder} holds a model of type {kind!r}. latentcache runs "
                f"{text.listing(families)}. Wrap any other in a factory: --encoder file.py:factory."
            )
        return families[kind]

    def weight_files(self) -> list[Path]:
        return next(filter(None, (sorted(self.folder.glob(name)) for name in _WEIGHTS)), [])

    def normalization(self) -> tuple[list[float], list[float]]:
        """The mean and deviation for pixels in 0..1."""
        processor = self.processor
        if not processor.get("do_normalize", True):
            return [0.0] * 3, [1.0] * 3
        family = _FAMILIES.get(self.config.get("model_type", ""), "")
        mean, std = _USUAL_NORMALIZATION.get(family, _IMAGENET)
        return processor.get("image_mean") or mean, processor.get("image_std") or std

    def identity(self, memo: Memo) -> Json:
        config = {key: value for key, value in self.config.items() if key not in _NOT_THE_MODEL}
        if not (files := self.weight_files()):
            raise EncoderError(f"{self.folder} has no model.safetensors. Fetch or save it again.")
        mean, std = self.normalization()
        return {
            "weights": digest([memo.file(file) for file in files]),
            "config": config,
            "normalize": {"mean": mean, "std": std},
        }

    def complete(self, settings: Settings) -> Settings:
        """Fill the open choices with those that the model was trained for."""
        bilinear = self.processor.get("resample") == _PILLOW_BILINEAR
        return replace(
            settings,
            size=settings.size or self._size(),
            interpolation=settings.interpolation or ("bilinear" if bilinear else "bicubic"),
            pool=settings.pool or "4x4",
        )

    def _size(self) -> Size:
        processor, config = self.processor, self.config
        size = processor.get("crop_size") if processor.get("do_center_crop") else None
        size = (
            size or processor.get("size") or config.get("vision_config", config).get("image_size")
        )
        if isinstance(size, dict):
            size = (size["height"], size["width"]) if "height" in size else size["shortest_edge"]
        return (size[0], size[1]) if isinstance(size, tuple | list) else (size or 224, size or 224)

    def _read(self, name: str) -> Json:
        file = self.folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise EncoderError(f"Cannot read {file}: {error}. Fetch or save it again.") from error


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))


def download(name: str, revision: str | None = None) -> Checkpoint:
    """Fetch a model from the Hub, or find it in the local hub cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Quiet(tqdm):
        """A bar that appears only once a download proves slow."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "delay": 3, "leave": False})  # type: ignore[no-untyped-call]

    def fetch(*patterns: str) -> Checkpoint:
        try:
            folder = snapshot_download(
                name, revision=revision, allow_patterns=list(patterns), tqdm_class=Quiet
            )
        except Exception as error:
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise EncoderError(
                f"{name!r} is not a folder, and the Hugging Face Hub did not serve it ({cause}). "
                "Check the name, log in if the model is gated, or use file.py:factory."
            ) from error
        return Checkpoint(Path(folder))

    checkpoint = fetch("config.json", "*processor_config.json")
    checkpoint.family()  # Refuse an unknown kind of model before fetching its weights.
    revision = checkpoint.folder.name
    for pattern in _WEIGHTS:
        if fetch(pattern, f"{pattern}.index.json").weight_files():
            break
    return checkpoint
