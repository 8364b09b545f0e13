"""Downloads pretrained models from the Hugging Face Hub, or finds them in its local cache."""

import logging
import re
from fnmatch import fnmatchcase
from pathlib import Path

from latentcache._util import text
from latentcache._util.progress import delayed_bar_class
from latentcache.encoders.checkpoint import TOKENIZER_FILES, WEIGHTS, Checkpoint
from latentcache.encoders.families import family_of
from latentcache.errors import EncoderError

_log = logging.getLogger(__name__)
_SNAPSHOT = re.compile(r"(.*)/models--([^/]+)/snapshots/([0-9a-f]{40})")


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
        else:
            require_fetched(checkpoint, str(files.with_name("*.safetensors")))
    return checkpoint


def require_fetched(checkpoint: Checkpoint, file: str) -> None:
    """Raise `EncoderError` if a snapshot in the Hub's cache lacks a file that the model may have.

    While the Hub is offline or failing, its library gives whatever part of a model was fetched
    earlier. A file counts as absent from the model only if the Hub itself has once said so.
    """
    from huggingface_hub import _CACHED_NO_EXIST, get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    folder = checkpoint.folder
    if not (match := _SNAPSHOT.fullmatch(folder.as_posix())) or any(folder.glob(file)):
        return
    cache, name, commit = match[1], match[2].replace("--", "/"), match[3]
    try:
        tree = get_cached_repo_tree(name, revision=commit, cache_dir=cache)
        is_absent = not any(fnmatchcase(entry.path, file) for entry in tree)
    except CachedRepoTreeNotFoundError:
        is_absent = try_to_load_from_cache(name, file, cache, commit) is _CACHED_NO_EXIST
    if not is_absent:
        raise EncoderError(
            f"{name} has been fetched only in part: {folder} lacks {file}, and the latents depend "
            f"on it if the model has one. Run the command once with --encoder {name} while the "
            "Hugging Face Hub can be reached and HF_HUB_OFFLINE is not set."
        )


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
