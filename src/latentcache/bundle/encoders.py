"""Copies a cache's encoders into a bundle, and loads them from there.

An encoder's folder is named by a digest of its model, so policies that use the same one share it.
"""

import inspect
import json
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from latentcache._util.hashing import DigestCache, Hasher, digest
from latentcache._util.import_graph import SourceFiles, is_installed
from latentcache._util.types import Json
from latentcache._util.user_code import BundleImporter, explain_failure, parse_reference
from latentcache.bundle import encoder_weights, serialization
from latentcache.bundle.checksums import path_inside
from latentcache.bundle.directory import RUNTIME, write_json
from latentcache.bundle.factory_call import FactoryCall
from latentcache.encoders.base import DeviceModel
from latentcache.encoders.checkpoint import Checkpoint
from latentcache.encoders.families import family_of
from latentcache.encoders.loaded import LoadedEncoder
from latentcache.encoders.settings import Settings
from latentcache.encoders.spec import EncoderSpec
from latentcache.errors import BundleError, UsageError

_REBUILD_REMEDY = (
    "A robot has only the bundle. When you export, give encoder_build= a function that builds the "
    "same architecture, and downloads and reads nothing. It gets the weights of the cache's "
    "encoder, so nothing is encoded again."
)


def store_encoder(
    loaded: LoadedEncoder, build: str | None, root: Path, scratch: Path, libraries: set[str]
) -> Json:
    """Copy an encoder into the bundle at `root`, and return its entry in `Contract.encoders`.

    `build` is the option `encoder_build`. The libraries that a user's own encoder imports are added
    to `libraries`. The entry has these keys:

    - `recipe`: the cache's recipe.
    - `folder`: the encoder's folder, relative to `root`.
    - `precision`: by kind of stream, the half-precision type that the model computes in, if any.
    - `blueprint`: for a user's own encoder, the `FactoryCall` that builds it.
    - `rebuilt`: present if that call gives only the architecture, and every weight is restored. Its
      entry `timm` says whether timm must be kept from downloading.
    """
    spec, recipe = loaded.spec, loaded.recipe()
    entry: Json = {"recipe": _without_paths(recipe)}
    entry |= {"precision": loaded.observed} if loaded.observed else {}
    # Settings such as the image size are left out of the digest, as they need no other weights.
    model = {k: v for k, v in recipe.items() if k not in {field.name for field in fields(Settings)}}
    if spec.checkpoint:
        if build:
            raise UsageError(f"{spec.label} ships as its own files. Leave out encoder_build.")
        name = f"{spec.checkpoint.model_type}-{digest(model)[:12]}"
        if not (folder := root / "encoders" / name).exists():
            _copy_checkpoint(spec.checkpoint, folder, has_texts="tokenizer" in recipe)
        return entry | {"folder": f"encoders/{name}"}
    module, function, args = _maker(spec, build)
    sources = SourceFiles()
    maker = f"{sources.add(module)}:{function}"
    if (uses_timm := "timm" in sources.libraries) or build or not spec.factory:
        entry["rebuilt"] = {"timm": uses_timm}
    # The folder's name depends on its content, so it is written under a temporary name.
    (staged := scratch / "encoder").mkdir()
    sources.write(staged / RUNTIME)
    factory = FactoryCall.store(maker, args, staged, all_files=True)
    libraries |= sources.libraries
    code = {str(name): Hasher(content).hexdigest() for name, content in sources.files.items()}
    name = f"{function}-{digest(model, asdict(factory), code)[:12]}"
    if (folder := root / "encoders" / name).exists():
        shutil.rmtree(staged)
    else:
        folder.parent.mkdir(exist_ok=True)
        staged.rename(folder)
    if "rebuilt" in entry or not factory.has_files:  # Otherwise its weights are among its files.
        encoder_weights.store(loaded.model(), folder, with_held="rebuilt" in entry)
    return entry | {"folder": f"encoders/{name}", "blueprint": asdict(factory)}


