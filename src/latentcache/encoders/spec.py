"""Says where an encoder comes from, and what can be known about it without loading it."""

import itertools
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from latentcache._util import text
from latentcache._util.hashing import DigestCache, digest, files_under
from latentcache._util.kinds import Kind
from latentcache._util.paths import absolute, find_location, location_of
from latentcache._util.types import Json, to_builtin
from latentcache._util.user_code import parse_reference
from latentcache.encoders import Family, Geometry, families
from latentcache.encoders.checkpoint import Checkpoint
from latentcache.encoders.code_files import imported_files, with_files
from latentcache.encoders.foreign import known_args
from latentcache.encoders.hub import download
from latentcache.errors import EncoderError, UsageError

EncoderLike = str | os.PathLike[str] | Callable[..., Any]
"""What a user may pass as `encoder`: a name, a folder, `file.py:factory`, or the model itself."""

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MOST_FILES_PER_ARG = 10_000
_CLUTTER = re.compile(
    r"\.DS_Store|\._.*|\.localized|Icon\r|(?i:Thumbs\.db|desktop\.ini)|.*:Zone\.Identifier"
    r"|\.directory|\.nfs[0-9a-f]+|\.fuse_hidden[0-9a-f]+|\..*\.sw[a-p]|.*~"
)
"""The names of the files that file managers, file systems and editors leave in a folder."""


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """An encoder that has not been loaded yet.

    It is one of three things: a pretrained `checkpoint`, a `factory` in a `module` with its `args`,
    or a `model` that the user passed as an object.
    """

    checkpoint: Checkpoint | None = None
    hub_name: str | None = None
    """The checkpoint's name on the Hugging Face Hub, if it came from there."""
    module: Path | str | None = None
    """The file that defines the factory, or the dotted name of its module."""
    factory: str | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    model: Callable[..., Any] | None = None
    command: str = ""
    """The subcommand that supplies `model`, such as `lerobot-train`, if the user did not."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "args", to_builtin(self.args))

    @classmethod
    def parse(cls, encoder: EncoderLike, args: Mapping[str, Any] | None = None) -> "EncoderSpec":
        """Interpret the user's `encoder` and `args`. A name on the Hub is downloaded here."""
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
        if _HUB_NAME.fullmatch(written) and not os.path.exists(path) and path.suffix != ".py":
            return cls(checkpoint=download(written), hub_name=written)
        raise EncoderError(
            f"Cannot use {written!r} as an encoder. Give a Hugging Face name or folder, "
            "file.py:factory, or package.module:factory."
        )

    @classmethod
    def from_location(
        cls, location: Json, cache: Path, *, fetch: bool, trust_code: bool = False
    ) -> "EncoderSpec | None":
        """Find an encoder again from what its `location` method returned.

        Returns None if it was an object, or is no longer where it was. With `fetch`, a missing
        model from the Hub is downloaded again. Of a pulled cache's encoders, only such a model or
        a factory in an installed module is found, and `trust_code` says whether it may name code.
        """
        trusted = trust_code or not location.get("foreign")
        if "folder" in location:
            checkpoint = Checkpoint(find_location(location["folder"], cache))
            if not checkpoint.weight_files():
                if not (fetch and location["hub_name"]):
                    return None
                checkpoint = download(location["hub_name"], checkpoint.folder.name, trusted=trusted)
            return cls(checkpoint=checkpoint, hub_name=location["hub_name"])
        if "factory" not in location or not trusted:
            return None
        file = location.get("file")
        module = find_location(file, cache) if file else location["module"]
        if isinstance(module, Path) and not module.is_file():
            return None
        return cls(module=module, factory=location["factory"], args=_stored_args(location, cache))

    @classmethod
    def parse_with_stored_args(
        cls, location: Json, cache: Path, encoder: EncoderLike
    ) -> "EncoderSpec":
        """Parse an encoder that replaces a stored one. A factory gets the stored arguments."""
        spec = cls.parse(encoder)
        return replace(spec, args=_stored_args(location, cache)) if spec.factory else spec

    def location(self, cache: Path, digests: DigestCache) -> Json:
        """Return what a cache stores, as the manifest's `hint`, to find this encoder again.

        `code` is the digest of a factory's file, and `code_files` also lists what that imports.
        """
        if self.checkpoint:
            return {"folder": location_of(self.checkpoint.folder, cache), "hub_name": self.hub_name}
        if self.module is None:
            return {"object": self.label} | ({"command": self.command} if self.command else {})
        paths = {key: path for key, value in self.args.items() if (path := as_path(value))}
        call: Json = {
            "factory": self.factory,
            "args": self.portable_args(),
            "path_args": {key: location_of(path, cache) for key, path in paths.items()},
        }
        if isinstance(self.module, Path):
            call |= {"file": location_of(self.module, cache), "code": digests.file(self.module)}
        else:
            call["module"] = self.module
        return with_files(call, imported_files(self.module), cache, digests)

    def lacks_files(self, location: Json) -> bool:
        """Return whether a file or folder that an argument named at `location` is now missing."""
        return any(not as_path(self.args.get(key)) for key in location.get("path_args", ()))

    def portable_args(self) -> Json:
        """Return the arguments as JSON, with absolute paths that work from any folder."""
        return {
            key: str(path) if (path := as_path(value)) else as_json(key, value)
            for key, value in self.args.items()
        }

    def identity(self, kind: Kind, digests: DigestCache) -> Json:
        """Return the entries of the recipe that come from files and from a factory's arguments."""
        if self.checkpoint is None:
            return {"args": self.args_identity(digests, with_clutter=False)}
        try:
            family = self.family
        except EncoderError:  # `status` must work where a plugin is absent or cannot be imported.
            return self.checkpoint.identity(digests)
        return family.identity(self.checkpoint, kind, digests)

    def args_identity(self, digests: DigestCache, *, with_clutter: bool) -> Json:
        """Return the recipe's `args`. latentcache 0.1 counted clutter, such as `.DS_Store`."""
        return {key: _arg_identity(key, v, digests, with_clutter) for key, v in self.args.items()}

    def respell(self, stored: Json, digests: DigestCache) -> Json:
        """Return a stored recipe with the arguments that differ only by clutter spelled as ours."""
        ours = self.args_identity(digests, with_clutter=False)
        if not (args := stored.get("args")) or args == ours:
            return stored
        earlier = self.args_identity(digests, with_clutter=True)
        same = {key: ours[key] for key in args.keys() & ours.keys() if args[key] == earlier[key]}
        return stored | {"args": args | same}

    @property
    def family(self) -> Family:
        """The family of a pretrained checkpoint. Raises `EncoderError` if none can run it."""
        assert self.checkpoint
        return families.family_of(self.checkpoint)

    @cached_property
    def geometry(self) -> Geometry:
        """The pixels and frames for each latent, as far as they are known without the model."""
        if self.checkpoint and self.checkpoint.model_type in families.registered():
            return self.family.geometry(self.checkpoint)
        return Geometry()

    @property
    def text_encoder(self) -> Checkpoint | None:
        """The text model that comes with a pretrained video model, if there is one."""
        return self.checkpoint and self.family.text_encoder(self.checkpoint)

    @property
    def label(self) -> str:
        """The text that selects this encoder as `--encoder`, or the name of a Python object."""
        if self.checkpoint:
            return self.hub_name or str(self.checkpoint.folder)
        if self.factory:
            return f"{self.module}:{self.factory}"
        return getattr(self.model, "__name__", type(self.model).__name__).strip("<>")

    @property
    def default_name(self) -> str:
        """The encoder's name in a cache if the user gives none."""
        return self.factory or Path(self.label).name


