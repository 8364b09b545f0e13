"""Where an encoder comes from, and what can be known of it without loading it."""

import itertools
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from latentcache._util.hashing import DigestCache, digest, files_under
from latentcache._util.kinds import Kind
from latentcache._util.paths import absolute, find_location, location_of
from latentcache._util.types import Json
from latentcache._util.user_code import parse_reference
from latentcache.encoders import Family, Geometry, families
from latentcache.encoders.checkpoint import Checkpoint
from latentcache.encoders.hub import download, is_hub_name
from latentcache.errors import EncoderError, UsageError

EncoderLike = str | os.PathLike[str] | Callable[..., Any]

_MOST_FILES_IN_AN_ARGUMENT = 10_000


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """A checkpoint, a factory in a file or module, or an object that the caller holds."""

    checkpoint: Checkpoint | None = None
    hub_name: str | None = None
    module: Path | str | None = None
    factory: str | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    model: Callable[..., Any] | None = None

    @classmethod
    def parse(cls, encoder: EncoderLike, args: Mapping[str, Any] | None = None) -> "EncoderSpec":
        if callable(encoder):
            spec = cls(model=encoder)
        elif isinstance(encoder, str | os.PathLike):
            spec = cls._parse_text(os.fspath(encoder))
        else:
            raise UsageError(
                f"The encoder is a {type(encoder).__name__}. Pass a Hugging Face name or folder, "
                "'file.py:factory', a module or a callable."
            )
        if args and spec.factory is None:
            raise UsageError(
                "--arg values go to a factory (--encoder file.py:factory), and this encoder is "
                "not one. Leave them out."
            )
        return replace(spec, args=dict(args or {}))

    @classmethod
    def _parse_text(cls, written: str) -> "EncoderSpec":
        path = absolute(written)
        if written and os.path.isdir(path):
            return cls(checkpoint=Checkpoint(path))
        if reference := parse_reference(written, EncoderError, "before the colon"):
            return cls(module=reference[0], factory=reference[1])
        if is_hub_name(written) and not os.path.exists(path) and path.suffix != ".py":
            return cls(checkpoint=download(written), hub_name=written)
        raise EncoderError(
            f"Cannot use {written!r} as an encoder. Give a Hugging Face name or folder, "
            "file.py:factory, or package.module:factory."
        )

    @classmethod
    def from_location(cls, hint: Json, cache: Path, *, fetch: bool) -> "EncoderSpec | None":
        """Find an encoder again. None if it was an object, or is no longer where it was."""
        if "folder" in hint:
            checkpoint = Checkpoint(find_location(hint["folder"], cache))
            if not checkpoint.weight_files():
                if not (fetch and hint["hub_name"]):
                    return None
                checkpoint = download(hint["hub_name"], revision=checkpoint.folder.name)
            return cls(checkpoint=checkpoint, hub_name=hint["hub_name"])
        if "factory" not in hint:
            return None
        module = find_location(hint["file"], cache) if "file" in hint else hint["module"]
        if isinstance(module, Path) and not module.is_file():
            return None
        return cls(module=module, factory=hint["factory"], args=_hinted_args(hint, cache))

    @classmethod
    def like(cls, hint: Json, cache: Path, encoder: EncoderLike) -> "EncoderSpec":
        """The encoder that the user names in place of a hint, with the hint's arguments."""
        spec = cls.parse(encoder)
        return replace(spec, args=_hinted_args(hint, cache)) if spec.factory else spec

    def location(self, cache: Path, digest_cache: DigestCache) -> Json:
        if self.checkpoint:
            return {"folder": location_of(self.checkpoint.folder, cache), "hub_name": self.hub_name}
        if self.module is None:
            return {"object": self.label}
        paths = {key: path for key, value in self.args.items() if (path := as_path(value))}
        hint = {
            "factory": self.factory,
            "args": self.portable_args(),
            "path_args": {key: location_of(path, cache) for key, path in paths.items()},
        }
        if isinstance(self.module, Path):
            return {
                **hint,
                "file": location_of(self.module, cache),
                "code": digest_cache.file(self.module),
            }
        return {**hint, "module": self.module}

    def lacks_files(self, hint: Json) -> bool:
        """Whether an argument that named a file no longer does."""
        return any(not as_path(self.args.get(key)) for key in hint.get("path_args", ()))

    def portable_args(self) -> Json:
        """The arguments as JSON, with paths that hold from any working folder."""
        return {
            key: str(path) if (path := as_path(value)) else as_json(key, value)
            for key, value in self.args.items()
        }

    def identity(self, kind: Kind, digest_cache: DigestCache) -> Json:
        """The entries of the recipe that files and arguments decide."""
        if self.checkpoint and self.checkpoint.model_type not in families.registered():
            return self.checkpoint.identity(digest_cache)  # `status` works without the plugin.
        if self.checkpoint:
            return self.family.identity(self.checkpoint, kind, digest_cache)
        args = {
            key: _argument_identity(key, value, digest_cache) for key, value in self.args.items()
        }
        return {"args": args}

    @property
    def family(self) -> Family:
        """The family of a pretrained checkpoint."""
        assert self.checkpoint
        return families.family_of(self.checkpoint)

    @property
    def geometry(self) -> Geometry:
        """The pixels and frames for each latent, as far as they are known without the model."""
        return self.family.geometry(self.checkpoint) if self.checkpoint else Geometry()

    @property
    def text_encoder(self) -> Checkpoint | None:
        """The text model that comes with a pretrained video model, if there is one."""
        return self.checkpoint and self.family.text_encoder(self.checkpoint)

    @property
    def label(self) -> str:
        """What to pass to `--encoder`, or an object's name."""
        if self.checkpoint:
            return self.hub_name or str(self.checkpoint.folder)
        if self.factory:
            return f"{self.module}:{self.factory}"
        return getattr(self.model, "__name__", type(self.model).__name__).strip("<>")

    @property
    def default_name(self) -> str:
        return self.factory or Path(self.label).name


