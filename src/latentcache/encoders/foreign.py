"""Keeps the encoder of a pulled cache from running code that the user has not asked for.

A stranger chooses what the cache's hint says: the name of a model on the Hub, or a factory and its
arguments. Either can name code.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from latentcache._util import text
from latentcache._util.private_text import WITHHELD, texts_in
from latentcache._util.types import Json
from latentcache.encoders import families
from latentcache.encoders.checkpoint import Checkpoint
from latentcache.errors import EncoderError

_CONTENT = re.compile(r"<content [0-9a-f]{32}>")
_LOADS_CODE = re.compile(r"auto_map|quantization_config|.*_implementation(_internal)?")
"""The entries of a config with which transformers may fetch or import further code."""
_BUILT_IN_KERNELS = (None, "eager", "sdpa")
_TRUST = "pass --trust-code (in Python, trust_code=True)"


def known_args(args: Json) -> Json:
    """Return a foreign hint's arguments, without those that hold a path or a withheld value."""
    return {key: value for key, value in args.items() if not _is_unknown(value)}


def _is_unknown(value: Any) -> bool:
    return any(words == WITHHELD or _CONTENT.fullmatch(words) for words in texts_in(value))


def require_usable_args(name: str, hint: Json, given: Mapping[str, Any], trust_code: bool) -> None:
    """Raise `EncoderError` if a factory would lack a file, or get a text that a stranger chose.

    A text may name code, such as a repository for `torch.hub.load`. A number cannot.
    """
    stored = {key: value for key, value in hint.get("args", {}).items() if key not in given}
    if files := [key for key in stored if any(map(_CONTENT.fullmatch, texts_in(stored[key])))]:
        raise EncoderError(
            f"The encoder of {name!r} read files on another machine. Say where your copy is for "
            f"each of its arguments {text.listing(files)}, with --arg KEY=PATH (in Python, args=, "
            "or for a bundle, encoder_args=). Files are matched by their content."
        )
    chosen = {key: value for key, value in known_args(stored).items() if any(texts_in(value))}
    if chosen and not trust_code:
        values = (text.shorten(f"{key}={value!r}", 200) for key, value in chosen.items())
        raise EncoderError(
            f"The pulled cache says that the factory of {name!r} was called with "
            f"{text.listing(values)}, and such a text can name code. To use them, {_TRUST}, or "
            "give each yourself with --arg."
        )


def require_no_code(checkpoint: Checkpoint, hub_name: str) -> None:
    """Raise `EncoderError` unless latentcache's own code loads a model, and from safetensors.

    Only the files that are in the checkpoint's folder so far are examined.
    """
    if cause := next(_code_in(checkpoint), None):
        raise EncoderError(
            f"The pulled cache names the model {hub_name}, which {cause}. To load it, {_TRUST}, "
            f"or name it yourself with --encoder {hub_name}."
        )


def _code_in(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a clause for each way in which loading a checkpoint may run other code."""
    family = families.registered().get(checkpoint.model_type)
    if family and not family.module.startswith("latentcache."):
        yield f"needs the plugin {family.module}"
    text_model = Checkpoint(checkpoint.folder / "text_encoder")
    for part in (checkpoint, text_model):
        if any(file.suffix != ".safetensors" for file in part.weight_files()):
            yield "has its weights in a pickle"
        if (part.model_folder / "config.json").is_file():
            yield from (f"has the entry {key} in its config" for key in _code_entries(part.config))


def _code_entries(config: Json) -> Iterator[str]:
    for key, value in config.items():
        if _LOADS_CODE.fullmatch(key) and value not in _BUILT_IN_KERNELS:
            yield text.quote(key)
        elif isinstance(value, dict):
            yield from _code_entries(value)
