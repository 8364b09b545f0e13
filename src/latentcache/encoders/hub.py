"""Fetching a model from the Hugging Face Hub, and no more of it than is run."""

import re
from pathlib import Path

from latentcache._util import text
from latentcache._util.progress import slow_downloads
from latentcache.encoders.checkpoint import TOKENIZER_FILES, WEIGHTS, Checkpoint
from latentcache.encoders.families import family_of
from latentcache.errors import EncoderError


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))


def download(name: str, revision: str | None = None) -> Checkpoint:
    """Fetch a model, or find it in the local hub cache."""
    configs = "config.json", "vae/config.json", "text_encoder/config.json"
    checkpoint = Checkpoint(_fetch(name, revision, *configs, "*processor_config.json"))
    family = family_of(checkpoint)  # An unknown model is refused before its weights are fetched.
    root, revision = checkpoint.folder, checkpoint.folder.name
    if (text_encoder := family.text_encoder(checkpoint)) or {"texts", "samples"} & {*family.kinds}:
        _fetch(name, revision, *(["tokenizer/*"] if text_encoder else TOKENIZER_FILES))
    for part in filter(None, (checkpoint, text_encoder)):
        for pattern in WEIGHTS:
            files = (part.model_folder / pattern).relative_to(root)
            _fetch(name, revision, files.as_posix(), files.with_name("*.index.json").as_posix())
            if part.weight_files():
                break
    return checkpoint


def _fetch(name: str, revision: str | None, *patterns: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(patterns),
                tqdm_class=slow_downloads(),
            )
        )
    except Exception as error:
        cause = text.first_line(error)
        raise EncoderError(
            f"{name!r} is not a folder, and the Hugging Face Hub did not serve it ({cause}). "
            "Check the name, log in if the model is gated, or use file.py:factory."
        ) from error
