"""Downloads pretrained models from the Hugging Face Hub, or finds them in its local cache."""

import logging
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from latentcache._util import text
from latentcache._util.progress import delayed_bar_class
from latentcache.encoders.checkpoint import TOKENIZER_FILES, WEIGHTS, Checkpoint
from latentcache.encoders.families import family_of
from latentcache.encoders.foreign import require_no_code
from latentcache.errors import EncoderError

_log = logging.getLogger(__name__)
_SNAPSHOT = re.compile(r"(.*)/models--([^/]+)/snapshots/([0-9a-f]{40})")


def download(name: str, revision: str | None = None, *, trusted: bool = True) -> Checkpoint:
    """Download a model, or find it in the Hub's local cache.

    Only the first format in `WEIGHTS` that the repository offers is downloaded. A model that is
    not `trusted` is refused if loading it may run other code than latentcache's.
    """
    configs = "config.json", "vae/config.json", "text_encoder/config.json"
    checkpoint = Checkpoint(_fetch(name, revision, *configs, "*processor_config.json"))
    if not trusted:
        require_no_code(checkpoint, name)
    family = family_of(checkpoint)  # An unknown model is refused before its weights are fetched.
    revision = checkpoint.folder.name  # The Hub's cache names a snapshot after its commit.
    _log.info("Using revision %s of %s from the Hugging Face Hub", revision, name)
    # Without the list of files the Hub has not answered, and asking again would wait for retries.
    fetch = partial(_fetch, name, revision) if _listed_files(checkpoint) else lambda *_: None
    if text_encoder := family.text_encoder(checkpoint):
        fetch("tokenizer/*")
    elif "texts" in family.kinds or "samples" in family.kinds:
        fetch(*TOKENIZER_FILES)
    for part in filter(None, (checkpoint, text_encoder)):
        for pattern in WEIGHTS:
            files = (part.model_folder / pattern).relative_to(checkpoint.folder)
            fetch(files.as_posix(), files.with_name("*.index.json").as_posix())
            if part.weight_files():
                break
        else:
            require_fetched(checkpoint, files.with_name("*.safetensors").as_posix())
    if not trusted:  # Only now is the format of the weights known.
        require_no_code(checkpoint, name)
    return checkpoint


def require_fetched(checkpoint: Checkpoint, file: str) -> None:
    """Raise `EncoderError` if a snapshot in the Hub's cache lacks a file that the model may have.

    While the Hub is offline or failing, its library gives whatever part of a model was fetched
    earlier. A file counts as absent from the model only if the Hub itself has once said so.
    """
    folder = checkpoint.folder
    if not (snapshot := _snapshot_of(checkpoint)) or any(folder.glob(file)):
        return
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    cache, name, commit = snapshot
    if listed := _listed_files(checkpoint):
        is_absent = not any(fnmatchcase(path, file) for path in listed)
    else:
        is_absent = try_to_load_from_cache(name, file, cache, commit) is _CACHED_NO_EXIST
    if not is_absent:
        raise EncoderError(
            f"{name} has been fetched only in part: {folder} lacks {file}, and the latents depend "
            f"on it if the model has one. Run the command once with --encoder {name} while the "
            "Hugging Face Hub can be reached and HF_HUB_OFFLINE is not set."
        )


def _snapshot_of(checkpoint: Checkpoint) -> tuple[str, str, str] | None:
    """Return the Hub's cache, the model's name and the commit, or None for any other folder."""
    match = _SNAPSHOT.fullmatch(checkpoint.folder.as_posix())
    return (match[1], match[2].replace("--", "/"), match[3]) if match else None


def _listed_files(checkpoint: Checkpoint) -> list[str]:
    """Return all files of a snapshot's commit, or none if the Hub has never listed them."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    if snapshot := _snapshot_of(checkpoint):
        cache, name, commit = snapshot
        with suppress(CachedRepoTreeNotFoundError):
            return [f.path for f in get_cached_repo_tree(name, revision=commit, cache_dir=cache)]
    return []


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
