"""Downloads a model from the Hugging Face Hub, leaving out the files that are not needed."""

import logging
from pathlib import Path

from latentcache._util import text
from latentcache._util.progress import delayed_bar_class
from latentcache.encoders.checkpoint import TOKENIZER_FILES, WEIGHTS, Checkpoint
from latentcache.encoders.families import family_of
from latentcache.errors import EncoderError

_log = logging.getLogger(__name__)


def download(name: str, revision: str | None = None) -> Checkpoint:
    """Download a model, or find it in the Hub's local cache.

    Only the first format in `WEIGHTS` that the repository offers is downloaded.
    """
    configs = "config.json", "vae/config.json", "text_encoder/config.json"
    checkpoint = Checkpoint(_fetch(name, revision, *configs, "*processor_config.json"))
    family = family_of(checkpoint)  # An unknown model is refused before its weights are fetched.
    revision = checkpoint.folder.name  # The Hub's cache names a snapshot after its commit.
    _log.info("Using revision %s of %s from the Hugging Face Hub", revision, name)
    if text_encoder := family.text_encoder(checkpoint):
        _fetch(name, revision, "tokenizer/*")
    elif "texts" in family.kinds or "samples" in family.kinds:
        _fetch(name, revision, *TOKENIZER_FILES)
    for part in filter(None, (checkpoint, text_encoder)):
        for pattern in WEIGHTS:
            files = (part.model_folder / pattern).relative_to(checkpoint.folder)
            _fetch(name, revision, files.as_posix(), files.with_name("*.index.json").as_posix())
            if part.weight_files():
                break
    return checkpoint


def _fetch(name: str, revision: str | None, *patterns: str) -> Path:
    """Download the files that match the patterns, and return the snapshot's folder."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=list(patterns), tqdm_class=delayed_bar_class()
        )
    except Exception as error:
        cause = text.first_line(error)
        raise EncoderError(
            f"{name!r} is not a folder, and the Hugging Face Hub did not serve it ({cause}). "
            "Check the name, log in if the model is gated, or use file.py:factory."
        ) from error
    return Path(folder)