def describe_encoder(hint: Json) -> str:
    """Name the encoder that a hint describes, without the folders that it was in."""
    on_disk = hint.get("folder") or hint.get("file") or {}
    module = hint.get("module") or Path(on_disk.get("path", "")).name
    local_name = ":".join(filter(None, (module, hint.get("factory"))))
    return text.one_line(hint.get("hub_name") or hint.get("object") or local_name)


def read_value(written: str) -> Any:
    """Parse an `--arg` value as JSON, `True`, `False` or `None`, or else keep it as text."""
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(written, written))
        json.dumps(value, allow_nan=False)  # This raises for "NaN" and "Infinity", which stay text.
    except ValueError:
        return written
    return value


def write_value(value: object) -> str:
    """Write a value for `--arg`, so that `read_value` gives it back."""
    return value if isinstance(value, str) and read_value(value) == value else json.dumps(value)


def _stored_args(location: Json, cache: Path) -> Json:
    """Return a factory's stored arguments, with each path updated to where its file is now."""
    stored, paths = location.get("args", {}), location.get("path_args", {})
    if location.get("foreign"):
        return known_args(stored)
    return {**stored, **{key: str(find_location(path, cache)) for key, path in paths.items()}}


def as_path(value: object) -> Path | None:
    """Return the existing file or folder that an argument names, or None if it names none."""
    if not isinstance(value, str | os.PathLike):
        return None
    path = absolute(value)
    # "train" or "/" is far more likely a mode or a separator than the folder of that name.
    is_folder_like = not isinstance(value, str) or bool("/" in value and re.search(r"\w", value))
    return path if os.path.isfile(path) or (is_folder_like and os.path.isdir(path)) else None


def as_json(key: str, value: object) -> Any:
    """Convert the argument `key` to JSON values, or raise `UsageError` if that is impossible."""
    try:
        return json.loads(json.dumps(value, default=os.fspath, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The argument {key}={value!r} cannot be recorded. Pass finite numbers, text, paths, "
            "or lists and dicts of those."
        ) from error


def _arg_identity(key: str, value: object, digests: DigestCache, with_clutter: bool) -> Any:
    """Return an argument as a recipe stores it, with a digest of the content for each path."""
    if isinstance(value, list | tuple):
        return [_arg_identity(key, item, digests, with_clutter) for item in value]
    if isinstance(value, dict):
        return {
            str(n): _arg_identity(key, item, digests, with_clutter) for n, item in value.items()
        }
    if (path := as_path(value)) is None:
        return as_json(key, value)
    files = list(itertools.islice(files_under(path), _MOST_FILES_PER_ARG + 1))
    if len(files) > _MOST_FILES_PER_ARG:
        raise UsageError(
            f"The argument {key} names {path}, with over {_MOST_FILES_PER_ARG:,} files. "
            "Paths join the recipe by content, so name only what the encoder reads."
        )
    files = [f for f in files if with_clutter or f == path or not _CLUTTER.fullmatch(f.name)]
    contents = {str(file.relative_to(path)): digests.file(file) for file in files if file.is_file()}
    return f"<content {digest(contents)}>"