def load_encoder(entry: Json, root: Path, device: torch.device) -> LoadedEncoder:
    """Load the encoder for which `store_encoder` returned `entry`."""
    folder = path_inside(root, entry["folder"])
    if "blueprint" in entry:
        spec = EncoderSpec(model=_build(entry, folder, device))
    else:
        spec = EncoderSpec(checkpoint=Checkpoint(folder))
    loaded = LoadedEncoder(spec, Settings.from_recipe(entry["recipe"]), device, DigestCache())
    loaded.observe(entry.get("precision", {}))
    return loaded


def _maker(spec: EncoderSpec, build: str | None) -> tuple[Path | str, str, Mapping[str, Any]]:
    """Return the module, the name and the arguments of what builds a user's own encoder."""
    if build:
        if not (reference := parse_reference(str(build), BundleError, "in `encoder_build`")):
            raise UsageError(
                f"encoder_build cannot be {build!r}. Write file.py:name or package.module:name."
            )
        return *reference, {}
    if spec.module and spec.factory:
        return spec.module, spec.factory, spec.args
    kind = type(spec.model)
    module = sys.modules.get(kind.__module__)
    # Importing the running script would start its training again.
    is_importable = module and module.__name__ != "__main__" and "<" not in kind.__qualname__
    if module and is_importable and not is_installed(module):
        with suppress(TypeError):
            inspect.signature(kind).bind()
            return Path(str(module.__file__)), kind.__qualname__, {}
    raise BundleError(
        f"The encoder {spec.label} is a Python object, and a bundle needs code that builds it. "
        'Also give encoder_build="file.py:factory", for a function without arguments that returns '
        "the same architecture. It gets this object's weights, so nothing is encoded again."
    )


def _build(entry: Json, folder: Path, device: torch.device) -> Callable[..., Any]:
    """Build a user's own encoder from the source in its folder, and give it its weights."""
    factory, rebuilt = FactoryCall(**entry["blueprint"]), entry.get("rebuilt")
    with (
        explain_failure(f"Making the encoder {factory.maker}", BundleError, _REBUILD_REMEDY),
        encoder_weights.without_timm_downloads() if rebuilt and rebuilt["timm"] else nullcontext(),
    ):
        model: Callable[..., Any] = factory.run(BundleImporter(folder / RUNTIME), folder)
    if rebuilt or not factory.has_files:
        encoder_weights.restore(DeviceModel(model, device), folder, with_held=bool(rebuilt))
    return model


def _copy_checkpoint(checkpoint: Checkpoint, target: Path, *, has_texts: bool) -> None:
    """Copy the files that are read of a pretrained model and of its text encoder, if it has one.

    They keep their layout. `has_texts` says whether the model itself needs a tokenizer.
    """
    for part in filter(None, (checkpoint, family_of(checkpoint).text_encoder(checkpoint))):
        folder = target / part.model_folder.relative_to(checkpoint.folder)
        folder.mkdir(parents=True)
        _copy_config(part.model_folder / "config.json", folder)
        for file in part.model_folder.glob("*processor_config.json"):
            _copy_config(file, folder)
        if has_texts or part is not checkpoint:
            tokenizer_folder = target if part is checkpoint else target / "tokenizer"
            tokenizer_folder.mkdir(exist_ok=True)
            for file in part.tokenizer_files():
                if file.name.endswith("config.json"):
                    _copy_config(file, tokenizer_folder)
                else:
                    shutil.copyfile(file, tokenizer_folder / file.name)
        weights = part.weight_files()
        if weights[0].suffix == ".safetensors":
            for file in (*weights, *part.model_folder.glob("*.safetensors.index.json")):
                shutil.copyfile(file, folder / file.name)
        else:  # The weights are pickled, and a bundle holds no pickle.
            shards = (torch.load(file, "cpu", weights_only=True) for file in weights)
            tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
            stem = weights[0].stem if weights[0].stem.startswith("diffusion") else "model"
            serialization.write(folder / f"{stem}.safetensors", tensors)


def _copy_config(file: Path, folder: Path) -> None:
    write_json(folder / file.name, _without_paths(json.loads(file.read_bytes())))


def _without_paths(config: Json) -> Json:
    """Drop the entries in which libraries note the path that they loaded a model from."""
    return {
        name: _without_paths(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in ("_name_or_path", "name_or_path")
    }