def read_value(written: str) -> Any:
    """An `--arg` value is JSON or a Python constant where it can be, and otherwise text."""
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(written, written))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return written
    return value


def write_value(value: object) -> str:
    return value if isinstance(value, str) and read_value(value) == value else json.dumps(value)


def _hinted_args(hint: Json, cache: Path) -> Json:
    paths = {
        key: str(find_location(place, cache)) for key, place in hint.get("path_args", {}).items()
    }
    return {**hint.get("args", {}), **paths}


def as_path(value: object) -> Path | None:
    """The file or folder that an argument names, if it does."""
    if not isinstance(value, str | os.PathLike):
        return None
    path = absolute(value)
    # "train" or "/" is far more likely a mode or a separator than the folder of that name.
    is_folder_like = not isinstance(value, str) or bool("/" in value and re.search(r"\w", value))
    return path if os.path.isfile(path) or (is_folder_like and os.path.isdir(path)) else None


def as_json(key: str, value: object) -> Any:
    try:
        return json.loads(json.dumps(value, default=os.fspath, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The argument {key}={value!r} cannot be recorded. Pass finite numbers, text, paths, "
            "or lists and dicts of those."
        ) from error


def _argument_identity(key: str, value: object, digest_cache: DigestCache) -> Any:
    if isinstance(value, list | tuple):
        return [_argument_identity(key, item, digest_cache) for item in value]
    if isinstance(value, dict):
        return {
            str(name): _argument_identity(key, item, digest_cache) for name, item in value.items()
        }
    if (path := as_path(value)) is None:
        return as_json(key, value)
    files = list(itertools.islice(files_under(path), _MOST_FILES_IN_AN_ARGUMENT + 1))
    if len(files) > _MOST_FILES_IN_AN_ARGUMENT:
        raise UsageError(
            f"The argument {key} names {path}, with over {_MOST_FILES_IN_AN_ARGUMENT:,} files. "
            "Paths join the recipe by content, so name only what the encoder reads."
        )
    contents = {
        str(file.relative_to(path)): digest_cache.file(file) for file in files if file.is_file()
    }
    return f"<content {digest(contents)}>"
